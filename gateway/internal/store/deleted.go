package store

import (
	"errors"
	"time"
)

// deletionsKept is how long an agent may be away, and still learn of a deletion.
const deletionsKept = 365 * 24 * time.Hour

func (t Tx) recordDeletion(id string) error {
	now := time.Now()
	if err := t.exec(`DELETE FROM deleted_sandboxes WHERE deleted_at_ms < $1`, now.Add(-deletionsKept).UnixMilli()); err != nil {
		return err
	}
	return t.exec(`INSERT INTO deleted_sandboxes (id, deleted_at_ms) VALUES ($1, $2) ON CONFLICT DO NOTHING`, id, now.UnixMilli())
}

// WasDeleted reports whether this database had a sandbox, and has deleted it.
func (t Tx) WasDeleted(id string) (bool, error) {
	_, err := one(t, onlyColumn[string], `SELECT id FROM deleted_sandboxes WHERE id = $1`, id)
	if errors.Is(err, ErrNotFound) {
		return false, nil
	}
	return err == nil, err
}

package store

import (
	"context"
	"errors"
	"os"
	"time"
)

const (
	checkTimeout     = 4 * time.Second
	checkLockTimeout = 2 * time.Second
	// A disk with less room counts as full. The check's own row proves nothing, since it reuses its space.
	spareBytes = 256 << 10
)

var errSlowCheck = &UnavailableError{causeSilent, errors.New("a test write has timed out")}

// Check returns why the database would not take a change now, or nil. Its test write renews a gateway's lease.
func (s *Store) Check(ctx context.Context, gatewayID string) error {
	ctx, cancel := context.WithTimeoutCause(ctx, checkTimeout, errSlowCheck)
	defer cancel()
	write := func(tx Tx) error {
		// This changes no row, but needs the table's lock.
		if err := tx.exec(`UPDATE sandboxes SET name = name WHERE id = ''`); err != nil {
			return err
		}
		return tx.RenewGateway(gatewayID, time.Now().UnixMilli())
	}
	if s.IsShared() {
		return s.checkPostgres(ctx, write)
	}
	return s.checkSQLite(ctx, write)
}

func (s *Store) checkPostgres(ctx context.Context, write func(Tx) error) error {
	return s.update(ctx, s.checks, func(tx Tx) error {
		if err := tx.fillTemporaryTable(); err != nil {
			return err
		}
		return write(tx)
	})
}

// fillTemporaryTable takes space on Postgres's disk until the transaction ends, if the role may.
func (t Tx) fillTemporaryTable() error {
	const bytesPerRow = 32
	allowed, err := one(t, onlyColumn[bool], `SELECT has_database_privilege(current_database(), 'TEMPORARY')`)
	if err != nil || !allowed {
		return err
	}
	if err := t.exec(`CREATE TEMPORARY TABLE IF NOT EXISTS spare (n BIGINT) ON COMMIT DELETE ROWS`); err != nil {
		return err
	}
	return t.exec(`INSERT INTO spare SELECT generate_series(1, $1::int)`, spareBytes/bytesPerRow)
}

func (s *Store) checkSQLite(ctx context.Context, write func(Tx) error) error {
	if err := fillTemporaryFile(s.folder); err != nil {
		return classify(err)
	}
	// A lock that this store's own writer holds is work, and no fault.
	locks := s.writeLocks.Load()
	if locks%2 == 1 {
		return nil
	}
	err := s.update(ctx, s.checks, write)
	if causeOf(err) == causeLockedByProcess && s.writeLocks.Load() != locks {
		return nil
	}
	return err
}

func fillTemporaryFile(folder string) error {
	file, err := os.CreateTemp(folder, ".openshell-spare-")
	if err != nil {
		return err
	}
	defer file.Close()
	if err := os.Remove(file.Name()); err != nil {
		return err
	}
	_, err = file.Write(make([]byte, spareBytes))
	return err
}

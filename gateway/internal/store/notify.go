package store

import (
	"context"
	"errors"
	"time"

	"github.com/jackc/pgx/v5"
)

// MaxNoticeBytes is what Postgres takes.
const MaxNoticeBytes = 7999

// Publish sends notices to every gateway that listens. It is for a shared store, and
// for after a commit: within a transaction, NOTIFY would make all commits take turns.
func (s *Store) Publish(ctx context.Context, notices []string) error {
	_, err := s.readers.ExecContext(ctx, `SELECT set_config('synchronous_commit', 'off', true), pg_notify('openshell', unnest($1::text[]))`, notices)
	return err
}

// Listen calls began, and then heard with each notice, until its connection is lost.
func (s *Store) Listen(ctx context.Context, began func(), heard func(notice string)) error {
	const silence = 10 * time.Second
	conn, err := pgx.ConnectConfig(ctx, s.postgres)
	if err != nil {
		return err
	}
	defer conn.Close(ctx)
	if _, err = conn.Exec(ctx, `LISTEN openshell`); err == nil {
		began()
	}
	for err == nil {
		waiting, cancel := context.WithTimeout(ctx, silence)
		notice, waitErr := conn.WaitForNotification(waiting)
		if cancel(); waitErr == nil {
			heard(notice.Payload)
		} else if err = waitErr; errors.Is(waiting.Err(), context.DeadlineExceeded) {
			pinging, cancel := context.WithTimeout(ctx, silence)
			err = conn.Ping(pinging)
			cancel()
		}
	}
	return err
}

// Stamps returns, for those of some sandboxes that exist, a number that grows with each change that an agent must hear of.
func (t Tx) Stamps(ids []string) (map[string]int64, error) {
	rows, err := all(t, func(s *Sandbox) []any { return []any{&s.ID, &s.PolicyVersion, &s.RefusalsVersion} },
		`SELECT id, policy_version, refusals_version FROM sandboxes WHERE id = ANY($1)`, ids)
	stamps := map[string]int64{}
	for _, s := range rows {
		stamps[s.ID] = int64(s.PolicyVersion) + int64(s.RefusalsVersion)
	}
	return stamps, err
}

package store

import (
	"context"
	"errors"
	"time"

	"github.com/jackc/pgx/v5"
)

// MaxNotificationBytes is what Postgres takes.
const MaxNotificationBytes = 7999

// Publish sends notifications to every gateway that listens. It is for a shared store, and
// for after a commit: within a transaction, NOTIFY would make all commits take turns.
func (s *Store) Publish(ctx context.Context, notifications []string) error {
	const notify = `SELECT set_config('synchronous_commit', 'off', true), pg_notify('openshell', unnest($1::text[]))`
	ctx, release := s.bind(ctx)
	defer release()
	return s.readers.withSlot(ctx, func() error {
		_, err := s.readers.ExecContext(ctx, notify, notifications)
		return explain(ctx, err)
	})
}

// Listen calls began, and then heard with each notification, until its connection or the primary is lost.
func (s *Store) Listen(ctx context.Context, began func(), heard func(notification string)) error {
	server := s.postgres.current.Load()
	ctx, release := server.bind(ctx)
	defer release()
	conn, err := pgx.ConnectConfig(ctx, server.config)
	if err != nil {
		return explain(ctx, err)
	}
	defer conn.Close(ctx)
	if _, err := conn.Exec(ctx, `LISTEN openshell`); err != nil {
		return explain(ctx, err)
	}
	began()
	for {
		notification, err := nextNotification(ctx, conn)
		if err != nil {
			return explain(ctx, err)
		}
		heard(notification)
	}
}

// nextNotification pings a connection that is quiet, so that no proxy takes it for idle and drops it.
func nextNotification(ctx context.Context, conn *pgx.Conn) (string, error) {
	const silence = 10 * time.Second
	for {
		waiting, cancel := context.WithTimeout(ctx, silence)
		notification, err := conn.WaitForNotification(waiting)
		cancel()
		if err == nil {
			return notification.Payload, nil
		}
		if !errors.Is(waiting.Err(), context.DeadlineExceeded) {
			return "", err
		}
		pinging, cancel := context.WithTimeout(ctx, pingTimeout)
		err = conn.Ping(pinging)
		cancel()
		if err != nil {
			return "", err
		}
	}
}

// ChangeCounters returns, for those of some sandboxes that exist, a number that grows with each change
// that an agent must hear of.
func (t Tx) ChangeCounters(ids []string) (map[string]int64, error) {
	rows, err := all(t, func(s *Sandbox) []any { return []any{&s.ID, &s.PolicyVersion, &s.RefusalsVersion} },
		`SELECT id, policy_version, refusals_version FROM sandboxes WHERE id = ANY($1)`, ids)
	counters := map[string]int64{}
	for _, s := range rows {
		counters[s.ID] = int64(s.PolicyVersion) + int64(s.RefusalsVersion)
	}
	return counters, err
}

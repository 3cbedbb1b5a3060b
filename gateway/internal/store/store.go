// Package store keeps the gateway's records in SQLite or Postgres, with one set
// of queries for both. Text given to it must be valid UTF-8 without NUL.
package store

import (
	"context"
	"database/sql"
	"errors"
	"fmt"
	"sync/atomic"
	"time"
)

const (
	maxAttempts = 5
	poolSize    = 8
	// How long a statement waits for a lock. Behind another waiter, Postgres may wait twice as long.
	lockTimeout = 5 * time.Second
	// Postgres's commit never returns while a synchronous standby is missing.
	commitTimeout = 10 * time.Second
)

var errSlowCommit = &UnavailableError{
	Cause: causeSilent,
	Err:   errors.New("it has not confirmed a change, which may or may not be stored"),
}

// Store is a database. It is safe for concurrent use. While the database is locked, full or out of
// reach, its methods fail with an [UnavailableError] in bounded time. They never limit work that goes on.
type Store struct {
	// The pools are apart, so that writers who wait for a lock never hold up a reader.
	readers, writers, groupCommits, checks *pool

	// These three are for Postgres. The first two are nil for SQLite.
	postgres    *monitor
	stopMonitor func()
	rowLocks    rowLocks

	// folder holds the SQLite file.
	folder string
	// reserve is nil for Postgres.
	reserve *reserve
	// writeLocks counts the beginnings and ends of writers' transactions. It is odd while one has SQLite's lock.
	writeLocks atomic.Uint64
}

// Close closes the connections.
func (s *Store) Close() error {
	if s.IsShared() {
		s.stopMonitor()
	}
	return errors.Join(s.readers.Close(), s.writers.Close(), s.groupCommits.Close(), s.checks.Close(), s.reserve.close())
}

func (s *Store) closeIdle() {
	for _, p := range []*pool{s.readers, s.writers, s.groupCommits, s.checks} {
		p.closeIdle()
	}
}

// IsShared reports whether other gateways may use the database.
func (s *Store) IsShared() bool { return s.postgres != nil }

// View runs read on a snapshot. It needs no write lock.
func (s *Store) View(ctx context.Context, read func(Tx) error) error {
	return s.transact(ctx, s.readers, &sql.TxOptions{ReadOnly: true, Isolation: sql.LevelRepeatableRead}, read)
}

// Update runs write in a transaction, which an error rolls back. After a conflict
// write runs again, so it must carry nothing over.
func (s *Store) Update(ctx context.Context, write func(Tx) error) error {
	began := time.Now()
	for {
		err := s.update(ctx, s.writers, write)
		if !errors.Is(err, errOwnLock) {
			return err
		}
		// The holder may be stuck itself, and each waiter would then be so in turn.
		if err := s.writers.failureAfter(began); err != nil {
			return err
		}
	}
}

// TryUpdate is like Update, but fails with ErrConflict rather than wait long for one of Postgres's rows.
func (s *Store) TryUpdate(ctx context.Context, write func(Tx) error) error {
	err := s.update(ctx, s.groupCommits, write)
	if hasPostgresCode(err, pgLockNotAvailable) || errors.Is(err, errOwnLock) {
		return ErrConflict
	}
	return err
}

func (s *Store) update(ctx context.Context, p *pool, write func(Tx) error) error {
	var err error
	for range maxAttempts {
		err = s.transact(ctx, p, &sql.TxOptions{Isolation: sql.LevelReadCommitted}, write)
		if !isConflict(err) {
			return err
		}
	}
	return fmt.Errorf("%w (%w)", ErrConflict, err)
}

// bind returns a context that also ends when Postgres is lost.
func (s *Store) bind(ctx context.Context) (context.Context, context.CancelFunc) {
	if !s.IsShared() {
		return ctx, func() {}
	}
	return s.postgres.current.Load().bind(ctx)
}

func (s *Store) transact(ctx context.Context, p *pool, options *sql.TxOptions, use func(Tx) error) error {
	ctx, release := s.bind(ctx)
	defer release()
	ctx, abandon := context.WithCancelCause(ctx)
	defer abandon(nil)
	return p.withSlot(ctx, func() error {
		if !options.ReadOnly {
			if err := s.reserve.admit(ctx); err != nil {
				return err
			}
		}
		tx, err := p.begin(ctx, options)
		if err != nil {
			return explain(ctx, err)
		}
		prepared := map[string]*sql.Stmt{}
		defer func() { // the transaction has ended by then, and left its connection free
			for query := range prepared {
				p.statements.add(ctx, p.DB, query)
			}
		}()
		if p == s.writers {
			s.writeLocks.Add(1)
			defer s.writeLocks.Add(1)
		}
		defer s.rowLocks.release(tx)
		defer func() { _ = tx.Rollback() }() // does nothing after a commit
		if err := use(Tx{ctx, tx, prepared, &p.statements, s.IsShared(), &s.rowLocks}); err != nil {
			return explain(ctx, err)
		}
		if s.IsShared() {
			timeout := time.AfterFunc(commitTimeout, func() { abandon(errSlowCommit) })
			defer timeout.Stop()
		}
		return explain(ctx, tx.Commit())
	})
}

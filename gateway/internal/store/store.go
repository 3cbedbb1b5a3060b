// Package store keeps the gateway's records in SQLite or Postgres, with one set
// of queries for both. Text given to it must be valid UTF-8 without NUL.
package store

import (
	"context"
	"database/sql"
	"errors"
	"fmt"
	"slices"

	"github.com/jackc/pgx/v5"
	"github.com/jackc/pgx/v5/pgconn"
	"modernc.org/sqlite"
	sqlite3 "modernc.org/sqlite/lib"
)

const maxAttempts = 5

var (
	// ErrNotFound means that a look-up of one record found none.
	ErrNotFound = errors.New("not found")
	// ErrConflict means that a transaction lost to others each time it was tried.
	ErrConflict = errors.New("the change kept conflicting with others; try again")
)

// Store is a database. It is safe for concurrent use.
type Store struct {
	// Apart, so that writers who wait for a lock never hold up a reader.
	readers, writers, impatient *sql.DB
	postgres                    *pgx.ConnConfig // nil for SQLite
}

// Close closes the connections.
func (s *Store) Close() error {
	return errors.Join(s.readers.Close(), s.writers.Close(), s.impatient.Close())
}

// IsShared reports whether other gateways may use the database.
func (s *Store) IsShared() bool { return s.postgres != nil }

// Ping reports whether the database answers.
func (s *Store) Ping(ctx context.Context) error {
	var one int
	return s.readers.QueryRowContext(ctx, `SELECT 1`).Scan(&one)
}

// Tx is a transaction, which ends with its context.
type Tx struct {
	ctx context.Context
	tx  *sql.Tx
	// A batch repeats a few queries, and SQLite takes longer to parse one than to run it.
	prepared map[string]*sql.Stmt
	// Postgres's driver keeps its own statements, and takes arrays.
	isPostgres bool
}

// View runs read on a snapshot.
func (s *Store) View(ctx context.Context, read func(Tx) error) error {
	return s.transact(ctx, s.readers, &sql.TxOptions{ReadOnly: true, Isolation: sql.LevelRepeatableRead}, read)
}

// Update runs write in a transaction, which an error rolls back. After a conflict
// write runs again, so it must carry nothing over.
func (s *Store) Update(ctx context.Context, write func(Tx) error) error {
	return s.update(ctx, s.writers, write)
}

// UpdateSoon is like Update, but fails rather than wait long for a lock.
func (s *Store) UpdateSoon(ctx context.Context, write func(Tx) error) error {
	return s.update(ctx, s.impatient, write)
}

func (s *Store) update(ctx context.Context, db *sql.DB, write func(Tx) error) error {
	var err error
	for range maxAttempts {
		if err = s.transact(ctx, db, &sql.TxOptions{Isolation: sql.LevelReadCommitted}, write); !isConflict(err) {
			return err
		}
	}
	return fmt.Errorf("%w (%w)", ErrConflict, err)
}

func (s *Store) transact(ctx context.Context, db *sql.DB, options *sql.TxOptions, use func(Tx) error) error {
	tx, err := db.BeginTx(ctx, options)
	if err != nil {
		return err
	}
	defer func() { _ = tx.Rollback() }() // does nothing after a commit
	if err := use(Tx{ctx, tx, map[string]*sql.Stmt{}, s.IsShared()}); err != nil {
		return err
	}
	return tx.Commit()
}

func isConflict(err error) bool {
	if failure, ok := errors.AsType[*pgconn.PgError](err); ok {
		const uniqueViolation, serializationFailure, deadlock = "23505", "40001", "40P01"
		return slices.Contains([]string{uniqueViolation, serializationFailure, deadlock}, failure.Code)
	}
	if failure, ok := errors.AsType[*sqlite.Error](err); ok {
		conflicts := []int{sqlite3.SQLITE_BUSY, sqlite3.SQLITE_CONSTRAINT_UNIQUE, sqlite3.SQLITE_CONSTRAINT_PRIMARYKEY}
		return slices.Contains(conflicts, failure.Code())
	}
	return false
}

// prepare returns a statement that is closed with the transaction.
func (t Tx) prepare(query string) (_ *sql.Stmt, err error) {
	if t.prepared[query] == nil {
		t.prepared[query], err = t.tx.PrepareContext(t.ctx, query)
	}
	return t.prepared[query], err
}

func (t Tx) exec(query string, args ...any) error {
	if t.isPostgres {
		_, err := t.tx.ExecContext(t.ctx, query, args...)
		return err
	}
	statement, err := t.prepare(query)
	if err == nil {
		_, err = statement.ExecContext(t.ctx, args...)
	}
	return err
}

func (t Tx) query(query string, args ...any) (*sql.Rows, error) {
	if t.isPostgres {
		return t.tx.QueryContext(t.ctx, query, args...)
	}
	statement, err := t.prepare(query)
	if err != nil {
		return nil, err
	}
	return statement.QueryContext(t.ctx, args...)
}

// all returns a query's rows. columns says where in a T each column goes.
func all[T any](t Tx, columns func(*T) []any, query string, args ...any) ([]T, error) {
	rows, err := t.query(query, args...)
	if err != nil {
		return nil, err
	}
	defer rows.Close()
	var records []T
	for rows.Next() {
		var record T
		if err := rows.Scan(columns(&record)...); err != nil {
			return nil, err
		}
		records = append(records, record)
	}
	return records, rows.Err()
}

// one is like all for a single row. Without one it returns ErrNotFound.
func one[T any](t Tx, columns func(*T) []any, query string, args ...any) (T, error) {
	var record T
	err := t.tx.QueryRowContext(t.ctx, query, args...).Scan(columns(&record)...)
	if errors.Is(err, sql.ErrNoRows) {
		err = ErrNotFound
	}
	return record, err
}

func onlyColumn[T any](value *T) []any { return []any{value} }

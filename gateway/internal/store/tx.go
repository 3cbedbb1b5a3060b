package store

import (
	"context"
	"database/sql"
	"errors"
)

// Tx is a transaction, which ends with its context.
type Tx struct {
	ctx context.Context
	tx  *sql.Tx
	// prepared are the transaction's statements for SQLite. cached are its pool's.
	prepared map[string]*sql.Stmt
	cached   *statementCache
	// Postgres's driver keeps its own statements, and takes arrays.
	isPostgres bool
	rowLocks   *rowLocks
}

// prepare returns a statement that is closed with the transaction.
func (t Tx) prepare(query string) (_ *sql.Stmt, err error) {
	if t.prepared[query] != nil {
		return t.prepared[query], nil
	}
	if cached := t.cached.get(query); cached != nil {
		t.prepared[query] = t.tx.StmtContext(t.ctx, cached)
	} else {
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

func (t Tx) queryRow(query string, args ...any) (*sql.Row, error) {
	if t.isPostgres {
		return t.tx.QueryRowContext(t.ctx, query, args...), nil
	}
	statement, err := t.prepare(query)
	if err != nil {
		return nil, err
	}
	return statement.QueryRowContext(t.ctx, args...), nil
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
	row, err := t.queryRow(query, args...)
	if err == nil {
		err = row.Scan(columns(&record)...)
	}
	if errors.Is(err, sql.ErrNoRows) {
		err = ErrNotFound
	}
	return record, err
}

func onlyColumn[T any](value *T) []any { return []any{value} }

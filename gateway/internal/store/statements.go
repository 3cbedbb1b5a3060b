package store

import (
	"context"
	"database/sql"
	"sync"
)

// A statementCache keeps a pool's prepared statements from one transaction to the next, because SQLite takes longer
// to parse a query than to run it. It needs no bound, as no query has a value in its text. It is safe for concurrent use.
type statementCache struct{ byQuery sync.Map }

// get returns nil for a query that is not cached.
func (c *statementCache) get(query string) *sql.Stmt {
	stored, _ := c.byQuery.Load(query)
	statement, _ := stored.(*sql.Stmt)
	return statement
}

// add prepares a query that is not cached yet. That takes a connection, so the caller must not be in a transaction.
func (c *statementCache) add(ctx context.Context, db *sql.DB, query string) {
	if c.get(query) != nil {
		return
	}
	statement, err := db.PrepareContext(ctx, query)
	if err != nil { // the next transaction prepares it for itself
		return
	}
	if _, wasCached := c.byQuery.LoadOrStore(query, statement); wasCached {
		defer statement.Close()
	}
}

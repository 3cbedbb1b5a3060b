// Package migrations holds the gateway's schema, for SQLite and for Postgres. It
// is not part of the module's Go API.
package migrations

import (
	"context"
	"database/sql"
	"embed"
	"fmt"
	"io/fs"

	"github.com/pressly/goose/v3"
	"github.com/pressly/goose/v3/lock"
)

//go:embed sqlite/*.sql postgres/*.sql
var files embed.FS

// SQLite brings an SQLite database up to date.
func SQLite(ctx context.Context, db *sql.DB) error {
	return apply(ctx, db, goose.DialectSQLite3, "sqlite")
}

// Postgres brings a Postgres database up to date. Gateways that start at once take turns.
func Postgres(ctx context.Context, db *sql.DB) error {
	const everySeconds, attempts = 1, 300
	locker, err := lock.NewPostgresSessionLocker(lock.WithLockTimeout(everySeconds, attempts))
	if err != nil {
		return err
	}
	// Goose's own option would make its version table before it takes the lock.
	conn, err := db.Conn(ctx)
	if err != nil {
		return err
	}
	defer conn.Close()
	if err := locker.SessionLock(ctx, conn); err != nil {
		return fmt.Errorf("wait for another gateway's migration: %w", err)
	}
	if err := apply(ctx, db, goose.DialectPostgres, "postgres"); err != nil {
		_ = locker.SessionUnlock(context.WithoutCancel(ctx), conn) // the first error says more
		return err
	}
	return locker.SessionUnlock(ctx, conn)
}

func apply(ctx context.Context, db *sql.DB, dialect goose.Dialect, folder string) error {
	scripts, err := fs.Sub(files, folder)
	if err != nil {
		return err
	}
	provider, err := goose.NewProvider(dialect, db, scripts, goose.WithDisableGlobalRegistry(true))
	if err != nil {
		return err
	}
	stored, known, err := provider.GetVersions(ctx)
	if err != nil {
		return err
	}
	if stored > known {
		return fmt.Errorf("its schema is version %d, from a newer openshell; this one knows up to %d, so upgrade it", stored, known)
	}
	_, err = provider.Up(ctx)
	return err
}

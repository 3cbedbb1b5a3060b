package store

import (
	"context"
	"database/sql"
	"errors"
	"fmt"
	"io/fs"
	"net/url"
	"os"
	"path/filepath"
	"time"

	"modernc.org/sqlite"

	"github.com/openshell/openshell/migrations"
)

func openSQLite(ctx context.Context, path string) (*Store, error) {
	path, err := filepath.Abs(path)
	if err != nil {
		return nil, err
	}
	// SQLite would let everyone read a new file, and gives its journals the file's mode.
	// An existing file is not opened, as closing it would drop this process's locks on it.
	if file, err := os.OpenFile(path, os.O_CREATE|os.O_EXCL, 0o600); err == nil {
		file.Close()
	} else if !errors.Is(err, fs.ErrExist) {
		return nil, errors.Unwrap(err)
	}
	// The journal is beside the file that a link leads to.
	target, err := filepath.EvalSymlinks(path)
	if err != nil {
		return nil, err
	}
	usual, err := sqlite.NewConnector(sqliteSource(path, lockTimeout))
	if err != nil {
		return nil, err
	}
	forChecks, err := sqlite.NewConnector(sqliteSource(path, checkLockTimeout))
	if err != nil {
		return nil, err
	}
	writers := newPool(sql.OpenDB(usual), 1) // writers queue here, because SQLite's own waiting polls
	s := &Store{
		readers:      newPool(sql.OpenDB(usual), poolSize),
		writers:      writers,
		groupCommits: writers,
		checks:       newPool(sql.OpenDB(forChecks), 1),
		folder:       filepath.Dir(target),
	}
	err = migrations.SQLite(ctx, writers.DB)
	if err == nil {
		s.reserve, err = openReserve(ctx, sql.OpenDB(usual), target)
	}
	if err != nil {
		s.Close()
		return nil, classify(err)
	}
	return s, nil
}

func sqliteSource(path string, busyTimeout time.Duration) string {
	options := url.Values{
		"_txlock": {"immediate"},
		"_pragma": {fmt.Sprintf("busy_timeout(%d)", busyTimeout.Milliseconds()), "journal_mode(WAL)", "foreign_keys(1)"},
	}
	source := url.URL{Scheme: "file", Path: path, RawQuery: options.Encode()}
	return source.String()
}

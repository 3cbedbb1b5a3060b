package store

import (
	"cmp"
	"context"
	"database/sql"
	"errors"
	"fmt"
	"io/fs"
	"net/url"
	"os"
	"path/filepath"
	"regexp"
	"strings"
	"time"

	"github.com/jackc/pgx/v5"
	"github.com/jackc/pgx/v5/stdlib"

	"github.com/openshell/openshell/migrations"
)

const (
	poolSize       = 8
	connectTimeout = 10 * time.Second
)

var urlScheme = regexp.MustCompile(`^[A-Za-z][A-Za-z0-9+.-]*://`)

// Open connects to a postgres:// URL or an SQLite file, and migrates it. Its
// errors never hold a password.
func Open(ctx context.Context, database string) (*Store, error) {
	switch scheme := urlScheme.FindString(database); {
	case scheme == "postgres://" || scheme == "postgresql://":
		return openPostgres(ctx, database)
	case scheme != "":
		return nil, fmt.Errorf("%s is not a supported database; give a postgres:// URL or the path of an SQLite file", scheme)
	case database == "" || strings.ContainsRune(database, 0):
		return nil, errors.New("no database; give a postgres:// URL or the path of an SQLite file")
	}
	s, err := openSQLite(ctx, database)
	if err != nil {
		return nil, fmt.Errorf("open database %s: %w", database, err)
	}
	return s, nil
}

func openPostgres(ctx context.Context, address string) (*Store, error) {
	config, err := pgx.ParseConfig(address)
	if missing, ok := errors.AsType[*fs.PathError](err); ok {
		return nil, fmt.Errorf("read a file that the database URL names: %w", missing)
	}
	// A parser's message quotes the URL, and a password with a bare / or @ spills into other parts.
	if err != nil || strings.Contains(config.Database, "@") || (strings.Contains(config.Host, "@") && !filepath.IsAbs(config.Host)) {
		return nil, errors.New("the database URL is not valid; want postgres://USER:PASSWORD@HOST:PORT/DATABASE, with special characters percent-encoded")
	}
	config.ConnectTimeout = cmp.Or(config.ConnectTimeout, connectTimeout)
	s := &Store{readers: pool(config, everySession), writers: pool(config, everySession), impatient: pool(config, everySession+impatientSession), postgres: config}
	if err := migrations.Postgres(ctx, s.writers); err != nil {
		s.Close()
		return nil, fmt.Errorf("open the Postgres database: %w", err)
	}
	return s, nil
}

const (
	// A plan is kept from when its table was small, so it must not read all of it. And a gateway
	// that vanishes in mid-transaction must not hold its locks until TCP gives up.
	everySession     = `SET enable_seqscan = off; SET jit = off; SET idle_in_transaction_session_timeout = '60s';`
	impatientSession = `SET lock_timeout = '500ms'; SET plan_cache_mode = force_generic_plan;`
)

func pool(config *pgx.ConnConfig, settings string) *sql.DB {
	db := stdlib.OpenDB(*config, stdlib.OptionAfterConnect(func(ctx context.Context, conn *pgx.Conn) error {
		_, err := conn.Exec(ctx, settings)
		return err
	}))
	db.SetMaxOpenConns(poolSize)
	db.SetMaxIdleConns(poolSize)
	return db
}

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
	source := url.URL{Scheme: "file", Path: path, RawQuery: url.Values{
		"_txlock": {"immediate"},
		"_pragma": {"busy_timeout(10000)", "journal_mode(WAL)", "foreign_keys(1)"},
	}.Encode()}
	s := &Store{}
	if s.readers, err = sql.Open("sqlite", source.String()); err != nil {
		return nil, err
	}
	if s.writers, err = sql.Open("sqlite", source.String()); err != nil {
		s.readers.Close()
		return nil, err
	}
	s.impatient = s.writers
	s.readers.SetMaxOpenConns(poolSize)
	s.writers.SetMaxOpenConns(1) // writers queue here, because SQLite's own waiting polls
	if err := migrations.SQLite(ctx, s.writers); err != nil {
		s.Close()
		return nil, err
	}
	return s, nil
}

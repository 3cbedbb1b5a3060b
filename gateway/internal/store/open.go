package store

import (
	"context"
	"errors"
	"fmt"
	"regexp"
	"strings"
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

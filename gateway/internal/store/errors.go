package store

import (
	"context"
	"database/sql/driver"
	"errors"
	"fmt"
	"io"
	"net"
	"slices"
	"strings"
	"syscall"

	"github.com/jackc/pgx/v5/pgconn"
	"modernc.org/sqlite"
	sqlite3 "modernc.org/sqlite/lib"
)

var (
	// ErrNotFound means that a look-up of one record found none.
	ErrNotFound = errors.New("not found")
	// ErrConflict means that a transaction lost to others each time it was tried.
	ErrConflict = errors.New("the change kept conflicting with others; try again")
)

// UnavailableError means that the database cannot do its work just now, whatever is asked of it.
// The same call may succeed later.
type UnavailableError struct {
	// Cause is a clause that says what is wrong, such as "the database's disk is full".
	Cause string
	// Err is the driver's error.
	Err error
}

func (e *UnavailableError) Error() string {
	detail := strings.Join(strings.Fields(e.Err.Error()), " ") // pgx gives each host a line
	return fmt.Sprintf("%s: %s", e.Cause, detail)
}

func (e *UnavailableError) Unwrap() error { return e.Err }

// IsUnavailable reports whether err is an [UnavailableError].
func IsUnavailable(err error) bool {
	_, ok := errors.AsType[*UnavailableError](err)
	return ok
}

const (
	causeLockedByProcess = "the database is locked by another process"
	causeLockedBySession = "the database is locked by another session"
	causeDiskFull        = "the database's disk is full"
	causeDiskFails       = "the database cannot use its disk"
	causeReadOnly        = "the database is a standby, or read-only"
	causeOverloaded      = "the database is out of memory or connections"
	causeUnreachable     = "the database cannot be reached"
	causeSilent          = "the database does not answer"
)

// explain is like classify for work under ctx, whose driver sees only that the context has ended, and not why.
func explain(ctx context.Context, err error) error {
	switch cause := context.Cause(ctx); {
	case err == nil || cause == nil:
		return classify(err)
	case IsUnavailable(cause):
		return cause
	}
	return err
}

// classify returns an [UnavailableError] for a failure of the database itself, and any other error as it is.
func classify(err error) error {
	if err == nil || IsUnavailable(err) {
		return err
	}
	cause := causeOf(err)
	if cause == "" {
		return err
	}
	return &UnavailableError{cause, err}
}

func causeOf(err error) string {
	if failure, ok := errors.AsType[*sqlite.Error](err); ok {
		return sqliteCause(failure.Code())
	}
	if failure, ok := errors.AsType[*pgconn.PgError](err); ok && postgresCause(failure.Code) != "" {
		return postgresCause(failure.Code)
	}
	_, isNetwork := errors.AsType[*net.OpError](err)
	switch {
	case errors.Is(err, syscall.ENOSPC), errors.Is(err, syscall.EDQUOT):
		return causeDiskFull
	case errors.Is(err, pgconn.ErrReadOnlyConnection):
		return causeReadOnly
	case pgconn.Timeout(err), errors.Is(err, syscall.ETIMEDOUT):
		return causeSilent
	case isNetwork, isConnectError(err):
		return causeUnreachable
	case errors.Is(err, io.ErrUnexpectedEOF), errors.Is(err, driver.ErrBadConn), errors.Is(err, pgconn.ErrConnClosed):
		return causeUnreachable
	}
	return ""
}

func isConnectError(err error) bool {
	_, ok := errors.AsType[*pgconn.ConnectError](err)
	return ok
}

// The codes are listed at https://sqlite.org/rescode.html.
func sqliteCause(extendedCode int) string {
	const primaryCodeMask = 0xff
	switch extendedCode & primaryCodeMask {
	case sqlite3.SQLITE_BUSY:
		return causeLockedByProcess
	case sqlite3.SQLITE_FULL:
		return causeDiskFull
	case sqlite3.SQLITE_IOERR, sqlite3.SQLITE_CANTOPEN, sqlite3.SQLITE_READONLY:
		return causeDiskFails
	}
	return ""
}

// The codes are listed at https://www.postgresql.org/docs/current/errcodes-appendix.html.
const (
	pgUniqueViolation      = "23505"
	pgReadOnlyTransaction  = "25006"
	pgIdleInTransaction    = "25P03"
	pgSerializationFailure = "40001"
	pgDeadlock             = "40P01"
	pgDiskFull             = "53100"
	pgLockNotAvailable     = "55P03"

	pgConnectionClass   = "08"
	pgResourcesClass    = "53"
	pgInterventionClass = "57"
	pgSystemClass       = "58"
)

func postgresCause(code string) string {
	switch code {
	case pgLockNotAvailable:
		return causeLockedBySession
	case pgDiskFull:
		return causeDiskFull
	case pgReadOnlyTransaction:
		return causeReadOnly
	case pgIdleInTransaction:
		return causeUnreachable
	}
	switch code[:min(len(code), 2)] {
	case pgResourcesClass:
		return causeOverloaded
	case pgSystemClass:
		return causeDiskFails
	case pgConnectionClass, pgInterventionClass:
		return causeUnreachable
	}
	return ""
}

func hasPostgresCode(err error, codes ...string) bool {
	failure, ok := errors.AsType[*pgconn.PgError](err)
	return ok && slices.Contains(codes, failure.Code)
}

// isConflict reports whether a transaction lost to another, and may win if it runs again.
func isConflict(err error) bool {
	if failure, ok := errors.AsType[*sqlite.Error](err); ok {
		code := failure.Code()
		return code == sqlite3.SQLITE_CONSTRAINT_UNIQUE || code == sqlite3.SQLITE_CONSTRAINT_PRIMARYKEY
	}
	return hasPostgresCode(err, pgUniqueViolation, pgSerializationFailure, pgDeadlock)
}

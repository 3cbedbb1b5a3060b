package review

import (
	"errors"
	"fmt"
)

// Code says what is wrong with a request.
type Code int

// The codes.
const (
	// Invalid is a request that is malformed, or past a limit.
	Invalid Code = iota
	// NotFound is a request about something that does not exist.
	NotFound
	// WrongState is a request that the sandbox's present state does not allow.
	WrongState
	// Conflict is a request that was made for an earlier version of the sandbox.
	Conflict
	// Unconfirmed is a request that the database may or may not have stored.
	Unconfirmed
)

// Error is a failure whose message is meant for the caller.
type Error struct {
	Code    Code
	Message string
	// StaleID is set if the reviewer must look at that proposal again.
	StaleID string
}

func (e *Error) Error() string { return e.Message }

func errorf(code Code, format string, args ...any) error {
	return &Error{Code: code, Message: fmt.Sprintf(format, args...)}
}

func invalid(format string, args ...any) error { return errorf(Invalid, format, args...) }

// staleError says that a proposal has changed since it was reviewed. The format takes its short id.
func staleError(format, id string) error {
	return &Error{Code: WrongState, Message: fmt.Sprintf(format, shortID(id)) + "; look at it again", StaleID: id}
}

func hasCode(err error, code Code) bool {
	failure, ok := errors.AsType[*Error](err)
	return ok && failure.Code == code
}

// A badProposal is why one item of a batch is not stored. The rest of the batch goes on.
type badProposal string

func (b badProposal) Error() string { return string(b) }

func badProposalf(format string, args ...any) error { return badProposal(fmt.Sprintf(format, args...)) }

func isBadProposal(err error) bool {
	_, ok := errors.AsType[badProposal](err)
	return ok
}

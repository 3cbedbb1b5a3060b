package store

import (
	"database/sql"
	"errors"
	"slices"
	"sync"
)

// errOwnLock means that a wait has timed out behind this store's own transaction.
var errOwnLock = errors.New("the sandbox is being changed")

// rowLocks knows which sandboxes this store's transactions have locked in Postgres. A wait for one of
// those is a wait for work that goes on, such as the approval of thousands of proposals, so it is renewed.
type rowLocks struct {
	mu   sync.Mutex
	held map[*sql.Tx][]Selector
}

func (r *rowLocks) add(holder *sql.Tx, s Sandbox) {
	r.mu.Lock()
	defer r.mu.Unlock()
	if r.held == nil {
		r.held = map[*sql.Tx][]Selector{}
	}
	r.held[holder] = append(r.held[holder], ByID(s.ID), ByName(s.Name), ByProjectKey(s.ProjectKey))
}

func (r *rowLocks) release(holder *sql.Tx) {
	r.mu.Lock()
	defer r.mu.Unlock()
	delete(r.held, holder)
}

// mark returns errOwnLock for the timeout of a wait for a sandbox that this store has locked.
func (r *rowLocks) mark(which Selector, err error) error {
	if !hasPostgresCode(err, pgLockNotAvailable) {
		return err
	}
	r.mu.Lock()
	defer r.mu.Unlock()
	for _, selectors := range r.held {
		if slices.Contains(selectors, which) {
			return errOwnLock
		}
	}
	return err
}

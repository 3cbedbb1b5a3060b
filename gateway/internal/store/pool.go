package store

import (
	"context"
	"database/sql"
	"errors"
	"sync/atomic"
	"time"
)

// After this long in the queue, a transaction does not go on to meet a failure that another has just met.
const longQueueWait = 2 * time.Second

// A pool is connections, and the queue of the transactions that wait for one.
//
// The queue has no time limit, because the transactions ahead may be long and honest. But when one of
// them finds the database unavailable, those that have waited long fail with it. Otherwise each would
// wait for the same lock in turn, and the last would wait for the sum.
type pool struct {
	*sql.DB
	slots       chan struct{}
	statements  statementCache
	lastFailure atomic.Pointer[failure]
}

type failure struct {
	err error
	at  time.Time
}

func newPool(db *sql.DB, size int) *pool {
	db.SetMaxOpenConns(size)
	db.SetMaxIdleConns(size)
	return &pool{DB: db, slots: make(chan struct{}, size)}
}

// withSlot calls use once a connection is free.
func (p *pool) withSlot(ctx context.Context, use func() error) error {
	queued := time.Now()
	select {
	case p.slots <- struct{}{}:
		defer func() { <-p.slots }()
	case <-ctx.Done():
		return context.Cause(ctx)
	}
	if err := p.failureAfter(queued.Add(longQueueWait)); err != nil {
		return err
	}
	err := use()
	if IsUnavailable(err) && !errors.Is(err, errReserved) { // which would not hold back a more urgent change
		p.lastFailure.Store(&failure{err, time.Now()})
	}
	return err
}

// begin starts a transaction. If its connection turns out to be closed, as after a restart
// of Postgres, the other idle ones probably are too, and it tries once more on a new one.
func (p *pool) begin(ctx context.Context, options *sql.TxOptions) (*sql.Tx, error) {
	tx, err := p.BeginTx(ctx, options)
	if causeOf(err) != causeUnreachable || isConnectError(err) {
		return tx, err
	}
	p.closeIdle()
	return p.BeginTx(ctx, options)
}

// failureAfter returns the last UnavailableError if it came after a time, or else nil.
func (p *pool) failureAfter(moment time.Time) error {
	last := p.lastFailure.Load()
	if last == nil || !last.at.After(moment) {
		return nil
	}
	return last.err
}

// closeIdle closes the connections that are not in use.
func (p *pool) closeIdle() {
	p.SetMaxIdleConns(0)
	p.SetMaxIdleConns(cap(p.slots))
}

package review

import (
	"context"
	"errors"
	"runtime/debug"
	"slices"
	"sync"
	"time"

	"google.golang.org/grpc/codes"
	"google.golang.org/grpc/status"

	"github.com/openshell/openshell/gateway/internal/store"
	"github.com/openshell/openshell/gateway/internal/watch"
)

const (
	// Few enough that an approval never waits long for a sandbox in the group.
	groupProposals = 40
	groupTimeout   = 30 * time.Second
)

// A queue gathers the batches that arrive during one transaction into the next. A fleet's
// batches are small, and alone each would cost more in round trips and its commit than in rows.
type queue struct {
	mu      sync.Mutex
	waiting []ticket
	busy    bool
}

type ticket struct {
	*delivery
	// result gets the error of the ticket's group, or nil.
	result chan error
}

var errGroupPanicked = errors.New("a group of batches has panicked")

func (d *Desk) deliver(ctx context.Context, sent *delivery) error {
	if len(sent.proposals) < groupProposals {
		err := d.deliverInGroup(sent)
		if err == nil || store.IsUnavailable(err) {
			return err
		}
		// Only a numbered batch may be tried again: a commit can go through although its answer is lost.
		if sent.mayBeStored && (sent.GetSenderId() == "" || sent.GetBatchNumber() == 0) {
			return status.Error(codes.Unavailable, "the database did not say whether it has stored the batch")
		}
	}
	return d.takeAll(ctx, []*delivery{sent}, d.store.Update)
}

func (d *Desk) deliverInGroup(sent *delivery) error {
	q, t := &d.queue, ticket{sent, make(chan error, 1)}
	q.mu.Lock()
	q.waiting = append(q.waiting, t)
	if !q.busy {
		q.busy = true
		go d.drain(q)
	}
	q.mu.Unlock()
	return <-t.result
}

func (d *Desk) drain(q *queue) {
	for tickets := q.next(); len(tickets) > 0; tickets = q.next() {
		err := d.takeGroup(tickets)
		if store.IsUnavailable(err) { // or each later group would wait for the database in turn
			tickets = append(tickets, q.takeWaiting()...)
		}
		for _, t := range tickets {
			t.result <- err
		}
	}
}

// takeGroup stores a group of batches. It logs a panic and fails the group, whose batches are then tried one by one.
func (d *Desk) takeGroup(tickets []ticket) (err error) {
	defer func() {
		if cause := recover(); cause != nil {
			d.logger.Error("group commit panicked", "batches", len(tickets), "panic", cause, "stack", string(debug.Stack()))
			err = errGroupPanicked
		}
	}()
	ctx, cancel := context.WithTimeout(context.Background(), groupTimeout)
	defer cancel()
	group := make([]*delivery, len(tickets))
	for i, t := range tickets {
		group[i] = t.delivery
	}
	return d.takeAll(ctx, group, d.store.UpdateSoon)
}

func (q *queue) takeWaiting() []ticket {
	q.mu.Lock()
	defer q.mu.Unlock()
	tickets := q.waiting
	q.waiting = nil
	return tickets
}

func (q *queue) next() []ticket {
	q.mu.Lock()
	defer q.mu.Unlock()
	n := 0
	for size := 0; n < len(q.waiting) && size < groupProposals; n++ {
		size += max(len(q.waiting[n].proposals), 1)
	}
	tickets := slices.Clone(q.waiting[:n])
	q.waiting, q.busy = slices.Delete(q.waiting, 0, n), n > 0
	return tickets
}

// takeAll stores some batches in one transaction.
func (d *Desk) takeAll(ctx context.Context, group []*delivery, transact func(context.Context, func(store.Tx) error) error) error {
	var open map[string]*submission // by the sandbox's name
	err := transact(ctx, func(tx store.Tx) (err error) {
		nowMs := time.Now().UnixMilli()
		locked, intake, err := lockFor(tx, group)
		if err != nil {
			return err
		}
		open = map[string]*submission{}
		for _, sandbox := range locked {
			open[sandbox.Name] = &submission{&change{Desk: d, ctx: ctx, tx: tx, sandbox: sandbox, nowMs: nowMs}, intake, -1}
		}
		for _, sent := range group {
			if sent.response, sent.err = nil, nil; open[sent.GetName()] == nil {
				sent.err = status.Error(codes.NotFound, "there is no sandbox named "+quote(sent.GetName()))
			} else if err := open[sent.GetName()].take(sent); err != nil {
				return err
			}
		}
		for _, before := range locked {
			if now := open[before.Name].sandbox; now != before && err == nil {
				err = tx.SaveSandbox(now)
			}
		}
		if err == nil {
			err = intake.Flush(nowMs)
		}
		for _, sent := range group {
			sent.mayBeStored = err == nil
		}
		return err
	})
	for _, s := range open {
		d.hub.Notify(s.sandbox.ID, s.topics&watch.Records)
	}
	return err
}

func lockFor(tx store.Tx, group []*delivery) ([]store.Sandbox, *store.Intake, error) {
	var names []string
	for _, sent := range group {
		names = append(names, sent.GetName())
	}
	slices.Sort(names)
	locked, err := tx.LockSandboxes(slices.Compact(names))
	if err != nil {
		return nil, nil, err
	}
	ids := map[string]string{}
	for _, sandbox := range locked {
		ids[sandbox.Name] = sandbox.ID
	}
	var accesses []store.Access
	var senders []store.Sender
	for _, sent := range group {
		senders = append(senders, store.Sender{SandboxID: ids[sent.GetName()], ID: sent.GetSenderId()})
		for _, p := range sent.proposals {
			if p != nil {
				accesses = append(accesses, store.Access{SandboxID: ids[sent.GetName()], Key: p.Key})
			}
		}
	}
	intake, err := tx.Intake(accesses, senders)
	return locked, intake, err
}

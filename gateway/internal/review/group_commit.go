package review

import (
	"context"
	"errors"
	"runtime/debug"
	"slices"
	"sync"
	"time"

	"github.com/openshell/openshell/gateway/internal/store"
	"github.com/openshell/openshell/gateway/internal/watch"
)

const (
	// maxGroupCandidates limits a group's size, so that an approval never waits long for a sandbox that it has locked.
	maxGroupCandidates = 40
	groupTimeout       = 30 * time.Second
)

// A queue gathers the batches that arrive during one transaction into the next. A fleet's
// batches are small, and alone each would cost more in round trips and its commit than in rows.
type queue struct {
	mu      sync.Mutex
	waiting []queuedJob
	busy    bool
}

type queuedJob struct {
	*batchJob
	// result gets the error of the batch's group, or nil.
	result chan error
}

var errGroupPanicked = errors.New("a group of batches has panicked")

// storeBatch stores a batch: a small one in a group commit, and alone if it is large or its group has failed.
func (s *Service) storeBatch(ctx context.Context, job *batchJob) error {
	if len(job.candidates) < maxGroupCandidates {
		err := s.storeInGroup(job)
		if err == nil || store.IsUnavailable(err) {
			return err
		}
		// Only a numbered batch may be tried again: a commit can go through although its answer is lost.
		if job.mayBeStored && (job.GetSenderId() == "" || job.GetBatchNumber() == 0) {
			return errorf(Unconfirmed, "the database did not say whether it has stored the batch")
		}
	}
	return s.storeBatches(ctx, []*batchJob{job}, s.store.Update)
}

func (s *Service) storeInGroup(job *batchJob) error {
	q, queued := &s.queue, queuedJob{job, make(chan error, 1)}
	q.mu.Lock()
	q.waiting = append(q.waiting, queued)
	if !q.busy {
		q.busy = true
		go s.drain(q)
	}
	q.mu.Unlock()
	return <-queued.result
}

// drain commits one group after another, until the queue is empty.
func (s *Service) drain(q *queue) {
	for jobs := q.next(); len(jobs) > 0; jobs = q.next() {
		err := s.commitGroup(jobs)
		if store.IsUnavailable(err) { // or each later group would wait for the database in turn
			jobs = append(jobs, q.takeWaiting()...)
		}
		for _, queued := range jobs {
			queued.result <- err
		}
	}
}

// commitGroup stores a group of batches in one transaction.
// It logs a panic and fails the group, whose batches are then tried one by one.
func (s *Service) commitGroup(jobs []queuedJob) (err error) {
	defer func() {
		if cause := recover(); cause != nil {
			s.logger.Error("group commit panicked", "batches", len(jobs), "panic", cause, "stack", string(debug.Stack()))
			err = errGroupPanicked
		}
	}()
	ctx, cancel := context.WithTimeout(context.Background(), groupTimeout)
	defer cancel()
	group := make([]*batchJob, len(jobs))
	for i, queued := range jobs {
		group[i] = queued.batchJob
	}
	return s.storeBatches(ctx, group, s.store.TryUpdate)
}

func (q *queue) takeWaiting() []queuedJob {
	q.mu.Lock()
	defer q.mu.Unlock()
	jobs := q.waiting
	q.waiting = nil
	return jobs
}

// next takes the next group off the queue. If there is none, the queue is idle again.
func (q *queue) next() []queuedJob {
	q.mu.Lock()
	defer q.mu.Unlock()
	n := 0
	for size := 0; n < len(q.waiting) && size < maxGroupCandidates; n++ {
		size += max(len(q.waiting[n].candidates), 1)
	}
	jobs := slices.Clone(q.waiting[:n])
	q.waiting, q.busy = slices.Delete(q.waiting, 0, n), n > 0
	return jobs
}

// A transactor runs a function in a transaction that writes.
type transactor func(context.Context, func(store.Tx) error) error

// storeBatches stores some batches in one transaction.
func (s *Service) storeBatches(ctx context.Context, group []*batchJob, transact transactor) error {
	var byName map[string]*submission
	err := transact(store.WithPriority(ctx, store.Deferrable), func(tx store.Tx) error {
		for _, job := range group {
			job.response, job.err = nil, nil // the transaction may be tried again
		}
		locked, writer, err := lockFor(tx, group)
		if err != nil {
			return err
		}
		byName = map[string]*submission{}
		for _, sandbox := range locked {
			byName[sandbox.Name] = &submission{change: s.newChange(ctx, tx, sandbox, ""), writer: writer, pending: -1}
		}
		for _, job := range group {
			target := byName[job.GetName()]
			if target == nil {
				job.err = errorf(NotFound, "there is no sandbox named %s", quote(job.GetName()))
				continue
			}
			if err := target.take(job); err != nil {
				return err
			}
		}
		for _, before := range locked {
			after := byName[before.Name].sandbox
			if after == before {
				continue
			}
			if err := tx.SaveSandbox(after); err != nil {
				return err
			}
		}
		if err := writer.Flush(time.Now().UnixMilli()); err != nil {
			return err
		}
		for _, job := range group {
			job.mayBeStored = true
		}
		return nil
	})
	for _, target := range byName {
		s.hub.Notify(target.sandbox.ID, target.topics&watch.Records)
	}
	return err
}

// lockFor locks the sandboxes of a group, and reads ahead the rows that its batches will need.
func lockFor(tx store.Tx, group []*batchJob) ([]store.Sandbox, *store.BatchWriter, error) {
	var names []string
	for _, job := range group {
		names = append(names, job.GetName())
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
	for _, job := range group {
		senders = append(senders, store.Sender{SandboxID: ids[job.GetName()], ID: job.GetSenderId()})
		for _, p := range job.candidates {
			if p != nil {
				accesses = append(accesses, store.Access{SandboxID: ids[job.GetName()], Key: p.Key})
			}
		}
	}
	writer, err := tx.NewBatchWriter(accesses, senders)
	return locked, writer, err
}

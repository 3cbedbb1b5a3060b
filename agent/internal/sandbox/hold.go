package sandbox

import (
	"cmp"
	"context"
	"slices"
	"time"

	"github.com/openshell/openshell/agent/internal/advisor"
	"github.com/openshell/openshell/internal/runmode"
	controlv1 "github.com/openshell/openshell/proto/openshell/control/v1"
)

const (
	presenceInterval = 100 * time.Millisecond
	// How long a notice waits for the id of the chunk that would answer it.
	chunkPatience = time.Second
)

// A hold is the connections that wait for one chunk. It is guarded by Sandbox.mu.
type hold struct {
	waiters uint32
	stage   advisor.Stage
	chunkID string
}

// A waiter is one connection's part in a hold.
type waiter struct {
	caller   *Caller
	deadline time.Time

	joined    *Refusal
	since     time.Time
	announced bool
}

// forChange waits until a revision is replaced. It returns false if the connection is not to be held, or no longer.
func (w *waiter) forChange(ctx context.Context, r *Refusal, revision *Revision) bool {
	if w.joined != nil && w.joined.Stage == r.Stage {
		r.counted = true
	}
	if !r.Proposed || r.Outcome != runmode.Denied || !time.Now().Before(w.deadline) || (!r.counted && !w.join(r)) {
		return false
	}
	w.caller.Held()
	timeUp, presence := time.After(time.Until(w.deadline)), time.Tick(presenceInterval)
	for {
		select {
		case <-revision.replaced:
			return true
		case <-presence:
			if w.caller.Gone() {
				return false
			}
			w.announce()
		case <-timeUp:
			return false
		case <-ctx.Done():
			return false
		}
	}
}

func (w *waiter) join(r *Refusal) bool {
	w.leave()
	run, s := w.caller.Run, w.caller.Run.Sandbox
	s.mu.Lock()
	h := s.holds[r.Key]
	if h == nil {
		h = &hold{}
		s.holds[r.Key] = h
	}
	if h.stage != r.Stage && (h.stage.NeedsReasons() || r.Stage.NeedsReasons()) { // a follow-up is the answer now
		h.chunkID = ""
	}
	h.waiters, h.stage = h.waiters+1, r.Stage
	s.mu.Unlock()
	w.joined, w.since, w.announced = r, time.Now(), false
	run.propose(r)
	s.urge()
	return r.Proposed
}

func (w *waiter) leave() {
	if w.joined == nil {
		return
	}
	s := w.caller.Run.Sandbox
	s.mu.Lock()
	defer s.mu.Unlock()
	if s.holds[w.joined.Key].waiters--; s.holds[w.joined.Key].waiters == 0 {
		delete(s.holds, w.joined.Key)
	}
	w.joined = nil
	s.urge()
}

func (w *waiter) announce() {
	s, held := w.caller.Run.Sandbox, *w.joined
	s.mu.Lock()
	held.chunkID = s.holds[held.Key].chunkID
	s.mu.Unlock()
	if !w.announced && (held.chunkID != "" || time.Since(w.since) > chunkPatience) {
		w.announced, held.Outcome = true, runmode.Held
		w.caller.Run.record(&held)
	}
}

// Placed says which chunk took the denials of a key.
func (s *Sandbox) Placed(key advisor.Key, chunkID string) {
	s.mu.Lock()
	defer s.mu.Unlock()
	if h := s.holds[key]; h != nil {
		h.chunkID = chunkID
	}
}

// Holds returns the chunks that connections wait for, in a fixed order.
func (s *Sandbox) Holds() (holds []*controlv1.Hold) {
	s.mu.Lock()
	defer s.mu.Unlock()
	for _, h := range s.holds {
		if h.chunkID != "" {
			holds = append(holds, &controlv1.Hold{ChunkId: h.chunkID, Connections: h.waiters})
		}
	}
	slices.SortFunc(holds, func(a, b *controlv1.Hold) int { return cmp.Compare(a.GetChunkId(), b.GetChunkId()) })
	return holds
}

package report

import (
	"cmp"
	"slices"
	"time"

	"github.com/openshell/openshell/internal/access"
	controlv1 "github.com/openshell/openshell/proto/openshell/control/v1"
)

// A hold is the attempts that wait for one proposal. It is guarded by Sandbox.mu.
type hold struct {
	waiting    uint32
	stage      access.Stage
	proposalID string
	// named is closed once proposalID is set.
	named chan struct{}
}

// Hold proposes a rule for an attempt that waits for a reviewer, until release is called.
// It returns nil if there is no room for the proposal.
func (r *Run) Hold(d access.Denial) (release func()) {
	s, key := r.sandbox, d.Key()
	named := s.addHold(key, d.Stage)
	if !r.propose(d) {
		s.removeHold(key)
		return nil
	}
	s.flushSoon()
	released := make(chan struct{})
	go r.announceHold(d, named, released)
	return func() {
		close(released)
		s.removeHold(key)
		s.flushSoon()
	}
}

// announceHold tells the run's caller of a hold, if possible with the id of the proposal that would end it.
func (r *Run) announceHold(d access.Denial, named, released <-chan struct{}) {
	const idTimeout = time.Second
	select {
	case <-named:
	case <-time.After(idTimeout):
	case <-released:
		return
	}
	var proposalID string
	r.sandbox.mu.Lock()
	if h := r.sandbox.holds[d.Key()]; h != nil {
		proposalID = h.proposalID
	}
	r.sandbox.mu.Unlock()
	d.Outcome = access.Held
	r.log(d.Outcome, d.Subject, d.Access, "reason", d.Reason)
	r.summary.add(d, proposalID)
}

func (s *Sandbox) addHold(key access.Key, stage access.Stage) (named <-chan struct{}) {
	s.mu.Lock()
	defer s.mu.Unlock()
	h := s.holds[key]
	if h == nil {
		h = &hold{named: make(chan struct{})}
		s.holds[key] = h
	}
	// At another depth, a follow-up of the proposal is the answer.
	if h.proposalID != "" && h.stage.Depth() != stage.Depth() {
		h.proposalID, h.named = "", make(chan struct{})
	}
	h.waiting++
	h.stage = stage
	return h.named
}

func (s *Sandbox) removeHold(key access.Key) {
	s.mu.Lock()
	defer s.mu.Unlock()
	s.holds[key].waiting--
	if s.holds[key].waiting == 0 {
		delete(s.holds, key)
	}
}

func (s *Sandbox) nameHold(key access.Key, proposalID string) {
	s.mu.Lock()
	defer s.mu.Unlock()
	h := s.holds[key]
	if h == nil {
		return
	}
	if h.proposalID == "" {
		close(h.named)
	}
	h.proposalID = proposalID
}

// Holds returns the proposals that attempts wait for, in a fixed order.
func (s *Sandbox) Holds() []*controlv1.Hold {
	s.mu.Lock()
	defer s.mu.Unlock()
	var holds []*controlv1.Hold
	for _, h := range s.holds {
		if h.proposalID != "" {
			holds = append(holds, &controlv1.Hold{ChunkId: h.proposalID, Connections: h.waiting})
		}
	}
	slices.SortFunc(holds, func(a, b *controlv1.Hold) int { return cmp.Compare(a.GetChunkId(), b.GetChunkId()) })
	return holds
}

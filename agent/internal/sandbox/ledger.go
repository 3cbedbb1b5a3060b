package sandbox

import (
	"cmp"
	"context"
	"crypto/sha256"
	"fmt"
	"maps"
	"slices"
	"sync"

	"google.golang.org/protobuf/proto"

	"github.com/openshell/openshell/agent/internal/advisor"
	"github.com/openshell/openshell/internal/runmode"
	agentv1 "github.com/openshell/openshell/proto/openshell/agent/v1"
)

// What one run may have the agent remember.
const (
	maxEntries = 1000 // for each outcome, so that quiet ones crowd out no others
	maxKinds   = 20_000
)

type digest [16]byte

func digestOf(text string) digest {
	sum := sha256.Sum256([]byte(text))
	return digest(sum[:])
}

// A ledger is what a run's caller is told. It is safe for concurrent use.
type ledger struct {
	mu sync.Mutex
	LedgerState
	// revision grows with each change.
	revision uint64
	changed  chan struct{}
	finished bool
}

// LedgerState is the part of a run's record that its summary is made from.
type LedgerState struct {
	Summary *agentv1.RunSummary
	// Kinds holds each kind of attempt, with its place in Summary.Attempts or -1.
	Kinds map[digest]int
	// Keys has the digest of each attempt's key, and Chunks the chunk that each key went to.
	Keys    []digest
	Chunks  map[digest]string
	Entries map[string]int // by outcome
}

func (l *ledger) restore(state LedgerState) {
	l.LedgerState = LedgerState{cmp.Or(state.Summary, &agentv1.RunSummary{}), map[digest]int{}, state.Keys, map[digest]string{}, map[string]int{}}
	maps.Copy(l.Kinds, state.Kinds)
	maps.Copy(l.Chunks, state.Chunks)
	maps.Copy(l.Entries, state.Entries)
	l.changed = make(chan struct{})
}

func (l *ledger) snapshot() (LedgerState, uint64) {
	l.mu.Lock()
	defer l.mu.Unlock()
	return LedgerState{proto.CloneOf(l.Summary), maps.Clone(l.Kinds), slices.Clone(l.Keys), maps.Clone(l.Chunks), maps.Clone(l.Entries)}, l.revision
}

func (l *ledger) update(change func(*agentv1.RunSummary)) {
	l.mu.Lock()
	defer l.mu.Unlock()
	l.revision++
	change(l.Summary)
}

// add counts a refusal, and reports whether it is the first of its kind.
func (l *ledger) add(r *Refusal) (isNew bool) {
	kind, count := digestOf(r.kind()), uint64(r.Count)
	l.update(func(s *agentv1.RunSummary) {
		if r.stops() {
			s.Denials += count
		}
		if r.Outcome == runmode.Denied {
			s.Unexpected += count
		}
		at, known := l.Kinds[kind]
		if isNew = !known && len(l.Kinds) < maxKinds; isNew {
			l.Kinds[kind] = -1
		}
		switch {
		case known && at >= 0:
			s.Attempts[at].Count += count
		case isNew && l.Entries[r.Outcome] < maxEntries:
			l.Kinds[kind], l.Entries[r.Outcome] = len(s.Attempts), l.Entries[r.Outcome]+1
			s.Attempts, l.Keys = append(s.Attempts, r.message()), append(l.Keys, digestOf(fmt.Sprint(r.Key)))
			l.announce()
		case r.Outcome == runmode.Denied:
			s.NoticesShed += count
		}
	})
	return isNew
}

func (l *ledger) addUnknown(count uint64) {
	l.update(func(s *agentv1.RunSummary) {
		s.Denials, s.Unexpected, s.NoticesShed = s.Denials+count, s.Unexpected+count, s.NoticesShed+count
	})
}

func (l *ledger) announce() {
	close(l.changed)
	l.changed = make(chan struct{})
}

// Proposed notes which chunk took the run's hits on a key.
func (run *Run) Proposed(key advisor.Key, chunkID string) {
	if !run.mode.Expects(key.Host, key.Port) {
		run.ledger.update(func(*agentv1.RunSummary) { run.ledger.Chunks[digestOf(fmt.Sprint(key))] = chunkID })
	}
}

// Asked notes a chunk that the run's program has written itself.
func (run *Run) Asked(chunkID string) {
	run.ledger.update(func(*agentv1.RunSummary) {
		if len(run.ledger.Chunks) < maxKinds {
			run.ledger.Chunks[digestOf(chunkID)] = chunkID
		}
	})
}

// NotProposed notes why not all of the run's proposals are stored.
func (run *Run) NotProposed(why string) {
	run.ledger.update(func(s *agentv1.RunSummary) { s.SubmitError = why })
}

// OverLimit counts something that was refused for a limit, not by the policy.
func (run *Run) OverLimit(kind string) {
	run.Sandbox.shed(kind, 1)
	run.ledger.update(func(s *agentv1.RunSummary) { s.OverLimit++ })
}

// Chunks returns the ids that Proposed was given.
func (run *Run) Chunks() []string {
	run.ledger.mu.Lock()
	defer run.ledger.mu.Unlock()
	return slices.Collect(maps.Values(run.ledger.Chunks))
}

// Finish ends Watch, with how many of the run's chunks are pending, and how many have run out.
func (run *Run) Finish(pending, expired uint32) {
	l, throttled := &run.ledger, run.Sandbox.registry.Hooks.Throttled(run.Cgroup)
	l.update(func(s *agentv1.RunSummary) {
		s.Proposals, s.Expired, s.OverLimit = pending, expired, s.OverLimit+throttled
		for i, attempt := range s.Attempts {
			if attempt.GetProposed() {
				attempt.ChunkId = cmp.Or(attempt.GetChunkId(), l.Chunks[l.Keys[i]])
			}
		}
		l.finished = true
		l.announce()
	})
}

// Watch sends the first attempt of each kind, and then the summary.
func (run *Run) Watch(ctx context.Context, send func(*agentv1.WatchRunResponse) error) error {
	for l, sent := &run.ledger, 0; ; {
		var events []*agentv1.WatchRunResponse
		l.mu.Lock()
		for _, attempt := range l.Summary.GetAttempts()[sent:] {
			events = append(events, &agentv1.WatchRunResponse{Event: &agentv1.WatchRunResponse_Denial{Denial: proto.CloneOf(attempt)}})
		}
		finished, changed := l.finished, l.changed
		if sent += len(events); finished {
			events = append(events, &agentv1.WatchRunResponse{Event: &agentv1.WatchRunResponse_Summary{Summary: proto.CloneOf(l.Summary)}})
		}
		l.mu.Unlock()
		for _, event := range events {
			if err := send(event); err != nil {
				return err
			}
		}
		if finished {
			return nil
		}
		select {
		case <-changed:
		case <-ctx.Done():
			return ctx.Err()
		}
	}
}

package report

import (
	"cmp"
	"context"
	"crypto/sha256"
	"encoding/binary"
	"fmt"
	"slices"
	"sync"

	"google.golang.org/protobuf/proto"

	"github.com/openshell/openshell/agent/internal/state"
	"github.com/openshell/openshell/internal/access"
	agentv1 "github.com/openshell/openshell/proto/openshell/agent/v1"
)

// What one run may have the agent remember.
const (
	maxListed = 1000 // for each outcome, so that quiet ones crowd out no others
	maxKinds  = 20_000
)

// A summary is what a run's caller is told: the first attempt of each kind as it happens, and the counts at the end.
type summary struct {
	mu    sync.Mutex
	saved *state.Summary
	// listed counts the attempts in saved by their outcome.
	listed map[access.Outcome]int
	// changes grows with each change.
	changes uint64
	// grew is closed, and replaced, when there is more to tell.
	grew     chan struct{}
	finished bool
}

func newSummary(saved *state.Summary) *summary {
	s := &summary{listed: map[access.Outcome]int{}, grew: make(chan struct{})}
	s.saved = &state.Summary{Counts: &agentv1.RunSummary{}, Kinds: map[uint64]int32{}, Proposals: map[uint64]string{}}
	proto.Merge(s.saved, cmp.Or(saved, &state.Summary{}))
	for _, attempt := range s.saved.GetCounts().GetAttempts() {
		s.listed[attempt.GetOutcome()]++
	}
	return s
}

func digestOf[T string | access.Key](value T) uint64 {
	sum := sha256.Sum256(fmt.Append(nil, value))
	return binary.BigEndian.Uint64(sum[:])
}

// kindOf tells apart the denials that each get a notice.
func kindOf(d access.Denial) uint64 {
	if d.Outcome == access.Hidden {
		return hiddenKind(digestOf(d.Key()))
	}
	requests := slices.Clone(d.Requests)
	for i, request := range requests {
		if general, ok := request.General(); ok {
			requests[i] = general
		}
	}
	return digestOf(fmt.Sprint(d.Key(), d.Outcome, d.Reason, d.Addresses, requests))
}

// hiddenKind returns the one kind that all attempts to open a hidden file have, from the digest of its key.
func hiddenKind(key uint64) uint64 { return digestOf(fmt.Sprint(key, access.Hidden)) }

func (s *summary) update(change func(*agentv1.RunSummary)) {
	s.mu.Lock()
	defer s.mu.Unlock()
	s.changes++
	change(s.saved.Counts)
}

// add counts a denial, and reports whether it is the first of its kind. proposalID may be empty.
func (s *summary) add(d access.Denial, proposalID string) (isNew bool) {
	kind, count := kindOf(d), uint64(d.Count)
	s.update(func(counts *agentv1.RunSummary) {
		if d.Blocks() {
			counts.Denials += count
		}
		if d.Outcome == access.Denied {
			counts.Unexpected += count
		}
		at, isKnown := s.saved.Kinds[kind]
		isNew = !isKnown && len(s.saved.Kinds) < maxKinds
		if isNew {
			s.saved.Kinds[kind] = -1
		}
		switch {
		case isKnown && at >= 0:
			counts.Attempts[at].Count += count
		case isNew && s.listed[d.Outcome] < maxListed:
			message := messageOf(d)
			message.ChunkId = proposalID
			s.saved.Kinds[kind] = int32(len(counts.Attempts))
			s.saved.Keys = append(s.saved.Keys, digestOf(d.Key()))
			counts.Attempts = append(counts.Attempts, message)
			s.listed[d.Outcome]++
			s.wakeWatchers()
		case d.Outcome == access.Denied:
			counts.NoticesShed += count
		}
	})
	return isNew
}

func (s *summary) wakeWatchers() {
	close(s.grew)
	s.grew = make(chan struct{})
}

func (s *summary) addProposal(key uint64, proposalID string) {
	s.update(func(*agentv1.RunSummary) {
		if len(s.saved.Proposals) < maxKinds {
			s.saved.Proposals[key] = proposalID
		}
	})
}

// Asked notes a proposal that the run's program has written itself.
func (r *Run) Asked(proposalID string) { r.summary.addProposal(digestOf(proposalID), proposalID) }

// NotProposed notes why not all of the run's proposals are stored.
func (r *Run) NotProposed(why string) {
	r.summary.update(func(counts *agentv1.RunSummary) { counts.SubmitError = why })
}

// Proposals returns the ids of the run's proposals, but for those of hidden files, which are quiet.
func (r *Run) Proposals() []string {
	r.summary.mu.Lock()
	defer r.summary.mu.Unlock()
	var ids []string
	for key, id := range r.summary.saved.Proposals {
		if _, isHidden := r.summary.saved.Kinds[hiddenKind(key)]; !isHidden {
			ids = append(ids, id)
		}
	}
	return ids
}

// Saved returns a copy of the summary for the next agent, and a number that differs once that has changed.
func (r *Run) Saved() (_ *state.Summary, changes uint64) {
	r.summary.mu.Lock()
	defer r.summary.mu.Unlock()
	return proto.CloneOf(r.summary.saved), r.summary.changes
}

// Ending is what is known of a run only at its end.
type Ending struct {
	// Pending and Expired count its proposals that wait for review, and those whose approval has run out.
	Pending, Expired uint32
	// Throttled counts its connections and queries that came too fast.
	Throttled uint64
}

// Finish ends Watch.
func (r *Run) Finish(ending Ending) {
	s := r.summary
	s.update(func(counts *agentv1.RunSummary) {
		counts.Proposals, counts.Expired = ending.Pending, ending.Expired
		counts.OverLimit += ending.Throttled
		for i, attempt := range counts.Attempts {
			if attempt.GetProposed() {
				attempt.ChunkId = cmp.Or(attempt.GetChunkId(), s.saved.Proposals[s.saved.Keys[i]])
			}
		}
		s.finished = true
		s.wakeWatchers()
	})
}

// Watch sends the first attempt of each kind, and after Finish the summary.
func (r *Run) Watch(ctx context.Context, send func(*agentv1.WatchRunResponse) error) error {
	for sent := 0; ; {
		attempts, final, grew := r.summary.since(sent)
		for _, attempt := range attempts {
			if err := send(&agentv1.WatchRunResponse{Event: &agentv1.WatchRunResponse_Denial{Denial: attempt}}); err != nil {
				return err
			}
		}
		if final != nil {
			return send(&agentv1.WatchRunResponse{Event: &agentv1.WatchRunResponse_Summary{Summary: final}})
		}
		sent += len(attempts)
		select {
		case <-grew:
		case <-ctx.Done():
			return ctx.Err()
		}
	}
}

// since returns copies of the attempts from an index on. final is nil until the summary is finished.
func (s *summary) since(first int) (attempts []*agentv1.Denial, final *agentv1.RunSummary, grew <-chan struct{}) {
	s.mu.Lock()
	defer s.mu.Unlock()
	for _, attempt := range s.saved.Counts.Attempts[first:] {
		attempts = append(attempts, proto.CloneOf(attempt))
	}
	if s.finished {
		final = proto.CloneOf(s.saved.Counts)
	}
	return attempts, final, s.grew
}

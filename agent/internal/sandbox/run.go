package sandbox

import (
	"cmp"
	"context"
	"maps"
	"slices"
	"sync"
	"sync/atomic"

	"github.com/openshell/openshell/agent/internal/identity"
	"github.com/openshell/openshell/bpf"
	agentv1 "github.com/openshell/openshell/proto/openshell/agent/v1"
)

// Record is what the next agent needs to take over a run.
type Record struct {
	ID, SandboxID string
	Cgroup        bpf.RunID
	Caller        uint32
	Viewer        identity.Viewer
	// Links are the rules' paths, and where they led when the run first saw them.
	Links   map[string]string
	Denials uint64
	// Chunks are the ids of those that took the run's hits.
	Chunks []string
}

// Run is one command in a sandbox. It is safe for concurrent use.
type Run struct {
	ID      string
	Cgroup  bpf.RunID
	Caller  uint32
	Sandbox *Sandbox

	ctx                   context.Context
	cancel                context.CancelFunc
	links                 identity.Links
	unjudged, connections atomic.Int32

	mu          sync.Mutex
	seen        map[uint64]struct{}
	replaceable map[string]bool
	chunks      map[string]struct{}
	notices     []*agentv1.Denial
	tally       struct{ denials, unnoticed, overLimit uint64 }
	refusal     string
	summary     *agentv1.RunSummary
	changed     chan struct{}
}

func newRun(s *Sandbox, record Record) *Run {
	run := &Run{
		ID: record.ID, Cgroup: record.Cgroup, Caller: record.Caller, Sandbox: s,
		seen: map[uint64]struct{}{}, replaceable: map[string]bool{}, chunks: map[string]struct{}{}, changed: make(chan struct{}),
	}
	run.ctx, run.cancel = context.WithCancel(context.Background())
	run.links.Viewer, run.tally.denials = record.Viewer, record.Denials
	run.links.Restore(record.Links)
	for _, id := range record.Chunks {
		run.Proposed(id)
	}
	return run
}

// Context ends when the run's connections must.
func (run *Run) Context() context.Context { return run.ctx }

// Record returns the run as it is now.
func (run *Run) Record() Record {
	run.mu.Lock()
	defer run.mu.Unlock()
	return Record{
		ID: run.ID, SandboxID: run.Sandbox.ID, Cgroup: run.Cgroup, Caller: run.Caller, Viewer: run.links.Viewer,
		Links: run.links.Pinned(), Denials: run.tally.denials, Chunks: slices.Collect(maps.Keys(run.chunks)),
	}
}

// Proposed notes that a chunk took some of the run's hits.
func (run *Run) Proposed(chunkID string) {
	run.mu.Lock()
	defer run.mu.Unlock()
	run.chunks[chunkID] = struct{}{}
}

// NotProposed notes why the gateway refused one of the run's proposals.
func (run *Run) NotProposed(why string) {
	run.mu.Lock()
	defer run.mu.Unlock()
	run.refusal = why
}

// OverLimit counts something that was refused for a limit, not by the policy.
func (run *Run) OverLimit(kind string) {
	run.Sandbox.shed(kind, 1)
	run.mu.Lock()
	defer run.mu.Unlock()
	run.tally.overLimit++
}

// Finish adds the run's counts to a summary, and ends Watch with it.
func (run *Run) Finish(summary *agentv1.RunSummary) {
	throttled := run.Sandbox.registry.Hooks.Throttled(run.Cgroup)
	run.mu.Lock()
	defer run.mu.Unlock()
	summary.Denials, summary.NoticesShed, summary.OverLimit = run.tally.denials, run.tally.unnoticed, run.tally.overLimit+throttled
	summary.SubmitError = cmp.Or(summary.SubmitError, run.refusal)
	run.summary = summary
	run.announce()
}

func (run *Run) announce() {
	close(run.changed)
	run.changed = make(chan struct{})
}

// Watch sends the run's notices from the first, and then its summary.
func (run *Run) Watch(ctx context.Context, send func(*agentv1.WatchRunResponse) error) error {
	for sent := 0; ; {
		run.mu.Lock()
		notices, summary, changed := run.notices[sent:], run.summary, run.changed
		run.mu.Unlock()
		for _, notice := range notices {
			if err := send(&agentv1.WatchRunResponse{Event: &agentv1.WatchRunResponse_Denial{Denial: notice}}); err != nil {
				return err
			}
		}
		if sent += len(notices); summary != nil {
			return send(&agentv1.WatchRunResponse{Event: &agentv1.WatchRunResponse_Summary{Summary: summary}})
		}
		select {
		case <-changed:
		case <-ctx.Done():
			return ctx.Err()
		}
	}
}

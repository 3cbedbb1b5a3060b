package llm

import (
	"context"
	"log/slog"
	"slices"
	"sync"
	"time"

	"golang.org/x/time/rate"

	"github.com/openshell/openshell/agent/internal/advisor"
	"github.com/openshell/openshell/agent/internal/report"
	"github.com/openshell/openshell/internal/prompt"
	"github.com/openshell/openshell/policy"
	openshellv1 "github.com/openshell/openshell/proto/openshell/v1"
)

const (
	// A task's denials come close together, and the model should see them at once.
	gatherPause, maxGather  = time.Second, 5 * time.Second
	callInterval, callBurst = 5 * time.Second, 5
	maxWaitingSandboxes     = 64
	maxWaitingProposals     = 2 * prompt.MaxProposals
)

// Queue holds the proposals that wait for the model. Sandboxes take turns, so one that
// floods delays the others by one call. It is safe for concurrent use.
type Queue struct {
	// Server is nil if there is no model.
	Server  *Server
	Mapper  advisor.Mapper
	Metrics *report.Metrics
	Logger  *slog.Logger

	mu      sync.Mutex
	waiting []*batch
}

// A batch is one sandbox's proposals that wait.
type batch struct {
	sandboxID, sandboxName string
	engine                 *policy.Engine
	proposals              []*openshellv1.PolicyChunk
	first, last            time.Time // when they came
}

func (b *batch) isGathered() bool {
	return len(b.proposals) >= prompt.MaxProposals || time.Since(b.last) >= gatherPause || time.Since(b.first) >= maxGather
}

// Add queues a new proposal, which has its id, if the model is to hear of it. It never waits.
func (q *Queue) Add(sandbox *report.Sandbox, engine *policy.Engine, proposal *openshellv1.PolicyChunk) {
	if q.Server == nil || !prompt.IsAsked(proposal) {
		return
	}
	q.mu.Lock()
	defer q.mu.Unlock()
	at := slices.IndexFunc(q.waiting, func(b *batch) bool { return b.sandboxID == sandbox.ID })
	if at < 0 && len(q.waiting) < maxWaitingSandboxes {
		at = len(q.waiting)
		q.waiting = append(q.waiting, &batch{sandboxID: sandbox.ID, sandboxName: sandbox.Name, first: time.Now()})
	}
	if at < 0 || len(q.waiting[at].proposals) >= maxWaitingProposals {
		sandbox.Dropped(report.DroppedModel, 1)
		return
	}
	b := q.waiting[at]
	b.engine, b.proposals, b.last = engine, append(b.proposals, proposal), time.Now()
}

// take returns the proposals for one call, or nil. What is left of that sandbox's goes to the back.
func (q *Queue) take() *batch {
	q.mu.Lock()
	defer q.mu.Unlock()
	at := slices.IndexFunc(q.waiting, (*batch).isGathered)
	if at < 0 {
		return nil
	}
	taken, rest := *q.waiting[at], q.waiting[at]
	q.waiting = slices.Delete(q.waiting, at, at+1)
	count := min(len(rest.proposals), prompt.MaxProposals)
	taken.proposals, rest.proposals = rest.proposals[:count:count], rest.proposals[count:]
	if len(rest.proposals) > 0 {
		q.waiting = append(q.waiting, rest)
	}
	return &taken
}

// next waits for a batch. It returns nil when ctx ends.
func (q *Queue) next(ctx context.Context) *batch {
	for {
		select {
		case <-time.After(gatherPause / 4):
		case <-ctx.Done():
			return nil
		}
		if b := q.take(); b != nil {
			return b
		}
	}
}

// Run asks the model about each batch, and has its advice stored, until ctx ends.
func (q *Queue) Run(ctx context.Context, store func(context.Context, Advice) error) {
	limit := rate.NewLimiter(rate.Every(callInterval), callBurst)
	for q.Server != nil && limit.Wait(ctx) == nil {
		b := q.next(ctx)
		if b == nil {
			return
		}
		answer, err := q.Server.Ask(ctx, b.proposals)
		outcome := outcomeOf(err)
		if outcome == Answered {
			err = store(ctx, adviceFrom(ctx, q.Mapper, b, answer))
		}
		switch {
		case ctx.Err() != nil:
			return
		case outcome != Answered:
			q.Logger.Warn("the model gave no usable answer", "sandbox", b.sandboxName, "outcome", outcome, "error", err)
		case err != nil:
			q.Logger.Warn("the model's answer was not stored", "sandbox", b.sandboxName, "error", err)
		}
		q.Metrics.ModelCalls.WithLabelValues(b.sandboxName, string(outcome)).Inc()
	}
}

package link

import (
	"cmp"
	"context"
	"errors"
	"slices"
	"time"

	"golang.org/x/sync/errgroup"
	"google.golang.org/grpc/codes"
	"google.golang.org/grpc/status"
	"google.golang.org/protobuf/proto"

	"github.com/openshell/openshell/agent/internal/advisor"
	"github.com/openshell/openshell/agent/internal/metrics"
	"github.com/openshell/openshell/agent/internal/sandbox"
	openshellv1 "github.com/openshell/openshell/proto/openshell/v1"
)

const (
	// Small enough that an approval never waits long for the sandbox's row.
	maxBatchChunks = 200
	maxBatchBytes  = 1 << 20
	// The least time between two urgent flushes.
	urgentPause   = 50 * time.Millisecond
	lookUpTimeout = 2 * time.Second
	lookUpsAtOnce = 8
)

// Flush returns once the gateway has all that was denied before the call.
func (f *Feed) Flush(ctx context.Context) error {
	done := make(chan struct{})
	for request := f.flushes; ; {
		select {
		case request <- done:
			request = nil
		case <-done:
			return nil
		case <-ctx.Done():
			if last := f.submitErr.Load(); last != nil {
				return *last
			}
			return ctx.Err()
		}
	}
}

func (f *Feed) submitLoop(ctx context.Context) {
	ticker := time.NewTicker(f.link.FlushInterval)
	defer ticker.Stop()
	var rested <-chan time.Time
	for urgent := f.sandbox.Urgent; ; {
		select {
		case <-ctx.Done():
			return
		case <-rested:
			urgent = f.sandbox.Urgent
		case <-urgent:
			f.flush(ctx)
			urgent, rested = nil, time.After(urgentPause)
		case <-f.holds.renewal:
			f.holds.renewal = nil
			f.flush(ctx)
		case <-ticker.C:
			_ = f.link.Registry.Hooks.Sweep() // what it misses stays in the kernel
			f.flush(ctx)
		case done := <-f.flushes:
			if f.flush(ctx); ctx.Err() == nil {
				close(done)
			}
		}
	}
}

// A proposal is a chunk and the runs whose denials it stands for.
type proposal struct {
	chunk *openshellv1.PolicyChunk
	runs  []string
}

func (f *Feed) flush(ctx context.Context) {
	runs := map[string]*sandbox.Run{}
	var settles []func() error
	for _, run := range f.sandbox.Runs() {
		settles = append(settles, f.link.Registry.Hooks.Checkpoint(run.Cgroup))
	}
	summaries := f.sandbox.Denials.Take()
	for _, run := range f.sandbox.Runs() {
		runs[run.ID] = run
	}
	for waiting := f.link.propose(ctx, f.sandbox.Revision().Known, summaries); len(waiting) > 0; {
		batch := firstBatch(waiting)
		outcomes := f.deliver(ctx, batch)
		if waiting = waiting[len(batch):]; ctx.Err() != nil {
			return
		}
		for i, outcome := range outcomes[:min(len(outcomes), len(batch))] {
			f.noteOutcome(batch[i], outcome, runs)
			waiting = append(waiting, f.followThrough(ctx, batch[i], outcome)...)
		}
	}
	err := f.reportHolds(ctx)
	for _, settle := range settles {
		err = errors.Join(err, settle())
	}
	if f.policyChanged.Swap(false) {
		coveredErr := f.reportCovered(ctx)
		if status.Code(coveredErr) == codes.Unavailable {
			f.policyChanged.Store(true) // for the next flush
		}
		err = errors.Join(err, coveredErr)
	}
	if err != nil && ctx.Err() == nil {
		f.link.log().Warn("flush incomplete", "sandbox", f.sandbox.Name, "error", err)
	}
	for _, run := range runs {
		f.events.Flushed(run)
	}
}

func (f *Feed) noteOutcome(p proposal, outcome *openshellv1.ChunkOutcome, runs map[string]*sandbox.Run) {
	if outcome.GetRefusal() != "" {
		f.link.Registry.Metrics.Shed.WithLabelValues(f.sandbox.Name, metrics.ShedProposal).Add(float64(p.chunk.GetTotalHits()))
	}
	key := advisor.KeyOf(p.chunk)
	f.sandbox.Placed(key, outcome.GetChunkId())
	for _, id := range p.runs {
		if run := runs[id]; run != nil && outcome.GetRefusal() != "" {
			run.NotProposed(outcome.GetRefusal())
		} else if run != nil && outcome.GetChunkId() != "" {
			run.Proposed(key, outcome.GetChunkId())
		}
	}
}

// propose maps summaries side by side, because each may wait for a look-up.
func (l *Link) propose(ctx context.Context, known *advisor.Known, summaries []*advisor.Summary) []proposal {
	ctx, cancel := context.WithTimeout(ctx, lookUpTimeout)
	defer cancel()
	proposals := make([][]proposal, len(summaries))
	var group errgroup.Group
	group.SetLimit(lookUpsAtOnce)
	for i, summary := range summaries {
		group.Go(func() error {
			for _, chunk := range l.Mapper.Advise(ctx, known, summary) {
				proposals[i] = append(proposals[i], proposal{chunk, summary.Runs})
			}
			return nil
		})
	}
	_ = group.Wait()
	return slices.Concat(proposals...)
}

func firstBatch(proposals []proposal) []proposal {
	size := 0
	for i, p := range proposals {
		if size += proto.Size(p.chunk); i > 0 && (i == maxBatchChunks || size > maxBatchBytes) {
			return proposals[:i]
		}
	}
	return proposals
}

func newSubmission(id, name string, batch []proposal) *openshellv1.SubmitPolicyAnalysisRequest {
	request := &openshellv1.SubmitPolicyAnalysisRequest{SandboxId: id, Name: name}
	for _, p := range batch {
		c := p.chunk
		request.ProposedChunks = append(request.ProposedChunks, c)
		request.Summaries = append(request.Summaries, &openshellv1.DenialSummary{
			SandboxId: id, Host: c.GetHost(), Port: c.GetPort(), Binary: c.GetBinary(), DenialStage: c.GetDenialStage(),
			FirstSeenMs: c.GetFirstSeenMs(), LastSeenMs: c.GetLastSeenMs(), Count: uint32(min(c.GetTotalHits(), 1<<32-1)),
		})
	}
	return request
}

// deliver repeats one batch under one number, so that the gateway counts it once.
func (f *Feed) deliver(ctx context.Context, batch []proposal) []*openshellv1.ChunkOutcome {
	request := newSubmission(f.sandbox.ID, f.sandbox.Name, batch)
	request.SenderId, request.BatchNumber = f.link.AgentID, f.link.batches.Add(1)
	for retry := f.link.backoff(); ctx.Err() == nil; retry.Wait(ctx) {
		call, cancel := context.WithTimeout(ctx, callTimeout)
		response, err := f.link.Gateway.SubmitPolicyAnalysis(call, request)
		cancel()
		switch status.Code(err) {
		case codes.OK:
			f.submitErr.Store(nil)
			return response.GetOutcomes()
		case codes.InvalidArgument, codes.ResourceExhausted, codes.NotFound, codes.FailedPrecondition:
			return slices.Repeat([]*openshellv1.ChunkOutcome{{Refusal: cmp.Or(status.Convert(err).Message(), "refused")}}, len(batch))
		}
		f.submitErr.Store(&err)
	}
	return nil
}

package gatewaysync

import (
	"cmp"
	"context"
	"slices"
	"time"

	"google.golang.org/grpc/codes"
	"google.golang.org/grpc/status"
	"google.golang.org/protobuf/proto"

	"github.com/openshell/openshell/agent/internal/advisor"
	"github.com/openshell/openshell/internal/apiconst"
	openshellv1 "github.com/openshell/openshell/proto/openshell/v1"
)

const (
	// A batch is small enough that an approval never waits long for the sandbox's row.
	maxBatchProposals = 200
	maxBatchBytes     = 1 << 20
	// urgentPause is the least time between two urgent flushes.
	urgentPause = 50 * time.Millisecond
	// maxFailures is how often a gateway that answers may fail on one batch.
	maxFailures = 3
)

// Flush returns once the gateway has all that was denied before the call, or when Run has returned.
func (s *Syncer) Flush(ctx context.Context) error {
	done := make(chan struct{})
	for request := s.flushes; ; {
		select {
		case request <- done:
			request = nil
		case <-done:
			return nil
		case <-s.stopped:
			return context.Canceled
		case <-ctx.Done():
			return lastOr(&s.submitErr, ctx.Err())
		}
	}
}

func (s *Syncer) submitLoop(ctx context.Context) {
	ticks := time.Tick(s.client.FlushInterval)
	var pauseEnded <-chan time.Time
	for urgent := s.reports.Urgent; ; {
		select {
		case <-ctx.Done():
			return
		case <-pauseEnded:
			urgent = s.reports.Urgent
		case <-urgent:
			s.flush(ctx)
			urgent, pauseEnded = nil, time.After(urgentPause)
		case <-s.holds.renewal:
			s.holds.renewal = nil
			s.flush(ctx)
		case <-ticks:
			s.flush(ctx)
		case done := <-s.flushes:
			s.flush(ctx)
			if ctx.Err() == nil {
				close(done)
			}
		}
	}
}

// A proposal is what the gateway is sent, with the runs whose denials it stands for.
type proposal struct {
	*openshellv1.PolicyChunk
	runs []string
}

// flush returns once the gateway has answered for every denial so far, or when ctx ends.
func (s *Syncer) flush(ctx context.Context) {
	commit := s.runs.Checkpoint()
	for waiting := s.propose(ctx, s.reports.Denials.Take()); len(waiting) > 0; {
		batch := firstBatch(waiting)
		outcomes := s.submit(ctx, batch, maxFailures)
		if ctx.Err() != nil {
			return
		}
		waiting = waiting[len(batch):]
		for i, outcome := range outcomes {
			s.noteOutcome(batch[i], outcome)
			waiting = append(waiting, s.adviseFurther(ctx, batch[i], outcome)...)
		}
	}
	if ctx.Err() != nil { // an earlier flush may have left denials unsent, which commit would cover too
		return
	}
	s.warnUnless(ctx, "held connections not reported", s.reportHolds(ctx))
	commit()
	if s.policyChanged.Swap(false) {
		err := s.reportCovered(ctx)
		if status.Code(err) == codes.Unavailable {
			s.policyChanged.Store(true) // for the next flush
		}
		s.warnUnless(ctx, "proposals not checked against links", err)
	}
}

// warnUnless logs an error, unless ctx has ended.
func (s *Syncer) warnUnless(ctx context.Context, what string, err error) {
	if err != nil && ctx.Err() == nil {
		s.client.Logger.Warn(what, "sandbox", s.reports.Name, "error", err)
	}
}

func (s *Syncer) noteOutcome(p proposal, outcome *openshellv1.ChunkOutcome) {
	if why := outcome.GetRefusal(); why != "" {
		s.reports.NotProposed(p.runs, uint64(p.GetTotalHits()), why)
	} else if id := outcome.GetChunkId(); id != "" {
		s.reports.Proposed(advisor.KeyOf(p.PolicyChunk), p.runs, id)
	}
}

func firstBatch(proposals []proposal) []proposal {
	size := 0
	for i, p := range proposals {
		size += proto.Size(p.PolicyChunk)
		if i > 0 && (i == maxBatchProposals || size > maxBatchBytes) {
			return proposals[:i]
		}
	}
	return proposals
}

func newSubmission(id, name string, batch []proposal) *openshellv1.SubmitPolicyAnalysisRequest {
	request := &openshellv1.SubmitPolicyAnalysisRequest{SandboxId: id, Name: name}
	for _, p := range batch {
		request.ProposedChunks = append(request.ProposedChunks, p.PolicyChunk)
	}
	return request
}

// submit returns an outcome for each proposal. A batch that the gateway keeps failing on is
// halved until the proposals at fault are found, so that those hold up no others.
func (s *Syncer) submit(ctx context.Context, batch []proposal, tries int) []*openshellv1.ChunkOutcome {
	outcomes := make([]*openshellv1.ChunkOutcome, len(batch))
	response, err := s.send(ctx, batch, tries)
	switch {
	case err == nil:
		copy(outcomes, response.GetOutcomes())
	case ctx.Err() != nil:
	case len(batch) > 1 && !isRefusal(err):
		half := len(batch) / 2
		outcomes = slices.Concat(s.submit(ctx, batch[:half], 1), s.submit(ctx, batch[half:], 1))
	default:
		refused := &openshellv1.ChunkOutcome{Refusal: cmp.Or(status.Convert(err).Message(), "refused")}
		outcomes = slices.Repeat([]*openshellv1.ChunkOutcome{refused}, len(batch))
	}
	return outcomes
}

// send repeats a batch under one number, so that the gateway counts it once. It waits for as
// long as the gateway is away. Only the failures of one that answers use up the tries.
func (s *Syncer) send(ctx context.Context, batch []proposal, tries int) (*openshellv1.SubmitPolicyAnalysisResponse, error) {
	request := newSubmission("", "", batch)
	request.SenderId, request.BatchNumber = s.client.AgentID, s.client.batches.Add(1)
	for retry := s.client.backoff(); ctx.Err() == nil; retry.Wait(ctx) {
		call, cancel := context.WithTimeout(ctx, callTimeout)
		var response *openshellv1.SubmitPolicyAnalysisResponse
		var err error
		if request.SandboxId, request.Name, err = s.register(call); err == nil {
			response, err = s.client.Gateway.SubmitPolicyAnalysis(call, request)
		}
		cancel()
		if code := status.Code(err); code == codes.Internal || code == codes.Unknown {
			tries--
		}
		if err == nil || isRefusal(err) || tries == 0 {
			s.submitErr.Store(nil)
			return response, err
		}
		s.submitErr.Store(&err)
	}
	return nil, ctx.Err()
}

// isRefusal reports whether the gateway would say the same to any batch, or to this one again.
func isRefusal(err error) bool {
	refusals := []codes.Code{codes.InvalidArgument, codes.ResourceExhausted, codes.NotFound, codes.FailedPrecondition}
	return slices.Contains(refusals, status.Code(err))
}

// Undecided counts how many of some proposals are pending, and how many have expired.
func (s *Syncer) Undecided(ctx context.Context, ids []string) (pending, expired uint32, err error) {
	if len(ids) == 0 {
		return 0, 0, nil
	}
	_, name := s.registration.get()
	drafts, err := s.client.Gateway.GetDraftPolicy(ctx, &openshellv1.GetDraftPolicyRequest{Name: name})
	slices.Sort(ids)
	for _, stored := range drafts.GetChunks() {
		_, isAsked := slices.BinarySearch(ids, stored.GetId())
		if isAsked && stored.GetStatus() == apiconst.Pending {
			pending++
		} else if isAsked && stored.GetExpired() {
			expired++
		}
	}
	return pending, expired, err
}

package gateway

import (
	"context"
	"time"

	"google.golang.org/grpc/codes"
	"google.golang.org/grpc/status"

	"github.com/openshell/openshell/gateway/internal/auth"
	"github.com/openshell/openshell/gateway/internal/review"
	"github.com/openshell/openshell/gateway/internal/store"
	controlv1 "github.com/openshell/openshell/proto/openshell/control/v1"
	openshellv1 "github.com/openshell/openshell/proto/openshell/v1"
)

func (s *service) DecideChunks(
	ctx context.Context, request *controlv1.DecideChunksRequest,
) (_ *controlv1.DecideChunksResponse, err error) {
	ref, actor := review.Named(request.GetName()), actorOf(ctx)
	var decisions review.Decisions
	group := request.GetGroup()
	if group != "" && (len(request.GetChunks()) > 0 || request.GetVerdict() == controlv1.Verdict_VERDICT_INSPECT) {
		return nil, status.Error(codes.InvalidArgument, "a group is approved or rejected by itself, without proposals")
	}
	switch request.GetVerdict() {
	case controlv1.Verdict_VERDICT_APPROVE, controlv1.Verdict_VERDICT_INSPECT:
		var terms review.Terms
		if terms, err = termsOf(ctx, request.GetDurationMs(), request.GetEverywhere()); err != nil {
			return nil, err
		}
		terms.AsLastShown = request.GetAsLastShown()
		terms.Audit = request.GetVerdict() == controlv1.Verdict_VERDICT_INSPECT
		if group != "" {
			decisions, err = s.reviews.ApproveGroup(ctx, ref, actor, group, terms)
		} else {
			decisions, err = s.reviews.Approve(ctx, ref, actor, request.GetChunks(), terms)
		}
	case controlv1.Verdict_VERDICT_REJECT:
		if group != "" {
			decisions, err = s.reviews.RejectGroup(ctx, ref, actor, group, request.GetReason())
		} else {
			decisions, err = s.reviews.Reject(ctx, ref, actor, request.GetChunks(), request.GetReason())
		}
	default:
		err = status.Error(codes.InvalidArgument, "the verdict must be APPROVE, REJECT or INSPECT")
	}
	if err != nil {
		return nil, err
	}
	s.announce(actor, decisions)
	return &controlv1.DecideChunksResponse{
		Decided: each(decisions.Decided, decidedMessage), Rollout: s.awaitAllRollouts(ctx, decisions),
	}, nil
}

func termsOf(ctx context.Context, durationMs int64, everywhere bool) (review.Terms, error) {
	if durationMs < 0 || durationMs > review.MaxDuration.Milliseconds() {
		return review.Terms{}, status.Error(codes.InvalidArgument, "a timed approval may last up to 366 days")
	}
	duration := time.Duration(durationMs) * time.Millisecond
	return review.Terms{Duration: duration, Everywhere: everywhere, CallerUID: auth.CallerOf(ctx).UID}, nil
}

func (s *service) ApproveDraftChunk(
	ctx context.Context, request *openshellv1.ApproveDraftChunkRequest,
) (*openshellv1.ApproveDraftChunkResponse, error) {
	decided, err := s.DecideChunks(ctx, &controlv1.DecideChunksRequest{
		Name: request.GetName(), Verdict: controlv1.Verdict_VERDICT_APPROVE,
		Chunks: []*openshellv1.DraftChunkApproval{{ChunkId: request.GetChunkId(), ReviewToken: request.GetReviewToken()}},
	})
	rollout := decided.GetRollout()
	return &openshellv1.ApproveDraftChunkResponse{
		PolicyVersion: rollout.GetVersion(), PolicyHash: rollout.GetPolicyHash(), Rollout: rollout,
	}, err
}

func (s *service) RejectDraftChunk(
	ctx context.Context, request *openshellv1.RejectDraftChunkRequest,
) (*openshellv1.RejectDraftChunkResponse, error) {
	decided, err := s.DecideChunks(ctx, &controlv1.DecideChunksRequest{
		Name: request.GetName(), Verdict: controlv1.Verdict_VERDICT_REJECT, Reason: request.GetReason(),
		Chunks: []*openshellv1.DraftChunkApproval{{ChunkId: request.GetChunkId()}},
	})
	return &openshellv1.RejectDraftChunkResponse{Rollout: decided.GetRollout()}, err
}

func (s *service) ApproveAllDraftChunks(
	ctx context.Context, request *openshellv1.ApproveAllDraftChunksRequest,
) (*openshellv1.ApproveAllDraftChunksResponse, error) {
	actor := actorOf(ctx)
	tolerance := review.AnyFindings
	if !request.GetIncludeSecurityFlagged() {
		tolerance = review.NoFindings
	} else if request.GetSkipWarnings() {
		tolerance = review.OnlyNotices
	}
	decisions, err := s.reviews.ApproveAll(ctx, review.Named(request.GetName()), actor, request.GetApprovals(), tolerance)
	if err != nil {
		return nil, err
	}
	s.announce(actor, decisions)
	response := &openshellv1.ApproveAllDraftChunksResponse{
		ChunksApproved: uint32(len(decisions.Decided)), ChunksSkipped: decisions.Skipped,
		ApprovedChunkIds: each(decisions.Decided, func(d *review.Decided) string { return d.Proposal.ID }),
		Rollout:          s.awaitRollout(ctx, decisions.Result),
	}
	if response.ChunksApproved > 0 { // upstream's clients take version 0 to mean that all were skipped
		response.PolicyVersion, response.PolicyHash = response.Rollout.Version, response.Rollout.PolicyHash
	}
	return response, nil
}

func (s *service) RollbackPolicy(
	ctx context.Context, request *controlv1.RollbackPolicyRequest,
) (*controlv1.RollbackPolicyResponse, error) {
	actor := actorOf(ctx)
	decisions, err := s.reviews.Rollback(ctx, review.Named(request.GetName()), actor, request.GetVersion())
	if err != nil {
		return nil, err
	}
	s.announce(actor, decisions)
	return &controlv1.RollbackPolicyResponse{
		Decided: each(decisions.Decided, decidedMessage), Expired: decisions.Skipped,
		Rollout: s.awaitRollout(ctx, decisions.Result),
	}, nil
}

// announce logs and counts the decisions that changed something.
func (s *service) announce(actor string, decisions review.Decisions) {
	for _, other := range decisions.Elsewhere {
		s.announce(actor, other)
	}
	for _, decided := range decisions.Decided {
		if event, proposal := string(decided.Event), decided.Proposal; event != "" {
			s.metrics.decisions.WithLabelValues(decisions.Sandbox.Name, event).Inc()
			logger := s.logger.With("decision", event, "sandbox", decisions.Sandbox.Name, "chunk", proposal.ID)
			if !proposal.HasRule() {
				logger = logger.With("kind", proposal.Kind, "access", proposal.Access, "path", proposal.Path)
			} else {
				logger = logger.With("host", proposal.Host, "port", proposal.Port, "binary", proposal.Binary)
			}
			logger.Info("review", "actor", actor, "version", decisions.Sandbox.PolicyVersion)
		}
	}
}

func decidedMessage(d *review.Decided) *controlv1.Decided {
	return &controlv1.Decided{
		Chunk: proposalMessage(d.Proposal), PreviousStatus: string(d.Previous), StillAllowedBy: d.StillAllowedBy,
		Changed: d.Event != "", StillAllowedIn: d.StillAllowedIn,
		Everywhere: d.Proposal.Everywhere && (d.Previous == store.Approved || d.Proposal.Status == store.Approved),
	}
}

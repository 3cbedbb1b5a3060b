package gateway

import (
	"context"
	"math"
	"slices"
	"strings"
	"time"

	"google.golang.org/grpc/codes"
	"google.golang.org/grpc/status"

	"github.com/openshell/openshell/gateway/internal/review"
	"github.com/openshell/openshell/gateway/internal/store"
	"github.com/openshell/openshell/internal/findings"
	controlv1 "github.com/openshell/openshell/proto/openshell/control/v1"
	openshellv1 "github.com/openshell/openshell/proto/openshell/v1"
)

func (s *service) SubmitPolicyAnalysis(
	ctx context.Context, request *openshellv1.SubmitPolicyAnalysisRequest,
) (*openshellv1.SubmitPolicyAnalysisResponse, error) {
	return s.reviews.Submit(ctx, actorOf(ctx), request)
}

func (s *service) GetDraftPolicy(
	ctx context.Context, request *openshellv1.GetDraftPolicyRequest,
) (*openshellv1.GetDraftPolicyResponse, error) {
	filter := store.Status(request.GetStatusFilter())
	if !slices.Contains([]store.Status{"", store.Pending, store.Approved, store.Rejected}, filter) {
		return nil, status.Errorf(codes.InvalidArgument, "unknown status %.80q; want pending, approved or rejected", filter)
	}
	response := &openshellv1.GetDraftPolicyResponse{}
	return response, s.reviews.View(ctx, review.Named(request.GetName()), func(tx store.Tx, sandbox store.Sandbox) error {
		proposals := list[*store.Proposal, *openshellv1.PolicyChunk]{
			name: "proposals " + sandbox.ID + string(filter), unpaged: store.Everything, convert: proposalMessage,
			read: func(page store.Page) ([]*store.Proposal, error) { return tx.ProposalsPage(sandbox.ID, filter, page) },
		}
		var err error
		response.Chunks, response.NextPageToken, err = proposals.page(request)
		if err != nil {
			return err
		}
		response.DraftVersion = uint64(sandbox.DraftVersion)
		if len(response.Chunks) > 0 {
			response.LastAnalyzedAtMs = response.Chunks[0].GetCreatedAtMs()
		}
		return markHeld(tx, sandbox, response.Chunks...)
	})
}

func (s *service) GetChunk(ctx context.Context, request *controlv1.GetChunkRequest) (*controlv1.GetChunkResponse, error) {
	response := &controlv1.GetChunkResponse{}
	return response, s.reviews.View(ctx, review.Named(request.GetName()), func(tx store.Tx, sandbox store.Sandbox) error {
		proposal, err := review.FindProposal(tx, sandbox, request.GetChunkId())
		if err != nil {
			return err
		}
		response.Chunk = proposalMessage(proposal)
		response.DraftVersion = uint64(sandbox.DraftVersion)
		response.PolicyVersion = sandbox.PolicyVersion
		if request.GetOnlyChunk() {
			return nil
		}
		effect, err := review.EffectOf(tx, sandbox, proposal)
		if err != nil {
			return err
		}
		response.RulesWithout, response.RulesWith = effect.Without, effect.With
		return markHeld(tx, sandbox, response.Chunk)
	})
}

func (s *service) AnnotateChunks(
	ctx context.Context, request *controlv1.AnnotateChunksRequest,
) (*controlv1.AnnotateChunksResponse, error) {
	return &controlv1.AnnotateChunksResponse{}, s.reviews.Annotate(ctx, request)
}

// markHeld fills in how many connections wait for a decision on each proposal.
func markHeld(tx store.Tx, sandbox store.Sandbox, proposals ...*openshellv1.PolicyChunk) error {
	held, err := tx.Holds(sandbox.ID, time.Now().UnixMilli())
	for _, proposal := range proposals {
		if proposal.Status == string(store.Pending) || proposal.Expired {
			proposal.HeldConnections = held[proposal.Id]
		}
	}
	return err
}

func (s *service) ReportHolds(
	ctx context.Context, request *controlv1.ReportHoldsRequest,
) (*controlv1.ReportHoldsResponse, error) {
	return &controlv1.ReportHoldsResponse{}, s.reviews.RecordHolds(ctx, request)
}

func (s *service) NoteShown(
	ctx context.Context, request *controlv1.NoteShownRequest,
) (*controlv1.NoteShownResponse, error) {
	return &controlv1.NoteShownResponse{}, s.reviews.NoteShown(ctx, review.Named(request.GetName()), actorOf(ctx),
		request.GetChunkId(), request.GetDraftVersion())
}

func (s *service) EditDraftChunk(
	ctx context.Context, request *openshellv1.EditDraftChunkRequest,
) (*openshellv1.EditDraftChunkResponse, error) {
	proposal, fixes, err := s.reviews.Edit(ctx, review.Named(request.GetName()), actorOf(ctx), request.GetChunkId(),
		request.GetReviewToken(), request.GetProposedRule())
	if err != nil {
		return nil, err
	}
	return &openshellv1.EditDraftChunkResponse{Chunk: proposalMessage(proposal), StillDenied: !fixes}, nil
}

func (s *service) ClearDraftChunks(
	ctx context.Context, request *openshellv1.ClearDraftChunksRequest,
) (*openshellv1.ClearDraftChunksResponse, error) {
	cleared, err := s.reviews.Clear(ctx, review.Named(request.GetName()), actorOf(ctx))
	return &openshellv1.ClearDraftChunksResponse{ChunksCleared: cleared}, err
}

func (s *service) GetDraftHistory(
	ctx context.Context, request *openshellv1.GetDraftHistoryRequest,
) (*openshellv1.GetDraftHistoryResponse, error) {
	response := &openshellv1.GetDraftHistoryResponse{}
	return response, s.reviews.View(ctx, review.Named(request.GetName()), func(tx store.Tx, sandbox store.Sandbox) error {
		history := list[store.Event, *openshellv1.DraftHistoryEntry]{
			name: "history " + sandbox.ID, unpaged: store.Everything, convert: eventMessage,
			read: func(page store.Page) ([]store.Event, error) { return tx.History(sandbox.ID, page) },
		}
		var err error
		response.Entries, response.NextPageToken, err = history.page(request)
		return err
	})
}

func eventMessage(e store.Event) *openshellv1.DraftHistoryEntry {
	return &openshellv1.DraftHistoryEntry{
		TimestampMs: e.TimestampMs, EventType: string(e.Type), Description: e.Description, ChunkId: e.ProposalID, Actor: e.Actor,
	}
}

func proposalMessage(c *store.Proposal) *openshellv1.PolicyChunk {
	message := &openshellv1.PolicyChunk{
		Id: c.ID, Kind: string(c.Kind), Status: string(c.Status), Origin: string(c.Origin), SupersedesChunkId: c.ParentID,
		Host: c.Host, Port: uint32(c.Port), Binary: c.Binary, Ancestors: c.Ancestors, CommonAncestors: c.CommonAncestors,
		RuleName: c.Rule.GetName(), ProposedRule: c.Rule, ReviewToken: review.Token(c),
		Rationale: strings.TrimSpace(c.Rationale + " " + c.ModelText), SecurityNotes: c.SecurityNotes,
		Confidence: c.Confidence, DenialStage: c.Stage,
		HitCount: int32(min(c.Hits, math.MaxInt32)), TotalHits: new(c.Hits), FirstSeenMs: c.FirstSeenMs,
		LastSeenMs:  c.LastSeenMs,
		CreatedAtMs: c.CreatedAtMs, DecidedAtMs: c.DecidedAtMs, RejectionReason: c.RejectionReason,
		ExpiresAtMs: c.ExpiresAtMs, Expired: c.Expired, Edited: c.Edited,
		Everywhere:       c.Everywhere && c.Status == store.Approved,
		ValidationResult: c.Validation, GroupTitle: c.GroupTitle, GroupId: review.GroupID(c),
		Findings: findings.Messages(review.Findings(c)),
	}
	if c.Kind == store.Capability {
		message.Capability, message.Binary, message.ProposedRule = c.Access, c.FileProgram, nil
	}
	if c.IsFile() {
		message.Path, message.Access, message.Binary, message.ProposedRule = c.Path, c.Access, c.FileProgram, nil
	}
	return message
}

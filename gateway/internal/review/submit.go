package review

import (
	"cmp"
	"context"
	"errors"
	"fmt"
	"math"
	"slices"

	"github.com/google/uuid"
	"google.golang.org/grpc/codes"
	"google.golang.org/grpc/status"

	"github.com/openshell/openshell/gateway/internal/store"
	"github.com/openshell/openshell/gateway/internal/watch"
	"github.com/openshell/openshell/policy"
	openshellv1 "github.com/openshell/openshell/proto/openshell/v1"
)

// Submit records a batch of proposals. A bad one is refused in the response, and
// the others still count.
func (d *Desk) Submit(ctx context.Context, actor string, batch *openshellv1.SubmitPolicyAnalysisRequest) (*openshellv1.SubmitPolicyAnalysisResponse, error) {
	if err := cmp.Or(checkLength("proposals", len(batch.GetProposedChunks())), checkText("the sender id", batch.GetSenderId(), maxIDBytes)); err != nil {
		return nil, err
	}
	if batch.GetBatchNumber() > math.MaxInt64 {
		return nil, invalid("the batch number is over the limit of 63 bits")
	}
	var response *openshellv1.SubmitPolicyAnalysisResponse
	_, err := d.update(ctx, Named(batch.GetName()), actor, func(c *change) (err error) {
		switch id := batch.GetSandboxId(); {
		case id != "" && id != c.sandbox.ID:
			err = status.Errorf(codes.NotFound, "the sandbox with the id %s is gone; %q now names another", quote(id), c.sandbox.Name)
		case batch.GetSenderId() == "" || batch.GetBatchNumber() == 0:
			response, err = c.submit(batch)
		default:
			response, err = c.submitOnce(batch)
		}
		return err
	})
	return response, err
}

func (c *change) submitOnce(batch *openshellv1.SubmitPolicyAnalysisRequest) (*openshellv1.SubmitPolicyAnalysisResponse, error) {
	number := int64(batch.GetBatchNumber())
	switch last, err := c.tx.LastBatch(c.sandbox.ID, batch.GetSenderId()); {
	case errors.Is(err, store.ErrNotFound):
	case err != nil:
		return nil, err
	case number == last.Number:
		return last.Response, nil
	case number < last.Number:
		return nil, status.Errorf(codes.FailedPrecondition, "batch %d comes after batch %d of the same sender", number, last.Number)
	}
	response, err := c.submit(batch)
	if err != nil {
		return nil, err
	}
	return response, c.tx.SaveBatch(c.sandbox.ID, batch.GetSenderId(), store.Batch{Number: number, Response: response}, c.nowMs)
}

// A submission is a change that takes proposals.
type submission struct {
	*change
	policy  *activePolicy
	pending int
}

func (c *change) submit(batch *openshellv1.SubmitPolicyAnalysisRequest) (_ *openshellv1.SubmitPolicyAnalysisResponse, err error) {
	s := &submission{change: c}
	if s.policy, err = c.activePolicy(); err != nil {
		return nil, err
	}
	if s.pending, err = c.tx.CountPending(c.sandbox.ID); err != nil {
		return nil, err
	}
	response := &openshellv1.SubmitPolicyAnalysisResponse{}
	for i, sent := range batch.GetProposedChunks() {
		outcome := &openshellv1.ChunkOutcome{}
		response.Outcomes = append(response.Outcomes, outcome)
		chunk, err := readProposal(sent, batch.GetAnalysisMode() == "agent_authored", c.network, c.nowMs)
		proposed := chunk
		if err == nil {
			chunk, err = s.place(proposed)
		}
		if reason, refused := refusalIn(err); refused {
			outcome.Refusal = string(reason)
			response.RejectedChunks++
			response.RejectionReasons = append(response.RejectionReasons, fmt.Sprintf("proposal %d: %s", i+1, reason))
			continue
		} else if err != nil {
			return nil, err
		}
		response.AcceptedChunks++
		if chunk != nil {
			outcome.ChunkId, outcome.Status, outcome.IsNew = chunk.ID, string(chunk.Status), chunk == proposed
			response.AcceptedChunkIds = append(response.AcceptedChunkIds, chunk.ID)
		}
	}
	return response, nil
}

// place returns the chunk that took a proposal, or nil if the policy covers it.
func (s *submission) place(p *store.Chunk) (*store.Chunk, error) {
	related, err := s.tx.ChunksWithKey(s.sandbox.ID, p.Key)
	if err != nil {
		return nil, err
	}
	// Denials and suggestions of one access are one chunk. Of other origins, only identical rules are.
	i := slices.IndexFunc(related, func(chunk *store.Chunk) bool {
		return chunk.ParentID == "" && (!needsOwnApproval(chunk) && !needsOwnApproval(p) || chunk.Origin == p.Origin && Token(chunk) == Token(p))
	})
	if i >= 0 && related[i].Origin == store.Suggested && p.Origin == store.FromDenial { // it has come true
		related[i].Origin, related[i].Rationale, related[i].FirstSeenMs = store.FromDenial, p.Rationale, p.FirstSeenMs
	}
	switch {
	case i < 0:
		if rule, err := s.policy.ruleCovering(s.ctx, p); err != nil || rule != "" {
			return nil, err
		}
		return p, s.open(p)
	case p.Origin == store.Suggested && related[i].Status != store.Pending: // a guess opens no follow-up
		return related[i], nil
	case related[i].Status == store.Pending:
		return related[i], s.gather(related[i], p)
	default:
		return s.placeUnder(familyOf(related[i], related), p)
	}
}

// open stores a proposal as a pending chunk.
func (s *submission) open(p *store.Chunk) error {
	if s.pending >= maxPendingChunks {
		return refuse("the sandbox is at the limit of 10,000 pending chunks; decide or clear some")
	}
	s.pending++
	s.sandbox.DraftVersion++
	p.ID, p.SandboxID, p.DraftVersion = uuid.NewString(), s.sandbox.ID, s.sandbox.DraftVersion
	p.Status, p.CreatedAtMs = store.Pending, s.nowMs
	if err := s.tx.InsertChunk(p); err != nil {
		return err
	}
	description := describe(p)
	if p.ParentID != "" {
		description += ", as a follow-up of " + shortID(p.ParentID)
	}
	return s.record(store.EventProposed, p.ID, description)
}

// gather adds a proposal to a pending chunk.
func (s *submission) gather(chunk, p *store.Chunk) error {
	if chunk.Edited { // a person has said what it is to allow
		return s.count(chunk, p)
	}
	if united := unite(chunk.Endpoint(), p.Endpoint()); policy.Hash(united) != policy.Hash(chunk.Endpoint()) {
		// A rule that can take no more stays as it is. Once it is approved, the rest opens a follow-up.
		if rule, err := s.withEndpoint(chunk.Rule, united); err == nil {
			s.changeRule(chunk, rule)
			chunk.Rationale = cmp.Or(p.Rationale, chunk.Rationale)
			if policy.Hash(united) == policy.Hash(p.Endpoint()) { // else the agent has replayed only a part of it
				chunk.Validation = p.Validation
			} else if p.Validation != "" {
				chunk.Validation = "Each part was replayed when it was proposed. The latest: " + p.Validation
			}
		}
	}
	chunk.SecurityNotes = securityNotes(chunk.Rule, s.network, chunk.SecurityNotes, p.SecurityNotes)
	s.join(chunk, p.GroupTitle)
	chunk.Stage = moreSerious(chunk.Stage, p.Stage)
	chunk.CommonAncestors = slices.DeleteFunc(chunk.CommonAncestors, func(path string) bool { return !slices.Contains(p.CommonAncestors, path) })
	return s.count(chunk, p)
}

func (s *submission) count(chunk, p *store.Chunk) error {
	addHits(chunk, p)
	s.topics |= watch.Records
	return s.tx.SaveEvidence(chunk)
}

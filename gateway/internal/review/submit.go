package review

import (
	"cmp"
	"context"
	"fmt"
	"math"
	"slices"
	"time"

	"github.com/google/uuid"
	"google.golang.org/grpc/codes"
	"google.golang.org/grpc/status"
	"google.golang.org/protobuf/proto"

	"github.com/openshell/openshell/gateway/internal/store"
	"github.com/openshell/openshell/gateway/internal/watch"
	openshellv1 "github.com/openshell/openshell/proto/openshell/v1"
)

// A delivery is a batch on its way into the store.
type delivery struct {
	*openshellv1.SubmitPolicyAnalysisRequest
	actor string
	// proposals has nil where refusals has the reason.
	proposals []*store.Chunk
	refusals  []error

	response *openshellv1.SubmitPolicyAnalysisResponse
	err      error
	// mayBeStored is set once only the commit is left.
	mayBeStored bool
}

// Submit records a batch of proposals. A bad one is refused in the response, and
// the others still count.
func (d *Desk) Submit(ctx context.Context, actor string, batch *openshellv1.SubmitPolicyAnalysisRequest) (*openshellv1.SubmitPolicyAnalysisResponse, error) {
	err := cmp.Or(checkLength("proposals", len(batch.GetProposedChunks())), checkText("the sender id", batch.GetSenderId(), maxIDBytes), checkName(batch.GetName()))
	if err != nil {
		return nil, err
	}
	if batch.GetBatchNumber() > math.MaxInt64 {
		return nil, invalid("the batch number is over the limit of 63 bits")
	}
	sent := &delivery{SubmitPolicyAnalysisRequest: batch, actor: actor}
	for _, chunk := range batch.GetProposedChunks() {
		p, err := readProposal(chunk, batch.GetAnalysisMode() == "agent_authored", d.network, time.Now().UnixMilli())
		sent.proposals, sent.refusals = append(sent.proposals, p), append(sent.refusals, err)
	}
	if err := d.deliver(ctx, sent); err != nil {
		return nil, err
	}
	return sent.response, sent.err
}

// A submission is a change that takes proposals.
type submission struct {
	*change
	intake *store.Intake
	// pending is negative until it has been counted.
	pending int
}

// take returns only the store's errors. What is the sender's doing goes into the delivery.
func (s *submission) take(sent *delivery) (err error) {
	s.actor = sent.actor
	if id := sent.GetSandboxId(); id != "" && id != s.sandbox.ID {
		sent.err = status.Errorf(codes.NotFound, "the sandbox with the id %s is gone; %q now names another", quote(id), s.sandbox.Name)
		return nil
	}
	sender, number := store.Sender{SandboxID: s.sandbox.ID, ID: sent.GetSenderId()}, int64(sent.GetBatchNumber())
	if sender.ID == "" || number == 0 {
		sent.response, err = s.submit(sent)
		return err
	}
	switch last, err := s.intake.LastBatch(sender); {
	case err != nil:
		return err
	case number == last.Number:
		sent.response = last.Response
		return nil
	case number < last.Number:
		sent.err = status.Errorf(codes.FailedPrecondition, "batch %d comes after batch %d of the same sender", number, last.Number)
		return nil
	}
	sent.response, err = s.submit(sent)
	s.intake.SaveBatch(sender, store.Batch{Number: number, Response: sent.response})
	return err
}

func (s *submission) submit(sent *delivery) (*openshellv1.SubmitPolicyAnalysisResponse, error) {
	response := &openshellv1.SubmitPolicyAnalysisResponse{}
	for i, err := range sent.refusals {
		outcome := &openshellv1.ChunkOutcome{}
		response.Outcomes = append(response.Outcomes, outcome)
		var proposed, chunk *store.Chunk
		if err == nil {
			proposed = new(*sent.proposals[i]) // the transaction may be tried again
			proposed.CommonAncestors = slices.Clone(proposed.CommonAncestors)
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

func (s *submission) isCovered(p *store.Chunk) (bool, error) {
	active, err := s.activePolicy()
	if err != nil {
		return false, err
	}
	rule, err := active.ruleCovering(s.ctx, p)
	return rule != "", err
}

// place returns the chunk that took a proposal, or nil if the policy covers it.
func (s *submission) place(p *store.Chunk) (*store.Chunk, error) {
	related, err := s.intake.ChunksWithKey(s.sandbox.ID, p.Key)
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
		if covered, err := s.isCovered(p); err != nil || covered {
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
func (s *submission) open(p *store.Chunk) (err error) {
	if s.pending < 0 {
		if s.pending, err = s.tx.CountPending(s.sandbox.ID); err != nil {
			return err
		}
	}
	if s.pending >= maxPendingChunks {
		return refuse("the sandbox is at the limit of 10,000 pending chunks; decide or clear some")
	}
	if err := s.restrictNew(p); err != nil {
		return err
	}
	s.pending++
	s.sandbox.DraftVersion++
	p.ID, p.SandboxID, p.DraftVersion = uuid.NewString(), s.sandbox.ID, s.sandbox.DraftVersion
	p.Status, p.CreatedAtMs, p.RuleVersion, p.HostChecked = store.Pending, s.nowMs, p.DraftVersion, true
	if err := s.intake.InsertChunk(p); err != nil {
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
	if !slices.Equal(chunk.Findings, p.Findings) || !proto.Equal(chunk.Endpoint(), p.Endpoint()) { // most are plain repeats
		if err := s.widen(chunk, p); err != nil {
			return err
		}
		setFindings(chunk, s.network, Findings(chunk), p.Findings)
	}
	s.join(chunk, p.GroupTitle)
	chunk.Stage = moreSerious(chunk.Stage, p.Stage)
	chunk.CommonAncestors = slices.DeleteFunc(chunk.CommonAncestors, func(path string) bool { return !slices.Contains(p.CommonAncestors, path) })
	return s.count(chunk, p)
}

// widen leaves a rule that can take no more as it is. Once that is approved, the rest opens a follow-up.
func (s *submission) widen(chunk, p *store.Chunk) (err error) {
	united, inherited := combine(chunk, p)
	if inherited && !sameEndpoint(united, chunk.Endpoint()) {
		if united, _, err = s.restrict(united); err != nil {
			return err
		}
	}
	if sameEndpoint(united, chunk.Endpoint()) {
		return nil
	}
	rule, err := s.withEndpoint(chunk.Rule, united)
	if _, refused := refusalIn(err); refused {
		return nil
	} else if err != nil {
		return err
	}
	s.changeRule(chunk, rule)
	chunk.Inherited = inherited
	chunk.Rationale = cmp.Or(p.Rationale, chunk.Rationale)
	if sameEndpoint(united, p.Endpoint()) { // else the agent has replayed only a part of it
		chunk.Validation = p.Validation
	} else if p.Validation != "" {
		chunk.Validation = "Each part was replayed when it was proposed. The latest: " + p.Validation
	}
	return nil
}

func (s *submission) count(chunk, p *store.Chunk) error {
	addHits(chunk, p)
	s.topics |= watch.Records
	return s.intake.SaveEvidence(chunk)
}

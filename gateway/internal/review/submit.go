package review

import (
	"cmp"
	"context"
	"fmt"
	"math"
	"slices"
	"time"

	"github.com/google/uuid"
	"google.golang.org/protobuf/proto"

	"github.com/openshell/openshell/gateway/internal/store"
	"github.com/openshell/openshell/gateway/internal/watch"
	openshellv1 "github.com/openshell/openshell/proto/openshell/v1"
)

// A batchJob is a submitted batch, with its checked candidates and then its result.
type batchJob struct {
	*openshellv1.SubmitPolicyAnalysisRequest
	actor string
	// For each item of the batch, either candidates or problems has an entry that is not nil.
	candidates []*store.Proposal
	problems   []error

	response *openshellv1.SubmitPolicyAnalysisResponse
	err      error
	// mayBeStored is set once only the commit is left.
	mayBeStored bool
}

// Submit records a batch of candidates. A bad one is refused in the response, and
// the others still count.
func (s *Service) Submit(
	ctx context.Context, actor string, batch *openshellv1.SubmitPolicyAnalysisRequest,
) (*openshellv1.SubmitPolicyAnalysisResponse, error) {
	if err := checkLength("proposals", len(batch.GetProposedChunks())); err != nil {
		return nil, err
	}
	if err := checkText("the sender id", batch.GetSenderId(), maxIDBytes); err != nil {
		return nil, err
	}
	if err := checkName(batch.GetName()); err != nil {
		return nil, err
	}
	if batch.GetBatchNumber() > math.MaxInt64 {
		return nil, invalid("the batch number is over the limit of 63 bits")
	}
	job := &batchJob{SubmitPolicyAnalysisRequest: batch, actor: actor}
	for _, item := range batch.GetProposedChunks() {
		candidate, err := readCandidate(item, batch.GetAnalysisMode() == "agent_authored", s.network, time.Now().UnixMilli())
		job.candidates, job.problems = append(job.candidates, candidate), append(job.problems, err)
	}
	if err := s.storeBatch(ctx, job); err != nil {
		return nil, err
	}
	return job.response, job.err
}

// A submission is a change that takes candidates.
type submission struct {
	*change
	writer *store.BatchWriter
	// pending is negative until it has been counted. pendingFiles is counted with it.
	pending, pendingFiles int
}

// take stores one batch, unless it repeats its sender's last. It returns only the store's errors,
// which fail the whole group. An error of the sender's goes into the job.
func (s *submission) take(job *batchJob) (err error) {
	s.actor = job.actor
	if id := job.GetSandboxId(); id != "" && id != s.sandbox.ID {
		job.err = errorf(NotFound, "the sandbox with the id %s is gone; %q now names another", quote(id), s.sandbox.Name)
		return nil
	}
	sender, number := store.Sender{SandboxID: s.sandbox.ID, ID: job.GetSenderId()}, int64(job.GetBatchNumber())
	if sender.ID == "" || number == 0 {
		job.response, err = s.submit(job)
		return err
	}
	last, err := s.writer.LastBatch(sender)
	switch {
	case err != nil:
		return err
	case number == last.Number:
		job.response = last.Response
		return nil
	case number < last.Number:
		job.err = errorf(WrongState, "batch %d comes after batch %d of the same sender", number, last.Number)
		return nil
	}
	job.response, err = s.submit(job)
	s.writer.SaveBatch(sender, store.Batch{Number: number, Response: job.response})
	return err
}

func (s *submission) submit(job *batchJob) (*openshellv1.SubmitPolicyAnalysisResponse, error) {
	response := &openshellv1.SubmitPolicyAnalysisResponse{}
	for i, err := range job.problems {
		outcome := &openshellv1.ChunkOutcome{}
		response.Outcomes = append(response.Outcomes, outcome)
		var proposed, proposal *store.Proposal
		if err == nil {
			proposed = new(*job.candidates[i]) // the transaction may be tried again
			proposed.CommonAncestors = slices.Clone(proposed.CommonAncestors)
			proposal, err = s.assign(proposed)
		}
		if isBadProposal(err) {
			outcome.Refusal = err.Error()
			response.RejectedChunks++
			response.RejectionReasons = append(response.RejectionReasons, fmt.Sprintf("proposal %d: %s", i+1, err))
			continue
		} else if err != nil {
			return nil, err
		}
		response.AcceptedChunks++
		if proposal != nil {
			outcome.ChunkId, outcome.Status, outcome.IsNew = proposal.ID, string(proposal.Status), proposal == proposed
			response.AcceptedChunkIds = append(response.AcceptedChunkIds, proposal.ID)
		}
	}
	return response, nil
}

func (s *submission) isCovered(candidate *store.Proposal) (bool, error) {
	active, err := s.activePolicy()
	if err != nil {
		return false, err
	}
	rule, err := active.ruleCovering(s.ctx, candidate)
	return rule != "", err
}

// assign returns the proposal that took a candidate, or nil if the policy covers it.
func (s *submission) assign(candidate *store.Proposal) (*store.Proposal, error) {
	related, err := s.writer.ProposalsWithKey(s.sandbox.ID, candidate.Key)
	if err != nil {
		return nil, err
	}
	related = slices.DeleteFunc(slices.Clone(related), func(proposal *store.Proposal) bool {
		return proposal.EndedWithParent && proposal.ParentID == "" // it was revoked in another sandbox
	})
	if candidate.Operation != "" {
		return s.assignOperation(candidate, related)
	}
	related = slices.DeleteFunc(related, func(proposal *store.Proposal) bool { return proposal.Operation != "" })
	if !candidate.HasRule() && len(related) > 0 { // it has one proposal, whichever program was refused
		return related[0], s.count(related[0], candidate)
	}
	// Denials and suggestions of one access are one proposal. Of other origins, only identical rules are.
	i := slices.IndexFunc(related, func(proposal *store.Proposal) bool {
		if proposal.ParentID != "" {
			return false
		}
		if proposal.Origin == store.FromFlag && candidate.Stage == stageAddress { // the addresses of a host that was typed
			return true
		}
		if needsOwnApproval(proposal) || needsOwnApproval(candidate) {
			return proposal.Origin == candidate.Origin && Token(proposal) == Token(candidate)
		}
		return true
	})
	if i >= 0 && related[i].Origin == store.Suggested && candidate.Origin == store.FromDenial {
		// The suggested access has now been denied, so it counts as a denial from here on.
		related[i].Origin = store.FromDenial
		related[i].Rationale = candidate.Rationale
		related[i].FirstSeenMs = candidate.FirstSeenMs
	}
	switch {
	case i < 0:
		covered, err := s.isCovered(candidate)
		if err != nil || covered {
			return nil, err
		}
		return candidate, s.open(candidate)
	case candidate.Origin == store.Suggested && related[i].Status != store.Pending: // a suggestion opens no follow-up
		return related[i], nil
	case related[i].Status == store.Pending:
		return related[i], s.merge(related[i], candidate)
	default:
		return s.assignUnder(treeOf(related[i], related), candidate)
	}
}

// open stores a candidate as a pending proposal.
func (s *submission) open(candidate *store.Proposal) (err error) {
	if s.pending < 0 {
		if s.pending, err = s.tx.CountPending(s.sandbox.ID); err != nil {
			return err
		}
		if s.pendingFiles, err = s.tx.CountPendingFiles(s.sandbox.ID); err != nil {
			return err
		}
	}
	if candidate.IsFile() && s.pendingFiles >= maxPendingFiles {
		return badProposalf("the sandbox is at the limit of 1,000 pending proposals for files and sockets; decide or clear some")
	}
	if s.pending >= maxPendingProposals {
		return badProposalf("the sandbox is at the limit of 10,000 pending proposals; decide or clear some")
	}
	if err := s.restrictNew(candidate); err != nil {
		return err
	}
	s.pending++
	if candidate.IsFile() {
		s.pendingFiles++
	}
	s.sandbox.DraftVersion++
	candidate.ID, candidate.SandboxID, candidate.DraftVersion = uuid.NewString(), s.sandbox.ID, s.sandbox.DraftVersion
	candidate.Status = store.Pending
	candidate.CreatedAtMs = s.nowMs
	candidate.RuleVersion = candidate.DraftVersion
	candidate.HostChecked = true
	if err := s.writer.InsertProposal(candidate); err != nil {
		return err
	}
	description := describe(candidate)
	if candidate.ParentID != "" {
		description += ", as a follow-up of " + shortID(candidate.ParentID)
	}
	return s.record(store.EventProposed, candidate.ID, description)
}

// merge adds a candidate to a pending proposal.
func (s *submission) merge(proposal, candidate *store.Proposal) error {
	if proposal.Edited { // a person has said what it is to allow
		return s.count(proposal, candidate)
	}
	// Most candidates are plain repeats, which need no new rule.
	if !slices.Equal(proposal.Findings, candidate.Findings) || !proto.Equal(proposal.Endpoint(), candidate.Endpoint()) {
		if err := s.widen(proposal, candidate); err != nil {
			return err
		}
		setFindings(proposal, s.network, Findings(proposal), candidate.Findings)
	}
	s.joinGroup(proposal, candidate.GroupTitle)
	proposal.Stage = moreSerious(proposal.Stage, candidate.Stage)
	proposal.CommonAncestors = slices.DeleteFunc(proposal.CommonAncestors, func(path string) bool {
		return !slices.Contains(candidate.CommonAncestors, path)
	})
	return s.count(proposal, candidate)
}

// widen adds a candidate's addresses and request rules to a pending proposal. A rule that is full stays
// as it is, and once it is approved the rest opens a follow-up.
func (s *submission) widen(proposal, candidate *store.Proposal) (err error) {
	united, inherited := combine(proposal, candidate)
	if inherited && !sameEndpoint(united, proposal.Endpoint()) {
		if united, _, err = s.restrict(united); err != nil {
			return err
		}
	}
	if sameEndpoint(united, proposal.Endpoint()) {
		return nil
	}
	rule, err := s.withEndpoint(proposal.Rule, united)
	if isBadProposal(err) {
		return nil
	} else if err != nil {
		return err
	}
	s.changeRule(proposal, rule)
	proposal.Inherited = inherited
	proposal.Rationale = cmp.Or(candidate.Rationale, proposal.Rationale)
	if sameEndpoint(united, candidate.Endpoint()) { // else the agent has replayed only a part of it
		proposal.Validation = candidate.Validation
	} else if candidate.Validation != "" {
		proposal.Validation = "Each part was replayed when it was proposed. The latest: " + candidate.Validation
	}
	return nil
}

// count adds a candidate's hits to a proposal, and saves that.
func (s *submission) count(proposal, candidate *store.Proposal) error {
	addHits(proposal, candidate)
	s.topics |= watch.Records
	return s.writer.SaveEvidence(proposal)
}

package review

import (
	"context"
	"slices"
	"time"

	"github.com/openshell/openshell/gateway/internal/store"
	"github.com/openshell/openshell/internal/findings"
	openshellv1 "github.com/openshell/openshell/proto/openshell/v1"
)

// Decisions is what a reviewer's call did.
type Decisions struct {
	Result
	Decided []*Decided
	// Skipped counts the proposals that ApproveAll passed over.
	Skipped uint32
	// Elsewhere is what the call did in the user's other sandboxes.
	Elsewhere []Decisions
}

// Terms are the conditions of an approval.
type Terms struct {
	// Duration is zero if it is for good.
	Duration time.Duration
	// AsLastShown binds a proposal without a token to what the actor was last shown of it.
	AsLastShown bool
	// Audit lets every request pass, and has them sampled.
	Audit bool
	// Everywhere extends it to all sandboxes of the sandbox's user.
	Everywhere bool
	// CallerUID is the local user who decides. It is zero for root, and for a remote caller.
	CallerUID uint32
}

// Approve approves proposals in one revision: all of them, or none.
func (s *Service) Approve(
	ctx context.Context, ref Ref, actor string, named []*openshellv1.DraftChunkApproval, terms Terms,
) (Decisions, error) {
	return s.decideEach(ctx, ref, actor, named, func(d *decisionTx, proposal *store.Proposal, token string) error {
		if err := d.takeScope(terms); err != nil {
			return err
		}
		if err := d.checkReviewed(proposal, token, terms.AsLastShown); err != nil {
			return err
		}
		if terms.Audit {
			return d.inspect(proposal, terms.Duration)
		}
		return d.approveFor(proposal, terms.Duration)
	})
}

// Reject rejects proposals, and revokes those that are approved, in one revision.
func (s *Service) Reject(
	ctx context.Context, ref Ref, actor string, named []*openshellv1.DraftChunkApproval, reason string,
) (Decisions, error) {
	if err := checkText("the reason", reason, maxProseBytes); err != nil {
		return Decisions{}, err
	}
	return s.decideEach(ctx, ref, actor, named,
		func(d *decisionTx, proposal *store.Proposal, _ string) error { return d.refuse(proposal, reason) })
}

// Tolerance says which findings do not keep ApproveAll from approving a proposal.
type Tolerance int

// The tolerances.
const (
	NoFindings Tolerance = iota
	OnlyNotices
	AnyFindings
)

func (t Tolerance) admits(proposal *store.Proposal) bool {
	found := Findings(proposal)
	return len(found) == 0 || t == AnyFindings || (t == OnlyNotices && !findings.HasWarning(found))
}

// ApproveAll approves the pending proposals, or those of them that are named. It skips stale
// tokens, the origins and kinds that need an approval of their own, and findings beyond the tolerance.
func (s *Service) ApproveAll(
	ctx context.Context, ref Ref, actor string, named []*openshellv1.DraftChunkApproval, tolerance Tolerance,
) (Decisions, error) {
	approveOrSkip := func(d *decisionTx, proposal *store.Proposal, token string) error {
		switch {
		case proposal.Status == store.Rejected:
			return errorf(WrongState, "proposal %s is rejected, not pending", shortID(proposal.ID))
		case proposal.Status == store.Approved:
			return nil
		case isStale(token, proposal), needsOwnApproval(proposal), !tolerance.admits(proposal):
			d.skipped[proposal.ID] = true
			return nil
		}
		return d.approveFor(proposal, 0)
	}
	if len(named) > 0 {
		return s.decideEach(ctx, ref, actor, named, approveOrSkip)
	}
	return s.decide(ctx, ref, actor, func(d *decisionTx) error {
		pending, err := d.tx.Proposals(d.sandbox.ID, store.Pending)
		if err != nil {
			return err
		}
		if len(pending) == 0 {
			return errorf(WrongState, "sandbox %q has no pending proposals", d.sandbox.Name)
		}
		for _, proposal := range slices.Backward(pending) {
			if err := approveOrSkip(d, proposal, ""); err != nil {
				return err
			}
		}
		return nil
	})
}

func isStale(token string, proposal *store.Proposal) bool {
	return token != "" && token != Token(proposal)
}

func (s *Service) decideEach(ctx context.Context, ref Ref, actor string, named []*openshellv1.DraftChunkApproval,
	decide func(d *decisionTx, proposal *store.Proposal, token string) error,
) (Decisions, error) {
	if len(named) == 0 {
		return Decisions{}, invalid("a proposal id is required")
	}
	if err := checkLength("proposal ids", len(named)); err != nil {
		return Decisions{}, err
	}
	return s.decide(ctx, ref, actor, func(d *decisionTx) error {
		for _, approval := range named {
			proposal, err := FindProposal(d.tx, d.sandbox, approval.GetChunkId())
			if err == nil {
				err = decide(d, proposal, approval.GetReviewToken())
			}
			if err != nil {
				return err
			}
		}
		return nil
	})
}

func (s *Service) decide(ctx context.Context, ref Ref, actor string, choose func(*decisionTx) error) (Decisions, error) {
	var d *decisionTx
	result, err := s.update(ctx, ref, actor, func(c *change) error {
		d = newDecisionTx(c)
		if err := choose(d); err != nil {
			return err
		}
		if err := d.noteOffers(); err != nil {
			return err
		}
		if err := d.share(); err != nil {
			return err
		}
		return d.putInForce()
	})
	if err != nil {
		return Decisions{}, err
	}
	decisions := Decisions{Result: result, Decided: d.decided, Skipped: uint32(len(d.skipped))}
	if d.userVersion > 0 {
		err = s.spread(context.WithoutCancel(ctx), actor, &decisions)
	}
	return decisions, err
}

// revokedWith returns an approved proposal, and then all that revoking it must end.
func revokedWith(tx store.Tx, proposal *store.Proposal) ([]*store.Proposal, error) {
	related, err := tx.ProposalsWithKey(proposal.SandboxID, proposal.Key)
	if err != nil {
		return nil, err
	}
	others := slices.DeleteFunc(related, func(other *store.Proposal) bool {
		return other.ID == proposal.ID || other.Status == store.Rejected || parentID(other) != parentID(proposal)
	})
	if proposal.ParentID != "" && !isOnlyFilter(proposal, others) {
		others = nil
	}
	return append([]*store.Proposal{proposal}, others...), nil
}

// isOnlyFilter reports whether a follow-up is all that filters the requests of its
// parent and its siblings, so that to revoke it alone would widen access.
func isOnlyFilter(followUp *store.Proposal, others []*store.Proposal) bool {
	granted := func(proposal *store.Proposal) bool { return proposal.Status == store.Approved }
	filters := func(proposal *store.Proposal) bool { return granted(proposal) && filtersAsMuch(proposal, followUp) }
	return filters(followUp) && slices.ContainsFunc(others, granted) && !slices.ContainsFunc(others, filters)
}

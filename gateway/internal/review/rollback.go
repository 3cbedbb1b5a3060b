package review

import (
	"context"
	"fmt"
	"slices"

	"github.com/openshell/openshell/gateway/internal/store"
	"github.com/openshell/openshell/policy"
)

// Rollback restores a revision's base and approvals. Its timed approvals that
// have run out stay ended, and are counted as skipped. The user's layer and approvals everywhere stay as they are.
func (s *Service) Rollback(ctx context.Context, ref Ref, actor string, version uint32) (Decisions, error) {
	if version == 0 {
		return Decisions{}, invalid("a policy version is required; they count from 1")
	}
	return s.decide(ctx, ref, actor, func(d *decisionTx) error {
		revision, err := FindRevision(d.tx, d.sandbox, version)
		if err != nil || version == d.sandbox.PolicyVersion {
			return err
		}
		d.newBase = &basePolicy{hash: revision.BaseHash}
		if d.newBase.policy, err = d.tx.Base(d.sandbox.ID, version); err != nil {
			return err
		}
		if err := d.record(store.EventRolledBack, "", fmt.Sprintf("to policy version %d", version)); err != nil {
			return err
		}
		return d.restoreGrants(version)
	})
}

func (d *decisionTx) restoreGrants(version uint32) error {
	grants, err := d.tx.Grants(d.sandbox.ID, version)
	if err != nil {
		return err
	}
	wanted := map[string]store.Grant{}
	for _, grant := range grants {
		if grant.ExpiresAtMs > 0 && grant.ExpiresAtMs <= d.nowMs {
			d.skipped[grant.ProposalID] = true
		} else {
			wanted[grant.ProposalID] = grant
		}
	}
	proposals, err := d.tx.Proposals(d.sandbox.ID, "")
	if err != nil {
		return err
	}
	for _, proposal := range slices.Backward(proposals) {
		if proposal.Everywhere { // it is the user's, and not this sandbox's
			continue
		}
		if grant, found := wanted[proposal.ID]; found {
			err = d.restoreGrant(proposal, grant)
		} else if proposal.Status == store.Approved {
			before := *proposal
			proposal.Status, proposal.ExpiresAtMs, proposal.HostChecked = store.Rejected, 0, true
			proposal.RejectionReason = fmt.Sprintf("rolled back to policy version %d", version)
			err = d.set(proposal, &before)
		}
		if err != nil {
			return err
		}
	}
	return nil
}

// restoreGrant approves a proposal with the rule and the end that it had in a revision.
func (d *decisionTx) restoreGrant(proposal *store.Proposal, grant store.Grant) error {
	if proposal.HasRule() && policy.Hash(grant.Rule) != Token(proposal) {
		if err := d.replaceRule(proposal, grant.Rule, "rolled back"); err != nil {
			return err
		}
	}
	if proposal.Status == store.Approved && proposal.ExpiresAtMs == grant.ExpiresAtMs {
		return nil
	}
	return d.approve(proposal, grant.ExpiresAtMs)
}

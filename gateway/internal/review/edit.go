package review

import (
	"cmp"
	"context"
	"slices"

	"github.com/openshell/openshell/gateway/internal/store"
	"github.com/openshell/openshell/internal/text"
	"github.com/openshell/openshell/policy"
	sandboxv1 "github.com/openshell/openshell/proto/openshell/sandbox/v1"
)

// Edit replaces a pending proposal's rule, and says whether the new one allows what was denied.
func (s *Service) Edit(
	ctx context.Context, ref Ref, actor, prefix, token string, sent *sandboxv1.NetworkPolicyRule,
) (proposal *store.Proposal, fixes bool, err error) {
	if len(sent.GetEndpoints()) == 0 || len(sent.GetBinaries()) == 0 {
		return nil, false, invalid("the rule needs at least one endpoint and one binary; to allow nothing, reject the proposal")
	}
	if name := sent.GetName(); len(name) > maxRuleNameBytes || text.Printable(name) != name {
		return nil, false, invalid("a rule name must be printable, and within the limit of %d bytes", maxRuleNameBytes)
	}
	_, err = s.update(ctx, ref, actor, func(c *change) error {
		if proposal, err = FindProposal(c.tx, c.sandbox, prefix); err != nil {
			return err
		}
		if !proposal.HasRule() {
			return errorf(WrongState, "proposal %s is for a %s, and has no rule to edit", shortID(proposal.ID), proposal.Kind)
		}
		if proposal.Status != store.Pending {
			return errorf(WrongState, "proposal %s is %s, and only a pending proposal can be edited", shortID(proposal.ID),
				proposal.Status)
		}
		if err := c.checkReviewed(proposal, token, false); err != nil {
			return err
		}
		rule, err := normalizeRule(cmp.Or(sent.GetName(), proposal.Rule.GetName()), sent, s.network)
		if err != nil {
			return invalid("%v", err)
		}
		fixes, err = c.fixes(rule, proposal)
		if err != nil || policy.Hash(rule) == Token(proposal) {
			return err
		}
		ofOldRule := policy.SecurityNotes(proposal.Rule, s.network)
		said := slices.DeleteFunc(Findings(proposal), func(f policy.Finding) bool { return slices.Contains(ofOldRule, f.Text) })
		c.changeRule(proposal, rule)
		proposal.Edited, proposal.Inherited = true, false
		setFindings(proposal, s.network, said)
		if err := c.tx.SaveEvidence(proposal); err != nil {
			return err
		}
		if err := c.tx.SaveShownVersion(c.sandbox.ID, actor, proposal.ID, proposal.RuleVersion); err != nil {
			return err
		}
		return c.record(store.EventEdited, proposal.ID, "now "+describe(proposal))
	})
	return proposal, fixes, err
}

// fixes reports whether a rule alone allows a proposal's connection.
func (c *change) fixes(rule *sandboxv1.NetworkPolicyRule, proposal *store.Proposal) (bool, error) {
	alone := newActive(Parts{Whole: policy.Merge(nil, []*sandboxv1.NetworkPolicyRule{rule})}, c.network, "", 0)
	return alone.allowsName(c.ctx, proposal)
}

// changeRule gives a proposal a new rule, and drops the validation result of the old one.
func (c *change) changeRule(proposal *store.Proposal, rule *sandboxv1.NetworkPolicyRule) {
	c.sandbox.DraftVersion++
	proposal.Rule, proposal.RuleVersion, proposal.Validation = rule, c.sandbox.DraftVersion, ""
}

// checkReviewed fails if the actor has seen the proposal, but not with the rule that it has now.
func (c *change) checkReviewed(proposal *store.Proposal, token string, asLastShown bool) error {
	stale := isStale(token, proposal)
	if token == "" && asLastShown && proposal.Status == store.Pending && proposal.RuleVersion > proposal.DraftVersion {
		shown, err := c.tx.ShownVersion(proposal, c.actor)
		if err != nil {
			return err
		}
		stale = shown >= proposal.DraftVersion && shown < proposal.RuleVersion
	}
	if !stale {
		return nil
	}
	return staleError("the rule of proposal %s is not the one that was reviewed", proposal.ID)
}

// NoteShown records that the actor has seen a proposal, or with an empty id all pending ones.
func (s *Service) NoteShown(ctx context.Context, ref Ref, actor, proposalID string, draftVersion uint64) error {
	_, err := s.update(ctx, ref, actor, func(c *change) error {
		if proposalID != "" {
			proposal, err := FindProposal(c.tx, c.sandbox, proposalID)
			if err != nil {
				return err
			}
			proposalID = proposal.ID
		}
		return c.tx.SaveShownVersion(c.sandbox.ID, actor, proposalID, int64(min(draftVersion, uint64(c.sandbox.DraftVersion))))
	})
	return err
}

package review

import (
	"context"
	"errors"
	"fmt"
	"slices"

	"github.com/google/uuid"

	"github.com/openshell/openshell/gateway/internal/store"
	"github.com/openshell/openshell/internal/apiconst"
)

// A decision for all of a user's sandboxes is stored once for the user, and each sandbox has a copy of it as a
// proposal of its own. So lists, revisions, the history and expiry treat it like any other. The copies are made
// one sandbox at a time, each in its own transaction, so that no sandbox's limit can stop a revoke in another.

// sharedIDLength is how much of its id a proposal has in common with its copies.
const sharedIDLength = 24

func sharedID(id string) string { return id[:min(len(id), sharedIDLength)] }

// takeScope has the approvals that follow hold everywhere, if the terms say so and the caller may.
func (d *decisionTx) takeScope(terms Terms) error {
	switch {
	case !terms.Everywhere:
		return nil
	case d.sandbox.UserKey == "":
		return errorf(WrongState, "sandbox %q belongs to no user, so nothing can be decided everywhere from it; "+
			"it gets one from its next run, unless that has an agent's credential", d.sandbox.Name)
	case terms.CallerUID != 0 && terms.CallerUID != d.sandbox.OwnerUID:
		return errorf(WrongState, "sandbox %q was last run by another user, uid %d, so only they or root can decide for all of theirs",
			d.sandbox.Name, d.sandbox.OwnerUID)
	}
	d.everywhere = true
	return nil
}

// share stores for the user what has been decided everywhere, and takes away what has been revoked.
func (d *decisionTx) share() error {
	if d.copying || d.sandbox.UserKey == "" {
		return nil
	}
	for _, decided := range d.decided {
		var err error
		switch proposal := decided.Proposal; {
		case !proposal.Everywhere:
		case d.everywhere && proposal.Status == store.Approved:
			err = d.saveForUser(proposal)
		case d.refusing: // also for a repeat, since the first try may not have reached every sandbox
			if err = d.changeUser(); err == nil {
				err = d.tx.DeleteUserApproval(d.sandbox.UserKey, sharedID(proposal.ID))
			}
		}
		if err != nil {
			return err
		}
	}
	return nil
}

// changeUser raises the user's version, once in a transaction.
func (d *decisionTx) changeUser() (err error) {
	if d.userVersion > 0 {
		return nil
	}
	if d.userVersion, err = d.tx.NextUserVersion(d.sandbox.UserKey); err != nil {
		return err
	}
	return d.tx.PruneUserDecisions(d.sandbox.UserKey, d.nowMs)
}

func (d *decisionTx) saveForUser(proposal *store.Proposal) error {
	if err := d.changeUser(); err != nil {
		return err
	}
	shared := &store.UserDecision{Proposal: *proposal, Version: d.userVersion}
	shared.ID, shared.ParentID = sharedID(proposal.ID), sharedID(proposal.ParentID)
	if proposal.Origin != store.FromPreset && proposal.Origin != store.FromFlag {
		// Another sandbox's base may limit the requests to this host, although this one's does not.
		isPlain := !needsOwnApproval(proposal) && !proposal.Edited && !isInspected(proposal.Endpoint())
		shared.Origin, shared.Inherited = store.FromElsewhere, proposal.Inherited || isPlain
	}
	return d.tx.SaveUserDecision(d.sandbox.UserKey, shared)
}

// spread brings all of a user's sandboxes up to date with decisions that were made in one.
func (s *Service) spread(ctx context.Context, actor string, decisions *Decisions) error {
	var ids []string
	err := s.store.View(ctx, func(tx store.Tx) (err error) {
		ids, err = tx.SandboxesOf(decisions.Sandbox.UserKey)
		return err
	})
	if err == nil {
		decisions.Elsewhere, err = forEachSandbox(ids, func(id string) (Decisions, error) { return s.catchUp(ctx, actor, id) })
	}
	if err != nil {
		return fmt.Errorf("the decision is stored, but has not reached all of the user's sandboxes, so repeat it: %w", err)
	}
	return nil
}

// forEachSandbox goes on after a failure, and passes over a sandbox that has been deleted.
func forEachSandbox(ids []string, apply func(id string) (Decisions, error)) (done []Decisions, failure error) {
	for _, id := range ids {
		decisions, err := apply(id)
		switch {
		case err == nil:
			done = append(done, decisions)
		case store.IsUnavailable(err):
			return done, err
		case !hasCode(err, NotFound):
			failure = errors.Join(failure, err)
		}
	}
	return done, failure
}

// CatchUpAll finishes the decisions that a gateway was spreading when it stopped.
func (s *Service) CatchUpAll(ctx context.Context, actor string) ([]Decisions, error) {
	var ids []string
	err := s.store.View(ctx, func(tx store.Tx) (err error) {
		ids, err = tx.SandboxesBehind()
		return err
	})
	if err != nil {
		return nil, err
	}
	return forEachSandbox(ids, func(id string) (Decisions, error) { return s.catchUp(ctx, actor, id) })
}

// catchUp has a sandbox take its user's decisions. If it has no room for the approvals, it takes only the revokes.
func (s *Service) catchUp(ctx context.Context, actor, id string) (Decisions, error) {
	decisions, tooLarge := s.decide(ctx, WithID(id), actor, func(d *decisionTx) error { return d.copyUserDecisions(true) })
	if !hasCode(tooLarge, WrongState) && !hasCode(tooLarge, Invalid) {
		return decisions, tooLarge
	}
	return s.decide(ctx, WithID(id), actor, func(d *decisionTx) error {
		if err := d.record(store.EventRejected, "", "new approvals everywhere do not hold here: "+tooLarge.Error()); err != nil {
			return err
		}
		return d.copyUserDecisions(false)
	})
}

func (d *decisionTx) copyUserDecisions(withApprovals bool) error {
	d.everywhere, d.copying = true, true
	version, err := d.tx.UserVersion(d.sandbox.UserKey)
	if err != nil || version == d.sandbox.UserVersion {
		return err
	}
	shared, err := d.tx.UserDecisions(d.sandbox.UserKey, d.nowMs)
	if err != nil {
		return err
	}
	if err := d.revokeAllBut(shared); err != nil {
		return err
	}
	for _, decision := range shared {
		// One that the sandbox has taken before may have been replaced there since, as a share is by a hide.
		if decision.Version > d.sandbox.UserVersion && withApprovals {
			if err := d.copyDecision(decision.Proposal); err != nil {
				return err
			}
		}
	}
	d.sandbox.UserVersion = version
	return nil
}

// revokeAllBut revokes the copies of approvals that the user no longer has.
func (d *decisionTx) revokeAllBut(shared []store.UserDecision) error {
	kept := map[string]bool{}
	for _, decision := range shared {
		kept[decision.ID] = decision.Status == store.Approved
	}
	approved, err := d.tx.Proposals(d.sandbox.ID, store.Approved)
	if err != nil {
		return err
	}
	for _, proposal := range slices.Backward(approved) {
		hasRunOut := proposal.ExpiresAtMs > 0 && proposal.ExpiresAtMs <= d.nowMs
		if !proposal.Everywhere || kept[sharedID(proposal.ID)] || hasRunOut || d.seen[proposal.ID] {
			continue
		}
		// Nobody has refused it in this sandbox, so its next denial is proposed anew, beside it.
		proposal.EndedWithParent = true
		if proposal.Origin == store.FromDenial {
			proposal.Origin = store.FromElsewhere
			if err := d.tx.SaveEvidence(proposal); err != nil {
				return err
			}
		}
		if err := d.reject(proposal, "revoked in another sandbox"); err != nil {
			return err
		}
	}
	return nil
}

// copyDecision gives the sandbox's copy of a decision its status, and makes the copy if there is none.
func (d *decisionTx) copyDecision(shared store.Proposal) error {
	proposal, err := d.findCopy(shared.ID)
	if err != nil {
		return err
	}
	if shared.Status != store.Approved {
		if proposal == nil {
			_, err = d.insertCopy(shared)
		}
		return err
	}
	if hidden, err := d.isHidden(shared.Key); err != nil || (hidden && proposal == nil) {
		return err
	}
	if proposal == nil {
		// It is stored as rejected for a moment, since a parent may have only one pending follow-up.
		if proposal, err = d.insertCopy(shared); err != nil {
			return err
		}
	}
	if !proposal.HasRule() {
		return d.approveFile(proposal, shared.ExpiresAtMs)
	}
	if err := d.restrictForApproval(proposal); err != nil {
		return err
	}
	return d.approve(proposal, shared.ExpiresAtMs)
}

// findCopy returns nil if the sandbox has no copy of a decision.
func (d *decisionTx) findCopy(id string) (*store.Proposal, error) {
	if id == "" {
		return nil, nil
	}
	found, err := d.tx.ProposalsWithPrefix(d.sandbox.ID, id, 1)
	if len(found) == 0 {
		return nil, err
	}
	return found[0], nil
}

func (d *decisionTx) insertCopy(proposal store.Proposal) (*store.Proposal, error) {
	parent, err := d.findCopy(proposal.ParentID)
	if err != nil {
		return nil, err
	}
	proposal.ID, proposal.ParentID = proposal.ID+uuid.NewString()[sharedIDLength:], ""
	if parent != nil {
		proposal.ParentID = parent.ID
	}
	proposal.ExpiresAtMs, proposal.Everywhere = 0, true
	return &proposal, d.insertRejected(&proposal)
}

// isHidden reports whether the sandbox hides a path that a key would open. Its own word wins over one for all sandboxes.
func (d *decisionTx) isHidden(key store.Key) (bool, error) {
	if key.Kind != store.File || key.Access == apiconst.Hide {
		return false, nil
	}
	hides, err := d.tx.ProposalsWithKey(d.sandbox.ID, opposites(key)[0])
	return slices.ContainsFunc(hides, func(hide *store.Proposal) bool { return hide.Status == store.Approved }), err
}

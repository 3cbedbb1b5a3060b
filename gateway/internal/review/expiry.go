package review

import (
	"context"
	"errors"
	"slices"
	"time"

	"github.com/openshell/openshell/gateway/internal/store"
)

// MaxDuration is the longest that a timed approval may last.
const MaxDuration = 366 * 24 * time.Hour

// approveFor approves a proposal for a duration, or with zero for good. A follow-up includes its
// parent's access, so it never outlasts the parent.
func (d *decisionTx) approveFor(proposal *store.Proposal, duration time.Duration) error {
	if err := d.restrictForApproval(proposal); err != nil {
		return err
	}
	var end int64
	if duration > 0 {
		end = d.nowMs + duration.Milliseconds()
	}
	if !proposal.HasRule() {
		return d.approveFile(proposal, end)
	}
	if proposal.ParentID == "" && proposal.Status != store.Approved {
		return d.approve(proposal, end)
	}
	related, err := d.tx.ProposalsWithKey(d.sandbox.ID, proposal.Key)
	if err != nil {
		return err
	}
	granted := slices.DeleteFunc(related, func(other *store.Proposal) bool {
		return other.ID == proposal.ID || other.Status != store.Approved || parentID(other) != parentID(proposal)
	})
	parentsOldEnd := proposal.ExpiresAtMs
	// A follow-up that filters requests must not end before an approval that does not filter them.
	// An agent ends it by its own clock, and without the gateway the other would then allow every request.
	outlastsIt := func(other *store.Proposal) bool {
		return !enforces(other.Endpoint()) && (other.ExpiresAtMs == 0 || other.ExpiresAtMs > end)
	}
	at := slices.IndexFunc(granted, outlastsIt)
	if at >= 0 && end > 0 && proposal.ParentID != "" && enforces(proposal.Endpoint()) {
		return errorf(WrongState, "the end of proposal %s would widen access; approve it for good, and give proposal %s the end",
			shortID(proposal.ID), shortID(granted[at].ID))
	}
	at = slices.IndexFunc(granted, func(other *store.Proposal) bool { return other.ID == proposal.ParentID })
	if at >= 0 {
		end = sooner(end, granted[at].ExpiresAtMs)
	}
	if err := d.approve(proposal, end); err != nil {
		return err
	}
	if proposal.ParentID != "" {
		return nil
	}
	for _, followUp := range granted {
		next := sooner(end, followUp.ExpiresAtMs)
		if followUp.ExpiresAtMs == parentsOldEnd {
			next = end
		}
		if next != followUp.ExpiresAtMs || d.everywhere {
			if err := d.approve(followUp, next); err != nil {
				return err
			}
		}
	}
	return nil
}

// sooner returns the earlier of two ends, of which zero means never.
func sooner(a, b int64) int64 {
	if a == 0 || b == 0 {
		return max(a, b)
	}
	return min(a, b)
}

// ExpireNext ends the approvals of one sandbox whose time has run out. If there are
// none, it returns when the next ends, or zero.
func (s *Service) ExpireNext(ctx context.Context, actor string) (_ Decisions, nextMs int64, err error) {
	var first *store.Proposal
	err = s.store.View(ctx, func(tx store.Tx) (err error) {
		first, err = tx.NextToExpire()
		return err
	})
	switch {
	case errors.Is(err, store.ErrNotFound):
		return Decisions{}, 0, nil
	case err != nil:
		return Decisions{}, 0, err
	case first.ExpiresAtMs > time.Now().UnixMilli():
		return Decisions{}, first.ExpiresAtMs, nil
	}
	decisions, err := s.decide(ctx, WithID(first.SandboxID), actor, func(d *decisionTx) error {
		approved, err := d.tx.Proposals(d.sandbox.ID, store.Approved)
		if err != nil {
			return err
		}
		for _, proposal := range slices.Backward(approved) {
			if proposal.ExpiresAtMs == 0 || proposal.ExpiresAtMs > d.nowMs || d.seen[proposal.ID] {
				continue
			}
			if err := d.end(proposal, "expired", true); err != nil {
				return err
			}
		}
		return nil
	})
	return decisions, first.ExpiresAtMs, err
}

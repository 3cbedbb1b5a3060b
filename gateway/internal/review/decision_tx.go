package review

import (
	"cmp"
	"slices"
	"strings"
	"sync"
	"time"

	"github.com/openshell/openshell/gateway/internal/store"
	"github.com/openshell/openshell/gateway/internal/watch"
	"github.com/openshell/openshell/internal/text"
	"github.com/openshell/openshell/policy"
)

// Decided is a proposal after a decision.
type Decided struct {
	Proposal *store.Proposal
	Previous store.Status
	// Event is empty for a repeat, which changed nothing.
	Event store.EventType
	// StillAllowedBy is a rule that allows a rejected proposal's access all the same.
	StillAllowedBy string
	// StillAllowedIn is the layer that has that rule, if one does alone.
	StillAllowedIn string

	wasTimed bool
}

// A decisionTx is a change that approves or rejects proposals, and then makes one revision for all of them.
type decisionTx struct {
	*change
	decided       []*Decided
	seen, skipped map[string]bool // by proposal id
	// newBase is set if the base changes with them.
	newBase *basePolicy
	// everywhere is set if its approvals are for all of the user's sandboxes, and copying if they were made in another.
	everywhere, copying bool
	// refusing is set if a reviewer rejects, so that what was approved everywhere is revoked everywhere.
	refusing bool
	// presetName is set if it decides just that one of the offers that share a group.
	presetName string
	// userVersion is set once it has changed the user's decisions.
	userVersion int64
}

func newDecisionTx(c *change) *decisionTx {
	return &decisionTx{change: c, seen: map[string]bool{}, skipped: map[string]bool{}}
}

func (d *decisionTx) approve(proposal *store.Proposal, expiresAtMs int64) error {
	before := *proposal
	isApproved := proposal.Status == store.Approved
	if isApproved && proposal.Everywhere && !d.everywhere && proposal.ExpiresAtMs != expiresAtMs {
		return errorf(WrongState, "proposal %s is approved everywhere; to change its end, approve it everywhere again",
			shortID(proposal.ID))
	}
	proposal.Everywhere = d.everywhere || (isApproved && proposal.Everywhere)
	if !isApproved {
		proposal.RejectionReason, proposal.EndedWithParent, proposal.Expired = "", false, false
		proposal.HostChecked = d.copying || !needsLookUp(proposal)
		if !proposal.HostChecked {
			d.topics |= watch.Unchecked
		}
	}
	proposal.Status, proposal.ExpiresAtMs = store.Approved, expiresAtMs
	if expiresAtMs > 0 {
		d.topics |= watch.Timed
	}
	return d.set(proposal, &before)
}

// needsLookUp reports whether an approval's host may turn out to lead to a private address. Only a name can.
func needsLookUp(proposal *store.Proposal) bool {
	isTyped := proposal.Origin == store.FromFlag && proposal.HasRule() && !strings.Contains(proposal.Host, "*")
	return (isExact(proposal) || isTyped) && proposal.Host != policy.Localhost && !isAddress(proposal.Host)
}

// refuse is a reviewer's own rejection, as opposed to one that follows from something else.
func (d *decisionTx) refuse(proposal *store.Proposal, reason string) error {
	d.refusing = true
	return d.reject(proposal, reason)
}

func (d *decisionTx) reject(proposal *store.Proposal, reason string) error {
	return d.end(proposal, reason, false)
}

// end rejects a proposal, and what must end with it. If its time has run out, nobody has refused it.
func (d *decisionTx) end(proposal *store.Proposal, reason string, expired bool) (err error) {
	ending := []*store.Proposal{proposal}
	if isRefused(proposal) {
		return d.set(proposal, proposal)
	} else if proposal.Status == store.Approved {
		if ending, err = revokedWith(d.tx, proposal); err != nil {
			return err
		}
	}
	how := "revoked"
	if expired {
		how = "expired"
	}
	for _, each := range ending {
		before := *each
		each.Status, each.RejectionReason, each.Expired, each.HostChecked = store.Rejected, reason, expired, true
		if !expired {
			each.ExpiresAtMs = 0
		}
		if each != proposal {
			each.RejectionReason = how + " with proposal " + shortID(proposal.ID)
			each.EndedWithParent = each.ParentID != ""
		}
		if err := d.set(each, &before); err != nil {
			return err
		}
	}
	return nil
}

// isRefused reports whether a reviewer rejected a proposal, as opposed to its time running out.
func isRefused(proposal *store.Proposal) bool {
	return proposal.Status == store.Rejected && !proposal.Expired
}

func eventOf(proposal, before *store.Proposal) store.EventType {
	switch {
	case proposal.Status == before.Status && proposal.ExpiresAtMs == before.ExpiresAtMs && proposal.Expired == before.Expired &&
		proposal.Everywhere == before.Everywhere:
		return ""
	case proposal.Status == store.Approved:
		return store.EventApproved
	case proposal.Expired:
		return store.EventExpired
	case before.Status == store.Approved:
		return store.EventRevoked
	}
	return store.EventRejected
}

// set stores a decision on a proposal, with a line in the history. Only the first in a transaction counts.
func (d *decisionTx) set(proposal, before *store.Proposal) error {
	if d.seen[proposal.ID] {
		return nil
	}
	d.seen[proposal.ID] = true
	decided := &Decided{
		Proposal: proposal, Previous: before.Status, Event: eventOf(proposal, before), wasTimed: before.ExpiresAtMs > 0,
	}
	d.decided = append(d.decided, decided)
	if decided.Event == "" {
		return nil
	}
	if isRefused(proposal) != isRefused(before) {
		d.noteNewRefusals()
	}
	proposal.DecidedAtMs = d.nowMs
	if err := d.tx.SaveDecision(proposal); err != nil {
		return err
	}
	description := describe(proposal)
	if proposal.Everywhere && (d.everywhere || d.refusing) {
		description += ", everywhere"
	}
	if proposal.Status == store.Approved && proposal.ExpiresAtMs > 0 {
		description += ", until " + time.UnixMilli(proposal.ExpiresAtMs).UTC().Format(time.DateTime+" MST")
	} else if proposal.RejectionReason != "" {
		description += ": " + text.Printable(proposal.RejectionReason)
	}
	return d.record(decided.Event, proposal.ID, description)
}

// putInForce makes the revision that the decisions call for. A grant with a new end is ended and started again.
func (d *decisionTx) putInForce() error {
	var granted, revoked []*store.Proposal
	endedTimed := false
	for _, decided := range d.decided {
		if decided.Event == store.EventApproved {
			granted = append(granted, decided.Proposal)
		}
		if decided.Event != "" && decided.Previous == store.Approved {
			revoked, endedTimed = append(revoked, decided.Proposal), endedTimed || decided.wasTimed
		}
	}
	if len(granted)+len(revoked) > 0 || d.newBase != nil {
		if err := d.changeGrants(granted, revoked, endedTimed); err != nil {
			return err
		}
	}
	layers := sync.OnceValues(d.layers)
	for _, decided := range d.decided {
		if decided.Proposal.Status != store.Rejected || d.copying {
			continue
		}
		active, err := d.activePolicy()
		if err != nil {
			return err
		}
		if decided.StillAllowedBy, err = active.ruleCovering(d.ctx, decided.Proposal); err != nil {
			return err
		}
		if decided.StillAllowedBy == "" {
			continue
		}
		if decided.StillAllowedIn, err = d.layerCovering(layers, decided.Proposal); err != nil {
			return err
		}
	}
	return nil
}

// changeGrants makes a revision with some grants started and others ended.
func (d *decisionTx) changeGrants(granted, revoked []*store.Proposal, endedTimed bool) error {
	base, err := d.currentBase()
	if err != nil {
		return err
	}
	active, err := d.revise(*cmp.Or(d.newBase, &base), endedTimed)
	if err != nil {
		return err
	}
	if err := d.renewGrants(); err != nil {
		return err
	}
	for _, proposal := range revoked {
		if err := d.tx.EndGrant(proposal, d.sandbox.PolicyVersion); err != nil {
			return err
		}
	}
	if len(granted) == 0 && d.newBase == nil { // a revoke covers nothing, and no limit may stop it
		return nil
	}
	if err := checkLimits(active); err != nil {
		return err
	}
	for _, proposal := range granted {
		if err := d.tx.StartGrant(proposal, d.sandbox.PolicyVersion); err != nil {
			return err
		}
	}
	if slices.ContainsFunc(granted, func(proposal *store.Proposal) bool { return !proposal.HasRule() }) {
		if err := d.dropCoveredFiles(active); err != nil {
			return err
		}
	}
	if d.newBase != nil {
		return d.updatePending(active)
	}
	return d.dropCovered(active, policy.Merge(nil, rulesOf(granted)))
}

package review

import (
	"github.com/openshell/openshell/gateway/internal/store"
	"github.com/openshell/openshell/gateway/internal/watch"
	"github.com/openshell/openshell/internal/text"
	"github.com/openshell/openshell/policy"
)

// Decided is a chunk after a decision.
type Decided struct {
	Chunk    *store.Chunk
	Previous store.Status
	// StillAllowedBy is a rule that allows a rejected chunk's access all the same.
	StillAllowedBy string
}

// Event says what the decision was. It is empty for a repeat, which changed nothing.
func (d *Decided) Event() store.EventType {
	switch {
	case d.Previous == d.Chunk.Status:
		return ""
	case d.Chunk.Status == store.Approved:
		return store.EventApproved
	case d.Previous == store.Approved:
		return store.EventRevoked
	}
	return store.EventRejected
}

// verdicts is a change that decides chunks.
type verdicts struct {
	*change
	decided       []*Decided
	seen, skipped map[string]bool // by chunk id
}

func (v *verdicts) approve(chunk *store.Chunk) error {
	if chunk.Status != store.Approved {
		chunk.RejectionReason, chunk.EndedWithParent = "", false
		// Only a name can turn out to lead to a private address.
		if chunk.HostChecked = !isExact(chunk) || chunk.Host == policy.Localhost || isAddress(chunk.Host); !chunk.HostChecked {
			v.topics |= watch.Unchecked
		}
	}
	return v.set(chunk, store.Approved)
}

func (v *verdicts) reject(chunk *store.Chunk, reason string) (err error) {
	ending := []*store.Chunk{chunk}
	switch chunk.Status {
	case store.Rejected:
		return v.set(chunk, store.Rejected)
	case store.Approved:
		if ending, err = revokedWith(v.tx, chunk); err != nil {
			return err
		}
	}
	for _, each := range ending {
		each.RejectionReason, each.HostChecked = reason, true
		if each != chunk {
			each.RejectionReason, each.EndedWithParent = "revoked with chunk "+shortID(chunk.ID), each.ParentID != ""
		}
		if err := v.set(each, store.Rejected); err != nil {
			return err
		}
	}
	return nil
}

func (v *verdicts) set(chunk *store.Chunk, status store.Status) error {
	if v.seen[chunk.ID] {
		return nil
	}
	v.seen[chunk.ID] = true
	decided := &Decided{Chunk: chunk, Previous: chunk.Status}
	v.decided = append(v.decided, decided)
	if chunk.Status == status {
		return nil
	}
	chunk.Status, chunk.DecidedAtMs = status, v.nowMs
	if err := v.tx.SaveDecision(chunk); err != nil {
		return err
	}
	description := describe(chunk)
	if chunk.RejectionReason != "" {
		description += ": " + text.Printable(chunk.RejectionReason)
	}
	return v.record(decided.Event(), chunk.ID, description)
}

// putInForce makes the revision that the decisions call for.
func (v *verdicts) putInForce() error {
	var granted, revoked []*store.Chunk
	for _, decided := range v.decided {
		switch decided.Event() {
		case store.EventApproved:
			granted = append(granted, decided.Chunk)
		case store.EventRevoked:
			revoked = append(revoked, decided.Chunk)
		}
	}
	if len(granted)+len(revoked) > 0 {
		if err := v.changeGrants(granted, revoked); err != nil {
			return err
		}
	}
	for _, decided := range v.decided {
		if decided.Chunk.Status != store.Rejected {
			continue
		}
		active, err := v.activePolicy(v.tx, v.sandbox)
		if err != nil {
			return err
		}
		if decided.StillAllowedBy, err = active.ruleCovering(v.ctx, decided.Chunk); err != nil {
			return err
		}
	}
	return nil
}

func (v *verdicts) changeGrants(granted, revoked []*store.Chunk) error {
	base, err := v.currentBase()
	if err != nil {
		return err
	}
	active, err := v.revise(base)
	if err != nil {
		return err
	}
	for _, chunk := range revoked {
		if err := v.tx.EndGrant(chunk, v.sandbox.PolicyVersion); err != nil {
			return err
		}
	}
	if len(granted) == 0 { // a revoke covers nothing, and no limit may stop it
		return nil
	}
	if err := checkLimits(active); err != nil {
		return err
	}
	for _, chunk := range granted {
		if err := v.tx.StartGrant(chunk, v.sandbox.PolicyVersion); err != nil {
			return err
		}
	}
	return v.dropCovered(active, policy.Merge(nil, rulesOf(granted)))
}

package review

import (
	"cmp"
	"time"

	"github.com/openshell/openshell/gateway/internal/store"
	"github.com/openshell/openshell/gateway/internal/watch"
	"github.com/openshell/openshell/internal/text"
	"github.com/openshell/openshell/policy"
)

// Decided is a chunk after a decision.
type Decided struct {
	Chunk    *store.Chunk
	Previous store.Status
	// Event is empty for a repeat, which changed nothing.
	Event store.EventType
	// StillAllowedBy is a rule that allows a rejected chunk's access all the same.
	StillAllowedBy string

	wasTimed bool
}

// verdicts is a change that decides chunks.
type verdicts struct {
	*change
	decided       []*Decided
	seen, skipped map[string]bool // by chunk id
	// newBase is set if the base changes with them.
	newBase *basePolicy
}

func (v *verdicts) approve(chunk *store.Chunk, expiresAtMs int64) error {
	before := *chunk
	if chunk.Status != store.Approved {
		chunk.RejectionReason, chunk.EndedWithParent, chunk.Expired = "", false, false
		// Only a name can turn out to lead to a private address.
		if chunk.HostChecked = !isExact(chunk) || chunk.Host == policy.Localhost || isAddress(chunk.Host); !chunk.HostChecked {
			v.topics |= watch.Unchecked
		}
	}
	if chunk.Status, chunk.ExpiresAtMs = store.Approved, expiresAtMs; expiresAtMs > 0 {
		v.topics |= watch.Timed
	}
	return v.set(chunk, &before)
}

func (v *verdicts) reject(chunk *store.Chunk, reason string) error {
	return v.end(chunk, reason, false)
}

// end rejects a chunk, and what must end with it. If its time has run out, nobody has refused it.
func (v *verdicts) end(chunk *store.Chunk, reason string, expired bool) (err error) {
	ending := []*store.Chunk{chunk}
	if isRefused(chunk) {
		return v.set(chunk, chunk)
	} else if chunk.Status == store.Approved {
		if ending, err = revokedWith(v.tx, chunk); err != nil {
			return err
		}
	}
	for _, each := range ending {
		before := *each
		each.Status, each.RejectionReason, each.Expired, each.HostChecked = store.Rejected, reason, expired, true
		if !expired {
			each.ExpiresAtMs = 0
		}
		if each != chunk {
			each.RejectionReason, each.EndedWithParent = map[bool]string{false: "revoked", true: "expired"}[expired]+" with chunk "+shortID(chunk.ID), each.ParentID != ""
		}
		if err := v.set(each, &before); err != nil {
			return err
		}
	}
	return nil
}

func isRefused(chunk *store.Chunk) bool { return chunk.Status == store.Rejected && !chunk.Expired }

func eventOf(chunk, before *store.Chunk) store.EventType {
	switch {
	case chunk.Status == before.Status && chunk.ExpiresAtMs == before.ExpiresAtMs && chunk.Expired == before.Expired:
		return ""
	case chunk.Status == store.Approved:
		return store.EventApproved
	case chunk.Expired:
		return store.EventExpired
	case before.Status == store.Approved:
		return store.EventRevoked
	}
	return store.EventRejected
}

func (v *verdicts) set(chunk, before *store.Chunk) error {
	if v.seen[chunk.ID] {
		return nil
	}
	v.seen[chunk.ID] = true
	decided := &Decided{Chunk: chunk, Previous: before.Status, Event: eventOf(chunk, before), wasTimed: before.ExpiresAtMs > 0}
	if v.decided = append(v.decided, decided); decided.Event == "" {
		return nil
	}
	if isRefused(chunk) != isRefused(before) && v.topics&watch.Refusals == 0 {
		v.sandbox.RefusalsVersion++
		v.topics |= watch.Refusals
	}
	chunk.DecidedAtMs = v.nowMs
	if err := v.tx.SaveDecision(chunk); err != nil {
		return err
	}
	description := describe(chunk)
	if chunk.Status == store.Approved && chunk.ExpiresAtMs > 0 {
		description += ", until " + time.UnixMilli(chunk.ExpiresAtMs).UTC().Format(time.DateTime+" MST")
	} else if chunk.RejectionReason != "" {
		description += ": " + text.Printable(chunk.RejectionReason)
	}
	return v.record(decided.Event, chunk.ID, description)
}

// putInForce makes the revision that the decisions call for. A grant with a new end is ended and started again.
func (v *verdicts) putInForce() error {
	var granted, revoked []*store.Chunk
	endedTimed := false
	for _, decided := range v.decided {
		if decided.Event == store.EventApproved {
			granted = append(granted, decided.Chunk)
		}
		if decided.Event != "" && decided.Previous == store.Approved {
			revoked, endedTimed = append(revoked, decided.Chunk), endedTimed || decided.wasTimed
		}
	}
	if len(granted)+len(revoked) > 0 || v.newBase != nil {
		if err := v.changeGrants(granted, revoked, endedTimed); err != nil {
			return err
		}
	}
	for _, decided := range v.decided {
		if decided.Chunk.Status != store.Rejected {
			continue
		}
		active, err := v.activePolicy()
		if err != nil {
			return err
		}
		if decided.StillAllowedBy, err = active.ruleCovering(v.ctx, decided.Chunk); err != nil {
			return err
		}
	}
	return nil
}

func (v *verdicts) changeGrants(granted, revoked []*store.Chunk, endedTimed bool) error {
	base, err := v.currentBase()
	if err != nil {
		return err
	}
	active, err := v.revise(*cmp.Or(v.newBase, &base), endedTimed)
	if err != nil {
		return err
	}
	if err := v.renewGrants(); err != nil {
		return err
	}
	for _, chunk := range revoked {
		if err := v.tx.EndGrant(chunk, v.sandbox.PolicyVersion); err != nil {
			return err
		}
	}
	if len(granted) == 0 && v.newBase == nil { // a revoke covers nothing, and no limit may stop it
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
	if v.newBase != nil {
		return v.updatePending(active)
	}
	return v.dropCovered(active, policy.Merge(nil, rulesOf(granted)))
}

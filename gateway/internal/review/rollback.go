package review

import (
	"context"
	"fmt"
	"slices"

	"github.com/openshell/openshell/gateway/internal/store"
	"github.com/openshell/openshell/policy"
)

// Rollback restores a revision's base and approvals. Its timed approvals that
// have run out stay ended, and are counted as skipped.
func (d *Desk) Rollback(ctx context.Context, ref Ref, actor string, version uint32) (Decisions, error) {
	if version == 0 {
		return Decisions{}, invalid("a policy version is required; they count from 1")
	}
	return d.decide(ctx, ref, actor, func(v *verdicts) error {
		revision, err := FindRevision(v.tx, v.sandbox, version)
		if err != nil || version == v.sandbox.PolicyVersion {
			return err
		}
		v.newBase = &basePolicy{hash: revision.BaseHash}
		if v.newBase.policy, err = v.tx.Base(v.sandbox.ID, version); err != nil {
			return err
		}
		if err := v.record(store.EventRolledBack, "", fmt.Sprintf("to policy version %d", version)); err != nil {
			return err
		}
		return v.restoreGrants(version)
	})
}

func (v *verdicts) restoreGrants(version uint32) error {
	grants, err := v.tx.Grants(v.sandbox.ID, version)
	if err != nil {
		return err
	}
	wanted := map[string]store.Grant{}
	for _, grant := range grants {
		if grant.ExpiresAtMs > 0 && grant.ExpiresAtMs <= v.nowMs {
			v.skipped[grant.ChunkID] = true
		} else {
			wanted[grant.ChunkID] = grant
		}
	}
	chunks, err := v.tx.Chunks(v.sandbox.ID, "")
	if err != nil {
		return err
	}
	for _, chunk := range slices.Backward(chunks) {
		if grant, found := wanted[chunk.ID]; found {
			err = v.restoreGrant(chunk, grant)
		} else if chunk.Status == store.Approved {
			before := *chunk
			chunk.Status, chunk.ExpiresAtMs, chunk.HostChecked = store.Rejected, 0, true
			chunk.RejectionReason = fmt.Sprintf("rolled back to policy version %d", version)
			err = v.set(chunk, &before)
		}
		if err != nil {
			return err
		}
	}
	return nil
}

// restoreGrant approves a chunk with the rule and the end that it had in a revision.
func (v *verdicts) restoreGrant(chunk *store.Chunk, grant store.Grant) error {
	if policy.Hash(grant.Rule) != Token(chunk) {
		if err := v.replaceRule(chunk, grant.Rule, "rolled back"); err != nil {
			return err
		}
	}
	if chunk.Status == store.Approved && chunk.ExpiresAtMs == grant.ExpiresAtMs {
		return nil
	}
	return v.approve(chunk, grant.ExpiresAtMs)
}

package review

import (
	"context"
	"fmt"
	"slices"

	"github.com/openshell/openshell/gateway/internal/store"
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
	ends := map[string]int64{}
	for _, grant := range grants {
		if grant.ExpiresAtMs > 0 && grant.ExpiresAtMs <= v.nowMs {
			v.skipped[grant.ChunkID] = true
		} else {
			ends[grant.ChunkID] = grant.ExpiresAtMs
		}
	}
	chunks, err := v.tx.Chunks(v.sandbox.ID, "")
	for _, chunk := range slices.Backward(chunks) {
		switch end, wanted := ends[chunk.ID]; {
		case err != nil:
			return err
		case wanted && (chunk.Status != store.Approved || chunk.ExpiresAtMs != end):
			err = v.approve(chunk, end)
		case !wanted && chunk.Status == store.Approved:
			before := *chunk
			chunk.Status, chunk.ExpiresAtMs, chunk.HostChecked = store.Rejected, 0, true
			chunk.RejectionReason = fmt.Sprintf("rolled back to policy version %d", version)
			err = v.set(chunk, &before)
		}
	}
	return err
}

package review

import (
	"context"
	"errors"
	"slices"
	"time"

	"google.golang.org/grpc/codes"
	"google.golang.org/grpc/status"

	"github.com/openshell/openshell/gateway/internal/store"
)

// MaxDuration is the longest that a timed approval may last.
const MaxDuration = 366 * 24 * time.Hour

// approveFor keeps a follow-up from outlasting its parent, whose access it holds too.
func (v *verdicts) approveFor(chunk *store.Chunk, duration time.Duration) error {
	if err := v.restrictForApproval(chunk); err != nil {
		return err
	}
	var end int64
	if duration > 0 {
		end = v.nowMs + duration.Milliseconds()
	}
	if chunk.ParentID == "" && chunk.Status != store.Approved {
		return v.approve(chunk, end)
	}
	related, err := v.tx.ChunksWithKey(v.sandbox.ID, chunk.Key)
	if err != nil {
		return err
	}
	granted := slices.DeleteFunc(related, func(other *store.Chunk) bool {
		return other.ID == chunk.ID || other.Status != store.Approved || parentID(other) != parentID(chunk)
	})
	parentsOldEnd := chunk.ExpiresAtMs
	// With the gateway away, nothing would end the grant that it filters too.
	outlastsIt := func(other *store.Chunk) bool {
		return !enforces(other.Endpoint()) && (other.ExpiresAtMs == 0 || other.ExpiresAtMs > end)
	}
	if at := slices.IndexFunc(granted, outlastsIt); at >= 0 && end > 0 && chunk.ParentID != "" && enforces(chunk.Endpoint()) {
		return status.Errorf(codes.FailedPrecondition, "the end of chunk %s would widen access; approve it for good, and give chunk %s the end", shortID(chunk.ID), shortID(granted[at].ID))
	}
	if at := slices.IndexFunc(granted, func(other *store.Chunk) bool { return other.ID == chunk.ParentID }); at >= 0 {
		end = sooner(end, granted[at].ExpiresAtMs)
	}
	if err := v.approve(chunk, end); err != nil || chunk.ParentID != "" {
		return err
	}
	for _, followUp := range granted {
		next := sooner(end, followUp.ExpiresAtMs)
		if followUp.ExpiresAtMs == parentsOldEnd {
			next = end
		}
		if next != followUp.ExpiresAtMs {
			if err := v.approve(followUp, next); err != nil {
				return err
			}
		}
	}
	return nil
}

// sooner takes zero for never.
func sooner(a, b int64) int64 {
	if a == 0 || b == 0 {
		return max(a, b)
	}
	return min(a, b)
}

// ExpireNext ends the approvals of one sandbox whose time has run out. If there are
// none, it returns when the next ends, or zero.
func (d *Desk) ExpireNext(ctx context.Context, actor string) (_ Decisions, nextMs int64, err error) {
	var first *store.Chunk
	err = d.store.View(ctx, func(tx store.Tx) (err error) {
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
	decisions, err := d.decide(ctx, WithID(first.SandboxID), actor, func(v *verdicts) error {
		approved, err := v.tx.Chunks(v.sandbox.ID, store.Approved)
		for _, chunk := range slices.Backward(approved) {
			if err == nil && chunk.ExpiresAtMs > 0 && chunk.ExpiresAtMs <= v.nowMs && !v.seen[chunk.ID] {
				err = v.end(chunk, "expired", true)
			}
		}
		return err
	})
	return decisions, first.ExpiresAtMs, err
}

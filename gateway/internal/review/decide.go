package review

import (
	"context"
	"slices"
	"time"

	"google.golang.org/grpc/codes"
	"google.golang.org/grpc/status"

	"github.com/openshell/openshell/gateway/internal/store"
	"github.com/openshell/openshell/internal/findings"
	openshellv1 "github.com/openshell/openshell/proto/openshell/v1"
)

// Decisions is what a reviewer's call did.
type Decisions struct {
	Result
	Decided []*Decided
	// Skipped counts the chunks that ApproveAll passed over.
	Skipped uint32
}

// Terms are the conditions of an approval.
type Terms struct {
	// Duration is zero if it is for good.
	Duration time.Duration
	// AsLastShown binds a chunk without a token to what the actor was last shown of it.
	AsLastShown bool
	// Audit lets every request pass, and has them sampled.
	Audit bool
}

// Approve approves chunks in one revision: all of them, or none.
func (d *Desk) Approve(ctx context.Context, ref Ref, actor string, named []*openshellv1.DraftChunkApproval, terms Terms) (Decisions, error) {
	return d.decideEach(ctx, ref, actor, named, func(v *verdicts, chunk *store.Chunk, token string) error {
		if err := v.checkReviewed(chunk, token, terms.AsLastShown); err != nil {
			return err
		}
		if terms.Audit {
			return v.inspect(chunk, terms.Duration)
		}
		return v.approveFor(chunk, terms.Duration)
	})
}

// Reject rejects chunks, and revokes those that are approved, in one revision.
func (d *Desk) Reject(ctx context.Context, ref Ref, actor string, named []*openshellv1.DraftChunkApproval, reason string) (Decisions, error) {
	if err := checkText("the reason", reason, maxProseBytes); err != nil {
		return Decisions{}, err
	}
	return d.decideEach(ctx, ref, actor, named, func(v *verdicts, chunk *store.Chunk, _ string) error { return v.reject(chunk, reason) })
}

// Tolerance says which findings do not keep ApproveAll from approving a chunk.
type Tolerance int

// The tolerances.
const (
	NoFindings Tolerance = iota
	OnlyNotices
	AnyFindings
)

func (t Tolerance) admits(chunk *store.Chunk) bool {
	found := Findings(chunk)
	return len(found) == 0 || t == AnyFindings || (t == OnlyNotices && !findings.HasWarning(found))
}

// ApproveAll approves the pending chunks, or those of them that are named. It skips stale
// tokens, the origins that need an approval of their own, and findings beyond the tolerance.
func (d *Desk) ApproveAll(ctx context.Context, ref Ref, actor string, named []*openshellv1.DraftChunkApproval, tolerance Tolerance) (Decisions, error) {
	approveOrSkip := func(v *verdicts, chunk *store.Chunk, token string) error {
		switch {
		case chunk.Status == store.Rejected:
			return status.Errorf(codes.FailedPrecondition, "chunk %s is rejected, not pending", shortID(chunk.ID))
		case chunk.Status == store.Approved:
			return nil
		case isStale(token, chunk), needsOwnApproval(chunk), !tolerance.admits(chunk):
			v.skipped[chunk.ID] = true
			return nil
		}
		return v.approveFor(chunk, 0)
	}
	if len(named) > 0 {
		return d.decideEach(ctx, ref, actor, named, approveOrSkip)
	}
	return d.decide(ctx, ref, actor, func(v *verdicts) error {
		pending, err := v.tx.Chunks(v.sandbox.ID, store.Pending)
		if err != nil {
			return err
		}
		if len(pending) == 0 {
			return status.Errorf(codes.FailedPrecondition, "sandbox %q has no pending chunks", v.sandbox.Name)
		}
		for _, chunk := range slices.Backward(pending) {
			if err := approveOrSkip(v, chunk, ""); err != nil {
				return err
			}
		}
		return nil
	})
}

func isStale(token string, chunk *store.Chunk) bool { return token != "" && token != Token(chunk) }

func (d *Desk) decideEach(ctx context.Context, ref Ref, actor string, named []*openshellv1.DraftChunkApproval,
	decide func(v *verdicts, chunk *store.Chunk, token string) error,
) (Decisions, error) {
	if len(named) == 0 {
		return Decisions{}, invalid("a chunk id is required")
	}
	if err := checkLength("chunk ids", len(named)); err != nil {
		return Decisions{}, err
	}
	return d.decide(ctx, ref, actor, func(v *verdicts) error {
		for _, approval := range named {
			chunk, err := FindChunk(v.tx, v.sandbox, approval.GetChunkId())
			if err == nil {
				err = decide(v, chunk, approval.GetReviewToken())
			}
			if err != nil {
				return err
			}
		}
		return nil
	})
}

func (d *Desk) decide(ctx context.Context, ref Ref, actor string, choose func(*verdicts) error) (Decisions, error) {
	var v *verdicts
	result, err := d.update(ctx, ref, actor, func(c *change) error {
		v = &verdicts{change: c, seen: map[string]bool{}, skipped: map[string]bool{}}
		if err := choose(v); err != nil {
			return err
		}
		return v.putInForce()
	})
	if err != nil {
		return Decisions{}, err
	}
	return Decisions{result, v.decided, uint32(len(v.skipped))}, nil
}

// revokedWith returns an approved chunk, and then all that revoking it must end.
func revokedWith(tx store.Tx, chunk *store.Chunk) ([]*store.Chunk, error) {
	related, err := tx.ChunksWithKey(chunk.SandboxID, chunk.Key)
	if err != nil {
		return nil, err
	}
	others := slices.DeleteFunc(related, func(other *store.Chunk) bool {
		return other.ID == chunk.ID || other.Status == store.Rejected || parentID(other) != parentID(chunk)
	})
	if chunk.ParentID != "" && !holdsBack(chunk, others) {
		others = nil
	}
	return append([]*store.Chunk{chunk}, others...), nil
}

// holdsBack reports whether a follow-up is all that filters the requests of its
// family's other grants, so that to revoke it alone would widen access.
func holdsBack(followUp *store.Chunk, others []*store.Chunk) bool {
	granted := func(chunk *store.Chunk) bool { return chunk.Status == store.Approved }
	filters := func(chunk *store.Chunk) bool { return granted(chunk) && enforces(chunk.Endpoint()) }
	return filters(followUp) && slices.ContainsFunc(others, granted) && !slices.ContainsFunc(others, filters)
}

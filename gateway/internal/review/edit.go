package review

import (
	"cmp"
	"context"
	"slices"

	"google.golang.org/grpc/codes"
	"google.golang.org/grpc/status"

	"github.com/openshell/openshell/gateway/internal/store"
	"github.com/openshell/openshell/internal/text"
	"github.com/openshell/openshell/policy"
	sandboxv1 "github.com/openshell/openshell/proto/openshell/sandbox/v1"
	openshellv1 "github.com/openshell/openshell/proto/openshell/v1"
)

// Edit replaces a pending chunk's rule, and says whether the new one allows what was denied.
func (d *Desk) Edit(ctx context.Context, ref Ref, actor, prefix, token string, sent *sandboxv1.NetworkPolicyRule) (chunk *store.Chunk, fixes bool, err error) {
	if len(sent.GetEndpoints()) == 0 || len(sent.GetBinaries()) == 0 {
		return nil, false, invalid("the rule needs at least one endpoint and one binary; to allow nothing, reject the chunk")
	}
	if name := sent.GetName(); len(name) > maxRuleNameBytes || text.Printable(name) != name {
		return nil, false, invalid("a rule name must be printable, and within the limit of %d bytes", maxRuleNameBytes)
	}
	_, err = d.update(ctx, ref, actor, func(c *change) error {
		if chunk, err = FindChunk(c.tx, c.sandbox, prefix); err != nil {
			return err
		}
		if chunk.Status != store.Pending {
			return status.Errorf(codes.FailedPrecondition, "chunk %s is %s, and only a pending chunk can be edited", shortID(chunk.ID), chunk.Status)
		}
		if err := c.checkReviewed(chunk, token, false); err != nil {
			return err
		}
		rule, err := normalizeRule(cmp.Or(sent.GetName(), chunk.Rule.GetName()), sent, d.network)
		if err != nil {
			return invalid("%v", err)
		}
		if fixes, err = c.fixes(rule, chunk); err != nil || policy.Hash(rule) == Token(chunk) {
			return err
		}
		ofOldRule := policy.SecurityNotes(chunk.Rule, d.network)
		said := slices.DeleteFunc(Findings(chunk), func(f policy.Finding) bool { return slices.Contains(ofOldRule, f.Text) })
		c.changeRule(chunk, rule)
		chunk.Edited, chunk.Inherited = true, false
		setFindings(chunk, d.network, said)
		if err := cmp.Or(c.tx.SaveEvidence(chunk), c.tx.NoteShown(c.sandbox.ID, actor, chunk.ID, chunk.RuleVersion)); err != nil {
			return err
		}
		return c.record(store.EventEdited, chunk.ID, "now "+describe(chunk))
	})
	return chunk, fixes, err
}

func (c *change) fixes(rule *sandboxv1.NetworkPolicyRule, chunk *store.Chunk) (bool, error) {
	alone := c.newActive(Parts{Whole: policy.Merge(nil, []*sandboxv1.NetworkPolicyRule{rule})}, "", 0)
	return alone.allowsName(c.ctx, chunk)
}

func (c *change) changeRule(chunk *store.Chunk, rule *sandboxv1.NetworkPolicyRule) {
	c.sandbox.DraftVersion++
	chunk.Rule, chunk.RuleVersion, chunk.Validation = rule, c.sandbox.DraftVersion, "" // that was of another rule
}

// checkReviewed fails if the actor has seen the chunk, but not with the rule that it has now.
func (c *change) checkReviewed(chunk *store.Chunk, token string, asLastShown bool) error {
	stale := isStale(token, chunk)
	if token == "" && asLastShown && chunk.Status == store.Pending && chunk.RuleVersion > chunk.DraftVersion {
		shown, err := c.tx.LastShown(chunk, c.actor)
		if err != nil {
			return err
		}
		stale = shown >= chunk.DraftVersion && shown < chunk.RuleVersion
	}
	if !stale {
		return nil
	}
	failure, err := status.Newf(codes.FailedPrecondition, "the rule of chunk %s is not the one that was reviewed; look at it again", shortID(chunk.ID)).
		WithDetails(&openshellv1.DraftChunkApproval{ChunkId: chunk.ID})
	return cmp.Or(err, failure.Err())
}

// NoteShown records that the actor has seen a chunk, or with an empty id all pending ones.
func (d *Desk) NoteShown(ctx context.Context, ref Ref, actor, chunkID string, draftVersion uint64) error {
	_, err := d.update(ctx, ref, actor, func(c *change) error {
		if chunkID != "" {
			chunk, err := FindChunk(c.tx, c.sandbox, chunkID)
			if err != nil {
				return err
			}
			chunkID = chunk.ID
		}
		return c.tx.NoteShown(c.sandbox.ID, actor, chunkID, int64(min(draftVersion, uint64(c.sandbox.DraftVersion))))
	})
	return err
}

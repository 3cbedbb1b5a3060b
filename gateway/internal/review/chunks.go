package review

import (
	"context"
	"maps"
	"slices"
	"strings"

	"google.golang.org/grpc/codes"
	"google.golang.org/grpc/status"
	"google.golang.org/protobuf/proto"

	"github.com/openshell/openshell/gateway/internal/store"
	"github.com/openshell/openshell/policy"
	sandboxv1 "github.com/openshell/openshell/proto/openshell/sandbox/v1"
)

const (
	idLength      = 36
	listedMatches = 5
)

// Token returns the review token, which binds an approval to the chunk's rule.
func Token(chunk *store.Chunk) string { return policy.Hash(chunk.Rule) }

func shortID(id string) string { return id[:8] }

func couldStartID(prefix string) bool {
	return len(prefix) <= idLength && strings.Trim(prefix, "0123456789abcdef-") == ""
}

// FindChunk returns the one chunk of a sandbox whose id starts with prefix.
func FindChunk(tx store.Tx, sandbox store.Sandbox, prefix string) (_ *store.Chunk, err error) {
	if prefix == "" {
		return nil, invalid("a chunk id is required")
	}
	var matches []*store.Chunk
	if lower := strings.ToLower(prefix); couldStartID(lower) {
		if matches, err = tx.ChunksWithPrefix(sandbox.ID, lower, listedMatches+1); err != nil {
			return nil, err
		}
	}
	switch len(matches) {
	case 0:
		return nil, status.Errorf(codes.NotFound, "sandbox %q has no chunk %s", sandbox.Name, quote(prefix))
	case 1:
		return matches[0], nil
	}
	var listed []string
	for _, chunk := range matches {
		listed = append(listed, chunk.ID+" ("+quote(describe(chunk))+")")
	}
	if len(listed) > listedMatches {
		listed[listedMatches] = "and more"
	}
	return nil, invalid("chunk id %s is ambiguous; it matches %s", quote(prefix), strings.Join(listed, ", "))
}

// Effect holds the rules of the active policy that depend on a chunk, by key.
type Effect struct {
	Without, With map[string]*sandboxv1.NetworkPolicyRule
}

// EffectOf returns what approving a chunk would add, or revoking it take away.
func EffectOf(tx store.Tx, sandbox store.Sandbox, chunk *store.Chunk) (Effect, error) {
	base, err := tx.Base(sandbox.ID, sandbox.PolicyVersion)
	if err != nil {
		return Effect{}, err
	}
	approved, err := tx.Chunks(sandbox.ID, store.Approved)
	if err != nil {
		return Effect{}, err
	}
	dependent := []*store.Chunk{chunk}
	if chunk.Status == store.Approved {
		if dependent, err = revokedWith(tx, chunk); err != nil {
			return Effect{}, err
		}
		dependent = slices.DeleteFunc(dependent, func(other *store.Chunk) bool { return other.Status != store.Approved })
	}
	others := slices.DeleteFunc(approved, func(other *store.Chunk) bool {
		return slices.ContainsFunc(dependent, func(gone *store.Chunk) bool { return gone.ID == other.ID })
	})
	effect := Effect{
		Without: policy.Merge(base, rulesOf(others)).GetNetworkPolicies(),
		With:    policy.Merge(base, rulesOf(append(others, dependent...))).GetNetworkPolicies(),
	}
	maps.DeleteFunc(effect.Without, func(key string, rule *sandboxv1.NetworkPolicyRule) bool {
		same := proto.Equal(rule, effect.With[key])
		if same {
			delete(effect.With, key)
		}
		return same
	})
	return effect, nil
}

func rulesOf(chunks []*store.Chunk) []*sandboxv1.NetworkPolicyRule {
	rules := make([]*sandboxv1.NetworkPolicyRule, len(chunks))
	for i, chunk := range chunks {
		rules[i] = chunk.Rule
	}
	return rules
}

// SkipChecked returns prefixes from the first chunk on whose host an agent has yet to look up.
func (d *Desk) SkipChecked(ctx context.Context, ref Ref, prefixes []string) (rest []string, err error) {
	if err := checkLength("chunk ids", len(prefixes)); err != nil {
		return nil, err
	}
	err = d.View(ctx, ref, func(tx store.Tx, sandbox store.Sandbox) error {
		for rest = prefixes; len(rest) > 0; rest = rest[1:] {
			if chunk, err := FindChunk(tx, sandbox, rest[0]); err != nil || !chunk.HostChecked {
				return err
			}
		}
		return nil
	})
	return rest, err
}

// FollowUps returns the pending follow-ups that bear on some chunks.
func (d *Desk) FollowUps(ctx context.Context, ref Ref, prefixes []string) (followUps []*store.Chunk, err error) {
	if err := checkLength("chunk ids", len(prefixes)); err != nil {
		return nil, err
	}
	err = d.View(ctx, ref, func(tx store.Tx, sandbox store.Sandbox) error {
		parents := map[string]bool{}
		for _, prefix := range prefixes {
			chunk, err := FindChunk(tx, sandbox, prefix)
			if err != nil {
				return err
			}
			parents[parentID(chunk)] = true
		}
		pending, err := tx.Chunks(sandbox.ID, store.Pending)
		followUps = slices.DeleteFunc(pending, func(chunk *store.Chunk) bool { return !parents[chunk.ParentID] })
		return err
	})
	return followUps, err
}

// parentID returns the id that follow-ups of a chunk's access are filed under.
func parentID(chunk *store.Chunk) string {
	if chunk.ParentID != "" {
		return chunk.ParentID
	}
	return chunk.ID
}

// Clear deletes a sandbox's pending chunks, and returns their number.
func (d *Desk) Clear(ctx context.Context, ref Ref, actor string) (cleared uint32, err error) {
	_, err = d.update(ctx, ref, actor, func(c *change) error {
		pending, err := c.tx.Chunks(c.sandbox.ID, store.Pending)
		if err != nil {
			return err
		}
		for _, chunk := range slices.Backward(pending) {
			if err := c.drop(chunk, store.EventCleared, ""); err != nil {
				return err
			}
		}
		cleared = uint32(len(pending))
		return nil
	})
	return cleared, err
}

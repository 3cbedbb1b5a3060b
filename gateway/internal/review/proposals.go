package review

import (
	"context"
	"maps"
	"slices"
	"strings"

	"google.golang.org/protobuf/proto"

	"github.com/openshell/openshell/gateway/internal/store"
	"github.com/openshell/openshell/policy"
	sandboxv1 "github.com/openshell/openshell/proto/openshell/sandbox/v1"
)

const (
	idLength      = 36
	listedMatches = 5
)

// Token returns the review token, which binds an approval to the proposal's rule.
func Token(proposal *store.Proposal) string {
	if !proposal.HasRule() {
		return policy.Hash(fileGrant(proposal.Key, 0))
	}
	return policy.Hash(proposal.Rule)
}

func shortID(id string) string { return id[:8] }

func couldStartID(prefix string) bool {
	return len(prefix) <= idLength && strings.Trim(prefix, "0123456789abcdef-") == ""
}

// FindProposal returns the one proposal of a sandbox whose id starts with prefix.
func FindProposal(tx store.Tx, sandbox store.Sandbox, prefix string) (_ *store.Proposal, err error) {
	if prefix == "" {
		return nil, invalid("a proposal id is required")
	}
	var matches []*store.Proposal
	if lower := strings.ToLower(prefix); couldStartID(lower) {
		if matches, err = tx.ProposalsWithPrefix(sandbox.ID, lower, listedMatches+1); err != nil {
			return nil, err
		}
	}
	switch len(matches) {
	case 0:
		return nil, errorf(NotFound, "sandbox %q has no proposal %s", sandbox.Name, quote(prefix))
	case 1:
		return matches[0], nil
	}
	var listed []string
	for _, proposal := range matches {
		listed = append(listed, proposal.ID+" ("+quote(describe(proposal))+")")
	}
	if len(listed) > listedMatches {
		listed[listedMatches] = "and more"
	}
	return nil, invalid("proposal id %s is ambiguous; it matches %s", quote(prefix), strings.Join(listed, ", "))
}

// Effect holds the rules of the active policy that depend on a proposal, by key.
type Effect struct {
	Without, With map[string]*sandboxv1.NetworkPolicyRule
}

// EffectOf returns what approving a proposal would add, or revoking it take away.
func EffectOf(tx store.Tx, sandbox store.Sandbox, proposal *store.Proposal) (Effect, error) {
	base, err := tx.Base(sandbox.ID, sandbox.PolicyVersion)
	if err != nil {
		return Effect{}, err
	}
	layer, err := tx.Layer(sandbox.ID, sandbox.LayerHash)
	if err != nil {
		return Effect{}, err
	}
	base = underlay(base, layer)
	approved, err := tx.Proposals(sandbox.ID, store.Approved)
	if err != nil {
		return Effect{}, err
	}
	dependent := []*store.Proposal{proposal}
	if proposal.Status == store.Approved {
		if dependent, err = revokedWith(tx, proposal); err != nil {
			return Effect{}, err
		}
		dependent = slices.DeleteFunc(dependent, func(other *store.Proposal) bool { return other.Status != store.Approved })
	}
	others := slices.DeleteFunc(approved, func(other *store.Proposal) bool {
		return slices.ContainsFunc(dependent, func(gone *store.Proposal) bool { return gone.ID == other.ID })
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

func rulesOf(proposals []*store.Proposal) []*sandboxv1.NetworkPolicyRule {
	var rules []*sandboxv1.NetworkPolicyRule
	for _, proposal := range proposals {
		if proposal.HasRule() {
			rules = append(rules, proposal.Rule)
		}
	}
	return rules
}

// SkipChecked returns prefixes from the first proposal on whose host an agent has yet to look up.
func (s *Service) SkipChecked(ctx context.Context, ref Ref, prefixes []string) (rest []string, err error) {
	if err := checkLength("proposal ids", len(prefixes)); err != nil {
		return nil, err
	}
	err = s.View(ctx, ref, func(tx store.Tx, sandbox store.Sandbox) error {
		for rest = prefixes; len(rest) > 0; rest = rest[1:] {
			proposal, err := FindProposal(tx, sandbox, rest[0])
			if err != nil || !proposal.HostChecked {
				return err
			}
		}
		return nil
	})
	return rest, err
}

// FollowUps returns the pending follow-ups that bear on some proposals.
func (s *Service) FollowUps(ctx context.Context, ref Ref, prefixes []string) (followUps []*store.Proposal, err error) {
	if err := checkLength("proposal ids", len(prefixes)); err != nil {
		return nil, err
	}
	err = s.View(ctx, ref, func(tx store.Tx, sandbox store.Sandbox) error {
		parents := map[string]bool{}
		for _, prefix := range prefixes {
			proposal, err := FindProposal(tx, sandbox, prefix)
			if err != nil {
				return err
			}
			parents[parentID(proposal)] = true
		}
		pending, err := tx.Proposals(sandbox.ID, store.Pending)
		followUps = slices.DeleteFunc(pending, func(proposal *store.Proposal) bool {
			return !parents[proposal.ParentID] || proposal.Operation != "" // no other approval waits for an operation
		})
		return err
	})
	return followUps, err
}

// parentID returns the id that follow-ups of a proposal's access are filed under.
func parentID(proposal *store.Proposal) string {
	if proposal.ParentID != "" {
		return proposal.ParentID
	}
	return proposal.ID
}

// Clear deletes a sandbox's pending proposals, and returns their number.
func (s *Service) Clear(ctx context.Context, ref Ref, actor string) (cleared uint32, err error) {
	_, err = s.update(ctx, ref, actor, func(c *change) error {
		pending, err := c.tx.Proposals(c.sandbox.ID, store.Pending)
		if err != nil {
			return err
		}
		for _, proposal := range slices.Backward(pending) {
			if err := c.drop(proposal, store.EventCleared, ""); err != nil {
				return err
			}
		}
		cleared = uint32(len(pending))
		return nil
	})
	return cleared, err
}

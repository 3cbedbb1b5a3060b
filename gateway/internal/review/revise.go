package review

import (
	"context"
	"fmt"

	"github.com/openshell/openshell/gateway/internal/store"
	"github.com/openshell/openshell/gateway/internal/watch"
	"github.com/openshell/openshell/internal/text"
	"github.com/openshell/openshell/policy"
	sandboxv1 "github.com/openshell/openshell/proto/openshell/sandbox/v1"
)

// A basePolicy is a checked policy that a person wrote.
type basePolicy struct {
	policy *sandboxv1.SandboxPolicy
	hash   string
}

func (s *Service) readBase(sent *sandboxv1.SandboxPolicy) (basePolicy, error) {
	normal, _, err := policy.Normalize(sent, s.network)
	if err != nil {
		return basePolicy{}, invalid("%v", err)
	}
	return basePolicy{normal, policy.Hash(normal)}, nil
}

// SetBase replaces a sandbox's base policy, and returns how many approvals stay on
// top of it. If expectedVersion is not 0, it must be the sandbox's resource version.
func (s *Service) SetBase(
	ctx context.Context, ref Ref, actor string, sent *sandboxv1.SandboxPolicy, expectedVersion uint64,
) (result Result, kept uint32, err error) {
	if sent == nil {
		return Result{}, 0, invalid("a policy is required")
	}
	base, err := s.readBase(sent)
	if err != nil {
		return Result{}, 0, err
	}
	result, err = s.update(ctx, ref, actor, func(c *change) error {
		if expectedVersion != 0 && expectedVersion != uint64(c.sandbox.ResourceVersion) {
			return errorf(Conflict, "the sandbox has changed: its resource version is %d, not %d", c.sandbox.ResourceVersion,
				expectedVersion)
		}
		if err := c.setBase(base); err != nil {
			return err
		}
		summary, err := c.tx.Summary(c.sandbox.ID)
		kept = summary.Approved
		return err
	})
	return result, kept, err
}

func (c *change) setBase(base basePolicy) error {
	if c.sandbox.PolicyVersion > 0 {
		latest, err := c.tx.Revision(c.sandbox.ID, c.sandbox.PolicyVersion)
		switch {
		case err != nil:
			return err
		case latest.BaseHash != base.hash:
		case latest.LayerHash != c.sandbox.LayerHash:
			return c.applyLayer(base)
		default:
			return nil
		}
	}
	if err := c.tx.SaveBase(c.sandbox.ID, base.hash, base.policy); err != nil {
		return err
	}
	active, err := c.reviseLayers(base)
	if err != nil {
		return err
	}
	if c.sandbox.PolicyVersion > 1 || base.hash != emptyBase().hash { // every sandbox starts from an empty base
		rules := text.Count(len(base.policy.GetNetworkPolicies()), "rule")
		description := fmt.Sprintf("base policy with %s; policy version %d", rules, c.sandbox.PolicyVersion)
		if err := c.record(store.EventPolicySet, "", description); err != nil {
			return err
		}
	}
	return c.updatePending(active)
}

// reviseLayers makes the revision for a stored base and the sandbox's layer, of which one is new.
func (c *change) reviseLayers(base basePolicy) (*activePolicy, error) {
	layer, err := c.tx.Layer(c.sandbox.ID, c.sandbox.LayerHash)
	if err != nil {
		return nil, err
	}
	if err := c.restrictAll(store.Approved, underlay(base.policy, layer)); err != nil {
		return nil, err
	}
	active, err := c.revise(base, false)
	if err != nil {
		return nil, err
	}
	if err := c.renewGrants(); err != nil {
		return nil, err
	}
	return active, checkLimits(active)
}

// updatePending drops the pending proposals that a new base covers, and keeps the others within it.
func (c *change) updatePending(active *activePolicy) error {
	if active.Whole.GetNested() {
		if err := c.dropCoveredFiles(active); err != nil {
			return err
		}
	}
	if err := c.dropCovered(active, active.Whole); err != nil {
		return err
	}
	return c.restrictAll(store.Pending, active.base)
}

func (c *change) currentBase() (basePolicy, error) {
	latest, err := c.tx.Revision(c.sandbox.ID, c.sandbox.PolicyVersion)
	if err != nil {
		return basePolicy{}, err
	}
	stored, err := c.tx.Base(c.sandbox.ID, latest.Version)
	return basePolicy{stored, latest.BaseHash}, err
}

// revise merges a base with the approved proposals, and makes a revision if the
// result is new. If it is not, the latest revision takes the base. Where an end is
// involved there is always a revision, since agents must know what will be left. So there is if
// a file moves between the base and the grants, since agents trust only the latter.
func (c *change) revise(base basePolicy, endedTimed bool) (*activePolicy, error) {
	approved, err := c.tx.Approvals(c.sandbox.ID)
	if err != nil {
		return nil, err
	}
	layer, err := c.tx.Layer(c.sandbox.ID, c.sandbox.LayerHash)
	if err != nil {
		return nil, err
	}
	parts := partsOf(base.policy, layer, approved)
	active := newActive(parts, c.network, policy.Hash(parts.Whole), c.sandbox.PolicyVersion)
	isSame := active.hash == c.sandbox.PolicyHash && !endedTimed && parts.Lasting == nil
	if isSame {
		before, err := c.activePolicy()
		if err != nil {
			return nil, err
		}
		isSame = parts.hasFilesOf(before.Parts)
	}
	c.revised = active
	c.sandbox.ResourceVersion++
	if isSame {
		latest, err := c.tx.Revision(c.sandbox.ID, c.sandbox.PolicyVersion)
		if err != nil {
			return nil, err
		}
		latest.BaseHash, latest.LayerHash = base.hash, c.sandbox.LayerHash
		return active, c.tx.SaveRevision(c.sandbox.ID, latest)
	}
	c.sandbox.PolicyVersion++
	c.sandbox.PolicyHash, active.version = active.hash, c.sandbox.PolicyVersion
	c.topics |= watch.Policy
	return active, c.tx.InsertRevision(c.sandbox.ID, store.Revision{
		Version: c.sandbox.PolicyVersion, PolicyHash: active.hash, BaseHash: base.hash, LayerHash: c.sandbox.LayerHash,
		CreatedAtMs: c.nowMs,
	})
}

func checkLimits(active *activePolicy) error {
	if err := policy.CheckLimits(active.Whole); err != nil {
		return errorf(WrongState, "with its approvals, %v", err)
	}
	return nil
}

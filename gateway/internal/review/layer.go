package review

import (
	"context"
	"fmt"
	"maps"

	"google.golang.org/protobuf/proto"

	"github.com/openshell/openshell/gateway/internal/store"
	"github.com/openshell/openshell/internal/text"
	"github.com/openshell/openshell/policy"
	controlv1 "github.com/openshell/openshell/proto/openshell/control/v1"
	sandboxv1 "github.com/openshell/openshell/proto/openshell/sandbox/v1"
)

// A userLayer is a user's own policy file, checked. Its hash is empty if the file is missing, or says nothing.
type userLayer struct {
	file string
	basePolicy
}

// readLayer returns nil for nil.
func (s *Service) readLayer(sent *controlv1.UserLayer) (*userLayer, error) {
	if sent == nil {
		return nil, nil
	}
	if err := checkText("the path of the user's policy", sent.GetFile(), maxPathBytes); err != nil {
		return nil, err
	}
	layer := &userLayer{file: sent.GetFile()}
	if sent.GetPolicy() == nil {
		return layer, nil
	}
	checked, err := s.readBase(sent.GetPolicy())
	if err == nil && checked.hash != emptyBase().hash {
		layer.basePolicy = checked
	}
	return layer, err
}

func emptyBase() basePolicy {
	empty := &sandboxv1.SandboxPolicy{Version: 1}
	return basePolicy{empty, policy.Hash(empty)}
}

// underlay returns a base with a user's layer under it, which may be nil. Where the two disagree, the base wins.
func underlay(base, layer *sandboxv1.SandboxPolicy) *sandboxv1.SandboxPolicy {
	if layer == nil {
		return base
	}
	layer = proto.CloneOf(layer)
	if base.GetProcess() != nil {
		layer.Process = nil
	}
	maps.DeleteFunc(layer.NetworkMiddlewares, func(key string, _ *sandboxv1.NetworkMiddlewareConfig) bool {
		return base.GetNetworkMiddlewares()[key] != nil
	})
	both, _ := policy.Combine(base, layer) // only a limit is left to fail, and checkLimits sees to those
	return both
}

// takeLayer gives the sandbox a layer, and reports whether that is a change. If so, a revision must follow.
func (c *change) takeLayer(layer userLayer) (changed bool, err error) {
	changed = c.sandbox.LayerHash != layer.hash
	c.sandbox.LayerFile, c.sandbox.LayerHash = layer.file, layer.hash
	if !changed {
		return false, nil
	}
	if layer.hash == "" {
		return true, c.record(store.EventPolicySet, "", "the user's policy no longer applies")
	}
	if err := c.tx.SaveBase(c.sandbox.ID, layer.hash, layer.policy); err != nil {
		return false, err
	}
	rules := text.Count(len(layer.policy.GetNetworkPolicies()), "rule")
	return true, c.record(store.EventPolicySet, "", fmt.Sprintf("the user's policy with %s, from %s", rules, text.Printable(layer.file)))
}

// applyLayer puts a new layer in force under the base that the sandbox has.
func (c *change) applyLayer(base basePolicy) error {
	active, err := c.reviseLayers(base)
	if err != nil {
		return err
	}
	return c.updatePending(active)
}

// spreadLayer gives a sandbox's layer to the user's others that have an older one from the same file.
func (s *Service) spreadLayer(ctx context.Context, actor string, from store.Sandbox, layer userLayer, ids []string) ([]Decisions, error) {
	replace := func(id string, layer userLayer) (Decisions, error) {
		result, err := s.update(ctx, WithID(id), actor, func(c *change) error {
			if c.sandbox.UserKey != from.UserKey || c.sandbox.LayerFile != layer.file {
				return nil
			}
			changed, err := c.takeLayer(layer)
			if err != nil || !changed {
				return err
			}
			base, err := c.currentBase()
			if err != nil {
				return err
			}
			return c.applyLayer(base)
		})
		return Decisions{Result: result}, err
	}
	return forEachSandbox(ids, func(id string) (Decisions, error) {
		done, err := replace(id, layer)
		if hasCode(err, WrongState) { // it does not fit there, but what the file has lost must go
			return replace(id, userLayer{file: layer.file})
		}
		return done, err
	})
}

package review

import (
	"context"
	"slices"
	"strings"

	"github.com/openshell/openshell/gateway/internal/store"
	"github.com/openshell/openshell/policy"
	sandboxv1 "github.com/openshell/openshell/proto/openshell/sandbox/v1"
)

// dropCovered deletes the pending proposals that the active policy allows now that
// it has gained some rules.
func (c *change) dropCovered(active *activePolicy, gained *sandboxv1.SandboxPolicy) error {
	if len(gained.GetNetworkPolicies()) == 0 {
		return nil
	}
	pending, err := c.tx.Proposals(c.sandbox.ID, store.Pending)
	if err != nil || len(pending) == 0 {
		return err
	}
	prefilter, err := newPrefilter(gained, c.network)
	if err != nil {
		return err
	}
	for _, proposal := range slices.Backward(pending) {
		passes, err := prefilter.passes(c.ctx, proposal)
		if err != nil {
			return err
		}
		if !passes {
			continue
		}
		rule, err := active.ruleCovering(c.ctx, proposal)
		if err == nil && rule != "" {
			err = c.drop(proposal, store.EventCovered, ": rule "+quote(rule)+" allows it")
		}
		if err != nil {
			return err
		}
	}
	return nil
}

// drop deletes a pending proposal, and says so in the history.
func (c *change) drop(proposal *store.Proposal, event store.EventType, why string) error {
	if err := c.tx.DeleteProposal(proposal.ID); err != nil {
		return err
	}
	return c.record(event, proposal.ID, describe(proposal)+why)
}

// A prefilter rules out, cheaply, the proposals that some rules have nothing to do with.
type prefilter struct {
	engine     *policy.Engine
	programs   map[string]bool
	anyProgram bool
	ports      map[string][]policy.PortRange // by host, as they are asked for
}

func newPrefilter(rules *sandboxv1.SandboxPolicy, network policy.Network) (*prefilter, error) {
	engine, err := policy.NewEngine(rules, network)
	s := &prefilter{engine: engine, programs: map[string]bool{}, ports: map[string][]policy.PortRange{}}
	for _, rule := range rules.GetNetworkPolicies() {
		for _, binary := range rule.GetBinaries() {
			s.programs[binary.GetPath()] = true
			s.anyProgram = s.anyProgram || strings.Contains(binary.GetPath(), "*")
		}
	}
	return s, err
}

func (s *prefilter) passes(ctx context.Context, proposal *store.Proposal) (_ bool, err error) {
	if !proposal.HasRule() {
		return false, nil
	}
	listed := func(path string) bool { return s.programs[path] }
	if !s.anyProgram && !listed(proposal.Binary) && !slices.ContainsFunc(proposal.CommonAncestors, listed) {
		return false, nil
	}
	ports, asked := s.ports[proposal.Host]
	if !asked {
		if ports, err = s.engine.PortRanges(ctx, proposal.Host); err != nil {
			return false, err
		}
		s.ports[proposal.Host] = ports
	}
	return slices.ContainsFunc(ports, func(r policy.PortRange) bool { return r.Contains(proposal.Port) }), nil
}

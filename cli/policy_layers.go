package cli

import (
	"context"
	"slices"

	"github.com/openshell/openshell/cli/internal/present"
	"github.com/openshell/openshell/internal/apiconst"
	"github.com/openshell/openshell/policy"
	sandboxv1 "github.com/openshell/openshell/proto/openshell/sandbox/v1"
	openshellv1 "github.com/openshell/openshell/proto/openshell/v1"
)

// A layeredPolicy is an active policy, with the layers that it is merged from. One from files has none.
type layeredPolicy struct {
	whole  *sandboxv1.SandboxPolicy
	layers []policyLayer
}

type policyLayer struct {
	name   string
	policy *sandboxv1.SandboxPolicy
}

// layeredPolicy returns the latest revision. The approvals in its layers have only their rules for the network.
func (t target) layeredPolicy(ctx context.Context) (layeredPolicy, error) {
	revision, err := t.revision(ctx, 0)
	if err != nil {
		return layeredPolicy{}, err
	}
	approved, err := t.GetDraftPolicy(ctx, &openshellv1.GetDraftPolicyRequest{Name: t.name, StatusFilter: apiconst.Approved})
	rules := map[bool][]*sandboxv1.NetworkPolicyRule{} // by whether they hold everywhere
	for _, proposal := range approved.GetChunks() {
		if present.HasRule(proposal) {
			rules[proposal.GetEverywhere()] = append(rules[proposal.GetEverywhere()], proposal.GetProposedRule())
		}
	}
	return layeredPolicy{revision.GetRevision().GetPolicy(), []policyLayer{
		{apiconst.BaseLayer, revision.GetBasePolicy()},
		{apiconst.UserLayer, policy.Merge(revision.GetUserLayer(), nil)},
		{apiconst.EverywhereLayer, policy.Merge(nil, rules[true])},
		{apiconst.ApprovalLayer, policy.Merge(nil, rules[false])},
	}}, err
}

// allowing names each layer that allows a connection by itself.
func (p layeredPolicy) allowing(ctx context.Context, c policy.Connection, network policy.Network) (names []string, err error) {
	for _, layer := range p.layers {
		engine, err := policy.NewEngine(layer.policy, network)
		if err != nil {
			return nil, err
		}
		decision, err := engine.Decide(ctx, c)
		if err != nil {
			return nil, err
		}
		if decision.Allows() && decision.Rule != "" {
			names = append(names, layer.name)
		}
	}
	return names, nil
}

// tellOfUsersRules says that an export holds more than the project's own rules, since it may be shared with others.
func (a *app) tellOfUsersRules(ctx context.Context, sandbox target, revision *openshellv1.GetSandboxPolicyStatusResponse) {
	if revision.GetUserLayer() != nil {
		a.notice("this includes %s", present.Layer(apiconst.UserLayer))
	}
	request := &openshellv1.GetDraftPolicyRequest{Name: sandbox.name, StatusFilter: apiconst.Approved}
	approved, _ := sandbox.GetDraftPolicy(ctx, request) // only advice
	if slices.ContainsFunc(approved.GetChunks(), (*openshellv1.PolicyChunk).GetEverywhere) {
		a.notice("this includes what is approved everywhere, which this project may not need")
	}
}

package cli

import (
	"context"
	"maps"
	"slices"

	"github.com/openshell/openshell/cli/internal/present"
	"github.com/openshell/openshell/internal/access"
	"github.com/openshell/openshell/policy"
	sandboxv1 "github.com/openshell/openshell/proto/openshell/sandbox/v1"
	openshellv1 "github.com/openshell/openshell/proto/openshell/v1"
)

// addLinesToAdd completes the report of a locked run with what its policy would need.
func (r *runner) addLinesToAdd(ctx context.Context, to *report, locked *sandboxv1.SandboxPolicy, step *githubStep) {
	from, lasting := callerAnchors(), *to
	isOfThisStep := func(denial denialJSON) bool { return step.isSteering(denial.Path) }
	lasting.Denials = slices.DeleteFunc(slices.Clone(to.Denials), isOfThisStep)
	to.FilesToAdd = lasting.filesToAdd(from)
	if locked == nil || to.Unexpected == 0 {
		return
	}
	proposals, err := r.proposalsOf(ctx, to.Sandbox)
	if err == nil {
		to.RulesToAdd, err = to.rulesToAdd(proposals, locked, from)
	}
	if err != nil {
		r.notice("warning: the report lacks the rules to add: %s", r.explain(err))
	}
}

// proposalsOf returns decided ones too, because a locked run ignores decisions.
func (r *runner) proposalsOf(ctx context.Context, sandbox string) ([]*openshellv1.PolicyChunk, error) {
	gateway, err := r.gateway()
	if err != nil {
		return nil, err
	}
	draft, err := gateway.GetDraftPolicy(ctx, &openshellv1.GetDraftPolicyRequest{Name: sandbox})
	return draft.GetChunks(), err
}

// rulesToAdd returns, in YAML, the rules that would have allowed a run's denials, or "". Their keys are none of the locked policy's.
func (r report) rulesToAdd(proposals []*openshellv1.PolicyChunk, locked *sandboxv1.SandboxPolicy, from anchors) (string, error) {
	isNeeded := map[string]bool{}
	for _, denial := range r.Denials {
		if denial.Outcome == access.Denied {
			isNeeded[denial.ProposalID] = true
		}
	}
	var rules []*sandboxv1.NetworkPolicyRule
	for _, proposal := range proposals {
		if isNeeded[proposal.GetId()] && !present.NeedsOwnApproval(proposal) {
			rules = append(rules, proposal.GetProposedRule())
		}
	}
	if len(rules) == 0 {
		return "", nil
	}
	merged := policy.Merge(&sandboxv1.SandboxPolicy{}, rules)
	from.makeProgramsPortable(merged)
	added := map[string]*sandboxv1.NetworkPolicyRule{}
	for _, key := range slices.Sorted(maps.Keys(merged.GetNetworkPolicies())) {
		rule := merged.GetNetworkPolicies()[key]
		for locked.GetNetworkPolicies()[key] != nil || added[key] != nil {
			key += "_more"
		}
		rule.Name, added[key] = key, rule
	}
	encoded, err := policy.EncodeYAML(&sandboxv1.SandboxPolicy{NetworkPolicies: added})
	return string(encoded), err
}

// markdownRulesToAdd writes a code block. All that the sandbox has chosen is indented too far to end it.
func markdownRulesToAdd(lines string) string {
	const maxBytes = 100 << 10
	switch {
	case lines == "":
		return ""
	case len(lines) > maxBytes:
		return "\nThe rules to add are too many to show. The JSON report has them.\n"
	}
	return "\n#### Rules to add\n\nThe command chose these hosts. Add to the policy only those that it should reach.\n\n```yaml\n" + lines + "```\n"
}

package cli

import (
	"context"
	"encoding/json"
	"strings"

	"github.com/spf13/cobra"

	"github.com/openshell/openshell/cli/internal/present"
	"github.com/openshell/openshell/internal/apiconst"
	"github.com/openshell/openshell/policy"
	controlv1 "github.com/openshell/openshell/proto/openshell/control/v1"
	sandboxv1 "github.com/openshell/openshell/proto/openshell/sandbox/v1"
	openshellv1 "github.com/openshell/openshell/proto/openshell/v1"
)

const proposalIDFlag = "chunk-id"

type ruleSet = map[string]*sandboxv1.NetworkPolicyRule

func (a *app) ruleShowCommand() *cobra.Command {
	var ids []string
	cmd := &cobra.Command{
		Use:   "show [NAME] --chunk-id ID",
		Short: "Show everything about a proposal, and how it changes the policy",
		Example: `  openshell rule show --chunk-id 3f9a
  openshell rule show myproject --chunk-id 3f9a -o json`,
	}
	addProposalIDFlag(cmd, &ids, a.completeProposals(toShow, proposalStatuses...))
	return a.onSandbox(toShow, cmd, func(ctx context.Context, sandbox target) error {
		var details []*controlv1.GetChunkResponse
		for _, id := range ids {
			detail, err := sandbox.GetChunk(ctx, &controlv1.GetChunkRequest{Name: sandbox.name, ChunkId: id})
			if err != nil {
				return err
			}
			details = append(details, detail)
		}
		for i, detail := range details {
			if i > 0 {
				a.write("\n")
			}
			a.noteShown(ctx, sandbox, detail.GetChunk().GetId(), detail.GetDraftVersion())
			if err := a.printProposal(detail); err != nil {
				return err
			}
		}
		return nil
	})
}

func addProposalIDFlag(cmd *cobra.Command, ids *[]string, complete cobra.CompletionFunc) {
	cmd.Flags().StringArrayVar(ids, proposalIDFlag, nil, "a proposal's `ID`, or a unique start of it; may repeat")
	must(cmd.MarkFlagRequired(proposalIDFlag))
	completeFlag(cmd, proposalIDFlag, complete)
}

func (a *app) printProposal(detail *controlv1.GetChunkResponse) error {
	if a.wantsJSON() {
		return a.printJSON(struct {
			proposalJSON
			RulesWithout map[string]json.RawMessage `json:"rules_without"`
			RulesWith    map[string]json.RawMessage `json:"rules_with"`
		}{toProposalJSON(detail.GetChunk()), rulesJSON(detail.GetRulesWithout()), rulesJSON(detail.GetRulesWith())})
	}
	before, err := rulesYAML(detail.GetRulesWithout())
	if err != nil {
		return err
	}
	after, err := rulesYAML(detail.GetRulesWith())
	if err != nil {
		return err
	}
	if !present.HasRule(detail.GetChunk()) {
		if after, err = present.FileLines(detail.GetChunk()); err != nil {
			return err
		}
	}
	a.write(proposalFields(detail.GetChunk()).String())
	switch {
	case before == after:
		a.write("\nThe policy is the same with and without this proposal:\n")
	case detail.GetChunk().GetStatus() == apiconst.Approved:
		a.write("\nIts approval makes this change to the policy:\n")
	default:
		a.write("\nApproving it would make this change to the policy:\n")
	}
	a.write(diffLines(before, after))
	return nil
}

func proposalFields(proposal *openshellv1.PolicyChunk) *table {
	t := &table{}
	for _, field := range present.Fields(proposal) {
		t.field(field.Label, field.Value)
	}
	return t
}

func rulesJSON(rules ruleSet) map[string]json.RawMessage {
	encoded := make(map[string]json.RawMessage, len(rules))
	for key, rule := range rules {
		encoded[key] = policy.EncodeJSON(rule)
	}
	return encoded
}

// rulesYAML gives the lines that rules have under network_policies.
func rulesYAML(rules ruleSet) (string, error) {
	encoded, err := policy.EncodeYAML(&sandboxv1.SandboxPolicy{NetworkPolicies: rules})
	_, lines, _ := strings.Cut(string(encoded), "\n")
	return lines, err
}

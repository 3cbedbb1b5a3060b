package cli

import (
	"context"
	"encoding/json"
	"strconv"
	"strings"

	"github.com/sergi/go-diff/diffmatchpatch"
	"github.com/spf13/cobra"

	"github.com/openshell/openshell/policy"
	controlv1 "github.com/openshell/openshell/proto/openshell/control/v1"
	sandboxv1 "github.com/openshell/openshell/proto/openshell/sandbox/v1"
	openshellv1 "github.com/openshell/openshell/proto/openshell/v1"
)

const chunkIDFlag = "chunk-id"

type ruleSet = map[string]*sandboxv1.NetworkPolicyRule

func (a *app) ruleShowCommand() *cobra.Command {
	var ids []string
	cmd := &cobra.Command{
		Use:   "show [NAME] --chunk-id ID",
		Short: "Show everything about a chunk, and how it changes the policy",
		Example: `  openshell rule show --chunk-id 3f9a
  openshell rule show myproject --chunk-id 3f9a -o json`,
	}
	addChunkIDFlag(cmd, &ids, a.completeChunks(toShow, chunkStatuses...))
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
			if err := a.printChunk(detail); err != nil {
				return err
			}
		}
		return nil
	})
}

func addChunkIDFlag(cmd *cobra.Command, ids *[]string, complete cobra.CompletionFunc) {
	cmd.Flags().StringArrayVar(ids, chunkIDFlag, nil, "a chunk's `ID`, or a unique start of it; may repeat")
	must(cmd.MarkFlagRequired(chunkIDFlag))
	completeFlag(cmd, chunkIDFlag, complete)
}

func (a *app) printChunk(detail *controlv1.GetChunkResponse) error {
	if a.wantsJSON() {
		return a.printJSON(struct {
			chunkJSON
			RulesWithout map[string]json.RawMessage `json:"rules_without"`
			RulesWith    map[string]json.RawMessage `json:"rules_with"`
		}{toChunkJSON(detail.GetChunk()), rulesJSON(detail.GetRulesWithout()), rulesJSON(detail.GetRulesWith())})
	}
	before, err := rulesYAML(detail.GetRulesWithout())
	if err != nil {
		return err
	}
	after, err := rulesYAML(detail.GetRulesWith())
	if err != nil {
		return err
	}
	a.write(chunkFields(detail.GetChunk()).String())
	switch {
	case before == after:
		a.write("\nThe policy is the same with and without this chunk:\n")
	case detail.GetChunk().GetStatus() == statusApproved:
		a.write("\nIts approval makes this change to the policy:\n")
	default:
		a.write("\nApproving it would make this change to the policy:\n")
	}
	a.write(diffLines(before, after))
	return nil
}

func chunkFields(chunk *openshellv1.PolicyChunk) *table {
	t := &table{}
	t.field("Chunk", chunk.GetId())
	t.field("Status", chunk.GetStatus())
	t.field("Reason", chunk.GetRejectionReason())
	t.field("Follow-up to", chunk.GetSupersedesChunkId())
	t.field("Origin", originOf(chunk))
	t.field("Rule", chunk.GetRuleName())
	t.field("Endpoint", endpointOf(chunk))
	t.field("Addresses", addressesOf(chunk))
	t.field("Program", chunk.GetBinary())
	t.field("Ancestors", strings.Join(chunk.GetAncestors(), " < "))
	t.field("Stage", chunk.GetDenialStage())
	t.field("Hits", strconv.FormatInt(hitsOf(chunk), 10))
	t.field("Confidence", confidenceOf(chunk))
	t.field("First seen", timestamp(chunk.GetFirstSeenMs()))
	t.field("Last seen", timestamp(chunk.GetLastSeenMs()))
	t.field("Decided", timestamp(chunk.GetDecidedAtMs()))
	t.field("Rationale", chunk.GetRationale())
	t.field("Security", chunk.GetSecurityNotes())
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

// diffLines shows every line of both texts, marked as diff -u marks them.
func diffLines(before, after string) string {
	marks := map[diffmatchpatch.Operation]string{
		diffmatchpatch.DiffDelete: "-", diffmatchpatch.DiffEqual: " ", diffmatchpatch.DiffInsert: "+",
	}
	differ := diffmatchpatch.New()
	from, to, lines := differ.DiffLinesToRunes(before, after)
	var b strings.Builder
	for _, change := range differ.DiffCharsToLines(differ.DiffMainRunes(from, to, false), lines) {
		for line := range strings.Lines(change.Text) {
			b.WriteString(marks[change.Type] + line)
		}
	}
	return b.String()
}

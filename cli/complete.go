package cli

import (
	"context"
	"slices"
	"strings"
	"time"

	"github.com/spf13/cobra"

	"github.com/openshell/openshell/cli/internal/present"
	"github.com/openshell/openshell/internal/text"
	openshellv1 "github.com/openshell/openshell/proto/openshell/v1"
)

// A daemon that hangs must not hang the shell. Any failure completes nothing.
const completionTimeout = 2 * time.Second

var completePolicyFiles = cobra.FixedCompletions([]string{"yaml", "yml", "json"}, cobra.ShellCompDirectiveFilterFileExt)

func completeFlag(cmd *cobra.Command, name string, complete cobra.CompletionFunc) {
	must(cmd.RegisterFlagCompletionFunc(name, complete))
}

func completeWords(words ...string) cobra.CompletionFunc {
	return cobra.FixedCompletions(words, cobra.ShellCompDirectiveNoFileComp)
}

func completion(word, description string) cobra.Completion {
	return cobra.CompletionWithDesc(text.Printable(word), text.Printable(description))
}

func (a *app) completeFirstSandbox(
	cmd *cobra.Command, args []string, typed string,
) ([]cobra.Completion, cobra.ShellCompDirective) {
	if len(args) > 0 {
		return nil, cobra.ShellCompDirectiveNoFileComp
	}
	return a.completeSandboxes(cmd, args, typed)
}

// completeSandboxes offers the sandbox names that are not in args yet.
func (a *app) completeSandboxes(
	cmd *cobra.Command, args []string, typed string,
) ([]cobra.Completion, cobra.ShellCompDirective) {
	ctx, cancel := context.WithTimeout(cmd.Context(), completionTimeout)
	defer cancel()
	sandboxes, _ := a.allSandboxes(ctx)
	var offers []cobra.Completion
	for _, sandbox := range sandboxes {
		if name := sandbox.GetMetadata().GetName(); strings.HasPrefix(name, typed) && !slices.Contains(args, name) {
			offers = append(offers, completion(name, sandbox.GetStatus().GetDirectory()))
		}
	}
	return offers, cobra.ShellCompDirectiveNoFileComp
}

// completeProposals offers the ids of the proposals that have one of these statuses.
func (a *app) completeProposals(purpose intent, statuses ...string) cobra.CompletionFunc {
	return func(cmd *cobra.Command, args []string, typed string) ([]cobra.Completion, cobra.ShellCompDirective) {
		ctx, cancel := context.WithTimeout(cmd.Context(), completionTimeout)
		defer cancel()
		sandbox, _, err := a.lookUpTarget(ctx, args, purpose)
		if err != nil {
			return nil, cobra.ShellCompDirectiveNoFileComp
		}
		draft, _ := sandbox.GetDraftPolicy(ctx, &openshellv1.GetDraftPolicyRequest{Name: sandbox.name})
		var offers []cobra.Completion
		length := max(uniqueIDLength(draft.GetChunks()), len(typed))
		for _, proposal := range draft.GetChunks() {
			if strings.HasPrefix(proposal.GetId(), typed) && slices.Contains(statuses, proposal.GetStatus()) {
				offers = append(offers,
					completion(prefix(proposal.GetId(), length), proposal.GetStatus()+" "+present.Proposal(proposal)))
			}
		}
		return offers, cobra.ShellCompDirectiveNoFileComp
	}
}

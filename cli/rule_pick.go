package cli

import (
	"context"
	"errors"
	"fmt"
	"slices"
	"strings"

	"github.com/spf13/cobra"
	"google.golang.org/grpc/codes"
	"google.golang.org/grpc/status"

	"github.com/openshell/openshell/cli/internal/present"
	"github.com/openshell/openshell/internal/text"
	openshellv1 "github.com/openshell/openshell/proto/openshell/v1"
)

// onProposals completes a command that decides. Without --chunk-id or --group, its last argument
// names one proposal, whose id it puts into ids. Those with one of the statuses are tried first.
func (a *app) onProposals(cmd *cobra.Command, ids *[]string, statuses []string, run func(context.Context, target) error) *cobra.Command {
	byFlags := a.onSandbox(toChange, cmd, run).RunE
	hasFlags := func() bool { return cmd.Flags().Changed(proposalIDFlag) || cmd.Flags().Changed(groupFlag) }
	missing := errors.New("name a proposal by its id or its host, or give --chunk-id or --group")
	cmd.Args = func(cmd *cobra.Command, args []string) error {
		switch {
		case hasFlags():
			return cobra.MaximumNArgs(1)(cmd, args)
		case len(args) == 0 || args[len(args)-1] == "":
			return missing
		}
		return cobra.MaximumNArgs(2)(cmd, args)
	}
	cmd.RunE = func(cmd *cobra.Command, args []string) error {
		if hasFlags() {
			return byFlags(cmd, args)
		}
		ctx, name, word := cmd.Context(), args[:len(args)-1], args[len(args)-1]
		if len(name) == 0 {
			isSandbox, err := a.namesSandbox(ctx, word)
			if err != nil {
				return err
			}
			if isSandbox {
				return exitError{exitUsage, fmt.Errorf("%q is a sandbox; after it, %w", word, missing)}
			}
		}
		sandbox, err := a.findTarget(ctx, name, toChange)
		if err != nil {
			return err
		}
		id, err := a.pickProposal(ctx, sandbox, word, statuses)
		if err != nil {
			return a.whereToLook(cmd, sandbox, err)
		}
		*ids = []string{id}
		return run(ctx, sandbox)
	}
	return cmd
}

func (a *app) namesSandbox(ctx context.Context, word string) (bool, error) {
	gateway, err := a.gateway()
	if err != nil {
		return false, err
	}
	_, err = gateway.GetSandbox(ctx, &openshellv1.GetSandboxRequest{Name: word})
	if code := status.Code(err); code == codes.NotFound || code == codes.InvalidArgument {
		return false, nil
	}
	return err == nil, err
}

// pickProposal returns the id of the one proposal that a word fits.
func (a *app) pickProposal(ctx context.Context, sandbox target, word string, statuses []string) (string, error) {
	draft, err := sandbox.GetDraftPolicy(ctx, &openshellv1.GetDraftPolicyRequest{Name: sandbox.name})
	if err != nil {
		return "", err
	}
	fitting := proposalsFitting(draft.GetChunks(), word, statuses)
	switch len(fitting) {
	case 0:
		return "", fmt.Errorf("%q is no sandbox, and no id or host of a proposal in sandbox %q; see: %s",
			word, sandbox.name, a.commandLine("rule", "get", sandbox.name))
	case 1:
		return fitting[0].GetId(), nil
	}
	choices := listOf(fitting, func(proposal *openshellv1.PolicyChunk) string {
		return present.ShortID(proposal.GetId()) + " (" + present.Proposal(proposal) + ")"
	})
	return "", fmt.Errorf("%q fits %d proposals, so give the id of one: %s", word, len(fitting), text.Abridged(choices))
}

// proposalsFitting returns those whose id starts with a word, or whose host or endpoint it is.
// A follow-up is left out beside its parent, which stands for both.
func proposalsFitting(proposals []*openshellv1.PolicyChunk, word string, statuses []string) []*openshellv1.PolicyChunk {
	word = strings.ToLower(word)
	hasID := func(p *openshellv1.PolicyChunk) bool { return strings.HasPrefix(p.GetId(), word) }
	var all, open []*openshellv1.PolicyChunk
	for _, p := range proposals {
		if !hasID(p) && (!present.HasRule(p) || (word != p.GetHost() && word != present.Endpoint(p))) {
			continue
		}
		all = append(all, p)
		if hasID(p) || slices.Contains(statuses, p.GetStatus()) {
			open = append(open, p)
		}
	}
	if len(open) == 0 {
		open = all
	}
	ids := map[string]bool{}
	for _, p := range open {
		ids[p.GetId()] = true
	}
	return slices.DeleteFunc(open, func(p *openshellv1.PolicyChunk) bool { return !hasID(p) && ids[p.GetSupersedesChunkId()] })
}

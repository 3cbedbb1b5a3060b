package cli

import (
	"context"
	"errors"
	"slices"

	"github.com/spf13/cobra"

	"github.com/openshell/openshell/internal/apiconst"
	controlv1 "github.com/openshell/openshell/proto/openshell/control/v1"
	openshellv1 "github.com/openshell/openshell/proto/openshell/v1"
)

func byID(id string) *openshellv1.DraftChunkApproval {
	return &openshellv1.DraftChunkApproval{ChunkId: id}
}

func (a *app) ruleApproveCommand() *cobra.Command {
	var ids, tokens []string
	var group string
	r := &review{app: a}
	cmd := &cobra.Command{
		Use:   "approve [NAME] (ID | HOST | --chunk-id ID | --group ID)",
		Short: "Add proposals to the policy",
		Long: `Add proposals to the policy, in one revision. Running commands have the access by the
time this returns. A host stands for its proposal, if just one fits.

With --everywhere, the approval holds in all of your sandboxes, now and later, but not
in a locked run. Each of them lists it, and "rule reject" in any revokes it in all.

If a proposal's rule has changed since "rule get" or "rule show" last showed it to you,
this fails and shows the new rule.

A host that turns out to have a private address stays blocked until a follow-up
proposal with that address is approved too. On a terminal, this command offers it.`,
		Example: `  openshell rule approve 3f9a
  openshell rule approve api.github.com --everywhere
  openshell rule approve myproject --chunk-id 3f9a --chunk-id 77c0
  openshell rule approve --chunk-id 3f9a --for 1h
  openshell rule approve --group 51be`,
		PreRunE: func(*cobra.Command, []string) error {
			if len(tokens) > 0 && (len(tokens) != len(ids) || slices.Contains(tokens, "")) {
				return exitError{exitUsage, errors.New("give one --token for each --chunk-id, in the same order")}
			}
			return nil
		},
	}
	r.addTermFlags(cmd)
	cmd.Flags().StringArrayVar(&tokens, "token", nil,
		"approve only the rule with this review_token `TOKEN`, as -o json gives it")
	a.addProposalOrGroupFlags(cmd, &ids, &group, apiconst.Pending, apiconst.Rejected)
	return a.onProposals(cmd, &ids, []string{apiconst.Pending}, func(ctx context.Context, sandbox target) error {
		r.sandbox = sandbox
		approvals := listOf(ids, byID)
		for i, token := range tokens {
			approvals[i].ReviewToken = token
		}
		var err error
		if group != "" {
			err = r.decideGroup(ctx, controlv1.Verdict_VERDICT_APPROVE, group, "")
		} else {
			err = r.decide(ctx, controlv1.Verdict_VERDICT_APPROVE, approvals, "")
		}
		if err == nil {
			err = r.offerFollowUps(ctx, a.canAsk())
		}
		return r.conclude(err)
	})
}

func (a *app) ruleInspectCommand() *cobra.Command {
	var ids []string
	var duration span
	cmd := &cobra.Command{
		Use:   "inspect [NAME] --chunk-id ID",
		Short: "Approve proposals in audit mode, to see their requests",
		Long: `Approve proposals in audit mode. Their TLS is terminated, and every request passes. A
follow-up then proposes rules for the methods and paths that were seen, and approving
that blocks the rest.`,
		Example: `  openshell rule inspect --chunk-id 3f9a
  openshell rule inspect myproject --chunk-id 3f9a --for 1h`,
	}
	addProposalIDFlag(cmd, &ids, a.completeProposals(toChange, proposalStatuses...))
	cmd.Flags().Var(&duration, "for", "end the approval after `DURATION`, such as 30m, 8h or 7d")
	return a.onSandbox(toChange, cmd, func(ctx context.Context, sandbox target) error {
		r := &review{app: a, sandbox: sandbox, duration: duration}
		err := r.decide(ctx, controlv1.Verdict_VERDICT_INSPECT, listOf(ids, byID), "")
		if err == nil {
			a.notice("every request passes for now; run the command, and then see what it asked for with: %s",
				a.commandLine("rule", "get", sandbox.name))
			err = r.offerFollowUps(ctx, a.canAsk())
		}
		return r.conclude(err)
	})
}

func (a *app) ruleRejectCommand() *cobra.Command {
	var ids []string
	var group, reason string
	cmd := &cobra.Command{
		Use:     "reject [NAME] (ID | HOST | --chunk-id ID | --group ID)",
		Aliases: []string{"revoke"},
		Short:   "Reject pending proposals, or revoke approved ones",
		Long: `Reject pending proposals, or revoke approved ones with their follow-ups, in one
revision. Connections that are no longer allowed are cut. The base policy never
changes, and a rejected proposal can be approved later. What was approved everywhere
is revoked in all of your sandboxes.`,
		Example: `  openshell rule reject 3f9a
  openshell rule reject telemetry.example.com
  openshell rule reject myproject --chunk-id 3f9a --reason "telemetry"`,
	}
	a.addProposalOrGroupFlags(cmd, &ids, &group, apiconst.Pending, apiconst.Approved)
	cmd.Flags().StringVar(&reason, "reason", "", "`TEXT` to keep with the proposals and in the history")
	return a.onProposals(cmd, &ids, []string{apiconst.Pending, apiconst.Approved}, func(ctx context.Context, sandbox target) error {
		r := &review{app: a, sandbox: sandbox}
		if group != "" {
			return r.conclude(r.decideGroup(ctx, controlv1.Verdict_VERDICT_REJECT, group, reason))
		}
		return r.conclude(r.decide(ctx, controlv1.Verdict_VERDICT_REJECT, listOf(ids, byID), reason))
	})
}

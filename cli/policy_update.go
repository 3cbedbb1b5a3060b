package cli

import (
	"context"
	"fmt"
	"slices"

	"github.com/spf13/cobra"
	"google.golang.org/grpc/codes"
	"google.golang.org/grpc/status"

	"github.com/openshell/openshell/cli/internal/amend"
	"github.com/openshell/openshell/cli/internal/present"
	"github.com/openshell/openshell/internal/apiconst"
	openshellv1 "github.com/openshell/openshell/proto/openshell/v1"
)

// Each proposal that arrives in between is a conflict too.
const updateAttempts = 20

func (a *app) policyUpdateCommand() *cobra.Command {
	var request amend.Request
	var amendment amend.Amendment
	var dryRun bool
	var waiting waitFlags
	cmd := &cobra.Command{
		Use:   "update [NAME]",
		Short: "Change the base policy without a file",
		Long: `Add to the base policy, or remove from it, in one revision. Removals come first. Every
flag but --rule-name may repeat. No program gains an endpoint that the flags do not pair it with.

PORT may be a range, such as 6990-7010. ACCESS and request rules are enforced, unless ENFORCEMENT
is audit. The access full alone is a plain tunnel.

The OPTIONS of --add-endpoint have commas between them: allowed-ip=CIDR,
websocket-credential-rewrite, request-body-credential-rewrite, allow-uninspected-credentials.`,
		Example: `  openshell policy update --add-endpoint pypi.org:443 --binary /usr/bin/python3
  openshell policy update --add-endpoint db.internal:5432::::allowed-ip=10.0.0.7 --binary /usr/bin/psql
  openshell policy update --add-endpoint api.github.com:443:read-only --binary /usr/bin/gh
  openshell policy update --add-allow 'api.github.com:443:POST:/repos/*/*/issues' --dry-run
  openshell policy update --remove-endpoint pypi.org:443`,
		PreRunE: func(*cobra.Command, []string) (err error) {
			if amendment, err = request.Parse(a.network()); err != nil {
				return exitError{exitUsage, err}
			}
			return nil
		},
	}
	flags := cmd.Flags()
	flags.StringArrayVar(&request.AddEndpoints, "add-endpoint", nil,
		"let each --binary reach `HOST:PORT[:ACCESS[:PROTOCOL[:ENFORCEMENT[:OPTIONS]]]]`")
	flags.StringArrayVar(&request.Binaries, "binary", nil, "`PATH` of a program for the new endpoints")
	completeFlag(cmd, "binary", cobra.FixedCompletions(nil, cobra.ShellCompDirectiveDefault))
	flags.StringVar(&request.RuleName, "rule-name", "", "put the new endpoints in the rule with this `KEY`")
	flags.StringArrayVar(&request.RemoveEndpoints, "remove-endpoint", nil, "take `HOST:PORT` out of every rule")
	flags.StringArrayVar(&request.RemoveRules, "remove-rule", nil, "remove the rule with this `KEY`")
	flags.StringArrayVar(&request.AddAllows, "add-allow", nil, "allow the requests `HOST:PORT:METHOD:GLOB`")
	flags.StringArrayVar(&request.AddDenies, "add-deny", nil, "deny the requests `HOST:PORT:METHOD:GLOB`")
	flags.BoolVar(&dryRun, "dry-run", false, "show the change, and store nothing")
	waiting.addFlags(cmd)
	return a.onSandbox(toChange, cmd, func(ctx context.Context, sandbox target) error {
		for attempt := 1; ; attempt++ {
			warnings, err := a.amendBase(ctx, sandbox, amendment, dryRun, waiting)
			if status.Code(err) == codes.Aborted && attempt < updateAttempts {
				continue
			}
			for _, warning := range warnings {
				a.notice("warning: %s", warning)
			}
			a.tellOfApprovals(ctx, sandbox, amendment)
			return err
		}
	})
}

func (a *app) amendBase(
	ctx context.Context, sandbox target, amendment amend.Amendment, dryRun bool, waiting waitFlags,
) (warnings []string, err error) {
	found, err := sandbox.GetSandbox(ctx, &openshellv1.GetSandboxRequest{Name: sandbox.name})
	if err != nil {
		return nil, err
	}
	base := found.GetSandbox().GetSpec().GetPolicy()
	next, warnings, err := amendment.Apply(base)
	if err != nil {
		return nil, fmt.Errorf("%w\nnothing was changed; see the base policy with: %s", err,
			a.commandLine("policy", "get", sandbox.name, "--base"))
	}
	if dryRun {
		return warnings, a.printDifference(compare("the base policy", base, "the update", next))
	}
	request := &openshellv1.UpdateConfigRequest{
		Name: sandbox.name, Policy: next, ExpectedResourceVersion: found.GetSandbox().GetMetadata().GetResourceVersion(),
	}
	return warnings, a.setBase(ctx, sandbox, request, waiting)
}

// tellOfApprovals names the proposals that go on allowing what an update was meant to remove.
func (a *app) tellOfApprovals(ctx context.Context, sandbox target, amendment amend.Amendment) {
	draft, _ := sandbox.GetDraftPolicy(ctx, &openshellv1.GetDraftPolicyRequest{
		Name: sandbox.name, StatusFilter: apiconst.Approved,
	}) // only advice
	for _, proposal := range slices.Backward(draft.GetChunks()) {
		if amendment.Removes(proposal.GetProposedRule()) {
			a.notice("%s is an approval, not part of the base; revoke it with: %s", present.Proposal(proposal),
				a.commandLine("rule", "reject", sandbox.name, "--"+proposalIDFlag, present.ShortID(proposal.GetId())))
		}
	}
}

package cli

import (
	"cmp"
	"context"

	"github.com/spf13/cobra"

	"github.com/openshell/openshell/cli/internal/present"
	"github.com/openshell/openshell/internal/apiconst"
	"github.com/openshell/openshell/internal/text"
	"github.com/openshell/openshell/policy"
	sandboxv1 "github.com/openshell/openshell/proto/openshell/sandbox/v1"
	openshellv1 "github.com/openshell/openshell/proto/openshell/v1"
)

func (a *app) policyExportCommand() *cobra.Command {
	var withPending bool
	var version uint32
	cmd := &cobra.Command{
		Use:   "export [NAME]",
		Short: "Print the active policy as a policy file",
		Long: `Print the active policy, approved proposals included, as a policy file in a stable order.
Approvals that end by themselves are left out. Approved programs, files and sockets are
written from ~ or from the project where they can be, and a program's version as *, so that
the file fits another machine. The base policy stays as it was written.`,
		Example: `  openshell policy export > policy.yaml
  openshell policy export myproject --include-pending -o json`,
	}
	cmd.Flags().BoolVar(&withPending, "include-pending", false, "add the proposals that approve-all would approve")
	cmd.Flags().Uint32Var(&version, "rev", 0, "export revision `N` instead of the latest")
	cmd.MarkFlagsMutuallyExclusive("include-pending", "rev")
	return a.onSandbox(toShow, cmd, func(ctx context.Context, sandbox target) (err error) {
		var pending []*sandboxv1.NetworkPolicyRule
		if withPending { // first, so that a proposal that is approved meanwhile is not lost
			if pending, err = a.pendingRules(ctx, sandbox); err != nil {
				return err
			}
		}
		response, err := sandbox.revision(ctx, version)
		if err != nil {
			return err
		}
		exported, err := a.exportable(ctx, sandbox, response, nil, pending...)
		if err != nil {
			return err
		}
		a.tellOfUsersRules(ctx, sandbox, response)
		if len(pending) > 0 {
			if err := policy.CheckLimits(exported); err != nil {
				return err
			}
			a.notice("this adds %s that nobody has approved; read the file before you use it",
				text.Count(len(pending), "proposal"))
		}
		if a.wantsJSON() {
			return a.printJSON(policy.EncodeJSON(exported))
		}
		return a.printYAML(exported)
	})
}

// exportable returns what a file can hold of a revision, and of some pending rules.
// An approved path that like has is spelled as it is there.
func (a *app) exportable(
	ctx context.Context, sandbox target, response *openshellv1.GetSandboxPolicyStatusResponse, like *sandboxv1.SandboxPolicy,
	pending ...*sandboxv1.NetworkPolicyRule,
) (*sandboxv1.SandboxPolicy, error) {
	if response.GetLastingPolicy() != nil {
		a.notice("approvals that end by themselves are left out")
	}
	lasting := cmp.Or(response.GetLastingPolicy(), response.GetRevision().GetPolicy())
	if len(pending) > 0 {
		lasting = policy.Merge(lasting, pending)
	}
	from, err := sandbox.anchors(ctx)
	if err != nil {
		return nil, err
	}
	lasting.Files = from.portableFiles(lasting.GetFiles(), response.GetBasePolicy().GetFiles(), like.GetFiles())
	from.makeProgramsPortable(lasting, response.GetBasePolicy(), like)
	return lasting, nil
}

func (a *app) pendingRules(ctx context.Context, sandbox target) (rules []*sandboxv1.NetworkPolicyRule, err error) {
	draft, err := sandbox.GetDraftPolicy(ctx,
		&openshellv1.GetDraftPolicyRequest{Name: sandbox.name, StatusFilter: apiconst.Pending})
	for _, proposal := range draft.GetChunks() {
		if present.NeedsOwnApproval(proposal) {
			a.notice("left out %s (%s): it can only be approved by its id", present.ShortID(proposal.GetId()),
				present.Proposal(proposal))
			continue
		}
		rules = append(rules, proposal.GetProposedRule())
		if proposal.GetSecurityNotes() != "" {
			a.notice("security notes on %s: %s", present.Proposal(proposal), proposal.GetSecurityNotes())
		}
	}
	return rules, err
}

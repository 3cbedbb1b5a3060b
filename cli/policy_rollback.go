package cli

import (
	"context"

	"github.com/spf13/cobra"

	"github.com/openshell/openshell/cli/internal/present"
	"github.com/openshell/openshell/internal/text"
	controlv1 "github.com/openshell/openshell/proto/openshell/control/v1"
)

func (a *app) policyRollbackCommand() *cobra.Command {
	var version uint32
	cmd := &cobra.Command{
		Use:   "rollback [NAME] --rev N",
		Short: "Go back to a revision's base policy and approvals",
		Long: `Make a new revision with the base policy and the approvals of an earlier one. Proposals
that were approved since are revoked, and those that were revoked since are approved.`,
		Example: `  openshell policy list
  openshell policy diff --rev 3
  openshell policy rollback --rev 3`,
	}
	cmd.Flags().Uint32Var(&version, "rev", 0, "the revision `N` to go back to")
	must(cmd.MarkFlagRequired("rev"))
	return a.onSandbox(toChange, cmd, func(ctx context.Context, sandbox target) error {
		response, err := sandbox.RollbackPolicy(ctx, &controlv1.RollbackPolicyRequest{Name: sandbox.name, Version: version})
		if err != nil {
			return err
		}
		if n := response.GetExpired(); n > 0 {
			a.notice("not restored, because the time has run out: %s", text.Count(n, "approval"))
		}
		if !a.wantsJSON() {
			for _, d := range response.GetDecided() {
				a.result("%s %s", present.Verb(d), present.Proposal(d.GetChunk()))
			}
			a.result("rolled back to revision %d; %s", version, describeRollout(response.GetRollout()))
		}
		r := &review{app: a, sandbox: sandbox, decided: response.GetDecided(), rollout: response.GetRollout()}
		return r.conclude(a.checkRollout(response.GetRollout()))
	})
}

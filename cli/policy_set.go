package cli

import (
	"cmp"
	"context"
	"errors"
	"fmt"
	"time"

	"github.com/spf13/cobra"

	"github.com/openshell/openshell/internal/text"
	openshellv1 "github.com/openshell/openshell/proto/openshell/v1"
)

const loadPollInterval = 250 * time.Millisecond

func (a *app) policySetCommand() *cobra.Command {
	var files []string
	var waiting waitFlags
	cmd := &cobra.Command{
		Use:   "set [NAME] --policy FILE",
		Short: "Replace the base policy; approvals stay",
		Long: `Replace the base policy. Approved proposals stay in force on top of it.

This returns once running commands have the new policy, and warns if an agent takes
more than ten seconds. With --wait it then waits on, and exits 124 if time runs out.`,
		Example: `  openshell policy set --policy policy.yaml
  openshell policy set myproject --policy base.yaml --policy pypi.yaml --wait`,
		PreRunE: func(*cobra.Command, []string) error {
			if len(files) == 0 {
				return exitError{exitUsage, errors.New("give the new base policy with --policy FILE")}
			}
			return nil
		},
	}
	addPolicyFlag(cmd, &files, "`FILE` with the new base policy")
	waiting.addFlags(cmd)
	return a.onSandbox(toChange, cmd, func(ctx context.Context, sandbox target) error {
		base, err := a.loadPolicies(files)
		if err != nil {
			return err
		}
		if err := a.requireTrusted(ctx); err != nil {
			return err
		}
		return a.setBase(ctx, sandbox, &openshellv1.UpdateConfigRequest{Name: sandbox.name, Policy: base}, waiting)
	})
}

// waitFlags say how long a new base policy may take to load.
type waitFlags struct {
	wait    bool
	seconds uint32
}

func (p *waitFlags) addFlags(cmd *cobra.Command) {
	cmd.Flags().BoolVar(&p.wait, "wait", false, "wait for an agent that is late")
	cmd.Flags().Uint32Var(&p.seconds, "timeout", 60, "how many `SECONDS` --wait waits")
}

func (a *app) setBase(
	ctx context.Context, sandbox target, request *openshellv1.UpdateConfigRequest, waiting waitFlags,
) error {
	deadline := time.Now().Add(time.Duration(waiting.seconds) * time.Second)
	response, err := sandbox.UpdateConfig(ctx, request)
	if err != nil {
		return err
	}
	if waiting.wait {
		err = awaitLoad(ctx, sandbox, response.GetRollout(), deadline)
	}
	// The revision is stored, so it is shown even if the wait has failed.
	printErr := a.printNewBase(sandbox, response)
	rolloutErr := a.checkRollout(response.GetRollout())
	return cmp.Or(printErr, rolloutErr, err)
}

// awaitLoad waits until no agent of a rollout is late, and updates it with the outcome.
func awaitLoad(ctx context.Context, sandbox target, rollout *openshellv1.Rollout, deadline time.Time) error {
	for len(rollout.GetSilentAgents()) > 0 {
		response, err := sandbox.revision(ctx, rollout.GetVersion())
		switch revision := response.GetRevision(); {
		case err != nil:
			return err
		case revision.GetStatus() != openshellv1.PolicyStatus_POLICY_STATUS_PENDING:
			rollout.SilentAgents, rollout.LoadError = nil, revision.GetLoadError()
		case time.Now().After(deadline):
			return exitError{
				exitTimeout, fmt.Errorf("timed out waiting for policy version %d to load", rollout.GetVersion()),
			}
		default:
			time.Sleep(loadPollInterval)
		}
	}
	return nil
}

func (a *app) printNewBase(sandbox target, response *openshellv1.UpdateConfigResponse) error {
	if a.wantsJSON() {
		return a.printJSON(struct {
			Sandbox string `json:"sandbox"`
			rolloutJSON
			ApprovalsKept uint32 `json:"approvals_kept"`
		}{sandbox.name, toRolloutJSON(response.GetRollout()), response.GetApprovalsKept()})
	}
	a.result("set the base policy of %q and kept %s; %s",
		sandbox.name, text.Count(response.GetApprovalsKept(), "approval"), describeRollout(response.GetRollout()))
	return nil
}

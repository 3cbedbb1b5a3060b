package cli

import (
	"context"
	"fmt"
	"slices"

	"github.com/openshell/openshell/internal/text"
	agentv1 "github.com/openshell/openshell/proto/openshell/agent/v1"
	controlv1 "github.com/openshell/openshell/proto/openshell/control/v1"
	openshellv1 "github.com/openshell/openshell/proto/openshell/v1"
)

// warnOfChange says what a run's --policy has changed for the commands that were running in its sandbox.
// It says nothing if there are none, or if they may reach the same as before.
func (r *runner) warnOfChange(ctx context.Context, sandbox target, opened *controlv1.OpenSandboxResponse) {
	here := r.localCommands(ctx, opened.GetSandbox().GetMetadata().GetId())
	affected := affectedBy(opened.GetRollout(), sandbox.name, here)
	if len(affected) == 0 {
		return
	}
	lines, err := describeRevision(ctx, sandbox, opened.GetRollout().GetVersion())
	if err != nil {
		lines = []string{"what has changed cannot be shown: " + r.explain(err)}
	}
	if len(lines) == 0 {
		return
	}
	r.notice("warning: --policy has changed sandbox %q also for what is running in it: %s",
		sandbox.name, text.Abridged(affected))
	for _, line := range lines {
		r.notice("  %s", line)
	}
	r.notice("to keep runs apart, give each its own --name, or add --locked; to see the whole change: %s",
		r.commandLine("policy", "diff", sandbox.name))
}

// localCommands returns nil if no agent answers on this machine.
func (r *runner) localCommands(ctx context.Context, sandboxID string) *agentv1.GetAgentStatusResponse {
	daemon, err := r.agent()
	if err != nil {
		return nil
	}
	here, _ := daemon.GetAgentStatus(ctx, &agentv1.GetAgentStatusRequest{CommandsOf: sandboxID})
	return here
}

// affectedBy names this machine's commands and workloads that follow a sandbox, and the other hosts that run it.
func affectedBy(rollout *openshellv1.Rollout, sandbox string, here *agentv1.GetAgentStatusResponse) (names []string) {
	for _, command := range here.GetCommands() {
		names = append(names, fmt.Sprintf("%s (pid %d)", command.GetName(), command.GetPid()))
	}
	for _, attached := range here.GetAttachments() {
		if attached.GetSandbox() == sandbox && !attached.GetSealed() {
			names = append(names, "the cgroup "+attached.GetCgroup())
		}
	}
	agents := slices.Concat(
		rollout.GetLoadedAgents(), rollout.GetFailedAgents(), rollout.GetSilentAgents(), rollout.GetAbsentAgents())
	for _, agent := range agents {
		if agent != here.GetAgentId() {
			names = append(names, "the commands of agent "+agent)
		}
	}
	return names
}

// describeRevision compares a revision with the one before it.
func describeRevision(ctx context.Context, sandbox target, version uint32) ([]string, error) {
	before, err := sandbox.revision(ctx, version-1)
	if err != nil {
		return nil, err
	}
	after, err := sandbox.revision(ctx, version)
	if err != nil {
		return nil, err
	}
	return describeAccessChange(before.GetRevision().GetPolicy(), after.GetRevision().GetPolicy()), nil
}

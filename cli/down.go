package cli

import (
	"context"
	"errors"
	"io/fs"
	"os"
	"strings"

	"github.com/spf13/cobra"

	"github.com/openshell/openshell/daemon"
	"github.com/openshell/openshell/internal/text"
	agentv1 "github.com/openshell/openshell/proto/openshell/agent/v1"
)

type downJSON struct {
	Stopped   bool   `json:"stopped"`
	RunsEnded uint32 `json:"runs_ended"`
	// These two have the cgroups that were attached.
	Detached []string `json:"detached"`
	Closed   []string `json:"closed"`
}

func (a *app) downCommand() *cobra.Command {
	var detach bool
	cmd := &cobra.Command{
		Use:   "down",
		Short: "Stop the daemon and every running command",
		Long: `Stop the daemon, end every running command, and remove the cgroups and eBPF pins.
Sandboxes, with their policies and history, stay stored.

Attached workloads stay attached, and have no network until the daemon is back.
On a terminal, it asks whether to detach them instead.`,
		Example: "  openshell down\n  sudo openshell down --detach",
		Args:    cobra.NoArgs,
		RunE: func(cmd *cobra.Command, _ []string) error {
			response, err := a.down(cmd.Context(), func(attached []*agentv1.Attachment) bool { return detach || a.confirmDetach(attached) })
			if err != nil {
				return err
			}
			return a.showDown(downJSON{
				Stopped: response.GetPid() != 0, RunsEnded: response.GetRunsEnded(),
				Detached: cgroupsOf(response.GetDetached()), Closed: cgroupsOf(response.GetClosed()),
			})
		},
	}
	cmd.Flags().BoolVar(&detach, "detach", false, "detach every workload, which gives it its whole network")
	return cmd
}

func cgroupsOf(attached []*agentv1.Attachment) []string {
	return listOf(attached, (*agentv1.Attachment).GetCgroup)
}

func (a *app) confirmDetach(attached []*agentv1.Attachment) bool {
	if len(attached) == 0 || !a.canAsk() || os.Geteuid() != 0 {
		return false
	}
	a.notice("without the daemon, these attached workloads have no network: %s", strings.Join(cgroupsOf(attached), ", "))
	return a.confirm("Detach them, so that they have their whole network, with no policy?")
}

func (a *app) showDown(result downJSON) error {
	for _, group := range result.Detached {
		a.notice("detached %s, which has its whole network again", group)
	}
	for _, group := range result.Closed {
		a.notice("%s stays attached, and is closed: it has no network until the daemon is back", group)
	}
	if len(result.Closed) > 0 {
		a.notice("to open what is attached: sudo %s", a.commandLine("down", "--detach"))
	}
	switch {
	case a.wantsJSON():
		return a.printJSON(result)
	case result.Stopped:
		a.result("stopped the daemon")
	default:
		a.notice("no daemon is running")
	}
	if result.RunsEnded > 0 {
		a.result("ended %s", text.Count(int(result.RunsEnded), "running command"))
	}
	return nil
}

// down returns no pid if no daemon was running.
func (a *app) down(ctx context.Context, wantsDetach func([]*agentv1.Attachment) bool) (*agentv1.ShutdownResponse, error) {
	agent, err := a.agent()
	if err != nil {
		return nil, err
	}
	running, err := agent.GetAgentStatus(ctx, &agentv1.GetAgentStatusRequest{})
	if isAbsent(err) && !insideSandbox() {
		return a.purge(ctx, wantsDetach)
	} else if err != nil {
		return nil, err
	}
	response, err := agent.Shutdown(ctx, &agentv1.ShutdownRequest{Detach: wantsDetach(running.GetAttachments())})
	if err != nil {
		return nil, err
	}
	return response, daemon.AwaitExit(int(response.GetPid()))
}

// purge removes what a daemon has left. Only root can see whether that includes attachments from before a reboot.
func (a *app) purge(ctx context.Context, wantsDetach func([]*agentv1.Attachment) bool) (*agentv1.ShutdownResponse, error) {
	inst, err := a.instance()
	if err != nil {
		return nil, err
	}
	_, runsErr := os.Stat(inst.Runs())
	if errors.Is(runsErr, fs.ErrNotExist) && ifExists(inst.Attachments()) == "" {
		return nil, nil
	}
	if err := a.needRoot("remove what the last daemon left", "down"); err != nil {
		return nil, err
	}
	return daemon.Purge(ctx, inst, wantsDetach)
}

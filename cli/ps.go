package cli

import (
	"fmt"
	"os/user"
	"time"

	"github.com/spf13/cobra"

	"github.com/openshell/openshell/cli/internal/present"
	agentv1 "github.com/openshell/openshell/proto/openshell/agent/v1"
)

type runJSON struct {
	ID              string `json:"id"`
	Sandbox         string `json:"sandbox"`
	UID             uint32 `json:"uid"`
	PID             int32  `json:"pid"`
	Command         string `json:"command"`
	Mode            string `json:"mode"`
	Attached        bool   `json:"attached"`
	StartedAtMs     int64  `json:"started_at_ms"`
	Denials         uint64 `json:"denials"`
	HeldConnections uint32 `json:"held_connections"`
}

func toRunJSON(run *agentv1.RunStatus) runJSON {
	return runJSON{
		ID: run.GetId(), Sandbox: run.GetSandbox(), UID: run.GetCallerUid(), PID: run.GetCommand().GetPid(),
		Command: run.GetCommand().GetName(), Mode: run.GetMode(), Attached: run.GetAttached(),
		StartedAtMs: run.GetStartedAtMs(), Denials: run.GetDenials(), HeldConnections: run.GetHeldConnections(),
	}
}

func (a *app) psCommand() *cobra.Command {
	return &cobra.Command{
		Use:   "ps",
		Short: "List the running commands",
		Long: `List your commands that run in a sandbox on this host, oldest first, with their denials
and the connections that wait for a decision. Root sees those of every user.`,
		Example: `  openshell ps
  openshell ps -o json`,
		Args: cobra.NoArgs,
		RunE: func(cmd *cobra.Command, _ []string) error {
			daemon, err := a.agent()
			if err != nil {
				return err
			}
			response, err := daemon.ListRuns(cmd.Context(), &agentv1.ListRunsRequest{})
			if err != nil {
				return err
			}
			switch runs := listOf(response.GetRuns(), toRunJSON); {
			case a.wantsJSON():
				return a.printJSON(struct {
					Runs []runJSON `json:"runs"`
				}{runs})
			case len(runs) == 0:
				a.notice("no command of yours is running in a sandbox")
			default:
				a.write(runTable(runs, time.Now()))
			}
			return nil
		},
	}
}

// runTable puts the command last, so that the name that it chose cannot pass for other columns.
func runTable(runs []runJSON, now time.Time) string {
	t := newTable("SANDBOX", "USER", "PID", "MODE", "AGE", "DENIALS", "HELD", "COMMAND")
	for _, run := range runs {
		caller, mode := fmt.Sprint(run.UID), run.Mode
		if account, err := user.LookupId(caller); err == nil {
			caller = account.Username
		}
		if run.Attached {
			mode += ",attached"
		}
		t.add(run.Sandbox, caller, fmt.Sprint(run.PID), mode, present.Span(now.Sub(time.UnixMilli(run.StartedAtMs))),
			fmt.Sprint(run.Denials), fmt.Sprint(run.HeldConnections), run.Command)
	}
	return t.String()
}

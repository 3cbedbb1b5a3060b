package cli

import (
	"context"
	"errors"
	"fmt"
	"os"
	"time"

	"github.com/spf13/cobra"
	"golang.org/x/sys/unix"

	"github.com/openshell/openshell/agent"
	"github.com/openshell/openshell/internal/instance"
	"github.com/openshell/openshell/internal/text"
	agentv1 "github.com/openshell/openshell/proto/openshell/agent/v1"
)

func (a *app) upCommand() *cobra.Command {
	var detach, detached bool
	s := newSettings(bothHalves)
	cmd := &cobra.Command{
		Use:   "up",
		Short: "Start the gateway and the agent, in one process",
		Long: `Start the gateway and the agent, in one process. This needs root. The daemon then
serves root, the group "openshell", and the user whose sudo started it.`,
		Example: `  sudo openshell up --detach
  sudo openshell up --database postgres://openshell@db.internal/openshell`,
		Args: cobra.NoArgs,
		RunE: func(cmd *cobra.Command, _ []string) error {
			s.adopt(cmd.Flags())
			if detach {
				return a.upDetached(cmd.Context(), s)
			}
			if err := a.needRoot("start the daemon", "up"); err != nil {
				return err
			}
			d := a.newDaemon(bothHalves, s)
			if detached {
				log := &logFile{}
				d.log, d.ready = log, func() error { return log.takeOverStreams(d.inst.Log()) }
			}
			return d.serve(cmd.Context())
		},
	}
	cmd.Flags().AddFlagSet(s.flags)
	cmd.Flags().BoolVarP(&detach, "detach", "d", false, "return once the daemon serves, and leave it running")
	cmd.Flags().BoolVar(&detached, detachedFlag, false, "")
	must(cmd.Flags().MarkHidden(detachedFlag))
	return cmd
}

func (a *app) newDaemon(of halves, s *settings) *daemon {
	return &daemon{app: a, halves: of, settings: s, log: a.stderr, ready: func() error { return nil }}
}

func (a *app) upDetached(ctx context.Context, s *settings) error {
	running, started, err := a.ensureDaemon(ctx, s)
	if err != nil {
		return err
	}
	if !started {
		a.warnOfOthers(s, running.GetSettings())
	}
	switch {
	case a.wantsJSON():
		return a.printJSON(struct {
			PID     int32 `json:"pid"`
			Started bool  `json:"started"`
		}{running.GetPid(), started})
	case started:
		a.result("started the daemon, pid %d", running.GetPid())
	default:
		a.result("the daemon is running already, pid %d", running.GetPid())
	}
	return nil
}

func (a *app) gatewayCommand() *cobra.Command {
	cmd := a.halfCommand(halves{gateway: true}, "gateway", "stores proposals and decisions", "openshell gateway serve")
	cmd.AddCommand(a.gatewayAddCommand(), a.gatewaySelectCommand(), a.gatewayListCommand(), a.gatewayRemoveCommand(), a.tokenCommand(), a.certCommand())
	return cmd
}

func (a *app) agentCommand() *cobra.Command {
	return a.halfCommand(halves{agent: true}, "agent", "starts runs and enforces their policies", "sudo openshell agent serve")
}

func (a *app) halfCommand(of halves, name, job, example string) *cobra.Command {
	s := newSettings(of)
	serve := &cobra.Command{
		Use:     "serve",
		Short:   "Run the " + name + " in the foreground",
		Example: "  " + example,
		Args:    cobra.NoArgs,
		RunE: func(cmd *cobra.Command, _ []string) error {
			if err := a.needRoot("start the agent", name, "serve"); err != nil && of.agent {
				return err
			}
			return a.newDaemon(of, s.adopt(cmd.Flags())).serve(cmd.Context())
		},
	}
	serve.Flags().AddFlagSet(s.flags)
	return parent(&cobra.Command{Use: name, Short: "The half of the daemon that " + job, Example: serve.Example}, serve)
}

func (a *app) downCommand() *cobra.Command {
	return &cobra.Command{
		Use:   "down",
		Short: "Stop the daemon and every running command",
		Long: `Stop the daemon, end every running command, detach every workload, and remove the cgroups and eBPF pins.
Sandboxes, with their policies and history, stay stored.`,
		Example: "  openshell down",
		Args:    cobra.NoArgs,
		RunE: func(cmd *cobra.Command, _ []string) error {
			stopped, ended, err := a.down(cmd.Context())
			switch {
			case err != nil:
				return err
			case a.wantsJSON():
				return a.printJSON(struct {
					Stopped   bool `json:"stopped"`
					RunsEnded int  `json:"runs_ended"`
				}{stopped, ended})
			case stopped:
				a.result("stopped the daemon")
			default:
				a.notice("no daemon is running")
			}
			if ended > 0 {
				a.result("ended %s", text.Count(ended, "running command"))
			}
			return nil
		},
	}
}

func (a *app) down(ctx context.Context) (stopped bool, runsEnded int, err error) {
	daemon, err := a.agent()
	if err != nil {
		return false, 0, err
	}
	response, err := daemon.Shutdown(ctx, &agentv1.ShutdownRequest{})
	if isAbsent(err) && !insideSandbox() {
		runsEnded, err = a.purge()
		return false, runsEnded, err
	} else if err != nil {
		return false, 0, err
	}
	for _, attached := range response.GetDetached() {
		a.notice("detached %s, which has its whole network again", attached.GetCgroup())
	}
	return true, int(response.GetRunsEnded()), awaitExit(int(response.GetPid()))
}

// purge removes what a daemon that was killed has left.
func (a *app) purge() (runsEnded int, err error) {
	inst, err := a.instance()
	if err != nil {
		return 0, err
	}
	if _, err := os.Stat(inst.Runs()); errors.Is(err, os.ErrNotExist) {
		return 0, nil
	}
	if err := a.needRoot("remove what the last daemon left", "down"); err != nil {
		return 0, err
	}
	lock, err := inst.TryLock("agent")
	if errors.Is(err, instance.ErrLocked) {
		return 0, errors.New("the daemon is starting or stopping just now; try again")
	} else if err != nil {
		return 0, err
	}
	defer lock.Close()
	return agent.Purge(inst)
}

func awaitExit(pid int) error {
	const patience = 30 * time.Second
	process, err := unix.PidfdOpen(pid, 0)
	if errors.Is(err, unix.ESRCH) {
		return nil
	} else if err != nil {
		return err
	}
	defer unix.Close(process)
	for {
		ready, err := unix.Poll([]unix.PollFd{{Fd: int32(process), Events: unix.POLLIN}}, int(patience.Milliseconds()))
		if ready == 0 && err == nil {
			return fmt.Errorf("the daemon, pid %d, has ended its runs but has not exited in %s", pid, patience)
		} else if !errors.Is(err, unix.EINTR) {
			return err
		}
	}
}

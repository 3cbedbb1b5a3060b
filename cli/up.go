package cli

import (
	"context"
	"fmt"
	"os"

	"github.com/spf13/cobra"

	"github.com/openshell/openshell/daemon"
)

func (a *app) upCommand() *cobra.Command {
	var detach, detached bool
	s := newSettings(bothParts)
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
			return a.serve(cmd.Context(), bothParts, s, detached)
		},
	}
	cmd.Flags().AddFlagSet(s.flags)
	cmd.Flags().BoolVarP(&detach, "detach", "d", false, "return once the daemon serves, and leave it running")
	cmd.Flags().BoolVar(&detached, daemon.DetachedFlag, false, "")
	must(cmd.Flags().MarkHidden(daemon.DetachedFlag))
	return cmd
}

// serve runs a daemon in this process, until it stops.
func (a *app) serve(ctx context.Context, parts daemon.Parts, s *settings, detached bool) (err error) {
	config := daemon.Config{
		Parts: parts, Settings: s.Settings, Network: a.network(), Shown: s.inForce(),
		Log: a.stderr, Detached: detached, Notice: a.notice, CommandLine: a.commandLine,
	}
	config.MetricsGiven = isGiven(s.flags.Lookup("metrics"))
	if parts.Gateway {
		a.choice.takeLocal()
	} else if a.choice.isGiven() { // not root's own selection, which is for its commands
		if config.Remote, err = a.choice.remote(); err != nil {
			return err
		}
	}
	if config.Remote != nil {
		config.Shown[endpointFlag] = config.Remote.Endpoints
	}
	if config.Instance, err = a.instance(); err != nil {
		return err
	}
	if config.Starter, err = callerUID(); err != nil {
		return err
	}
	return daemon.Serve(ctx, config)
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
	cmd := a.partCommand(daemon.Parts{Gateway: true}, "gateway", "stores proposals and decisions",
		"openshell gateway serve")
	cmd.AddCommand(a.gatewayAddCommand(), a.gatewaySelectCommand(), a.gatewayListCommand(), a.gatewayRemoveCommand())
	cmd.AddCommand(a.tokenCommand(), a.certCommand())
	return cmd
}

func (a *app) agentCommand() *cobra.Command {
	return a.partCommand(daemon.Parts{Agent: true}, "agent", "starts runs and enforces their policies",
		"sudo openshell agent serve")
}

func (a *app) partCommand(of daemon.Parts, name, job, example string) *cobra.Command {
	s := newSettings(of)
	serve := &cobra.Command{
		Use:     "serve",
		Short:   "Run the " + name + " in the foreground",
		Example: "  " + example,
		Args:    cobra.NoArgs,
		RunE: func(cmd *cobra.Command, _ []string) error {
			if of.Agent {
				if err := a.needRoot("start the agent", name, "serve"); err != nil {
					return err
				}
			}
			return a.serve(cmd.Context(), of, s.adopt(cmd.Flags()), false)
		},
	}
	serve.Flags().AddFlagSet(s.flags)
	return parent(&cobra.Command{Use: name, Short: "The half of the daemon that " + job, Example: serve.Example}, serve)
}

func (a *app) needRoot(purpose string, command ...string) error {
	if insideSandbox() {
		return fmt.Errorf("cannot %s from inside a sandbox", purpose)
	} else if os.Geteuid() != 0 {
		return fmt.Errorf("only root can %s; use: sudo %s", purpose, a.commandLine(command...))
	}
	return nil
}

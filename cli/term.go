package cli

import (
	"errors"
	"fmt"

	tea "charm.land/bubbletea/v2"
	"github.com/spf13/cobra"
	"golang.org/x/term"

	"github.com/openshell/openshell/cli/internal/tui"
	openshellv1 "github.com/openshell/openshell/proto/openshell/v1"
)

func (a *app) termCommand() *cobra.Command {
	options := tui.Options{Sandboxes: a.allSandboxes, Explain: a.explain}
	cmd := &cobra.Command{
		Use:   "term [NAME]",
		Short: "Review in a full-screen terminal interface",
		Long: `Watch sandboxes, and decide their proposals as they arrive. With NAME it starts in that
sandbox. Press r there for its rules, and ? for every key.`,
		Example: `  openshell term
  openshell term myproject --theme light`,
		Args:              cobra.MaximumNArgs(1),
		ValidArgsFunction: a.completeFirstSandbox,
		RunE: func(cmd *cobra.Command, args []string) (err error) {
			if options.Gateway, err = a.gateway(); err != nil {
				return err
			}
			if options.Agent, err = a.agent(); err != nil {
				return err
			}
			if len(args) > 0 {
				options.Sandbox = args[0]
				_, err = options.Gateway.GetSandbox(cmd.Context(), &openshellv1.GetSandboxRequest{Name: args[0]})
			} else {
				_, err = options.Gateway.Health(cmd.Context(), &openshellv1.HealthRequest{})
			}
			if err != nil {
				return a.whereToLook(cmd, target{options.Gateway, options.Sandbox}, err)
			}
			if !a.canAsk() || !term.IsTerminal(int(a.stdout.Fd())) || a.wantsJSON() {
				return fmt.Errorf("term needs a terminal; in a script, use: %s", a.commandLine("rule", "get", "-o", "json"))
			}
			if err = tui.Run(cmd.Context(), a.stdin, a.stdout, options); errors.Is(err, tea.ErrInterrupted) {
				return exitError{code: exitInterrupted}
			}
			return err
		},
	}
	choiceFlag(cmd.Flags(), &options.Theme, "theme", "", "auto", "colours for a `BACKGROUND`", "auto", "dark", "light")
	completeFlag(cmd, "theme", completeWords("auto", "dark", "light"))
	bindEnv(cmd.Flags(), "theme", "OPENSHELL_THEME")
	return cmd
}

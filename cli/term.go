package cli

import (
	"context"
	"errors"
	"fmt"
	"os"

	tea "charm.land/bubbletea/v2"
	"github.com/spf13/cobra"
	"golang.org/x/term"

	"github.com/openshell/openshell/cli/internal/tui"
	"github.com/openshell/openshell/internal/text"
	openshellv1 "github.com/openshell/openshell/proto/openshell/v1"
)

const themeVariable = "OPENSHELL_THEME"

func (a *app) termCommand() *cobra.Command {
	options, all := tui.Options{Sandboxes: a.allSandboxes, Explain: a.explain}, false
	cmd := &cobra.Command{
		Use:   "term [NAME]",
		Short: "Review in a full-screen terminal interface",
		Long: `Decide proposals as they arrive, held connections first. It starts on those of NAME, or of
this project. Outside a project, or with --all, it starts on what waits in any sandbox.
Press w for that view, and ? for every key.`,
		Example: `  openshell term
  openshell term --all
  openshell term myproject --theme light`,
		Args:              cobra.MaximumNArgs(1),
		ValidArgsFunction: a.completeFirstSandbox,
		RunE: func(cmd *cobra.Command, args []string) (err error) {
			if all && len(args) > 0 {
				return exitError{exitUsage, errors.New("give a sandbox's name or --all, not both")}
			}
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
			if !all && len(args) == 0 {
				if sandbox, guessed, err := a.lookUpTarget(cmd.Context(), nil, toChange); err == nil && !guessed {
					options.Sandbox = sandbox.name
				}
			}
			if err = tui.Run(cmd.Context(), a.stdin, a.stdout, options); errors.Is(err, tea.ErrInterrupted) {
				return exitError{code: exitInterrupted}
			}
			return err
		},
	}
	cmd.Flags().BoolVar(&all, "all", false, "start on what waits in any sandbox")
	choiceFlag(cmd.Flags(), &options.Theme, "theme", "", "auto", "colours for a `BACKGROUND`", "auto", "dark", "light")
	completeFlag(cmd, "theme", completeWords("auto", "dark", "light"))
	bindEnv(cmd.Flags(), "theme", themeVariable)
	return cmd
}

// reviewOn shows a sandbox's proposals on the terminal of a run, which is raw.
func (a *app) reviewOn(ctx context.Context, terminal *os.File, sandbox string) {
	options := tui.Options{Sandboxes: a.allSandboxes, Explain: a.explain, Sandbox: sandbox, Theme: "auto", InRun: true}
	if theme := os.Getenv(themeVariable); theme == "dark" || theme == "light" {
		options.Theme = theme
	}
	var err error
	if options.Gateway, err = a.gateway(); err == nil {
		options.Agent, err = a.agent()
	}
	if err == nil {
		err = tui.Run(ctx, terminal, terminal, options)
	}
	if err != nil && ctx.Err() == nil {
		fmt.Fprintf(terminal, "openshell: the review failed: %s\r\n", text.Printable(a.explain(err)))
	}
}

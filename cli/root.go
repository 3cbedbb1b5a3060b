// Package cli is the openshell command. It is not part of the module's Go API.
package cli

import (
	"cmp"
	"context"
	"errors"
	"fmt"
	"os"
	"strings"

	"github.com/spf13/cobra"

	"github.com/openshell/openshell/internal/version"
	"github.com/openshell/openshell/policy"
)

// Main runs the command line of this process, and returns its exit status. If a signal
// killed the command of a run, this process dies of it instead.
func Main() int {
	a := &app{stdin: os.Stdin, stdout: os.Stdout, stderr: os.Stderr}
	code := a.execute(context.Background(), os.Args[1:])
	a.lastRun.Raise()
	return code
}

// Commands returns the tree of commands, for writing manuals.
func Commands() *cobra.Command {
	root := (&app{stdin: os.Stdin, stdout: os.Stdout, stderr: os.Stderr}).rootCommand()
	hideUnusedFlags(root)
	return root
}

// execute leaves its connections open, for the end of the process to close.
func (a *app) execute(ctx context.Context, args []string) int {
	root := a.rootWithoutCommands()
	if len(args) > 0 && args[0] == "run" { // to make the others would take a fiftieth of its start
		root.AddCommand(a.runCommand())
	} else {
		a.addCommands(root)
	}
	root.SetArgs(args)
	root.InitDefaultCompletionCmd(args...)
	hideUnusedFlags(root)
	showSwitchesPlainly(root)
	cmd, err := root.ExecuteContextC(ctx)
	if err != nil && !a.usageAccepted {
		err = errors.Join(err, removeOldReports(reportsNamedIn(root, args)))
	}
	return a.finish(cmd, cmp.Or(err, a.writeErr))
}

func (a *app) rootCommand() *cobra.Command {
	root := a.rootWithoutCommands()
	a.addCommands(root)
	return root
}

func (a *app) rootWithoutCommands() *cobra.Command {
	root := parent(&cobra.Command{
		Use:   "openshell",
		Short: "A default-deny network sandbox that writes its own policy",
		Long: `openshell runs a command with no network but what its policy allows. Each refusal
becomes a proposed rule for that host, port and program. Approve it, and it is live.`,
		Example: `  sudo openshell run -- curl https://example.com   # refused
  openshell rule get                               # one proposal
  openshell rule approve --chunk-id 3f9a
  openshell run -- curl https://example.com        # allowed`,
		Version:           version.String(),
		SilenceErrors:     true,
		SilenceUsage:      true,
		PersistentPreRunE: func(cmd *cobra.Command, _ []string) error { return a.acceptUsage(cmd) },
	})
	root.SetIn(a.stdin)
	root.SetOut(a.stdout)
	root.SetErr(a.stderr)
	root.SetVersionTemplate("openshell {{.Version}}\n")
	root.Flags().BoolP("version", "V", false, "print the version")
	root.CompletionOptions.SetDefaultShellCompDirective(cobra.ShellCompDirectiveNoFileComp)
	a.addGlobalFlags(root)
	return root
}

func (a *app) addCommands(root *cobra.Command) {
	addGroup(root, "Sandboxes",
		a.runCommand(),
		a.psCommand(),
		a.sandboxCommand(),
		a.filesCommand(),
		a.providerCommand(),
		a.instructionsCommand(),
	)
	addGroup(root, "Review",
		a.ruleCommand(),
		a.allowCommand(),
		a.termCommand(),
		a.denialsCommand(),
		a.policyCommand(),
	)
	addGroup(root, "Daemons",
		a.upCommand(),
		a.downCommand(),
		a.statusCommand(),
		a.doctorCommand(),
		a.gatewayCommand(),
		a.agentCommand(),
	)
}

func (a *app) addGlobalFlags(root *cobra.Command) {
	flags := root.PersistentFlags()
	flags.StringVar(&a.home, "home", "", "keep the database, sockets and logs under `DIR`")
	bindEnv(flags, "home", "OPENSHELL_HOME")
	completeFlag(root, "home", cobra.FixedCompletions(nil, cobra.ShellCompDirectiveFilterDirs))

	a.choice.addFlags(root)

	choiceFlag(flags, &a.output, "output", "o", formatTable, "`FORMAT` of results", formatTable, formatJSON)
	completeFlag(root, "output", completeWords(formatTable, formatJSON))

	flags.Var((*rangeList)(&a.publicRanges), "public-cidrs",
		"special-use `RANGES` that count as public, with commas between")
	bindEnv(flags, "public-cidrs", "OPENSHELL_PUBLIC_CIDRS")

	a.standIns = policy.DefaultStandIns()
	flags.Var((*ipv4Range)(&a.standIns), "stand-in-range", "IPv4 `RANGE` that answers a sandbox's look-ups")
	bindEnv(flags, "stand-in-range", "OPENSHELL_STAND_IN_RANGE")
}

// acceptUsage finishes the checks of the command line, so that every error
// before it is a usage error, and none after it.
func (a *app) acceptUsage(cmd *cobra.Command) error {
	if err := applyEnv(cmd.Flags()); err != nil {
		return err
	}
	if err := cmd.ValidateRequiredFlags(); err != nil {
		return err
	}
	if err := cmd.ValidateFlagGroups(); err != nil {
		return err
	}
	a.usageAccepted = true
	return nil
}

func addGroup(root *cobra.Command, title string, commands ...*cobra.Command) {
	root.AddGroup(&cobra.Group{ID: title, Title: title + ":"})
	for _, cmd := range commands {
		cmd.GroupID = title
		root.AddCommand(cmd)
	}
}

// parent makes a command that only holds others. Left to itself, cobra would
// answer a misspelt subcommand with the help and a status of 0.
func parent(cmd *cobra.Command, children ...*cobra.Command) *cobra.Command {
	cmd.SuggestionsMinimumDistance = 2
	cmd.Args = func(cmd *cobra.Command, args []string) error {
		if len(args) == 0 {
			return nil
		}
		if near := cmd.SuggestionsFor(args[0]); len(near) > 0 {
			return fmt.Errorf("unknown command %q; did you mean %s?", args[0], strings.Join(near, " or "))
		}
		return fmt.Errorf("unknown command %q", args[0])
	}
	cmd.RunE = func(cmd *cobra.Command, _ []string) error { return cmd.Help() }
	cmd.AddCommand(children...)
	return cmd
}

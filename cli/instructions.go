package cli

import (
	_ "embed"
	"io"

	"github.com/spf13/cobra"
)

//go:embed instructions.txt
var agentInstructions string

func (a *app) instructionsCommand() *cobra.Command {
	return &cobra.Command{
		Use:   "instructions",
		Short: "Print what a coding agent should know about the sandbox",
		Long: `Print Markdown for a coding agent's instructions: how a refusal looks, how to ask for
access, and where its files go. This needs no daemon.`,
		Example: `  openshell instructions >> AGENTS.md
  openshell instructions >> ~/.claude/CLAUDE.md`,
		Args: cobra.NoArgs,
		RunE: func(*cobra.Command, []string) error {
			if a.wantsJSON() {
				return a.printJSON(map[string]string{"instructions": agentInstructions})
			}
			_, err := io.WriteString(a.stdout, agentInstructions)
			return err
		},
	}
}

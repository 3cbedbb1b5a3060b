package cli

import (
	"regexp"
	"strings"
	"testing"

	"github.com/spf13/cobra"
)

func TestNoHelpHasBooleanValuesOrSaysProposal(t *testing.T) {
	s := newShell(t)
	proposal := regexp.MustCompile(`(?i)[^-]chunk`)
	var visit func(*cobra.Command)
	visit = func(cmd *cobra.Command) {
		line := strings.TrimPrefix(cmd.CommandPath()+" --help", "openshell ")
		help := s.run(line).exits(0).prints("--help ").omits("true|false").stdout
		if proposal.MatchString(help) {
			t.Errorf("%s says chunk:\n%s", line, help)
		}
		for _, child := range cmd.Commands() {
			visit(child)
		}
	}
	visit(Commands())
}

func TestFlagsThatDoNotApplyAreHiddenButAccepted(t *testing.T) {
	s := newShell(t)
	s.run("rule get --help").prints("--home", "--gateway", "--output").omits("--stand-in-range")
	s.run("policy lint --help").prints("--stand-in-range", "--output").omits("--gateway").omits("--home")
	s.run("help policy schema").omits("--output")
	s.run("completion bash --help").omits("--home")
	s.run("up --help").prints("(default true)").omits("(default false)")
	s.run("policy schema -o json -g local --home x --public-cidrs 203.0.113.0/24").exits(0)
	s.run("-o json --home x policy schema").exits(0)
}

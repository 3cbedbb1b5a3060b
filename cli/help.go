package cli

import (
	"slices"
	"strings"

	"github.com/spf13/cobra"
	"github.com/spf13/pflag"
)

// globalFlagsOf returns the names of the global flags that have an effect on a command.
// For a command that only holds others, they are those that all of them share.
func globalFlagsOf(cmd *cobra.Command) []string {
	if children := cmd.Commands(); len(children) > 0 {
		shared := globalFlagsOf(children[0])
		for _, child := range children[1:] {
			own := globalFlagsOf(child)
			shared = slices.DeleteFunc(shared, func(name string) bool { return !slices.Contains(own, name) })
		}
		return shared
	}
	home, output := []string{"home"}, []string{"output"}
	gateway, network := []string{gatewayFlag, endpointFlag}, []string{"public-cidrs", "stand-in-range"}
	if cmd.Parent().Name() == "completion" {
		return nil
	}
	switch strings.TrimPrefix(cmd.CommandPath(), "openshell ") {
	case "policy schema", "gateway add", "gateway select", "gateway remove":
		return nil
	case "gateway cert server", "gateway cert client":
		return output
	case "gateway list":
		return slices.Concat(gateway, output)
	case "policy lint":
		return slices.Concat(network, output)
	case "gateway serve":
		return slices.Concat(home, network)
	case "up":
		return slices.Concat(home, network, output)
	case "down", "doctor", "ps", "sandbox detach":
		return slices.Concat(home, output)
	case "term", "rule prompt":
		return slices.Concat(home, gateway)
	case "run", "agent serve":
		return slices.Concat(home, gateway, network)
	case "sandbox create", "sandbox attach", "rule edit", "policy set", "policy update", "policy check", "policy diff":
		return slices.Concat(home, gateway, network, output)
	}
	return slices.Concat(home, gateway, output)
}

// hideUnusedFlags takes the global flags that have no effect out of the help, the manual and the
// completions of each command below parent. They are still accepted, through a hidden copy.
func hideUnusedFlags(parent *cobra.Command) {
	for _, cmd := range parent.Commands() {
		used := globalFlagsOf(cmd)
		cmd.Root().PersistentFlags().VisitAll(func(flag *pflag.Flag) {
			if !slices.Contains(used, flag.Name) {
				hidden := *flag
				hidden.Hidden = true
				cmd.Flags().AddFlag(&hidden)
			}
		})
		hideUnusedFlags(cmd)
	}
}

// showSwitchesPlainly keeps pflag from printing [=true|false] after each boolean flag.
func showSwitchesPlainly(root *cobra.Command) {
	usage := root.UsageFunc()
	root.SetUsageFunc(func(cmd *cobra.Command) error {
		cmd.Flags().VisitAll(func(flag *pflag.Flag) {
			if flag.Value.Type() == "bool" {
				flag.Value = struct{ pflag.Value }{flag.Value} // without the method IsBoolFlag, which pflag goes by
			}
		})
		return usage(cmd)
	})
}

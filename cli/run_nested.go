package cli

import (
	"github.com/spf13/cobra"

	agentv1 "github.com/openshell/openshell/proto/openshell/agent/v1"
	controlv1 "github.com/openshell/openshell/proto/openshell/control/v1"
)

// nestedFlags say whether a run may make inner sandboxes.
type nestedFlags struct {
	nested bool
	// nesting is what the agent is asked for. It is set once the sandbox is open.
	nesting agentv1.Nesting
}

func (f *nestedFlags) addNestedFlags(cmd *cobra.Command) {
	cmd.Flags().BoolVar(&f.nested, "nested", false, "let the command make sandboxes of its own; the sandbox remembers it")
	bindEnv(cmd.Flags(), "nested", "OPENSHELL_NESTED")
}

// chooseNesting leaves the flag to the policy if the sandbox has stored it, so that it can be revoked.
func (r *runner) chooseNesting(opened *controlv1.OpenSandboxResponse) {
	switch {
	case !r.nested:
	case r.locked, opened.GetAsAgent():
		r.nesting = agentv1.Nesting_NESTING_BY_CALLER
	default:
		r.nesting = agentv1.Nesting_NESTING_BY_POLICY
	}
}

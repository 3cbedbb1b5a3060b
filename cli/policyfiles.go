package cli

import (
	"fmt"
	"io"
	"os"

	"github.com/spf13/cobra"

	"github.com/openshell/openshell/policy"
	sandboxv1 "github.com/openshell/openshell/proto/openshell/sandbox/v1"
)

const policyFlag = "policy"

// addPolicyFlag defines --policy, whose files are for loadPolicies.
func addPolicyFlag(cmd *cobra.Command, files *[]string, usage string) {
	cmd.Flags().StringArrayVar(files, policyFlag, nil, usage+"; repeat it to combine files")
	bindEnv(cmd.Flags(), policyFlag, "OPENSHELL_SANDBOX_POLICY")
	completeFlag(cmd, policyFlag, completePolicyFiles)
}

// loadPolicies combines policy files and prints their warnings. No files give nil.
// Call requireTrusted before the result is put in force.
func (a *app) loadPolicies(files []string) (*sandboxv1.SandboxPolicy, error) {
	var combined *sandboxv1.SandboxPolicy
	for _, file := range files {
		read, err := a.readPolicy(file)
		if err != nil {
			return nil, fmt.Errorf("read the policy: %w", err)
		}
		parsed, warnings, err := policy.Parse(file, read.data, a.network())
		if err != nil {
			return nil, err
		}
		for _, warning := range warnings {
			a.notice("%s", warning)
		}
		if combined == nil {
			combined = parsed
		} else if combined, err = policy.Combine(combined, parsed); err != nil {
			return nil, fmt.Errorf("combine %s with the files before it: %w", file, err)
		}
	}
	return combined, nil
}

// readPolicyFile stops one byte past the limit, which is enough for Parse to refuse.
func readPolicyFile(path string) ([]byte, error) {
	file, err := os.Open(path)
	if err != nil {
		return nil, err
	}
	defer file.Close()
	return io.ReadAll(io.LimitReader(file, policy.MaxBytes+1))
}

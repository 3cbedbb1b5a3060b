package agent

import (
	"github.com/openshell/openshell/agent/internal/advisor"
	"github.com/openshell/openshell/policy"
	sandboxv1 "github.com/openshell/openshell/proto/openshell/sandbox/v1"
)

// Risks returns the findings that the advisor would give a proposal for a host and a program, under a policy.
func Risks(active *sandboxv1.SandboxPolicy, network policy.Network, host, program string) ([]policy.Finding, error) {
	engine, err := policy.NewEngine(active, network)
	if err != nil {
		return nil, err
	}
	return advisor.NewKnown(engine, active).Risks(host, program), nil
}

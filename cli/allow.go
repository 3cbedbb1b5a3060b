package cli

import (
	"context"
	"errors"
	"fmt"
	"net/netip"
	"os/exec"
	"strings"

	"github.com/spf13/cobra"
	"google.golang.org/grpc/codes"
	"google.golang.org/grpc/status"

	"github.com/openshell/openshell/agent"
	"github.com/openshell/openshell/internal/findings"
	"github.com/openshell/openshell/internal/text"
	"github.com/openshell/openshell/policy"
	controlv1 "github.com/openshell/openshell/proto/openshell/control/v1"
	sandboxv1 "github.com/openshell/openshell/proto/openshell/sandbox/v1"
	openshellv1 "github.com/openshell/openshell/proto/openshell/v1"
)

const anyProgram = "/**"

func (a *app) allowCommand() *cobra.Command {
	var name string
	var programs []string
	r := &review{app: a}
	cmd := &cobra.Command{
		Use:   "allow HOST[:PORT] [--binary PROGRAM]",
		Short: "Allow a host without a failed run first",
		Long: `Allow a host in this project's sandbox, which is made if there is none yet. The port is
443 unless you give one or a range, and any program may connect unless you name one.

The rule is stored as an approved proposal, so "rule get" lists it, and "rule reject"
revokes it. A host with a private address needs a follow-up, as after "rule approve".`,
		Example: `  openshell allow api.github.com --binary gh --everywhere
  openshell allow localhost:6990-7010 --for 1h`,
		Args:              cobra.ExactArgs(1),
		ValidArgsFunction: cobra.NoFileCompletions,
		RunE: func(cmd *cobra.Command, args []string) error {
			rules, err := typedRules(args[0], programs, a.network())
			if err != nil {
				return exitError{exitUsage, err}
			}
			if r.sandbox, err = a.sandboxToAllowIn(cmd.Context(), name, r.everywhere); err != nil {
				return err
			}
			return r.conclude(r.allow(cmd.Context(), rules))
		},
	}
	cmd.Flags().StringArrayVar(&programs, "binary", nil,
		"allow only `PROGRAM` and what it starts: a path, a glob, or a name on your PATH; may repeat")
	completeFlag(cmd, "binary", cobra.FixedCompletions(nil, cobra.ShellCompDirectiveDefault))
	cmd.Flags().StringVar(&name, "name", "", "the sandbox's `NAME` (default: that of the working directory)")
	completeFlag(cmd, "name", a.completeSandboxes)
	r.addTermFlags(cmd)
	return cmd
}

// typedRules returns a checked rule for each program, so that each can be revoked by itself.
func typedRules(destination string, programs []string, network policy.Network) (rules []*sandboxv1.NetworkPolicyRule, err error) {
	host, ports, err := splitDestination(destination)
	if err != nil {
		return nil, err
	}
	if len(programs) == 0 {
		programs = []string{anyProgram}
	}
	for _, program := range programs {
		path, err := findProgram(program)
		if err != nil {
			return nil, err
		}
		endpoint := &sandboxv1.NetworkEndpoint{Host: host}
		policy.SetPorts(endpoint, ports)
		rule := &sandboxv1.NetworkPolicyRule{
			Endpoints: []*sandboxv1.NetworkEndpoint{endpoint}, Binaries: []*sandboxv1.NetworkBinary{{Path: path}},
		}
		name := text.RuleName(host, ports.First)
		normal, _, err := policy.Normalize(&sandboxv1.SandboxPolicy{NetworkPolicies: ruleSet{name: rule}}, network)
		if err != nil {
			return nil, err
		}
		rule = normal.GetNetworkPolicies()[name]
		rule.Name = name
		rules = append(rules, rule)
	}
	return rules, nil
}

// splitDestination reads HOST, HOST:PORT or HOST:FIRST-LAST. An IPv6 address needs brackets only before a port.
func splitDestination(destination string) (host string, ports policy.PortRange, err error) {
	const httpsPort = 443
	if strings.Contains(destination, "/") {
		return "", ports, fmt.Errorf("%q is no host; want HOST or HOST:PORT, such as example.com:443", destination)
	}
	host, ports = destination, policy.PortRange{First: httpsPort, Last: httpsPort}
	_, notAddress := netip.ParseAddr(strings.Trim(destination, "[]"))
	if colon := strings.LastIndex(destination, ":"); colon >= 0 && notAddress != nil {
		host = destination[:colon]
		if ports, err = policy.ParsePortRange(destination[colon+1:]); err != nil {
			return "", ports, err
		}
	}
	host = strings.Trim(host, "[]")
	if host == "" {
		return "", ports, errors.New("a host is required, as in: example.com:443")
	}
	if normal, err := policy.NormalizeHost(host); err == nil { // the rule's check takes a wildcard, and refuses the rest
		host = normal
	}
	return host, ports, nil
}

// findProgram returns the path that the kernel will report for a program. A glob stays as it is.
func findProgram(program string) (string, error) {
	switch {
	case strings.Contains(program, "*"):
		return program, nil
	case strings.Contains(program, "/"):
		return realPath(absolutePath(program)), nil
	}
	found, err := exec.LookPath(program)
	if err != nil {
		return "", fmt.Errorf("there is no program %q on your PATH; give its full path", program)
	}
	return realPath(found), nil
}

// sandboxToAllowIn returns the sandbox with a name, or else the project's, which it makes if need be.
func (a *app) sandboxToAllowIn(ctx context.Context, name string, everywhere bool) (target, error) {
	gateway, err := a.gateway()
	if err != nil || name != "" {
		return target{gateway, name}, err
	}
	place, err := callerProject()
	if err != nil {
		return target{}, err
	}
	found, err := gateway.FindSandbox(ctx, &controlv1.FindSandboxRequest{Place: place})
	if status.Code(err) != codes.NotFound && (err != nil || !everywhere) {
		return target{gateway, found.GetName()}, err
	}
	// This also makes the caller the user of a sandbox that an earlier release has left.
	opened, err := gateway.OpenSandbox(ctx, &controlv1.OpenSandboxRequest{Name: found.GetName(), Place: place})
	name = opened.GetSandbox().GetMetadata().GetName()
	if opened.GetCreated() {
		a.notice("created sandbox %q", name)
	}
	return target{gateway, name}, err
}

func (r *review) allow(ctx context.Context, rules []*sandboxv1.NetworkPolicyRule) error {
	active, err := r.sandbox.revision(ctx, 0)
	if err != nil {
		return err
	}
	request := &controlv1.AddChunksRequest{
		Name: r.sandbox.name, Verdict: controlv1.Verdict_VERDICT_APPROVE, Everywhere: r.everywhere, DurationMs: r.duration.milliseconds(),
	}
	for _, rule := range rules {
		risks, err := agent.Risks(active.GetRevision().GetPolicy(), r.network(), rule.Endpoints[0].Host, rule.Binaries[0].Path)
		if err != nil {
			return err
		}
		proposal := &openshellv1.PolicyChunk{ProposedRule: rule, Rationale: "It was given to openshell allow."}
		findings.Add(proposal, risks...)
		request.Chunks = append(request.Chunks, proposal)
	}
	added, err := r.sandbox.AddChunks(ctx, request)
	if err != nil {
		return err
	}
	if err := r.record(added.GetDecided(), added.GetRollout()); err != nil {
		return err
	}
	for _, proposal := range added.GetChunks() {
		if notes := proposal.GetSecurityNotes(); notes != "" {
			r.notice("  ! %s", notes)
		}
	}
	return r.offerFollowUps(ctx, r.canAsk())
}

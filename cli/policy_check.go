package cli

import (
	"cmp"
	"context"
	"errors"
	"fmt"
	"net/netip"
	"path/filepath"
	"slices"
	"strings"
	"time"

	"github.com/spf13/cobra"

	"github.com/openshell/openshell/cli/internal/present"
	"github.com/openshell/openshell/internal/l7"
	"github.com/openshell/openshell/internal/text"
	"github.com/openshell/openshell/policy"
	agentv1 "github.com/openshell/openshell/proto/openshell/agent/v1"
)

const (
	exitDenied     = 1
	exitCheckError = 2
)

func (a *app) policyCheckCommand() *cobra.Command {
	var files, ancestors []string
	var binary string
	var request requestFlags
	cmd := &cobra.Command{
		Use:   "check [NAME] --binary PATH [--method M --path P [--body FILE]] HOST:PORT",
		Short: "Say whether a policy allows a connection, a request or a message, and why",
		Long: `Say whether a policy allows a program to reach a host and port, and why. The exit
status is 0 for allow, 1 for deny and 2 for an error.

This opens no connection and resolves no name, so it cannot tell whether a name leads
to a private address. With --policy it needs neither root nor a daemon. In a rule, ~/ is
your home folder, and ./ the project of the working directory.

With --body, it judges the GraphQL, JSON-RPC or MCP message in a file. --method
WEBSOCKET_TEXT judges a message on a WebSocket that was opened at --path.`,
		Example: `  openshell policy check --binary /usr/bin/curl example.com:443
  openshell policy check --policy policy.yaml --binary /usr/bin/git --ancestor /usr/bin/bash github.com:22
  openshell policy check --binary /usr/bin/gh --method POST --path /repos/a/b/issues api.github.com:443
  openshell policy check --binary /usr/bin/gh --method POST --path /graphql --body query.json api.github.com:443`,
		Args: func(cmd *cobra.Command, args []string) error {
			switch {
			case len(args) == 0 || len(args) > 2:
				return errors.New("want HOST:PORT, and before it at most a sandbox's name")
			case len(args) == 2 && cmd.Flags().Changed(policyFlag):
				return errors.New("give either a sandbox's name or --policy, not both")
			}
			return nil
		},
		ValidArgsFunction: a.completeFirstSandbox,
		RunE: func(cmd *cobra.Command, args []string) error {
			connection, err := parseConnection(args[len(args)-1], binary, ancestors)
			if err != nil {
				return err
			}
			if cmd.Flags().Changed("method") {
				if connection.Request, err = request.parse(cmd.InOrStdin()); err != nil {
					return err
				}
			} else if request.bodyFile != "" || len(request.headers) > 0 {
				return errors.New("--body and --header need --method and --path")
			}
			active, err := a.policyToCheck(cmd, args[:len(args)-1], files)
			if err != nil {
				return err
			}
			if len(args) == 2 || len(files) == 0 {
				connection = a.asAgentSees(cmd.Context(), connection)
			}
			return a.check(cmd.Context(), active, connection, request.sent)
		},
	}
	addPolicyFlag(cmd, &files, "judge by `FILE` instead of a sandbox's policy")
	cmd.Flags().StringVar(&binary, "binary", "", "`PATH` of the program that connects")
	cmd.Flags().StringArrayVar(&ancestors, "ancestor", nil, "`PATH` of a program that started it; may repeat")
	request.add(cmd)
	must(cmd.MarkFlagRequired("binary"))
	for _, name := range []string{"binary", "ancestor"} {
		completeFlag(cmd, name, cobra.FixedCompletions(nil, cobra.ShellCompDirectiveDefault))
	}
	return failsWith(exitCheckError, cmd)
}

func parseConnection(destination, binary string, ancestors []string) (policy.Connection, error) {
	if strings.Contains(destination, "://") {
		return policy.Connection{}, fmt.Errorf("%q is a URL; want HOST:PORT, such as example.com:443", destination)
	}
	host, port, err := policy.SplitHostPort(destination)
	if err != nil {
		return policy.Connection{}, fmt.Errorf("destination %q: %w", destination, err)
	}
	for _, path := range append([]string{binary}, ancestors...) {
		if !filepath.IsAbs(path) {
			return policy.Connection{}, fmt.Errorf("a program is given by its full path, such as /usr/bin/curl, not as %q", path)
		}
	}
	return policy.Connection{Host: host, Port: port, Program: realPath(binary), Ancestors: listOf(ancestors, realPath)}, nil
}

// realPath returns what the kernel would report. A program that is not on this machine keeps its path.
func realPath(path string) string {
	if target, err := filepath.EvalSymlinks(path); err == nil {
		return target
	}
	return filepath.Clean(path)
}

// policyToCheck lets a name on the command line win over a file from the environment.
func (a *app) policyToCheck(cmd *cobra.Command, name, files []string) (layeredPolicy, error) {
	if len(name) == 0 && len(files) > 0 {
		whole, err := a.loadPolicies(files)
		return layeredPolicy{whole: whole}, err
	}
	sandbox, err := a.findTarget(cmd.Context(), name, toShow)
	if err != nil {
		return layeredPolicy{}, err
	}
	active, err := sandbox.layeredPolicy(cmd.Context())
	return active, a.whereToLook(cmd, sandbox, err)
}

// asAgentSees adds what this host's agent knows of a destination. Without an agent it changes nothing.
func (a *app) asAgentSees(ctx context.Context, c policy.Connection) policy.Connection {
	agent, err := a.agent()
	if err != nil {
		return c
	}
	ctx, cancel := context.WithTimeout(ctx, time.Second)
	defer cancel()
	seen, err := agent.DescribeDestination(ctx, &agentv1.DescribeDestinationRequest{Host: c.Host, Port: uint32(c.Port)})
	if err != nil {
		return c
	}
	c.Host, c.Reserved = seen.GetHost(), seen.GetReserved()
	for address, class := range seen.GetClasses() {
		ip, _ := netip.ParseAddr(address) // the engine denies an invalid one
		c.Addresses = append(c.Addresses, policy.Address{IP: ip, Class: policy.Class(class)})
	}
	return c
}

func (a *app) check(ctx context.Context, active layeredPolicy, c policy.Connection, sent l7.Request) error {
	engine, err := policy.NewEngine(active.whole, a.network())
	if err != nil {
		return err
	}
	from, programs := callerAnchors(), append([]string{c.Program}, c.Ancestors...)
	c.Aliases = policy.Aliases(programs, from.home, from.project)
	for _, path := range engine.Programs(c.Host, c.Port) {
		isFile := filepath.IsAbs(path) || (policy.IsAnchored(path) && !slices.Contains(strings.Split(path, "/"), ".."))
		if isFile && slices.Contains(programs, realPath(from.resolve(path))) {
			c.Links = append(c.Links, path)
		}
	}
	decision, err := decideWhole(ctx, engine, c, sent)
	if err != nil {
		return err
	}
	var layers []string
	if decision.Allows() {
		if layers, err = active.allowing(ctx, c, a.network()); err != nil {
			return err
		}
	}
	if err := a.printVerdict(c, decision, layers); err != nil {
		return err
	}
	if decision.SkipsTLS && c.Request != nil {
		a.notice("the endpoint has tls: skip, so over TLS any request passes")
	}
	if !decision.Allows() {
		return exitError{code: exitDenied}
	}
	if decision.Inspection == policy.Enforced && c.Request == nil {
		a.notice("each request to it is judged too; check one with --method and --path")
	}
	return nil
}

func (a *app) printVerdict(c policy.Connection, decision policy.Decision, layers []string) error {
	verdict, reason := "deny", decision.Reason.Explain()
	if decision.Allows() {
		verdict, reason = "allow", fmt.Sprintf("rule %q allows it", decision.Rule)
	}
	if decision.Allows() && decision.Rule == "" {
		reason = "it needs no rule"
	}
	if decision.Audit != "" {
		reason = fmt.Sprintf("rule %q only audits it; enforced, it would be denied: %s", decision.Rule, decision.Audit.Explain())
	}
	if decision.Reason == policy.MalformedMessage {
		reason += ": " + c.Request.Message.Flaw
	}
	operations := operationsIn(c.Request, decision)
	what, request := text.Endpoint(c.Host, c.Port), cmp.Or(c.Request, &policy.Request{})
	if c.Request != nil {
		what = verbOf(request, operations) + " " + what + request.Path
	}
	if !a.wantsJSON() {
		a.result("%s %s for %s (%s)", verdict, what, c.Program, reason)
		if len(layers) > 0 {
			a.result("  from %s", strings.Join(listOf(layers, present.Layer), ", and from "))
		}
		return nil
	}
	return a.printJSON(struct {
		Verdict    string            `json:"verdict"`
		Rule       string            `json:"rule"`
		Reason     string            `json:"reason"`
		ReasonCode policy.Reason     `json:"reason_code"`
		Inspection policy.Inspection `json:"inspection"`
		Host       string            `json:"host"`
		Port       uint16            `json:"port"`
		Binary     string            `json:"binary"`
		Method     string            `json:"method,omitempty"`
		Path       string            `json:"path,omitempty"`
		Protocol   string            `json:"protocol,omitempty"`
		Operations []string          `json:"operations,omitempty"`
		Audit      policy.Reason     `json:"audit_reason_code,omitempty"`
		Layers     []string          `json:"layers,omitempty"`
	}{verdict, decision.Rule, reason, decision.Reason, decision.Inspection, c.Host, c.Port, c.Program, request.Method, request.Path,
		decision.Protocol, operations, decision.Audit, layers})
}

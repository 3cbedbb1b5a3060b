package advisor

import (
	"cmp"
	"context"
	"net/netip"
	"slices"
	"strings"

	"google.golang.org/protobuf/proto"

	"github.com/openshell/openshell/internal/access"
	"github.com/openshell/openshell/internal/ruletext"
	"github.com/openshell/openshell/internal/text"
	"github.com/openshell/openshell/policy"
	sandboxv1 "github.com/openshell/openshell/proto/openshell/sandbox/v1"
)

// Such a proposal carries only hits: the gateway opens no proposal for what its policy allows.
const alreadyAllowed = "Replayed: the policy allows this already."

// Replay asks OPA about some connections, or about some requests on each, without a rule and with it.
// It reports whether they all pass with it.
func (m Mapper) Replay(ctx context.Context, engine *policy.Engine, rule *sandboxv1.NetworkPolicyRule, requests []access.Request, denied ...policy.Connection) (result string, fixes bool) {
	ctx = context.WithoutCancel(ctx)
	passes := func(engine *policy.Engine, c policy.Connection) (policy.Decision, bool) {
		decision, _ := engine.Decide(ctx, c) // an error denies
		return decision, decision.Allows() && decision.Audit == ""
	}
	failed := 0
	for _, attempt := range m.attempts(rule, requests, denied) {
		before, passed := passes(engine, attempt)
		if passed {
			continue
		}
		// Of the policy, only the endpoints that serve this program bear on it.
		rules := map[string]*sandboxv1.NetworkPolicyRule{"proposed": rule, "present": {Endpoints: before.Granting, Binaries: []*sandboxv1.NetworkBinary{{Path: "**"}}}}
		with, err := policy.NewEngine(&sandboxv1.SandboxPolicy{NetworkPolicies: rules}, m.Site)
		if err != nil || before.Reason == policy.Unenforceable {
			return "", false
		}
		if _, passed = passes(with, attempt); !passed {
			return "", false
		}
		failed++
	}
	if failed == 0 {
		return alreadyAllowed, true
	}
	return "Replayed: denied without this rule, and allowed with it. " + Reach(rule), true
}

func (m Mapper) attempts(rule *sandboxv1.NetworkPolicyRule, requests []access.Request, denied []policy.Connection) (attempts []policy.Connection) {
	for _, c := range denied {
		for _, entry := range rule.GetEndpoints()[0].GetAllowedIps() {
			if ip, err := netip.ParseAddr(entry); err == nil {
				classed, _ := m.Classify([]netip.Addr{ip}, c.Port) // without it, the name alone is replayed
				c.Addresses = append(c.Addresses, classed...)
			}
		}
		if len(requests) == 0 {
			attempts = append(attempts, c)
		}
		for _, request := range requests {
			c.Request = request.ForReplay()
			attempts = append(attempts, c)
		}
	}
	return attempts
}

// Reach says what a rule with one endpoint and one program allows beyond what was seen.
func Reach(rule *sandboxv1.NetworkPolicyRule) string {
	e, program := rule.GetEndpoints()[0], rule.GetBinaries()[0].GetPath()
	var more []string
	add := func(applies bool, what string) {
		if applies {
			more = append(more, what)
		}
	}
	patterns := slices.DeleteFunc(policy.AllowRules(proto.CloneOf(e)), func(r *sandboxv1.L7Rule) bool {
		return !strings.Contains(r.GetAllow().GetMethod()+r.GetAllow().GetPath(), "*")
	})
	isEnforced := policy.InspectionOf(e) == policy.Enforced && e.GetTls() != "skip"
	filters := isEnforced && policy.ProtocolOf(e) == policy.REST
	add(e.GetHost() == "" || strings.Contains(e.GetHost(), "*"), "every name that matches "+cmp.Or(e.GetHost(), "anything"))
	add(slices.ContainsFunc(e.GetAllowedIps(), func(entry string) bool { return strings.Contains(entry, "/") }), "every address in "+text.Abridged(e.GetAllowedIps()))
	add(!isEnforced, "anything sent there, uploads too")
	add(isEnforced && policy.ProtocolOf(e) == policy.WebSocket, "any content in those messages")
	add(isEnforced && policy.ProtocolOf(e) == policy.GraphQL, "any arguments, and any fields below those at the root")
	add(isEnforced && policy.ProtocolOf(e) == policy.JSONRPC, "any parameters")
	add(isEnforced && policy.ProtocolOf(e) == policy.MCP, "any arguments, and the handshake with its lists of tools, prompts and resources")
	add(filters && len(patterns) > 0, "every request that matches "+strings.TrimPrefix(
		ruletext.Inspection(&sandboxv1.NetworkPolicyRule{Endpoints: []*sandboxv1.NetworkEndpoint{{Rules: patterns}}}), ", only "))
	add(filters && len(patterns) == 0 && len(policy.AllowRules(e)) > 0, "any query, headers and body")
	add(filters && len(policy.AllowRules(e)) == 0, "no request, until one is proposed and approved")
	add(strings.Contains(program, "*"), "every program that matches "+program)
	return text.Printable("It also allows: " + strings.Join(more, "; ") + "; the same for all that the program starts.")
}

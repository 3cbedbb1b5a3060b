package gateway

import (
	"testing"

	"google.golang.org/grpc/codes"

	"github.com/openshell/openshell/internal/access"
	"github.com/openshell/openshell/policy"
	controlv1 "github.com/openshell/openshell/proto/openshell/control/v1"
)

// calling makes a denial one of an MCP tool.
func calling(path, tool string) func(*chunk) {
	return func(c *chunk) {
		request := access.Request{Path: path, Operation: access.Operation{Protocol: policy.MCP, Verb: policy.ToolCall, Names: tool}}
		e := endpointOf(c)
		c.DenialStage, e.Protocol, e.Path, e.Rules = "l7", policy.MCP, path, request.Rules()
	}
}

func eachOperationIsAProposalOfItsOwn(t *testing.T, b *bench) {
	api := allow("a.test", 443, curl)
	api.Endpoints[0].Access = "read-only"
	b.setBase(map[string]*rule{"api": api})
	search, send := b.propose(denial("a.test", curl, calling("/mcp", "search"))), b.propose(denial("a.test", curl, calling("/mcp", "send")))
	elsewhere, rest := b.propose(denial("a.test", curl, calling("/other", "send"))), b.propose(denial("a.test", curl, getting("/a/*/b"), func(c *chunk) {
		c.DenialStage, endpointOf(c).Rules[0].Allow.Method = "l7", "POST"
	}))
	equal(t, "a repeat", b.propose(denial("a.test", curl, calling("/mcp", "send"))), send)
	equal(t, "pending", b.ids("pending"), []string{rest, elsewhere, send, search})
	equal(t, "its rules", len(endpointOf(b.chunk(send)).GetRules()), 1)
	fails(t, errorOf(b.decide(controlv1.Verdict_VERDICT_INSPECT, send)), codes.FailedPrecondition, "one operation")

	b.approve(search)
	b.reject(send)
	equal(t, "a repeat of what was rejected", b.propose(denial("a.test", curl, calling("/mcp", "send"))), send)
	equal(t, "what the agent is told", access.RequestOf(b.config().GetRefusals()[0].GetOperation()).Operation.String(), "the tool send")

	api.Endpoints[0].Access, api.Endpoints[0].Protocol = "", policy.MCP
	api.Endpoints[0].Rules = access.Request{Operation: access.Operation{Protocol: policy.MCP, Verb: "tools/*"}}.Rules()
	b.setBase(map[string]*rule{"api": api})
	equal(t, "pending, once the base allows every tool", b.ids("pending"), []string{rest})
}

func operationsEndWithTheirConnection(t *testing.T, b *bench) {
	audit := b.propose(denial("a.test", curl))
	must(b.decide(controlv1.Verdict_VERDICT_INSPECT, audit))(t)
	first, second := b.propose(denial("a.test", curl, calling("/mcp", "a"))), b.propose(denial("a.test", curl, calling("/mcp", "b")))
	other := b.propose(denial("a.test", curl, calling("/other", "a")))
	b.approve(first, second, other)
	b.reject(first)
	equal(t, "approved", b.ids("approved"), []string{other, second, audit})
	b.reject(second)
	equal(t, "approved, once the audit alone would be left at a path", len(b.ids("approved")), 0)

	b.approve(audit)
	again := b.propose(denial("a.test", curl, calling("/other", "a")))
	equal(t, "what nobody has refused", b.ids("pending"), []string{again})
}

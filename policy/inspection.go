package policy

import (
	"slices"

	sandboxv1 "github.com/openshell/openshell/proto/openshell/sandbox/v1"
)

const (
	protocolTCP = "tcp"
	protocolSQL = "sql"

	accessFull = "full"
	accessNone = "none"
	tlsSkip    = "skip"
)

// ProtocolOf returns the protocol by which an endpoint's traffic is judged, or "" for a plain tunnel.
// An endpoint that limits requests and names no protocol speaks rest.
//
// The defaults are applied here and in [InspectionOf], and are not written into the normal form.
// So they hold for a policy however long ago it was stored, and its hash stays.
func ProtocolOf(e *sandboxv1.NetworkEndpoint) string {
	switch {
	case e.GetProtocol() != "" && e.GetProtocol() != protocolTCP:
		return e.GetProtocol()
	case limitsRequests(e):
		return REST
	}
	return ""
}

// InspectionOf says what an endpoint does with requests. Its access, rules and deny rules are
// enforced unless it says enforcement: audit. If it is inspected and has none of them, it audits.
func InspectionOf(e *sandboxv1.NetworkEndpoint) Inspection {
	switch {
	case !inspects(e):
		return NotInspected
	case unenforceable(e):
		return Enforced
	case e.GetEnforcement() == string(Audited):
		return Audited
	case e.GetEnforcement() == "" && !hasRequestRules(e):
		return Audited
	}
	return Enforced
}

func inspects(e *sandboxv1.NetworkEndpoint) bool { return ProtocolOf(e) != "" }

func hasRequestRules(e *sandboxv1.NetworkEndpoint) bool {
	return e.GetAccess() != "" || len(e.GetRules()) > 0 || len(e.GetDenyRules()) > 0 || e.GetMcp().GetAllowAllKnownMcpMethods()
}

// limitsRequests reports whether an endpoint has a key that leaves some request out.
func limitsRequests(e *sandboxv1.NetworkEndpoint) bool {
	limitedAccess := e.GetAccess() != "" && e.GetAccess() != accessFull
	return limitedAccess || len(e.GetRules()) > 0 || len(e.GetDenyRules()) > 0 || isPartial(e)
}

// isPartial reports whether an endpoint is for only some of its host's paths.
func isPartial(e *sandboxv1.NetworkEndpoint) bool {
	return e.GetPath() != "" && !matchesEveryPath(e.GetPath())
}

// HasPath reports whether an endpoint is for a path.
func HasPath(e *sandboxv1.NetworkEndpoint, path string) bool {
	return coversPath(selectorOf(e), path) || selectorOf(e) == path+"/**"
}

func matchesEveryPath(pattern string) bool { return pattern == "**" || pattern == "/**" }

// unenforceable reports whether an endpoint needs a filter that this version does not have.
func unenforceable(e *sandboxv1.NetworkEndpoint) bool {
	switch ProtocolOf(e) {
	case "", WebSocket, GraphQL, JSONRPC, MCP:
		return false
	case REST:
		return slices.ContainsFunc(e.GetRules(), limitsBody)
	}
	return true
}

// limitsBody reports whether a rule has a key of GraphQL, SQL or MCP. Judged by its
// method and path alone, it would allow more than it says.
func limitsBody(rule *sandboxv1.L7Rule) bool {
	allow := rule.GetAllow()
	return hasGraphQLKeys(allow) || allow.GetCommand() != "" || len(allow.GetParams()) > 0
}

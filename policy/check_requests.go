package policy

import (
	"maps"
	"slices"
	"strings"

	"google.golang.org/protobuf/proto"

	sandboxv1 "github.com/openshell/openshell/proto/openshell/sandbox/v1"
)

// requests checks the keys that are about what goes over a connection.
func (c checker) requests(e *sandboxv1.NetworkEndpoint) {
	errorsBefore := c.errors
	c.choice(at(e, "protocol"), &e.Protocol, protocolTCP, REST, WebSocket, GraphQL, protocolSQL, JSONRPC, MCP)
	c.choice(at(e, "tls"), &e.Tls, "skip", "terminate", "passthrough")
	c.choice(at(e, "enforcement"), &e.Enforcement, string(Enforced), string(Audited))
	c.choice(at(e, "persisted_queries"), &e.PersistedQueries, "deny", "allow_registered")
	c.access(e)
	if c.errors > errorsBefore {
		return
	}
	if e.Path != "" && e.Path != "**" && !strings.HasPrefix(e.Path, "/") {
		c.fail(at(e, "path"), "an endpoint's path must start with /, or be **")
	}
	c.glob(at(e, "path"), e.Path)
	if e.Mcp != nil && e.Protocol != MCP {
		c.fail(at(e, "mcp"), "mcp options need protocol: mcp")
	}
	c.messageOptions(e)
	switch {
	case e.Protocol == protocolTCP:
		c.tcpEndpoint(e)
	case inspects(e):
		c.inspectedEndpoint(e)
	}
	for _, rule := range e.Rules {
		if rule.GetAllow() == nil {
			c.fail(at(rule, ""), "an entry of rules needs allow, as in: - allow: {method: GET, path: /**}")
			continue
		}
		rule.Allow.Method = c.matcher(e, rule.Allow)
		if ProtocolOf(e) == REST && (rule.Allow.Method == "" || rule.Allow.Path == "") {
			c.warn(at(rule.Allow, ""), `this allows nothing without both method and path; "*" is any method, and "/**" any path`)
		}
	}
	for _, rule := range e.DenyRules {
		rule.Method = c.matcher(e, rule)
	}
}

func (c checker) access(e *sandboxv1.NetworkEndpoint) {
	presets := []string{"read-only", "read-write", accessFull, accessNone}
	if e.Access = strings.ToLower(strings.TrimSpace(e.Access)); e.Access != "" && !slices.Contains(presets, e.Access) {
		c.warn(at(e, "access"), "unknown access "+quote(e.Access)+" allows no request"+suggest(e.Access, presets))
	}
	if e.Access != "" && len(e.Rules) > 0 {
		c.fail(at(e, "access"), "give either access or rules, not both")
	}
}

func (c checker) tcpEndpoint(e *sandboxv1.NetworkEndpoint) {
	const fix = "; use protocol: rest to judge requests"
	switch {
	case e.Access != "":
		c.fail(at(e, "access"), "protocol: tcp takes no access"+fix)
	case len(e.Rules) > 0:
		c.fail(at(e, "rules"), "protocol: tcp takes no rules"+fix)
	case len(e.DenyRules) > 0:
		c.fail(at(e, "deny_rules"), "protocol: tcp takes no deny_rules"+fix)
	case isPartial(e):
		c.fail(at(e, "path"), "protocol: tcp takes no path"+fix)
	}
}

func (c checker) inspectedEndpoint(e *sandboxv1.NetworkEndpoint) {
	allows := e.Access != "" || len(e.Rules) > 0 || e.GetMcp().GetAllowAllKnownMcpMethods()
	filled := func(rule *sandboxv1.L7Rule) bool { return proto.Size(rule.GetAllow()) > 0 }
	protocol, where := ProtocolOf(e), at(e, "protocol")
	switch {
	case e.Access != "" && (protocol == MCP || protocol == JSONRPC):
		c.fail(at(e, "access"), "protocol: "+protocol+" takes rules, not access")
	case !allows && len(e.DenyRules) > 0:
		// Endpoints pool what they allow, so to assume "all the rest" could widen another rule.
		c.fail(at(e, "deny_rules"), "deny_rules needs rules or access beside it; to allow all other requests, add access: full")
	case !allows && e.Enforcement == string(Enforced):
		c.fail(where, "protocol: "+protocol+" needs rules or access, to say which requests are allowed")
	case len(e.Rules) > 0 && !slices.ContainsFunc(e.Rules, filled):
		c.fail(at(e, "rules"), "every entry of rules is blank")
	case unenforceable(e) && protocol == REST:
		c.warn(at(e, "rules"), "a rule has a key of GraphQL, SQL or MCP, which protocol: rest cannot enforce, so "+deniedPart(e))
	case unenforceable(e):
		c.warn(where, "protocol: "+protocol+" cannot be enforced, so "+deniedPart(e))
	case !allows && e.Enforcement == "":
		c.warn(where, "with neither access nor rules, requests to "+describe(e)+" are only audited: every method passes")
	case e.Tls == tlsSkip && InspectionOf(e) == Enforced:
		c.warn(at(e, "tls"), "with tls: skip, only requests without TLS are judged: all else that is sent to "+describe(e)+" over TLS is allowed")
	case e.Protocol == "" && InspectionOf(e) == Enforced && slices.ContainsFunc(e.Ports, isRarelyHTTP):
		c.warn(at(e, "port"), "access and rules judge HTTP requests, so all other traffic to "+describe(e)+" is refused")
	}
}

// deniedPart says what an endpoint that cannot be enforced denies.
func deniedPart(e *sandboxv1.NetworkEndpoint) string {
	if isPartial(e) {
		return "the path " + quote(e.GetPath()) + " of " + describe(e) + " is denied, except where another endpoint has a more specific path"
	}
	return describe(e) + " is denied, on every path"
}

// isRarelyHTTP reports whether a port is that of SSH, mail, a database or a queue.
func isRarelyHTTP(port uint32) bool {
	return slices.Contains([]uint32{22, 25, 465, 587, 993, 995, 3306, 5432, 5672, 6379, 9092, 11211, 27017}, port)
}

// A requestMatcher is an allow rule or a deny rule.
type requestMatcher interface {
	proto.Message
	GetMethod() string
	GetPath() string
	GetCommand() string
	GetOperationType() string
	GetOperationName() string
	GetFields() []string
	GetQuery() map[string]*sandboxv1.L7QueryMatcher
	GetParams() map[string]*sandboxv1.L7QueryMatcher
}

// matcher checks one request rule, and returns its method in normal form.
func (c checker) matcher(e *sandboxv1.NetworkEndpoint, m requestMatcher) string {
	c.glob(at(m, "path"), m.GetPath())
	for _, value := range slices.Concat(slices.Collect(maps.Values(m.GetQuery())), slices.Collect(maps.Values(m.GetParams()))) {
		if value.GetGlob() != "" && len(value.GetAny()) > 0 {
			c.fail(at(value, ""), "give either a pattern or any, not both")
		}
		for _, pattern := range append([]string{value.GetGlob()}, value.GetAny()...) {
			c.glob(at(value, ""), pattern)
		}
	}
	c.operationKeys(e, m)
	method := strings.TrimSpace(m.GetMethod())
	switch e.Protocol {
	case GraphQL:
		if !slices.Contains([]string{"query", "mutation", "subscription", "*"}, strings.ToLower(m.GetOperationType())) {
			c.fail(at(m, "operation_type"), "a GraphQL rule needs operation_type: query, mutation, subscription or \"*\"")
		}
	case JSONRPC:
		if method != "*" && isPattern(method) {
			c.fail(at(m, "method"), "a JSON-RPC method is exact, or *")
		}
	case MCP:
		if isPattern(method) && !strings.HasPrefix(method, "tools/") {
			c.fail(at(m, "method"), "an MCP method pattern must start with tools/")
		}
		if m.GetParams()["name"] != nil && method != "tools/call" && !e.GetMcp().GetAllowAllKnownMcpMethods() {
			c.fail(at(m, "tool"), "a tool matcher needs method: tools/call")
		}
	default:
		if path := m.GetPath(); ProtocolOf(e) == REST && path != "" && !strings.HasPrefix(path, "**") && !strings.HasPrefix(path, "/") {
			c.warn(at(m, "path"), quote(path)+` matches no request; a path starts with /, and "/**" is any path`)
		}
		return strings.ToUpper(method)
	}
	return method
}

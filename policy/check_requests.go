package policy

import (
	"maps"
	"slices"
	"strings"

	"google.golang.org/protobuf/proto"

	sandboxv1 "github.com/openshell/openshell/proto/openshell/sandbox/v1"
)

const (
	protocolTCP     = "tcp"
	protocolREST    = "rest"
	protocolGraphQL = "graphql"
	protocolJSONRPC = "json-rpc"
	protocolMCP     = "mcp"
	enforce         = "enforce"
)

func inspects(e *sandboxv1.NetworkEndpoint) bool {
	return e.GetProtocol() != "" && e.GetProtocol() != protocolTCP
}

func unenforceable(e *sandboxv1.NetworkEndpoint) bool {
	return inspects(e) && e.GetProtocol() != protocolREST
}

// requests checks the keys that are about what goes over a connection.
func (c checker) requests(e *sandboxv1.NetworkEndpoint) {
	errorsBefore := c.errors
	c.choice(at(e, "protocol"), &e.Protocol, protocolTCP, protocolREST, "websocket", protocolGraphQL, "sql", protocolJSONRPC, protocolMCP)
	c.choice(at(e, "tls"), &e.Tls, "skip", "terminate", "passthrough")
	c.choice(at(e, "enforcement"), &e.Enforcement, enforce, "audit")
	c.choice(at(e, "persisted_queries"), &e.PersistedQueries, "deny", "allow_registered")
	c.access(e)
	if c.errors > errorsBefore {
		return
	}
	if e.Path != "" && e.Path != "**" && !strings.HasPrefix(e.Path, "/") {
		c.fail(at(e, "path"), "an endpoint's path must start with /, or be **")
	}
	c.glob(at(e, "path"), e.Path)
	if e.Mcp != nil && e.Protocol != protocolMCP {
		c.fail(at(e, "mcp"), "mcp options need protocol: mcp")
	}
	if inspects(e) {
		c.inspectedEndpoint(e)
	} else {
		c.plainEndpoint(e)
	}
	for _, rule := range e.Rules {
		if rule.GetAllow() == nil {
			c.fail(at(rule, ""), "an entry of rules needs allow, as in: - allow: {method: GET, path: /**}")
			continue
		}
		if rule.Allow.Method = c.matcher(e, rule.Allow); e.Protocol == protocolREST && (rule.Allow.Method == "" || rule.Allow.Path == "") {
			c.warn(at(rule.Allow, ""), `this allows nothing without both method and path; "*" is any method, and "/**" any path`)
		}
	}
	for _, rule := range e.DenyRules {
		rule.Method = c.matcher(e, rule)
	}
}

func (c checker) access(e *sandboxv1.NetworkEndpoint) {
	presets := []string{"read-only", "read-write", "full"}
	if e.Access = strings.ToLower(strings.TrimSpace(e.Access)); e.Access != "" && !slices.Contains(presets, e.Access) {
		c.warn(at(e, "access"), "unknown access "+quote(e.Access)+" allows no request"+suggest(e.Access, presets))
	}
	if e.Access != "" && len(e.Rules) > 0 {
		c.fail(at(e, "access"), "give either access or rules, not both")
	}
}

func (c checker) plainEndpoint(e *sandboxv1.NetworkEndpoint) {
	key := "rules"
	if e.Access != "" {
		key = "access"
	}
	switch allows := e.Access != "" || len(e.Rules) > 0; {
	case len(e.DenyRules) > 0:
		c.fail(at(e, "deny_rules"), "deny_rules needs a protocol, such as protocol: rest")
	case allows && e.Protocol == protocolTCP:
		c.fail(at(e, key), "protocol: tcp takes no "+key+"; use protocol: rest to judge requests")
	case allows:
		c.warn(at(e, key), key+" has no effect without protocol: everything sent to "+describe(e)+" is allowed")
	}
}

func (c checker) inspectedEndpoint(e *sandboxv1.NetworkEndpoint) {
	allows := e.Access != "" || len(e.Rules) > 0 || e.GetMcp().GetAllowAllKnownMcpMethods()
	filled := func(rule *sandboxv1.L7Rule) bool { return proto.Size(rule.GetAllow()) > 0 }
	switch {
	case e.Access != "" && (e.Protocol == protocolMCP || e.Protocol == protocolJSONRPC):
		c.fail(at(e, "access"), "protocol: "+e.Protocol+" takes rules, not access")
	case !allows && (e.Enforcement == enforce || len(e.DenyRules) > 0):
		c.fail(at(e, "protocol"), "protocol: "+e.Protocol+" needs rules or access, to say which requests are allowed")
	case len(e.Rules) > 0 && !slices.ContainsFunc(e.Rules, filled):
		c.fail(at(e, "rules"), "every entry of rules is blank")
	case unenforceable(e):
		c.warn(at(e, "protocol"), "protocol: "+e.Protocol+" cannot be enforced, so "+describe(e)+" is denied")
	case e.Enforcement == "":
		c.warn(at(e, "protocol"), "enforcement is absent, which means audit: no request to "+describe(e)+" is blocked; add enforcement: enforce")
	case e.Tls == "skip" && e.Enforcement == enforce:
		c.warn(at(e, "tls"), "with tls: skip, only requests without TLS are judged: all else that is sent to "+describe(e)+" over TLS is allowed")
	}
}

// A requestMatcher is an allow rule or a deny rule.
type requestMatcher interface {
	proto.Message
	GetMethod() string
	GetPath() string
	GetOperationType() string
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
	method := strings.TrimSpace(m.GetMethod())
	switch e.Protocol {
	case protocolGraphQL:
		if !slices.Contains([]string{"query", "mutation", "subscription"}, strings.ToLower(m.GetOperationType())) {
			c.fail(at(m, "operation_type"), "a GraphQL rule needs operation_type: query, mutation or subscription")
		}
	case protocolJSONRPC:
		if method != "*" && isPattern(method) {
			c.fail(at(m, "method"), "a JSON-RPC method is exact, or *")
		}
	case protocolMCP:
		if isPattern(method) && !strings.HasPrefix(method, "tools/") {
			c.fail(at(m, "method"), "an MCP method pattern must start with tools/")
		}
		if m.GetParams()["name"] != nil && method != "tools/call" && !e.GetMcp().GetAllowAllKnownMcpMethods() {
			c.fail(at(m, "tool"), "a tool matcher needs method: tools/call")
		}
	default:
		if path := m.GetPath(); e.Protocol == protocolREST && path != "" && !strings.HasPrefix(path, "**") && !strings.HasPrefix(path, "/") {
			c.warn(at(m, "path"), quote(path)+` matches no request; a path starts with /, and "/**" is any path`)
		}
		return strings.ToUpper(method)
	}
	return method
}

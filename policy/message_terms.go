package policy

import (
	"cmp"
	"slices"
	"strings"

	"github.com/open-policy-agent/opa/v1/ast"

	sandboxv1 "github.com/openshell/openshell/proto/openshell/sandbox/v1"
)

var presetOperations = map[string][]string{"read-only": {"query"}, "read-write": {"query", "mutation"}, accessFull: {"*"}}

// messageProtocol returns the protocol of an endpoint's messages, or "" if it reads none.
func messageProtocol(e *sandboxv1.NetworkEndpoint) string {
	protocol := ProtocolOf(e)
	switch {
	case HasMessages(protocol):
		return protocol
	case protocol != WebSocket:
		return ""
	}
	hasAllow := slices.ContainsFunc(e.GetRules(), func(rule *sandboxv1.L7Rule) bool { return hasGraphQLKeys(rule.GetAllow()) })
	hasDeny := slices.ContainsFunc(e.GetDenyRules(), func(rule *sandboxv1.L7DenyRule) bool { return hasGraphQLKeys(rule) })
	if hasAllow || hasDeny || e.GetPersistedQueries() != "" || len(e.GetGraphqlPersistedQueries()) > 0 {
		return GraphQL
	}
	return ""
}

func hasGraphQLKeys(rule requestMatcher) bool {
	return rule.GetOperationType() != "" || rule.GetOperationName() != "" || len(rule.GetFields()) > 0
}

// isForOperations reports whether a rule is about operations, and not about the request that carries them.
func isForOperations(e *sandboxv1.NetworkEndpoint, rule requestMatcher) bool {
	return HasMessages(ProtocolOf(e)) || (ProtocolOf(e) == WebSocket && hasGraphQLKeys(rule))
}

// unjudgedKey returns a key of a rule that means nothing in its endpoint's protocol, or "".
func unjudgedKey(e *sandboxv1.NetworkEndpoint, rule requestMatcher) string {
	protocol, params := messageProtocol(e), len(rule.GetParams())
	if protocol == MCP && rule.GetParams()["name"] != nil {
		params--
	}
	switch {
	case rule.GetCommand() != "":
		return "command"
	case params > 0:
		return "params"
	case protocol != GraphQL && hasGraphQLKeys(rule):
		return "operation_type"
	}
	return ""
}

// OperationRules returns an endpoint's allow rules for GraphQL, JSON-RPC or MCP, or those that its access stands for.
func OperationRules(e *sandboxv1.NetworkEndpoint) []*sandboxv1.L7Rule {
	var rules []*sandboxv1.L7Rule
	if ProtocolOf(e) == GraphQL {
		for _, operation := range presetOperations[e.GetAccess()] {
			rules = append(rules, &sandboxv1.L7Rule{Allow: &sandboxv1.L7Allow{OperationType: operation}})
		}
	}
	for _, rule := range e.GetRules() {
		allow := rule.GetAllow()
		if !isForOperations(e, allow) || unjudgedKey(e, allow) != "" {
			continue
		}
		if allow.GetMethod() == "" && allow.GetParams()["name"] != nil {
			allow = &sandboxv1.L7Allow{Method: ToolCall, Path: allow.GetPath(), Query: allow.GetQuery(), Params: allow.GetParams()}
		}
		rules = append(rules, &sandboxv1.L7Rule{Allow: allow})
	}
	return rules
}

// messageItems is what the Rego module needs of an endpoint to judge messages.
func messageItems(e *sandboxv1.NetworkEndpoint) [][2]*ast.Term {
	protocol := messageProtocol(e)
	if protocol == "" {
		return nil
	}
	var allows, denies []*ast.Term
	namesTools := false
	for _, rule := range OperationRules(e) {
		allow, method := rule.GetAllow(), "*"
		if ProtocolOf(e) == GraphQL {
			method = cmp.Or(strings.ToUpper(allow.GetMethod()), "*")
		}
		allows = append(allows, operationMatcherTerm(protocol, method, allow, allow.GetMethod()))
		namesTools = namesTools || allow.GetParams()["name"] != nil
	}
	// What a deny rule leaves out, and a key of it that is not judged, does not narrow it.
	for _, rule := range e.GetDenyRules() {
		if isForOperations(e, rule) {
			denies = append(denies, operationMatcherTerm(protocol, "*", rule, cmp.Or(rule.GetMethod(), "*")))
		}
	}
	limit := e.GetJsonRpcMaxBodyBytes()
	if protocol == GraphQL {
		limit = e.GetGraphqlMaxBodyBytes()
	}
	takesAnyName := e.GetMcp() != nil && e.GetMcp().StrictToolNames != nil && !e.GetMcp().GetStrictToolNames()
	return [][2]*ast.Term{
		item("operation_allows", ast.ArrayTerm(allows...)),
		item("operation_denies", ast.ArrayTerm(denies...)),
		item("max_bytes", ast.InternedTerm(int(min(limit, MaxMessageBytes)))),
		item("registry", registryTerm(e)),
		item("versions", arrayOf(e.GetMcp().GetVersions(), ast.StringTerm)),
		item("any_tool_name", ast.InternedTerm(takesAnyName)),
		item("all_methods", ast.InternedTerm(e.GetMcp().GetAllowAllKnownMcpMethods())),
		item("names_tools", ast.InternedTerm(namesTools)),
	}
}

// operationMatcherTerm takes the HTTP method and the JSON-RPC method apart, since a rule has one key for both.
func operationMatcherTerm(protocol, method string, rule requestMatcher, call string) *ast.Term {
	items := newMatcher(method, cmp.Or(rule.GetPath(), "**"), rule.GetQuery()).items()
	if protocol == GraphQL {
		return ast.ObjectTerm(append(items,
			item("type", ast.StringTerm(cmp.Or(strings.ToLower(rule.GetOperationType()), "*"))),
			item("name", ast.StringTerm(cmp.Or(rule.GetOperationName(), "**"))),
			item("fields", arrayOf(rule.GetFields(), ast.StringTerm)))...)
	}
	var tools []string
	if name := rule.GetParams()["name"]; name != nil && protocol == MCP {
		tools = patternsOf(name)
	}
	return ast.ObjectTerm(append(items, item("call", ast.StringTerm(call)), item("tools", arrayOf(tools, ast.StringTerm)))...)
}

func registryTerm(e *sandboxv1.NetworkEndpoint) *ast.Term {
	if e.GetPersistedQueries() != "allow_registered" {
		return ast.ObjectTerm()
	}
	var entries [][2]*ast.Term
	for id, known := range e.GetGraphqlPersistedQueries() {
		operation := Operation{Type: strings.ToLower(known.GetOperationType()), Name: known.GetOperationName(), Fields: known.GetFields()}
		entries = append(entries, ast.Item(ast.StringTerm(id), operationTerm(operation)))
	}
	return ast.ObjectTerm(entries...)
}

// messageTerm is what the Rego module is told of a message.
func messageTerm(m *Message) *ast.Term {
	m = cmp.Or(m, &Message{})
	operations := make([]*ast.Term, len(m.Operations))
	for i, operation := range m.Operations {
		operations[i] = operationTerm(operation)
	}
	return ast.ObjectTerm(
		item("protocol", ast.StringTerm(m.Protocol)),
		item("malformed", ast.InternedTerm(m.Flaw != "")),
		item("operations", ast.ArrayTerm(operations...)),
		item("version", ast.StringTerm(m.Version)))
}

func operationTerm(o Operation) *ast.Term {
	return ast.ObjectTerm(
		item("type", ast.StringTerm(o.Type)),
		item("name", ast.StringTerm(o.Name)),
		item("fields", arrayOf(o.Fields, ast.StringTerm)),
		item("persisted", ast.StringTerm(o.PersistedID)),
		item("call", ast.StringTerm(o.Method)),
		item("tool", ast.StringTerm(o.Tool)),
		item("handshake", ast.InternedTerm(IsHandshake(o.Method))))
}

// operationOf is the inverse of operationTerm.
func operationOf(term *ast.Term) Operation {
	text := func(key string) string { return textOf(term.Get(ast.InternedTerm(key))) }
	o := Operation{Type: text("type"), Name: text("name"), PersistedID: text("persisted"), Method: text("call"), Tool: text("tool")}
	for _, field := range membersOf(term.Get(ast.InternedTerm("fields"))) {
		o.Fields = append(o.Fields, textOf(field))
	}
	return o
}

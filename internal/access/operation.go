package access

import (
	"regexp"
	"strings"
	"sync"

	"github.com/openshell/openshell/policy"
	sandboxv1 "github.com/openshell/openshell/proto/openshell/sandbox/v1"
)

// Operation is what one rule of GraphQL, JSON-RPC, MCP or WebSocket allows. The zero value is none.
type Operation struct {
	Protocol string
	// Verb is a GraphQL operation's type, or a call's method. It is empty for a WebSocket.
	Verb string
	// Names has the root fields, in order and with spaces between, or the tool.
	Names string
}

// OperationOf returns what a rule needs of an operation that was read.
func OperationOf(protocol string, o policy.Operation) Operation {
	if protocol == policy.GraphQL {
		return Operation{protocol, o.Type, strings.Join(o.Fields, " ")}
	}
	return Operation{protocol, o.Method, o.Tool}
}

// Opening returns the least that a rule can allow in a protocol. With it, a client can open a session.
func Opening(protocol string) Operation {
	switch protocol {
	case policy.GraphQL:
		return Operation{protocol, "query", "__typename"}
	case policy.MCP:
		return Operation{protocol, "initialize", ""}
	}
	return Operation{Protocol: policy.WebSocket}
}

// IsSet reports whether there is an operation.
func (o Operation) IsSet() bool { return o.Protocol != "" }

// String puts the operation into words, such as "the mutation createIssue". They may need escapes.
func (o Operation) String() string {
	switch {
	case !o.IsSet():
		return ""
	case o.Protocol == policy.WebSocket:
		return "WebSocket messages"
	case o.Protocol == policy.GraphQL && o.Names == "":
		return "any " + strings.Replace(o.Verb, "*", "operation", 1)
	case o.Protocol == policy.GraphQL:
		return "the " + o.Verb + " " + strings.ReplaceAll(o.Names, " ", " + ")
	case o == Opening(policy.MCP):
		return "the MCP handshake"
	case o.Names != "":
		return "the tool " + o.Names
	}
	return "the method " + o.Verb
}

var literalName = sync.OnceValue(func() *regexp.Regexp { return regexp.MustCompile(`^[\pL\pN_.$/:@ -]*$`) })

// isLiteral reports whether a rule can be written for just this operation.
func (o Operation) isLiteral() bool {
	const maxBytes = 1024
	text := o.Verb + o.Names
	if o.Protocol == policy.GraphQL && o.Names == "" { // a rule without fields is for all
		return false
	}
	return len(text) <= maxBytes && literalName().MatchString(text) && o.Verb == strings.TrimSpace(o.Verb)
}

// Rules returns those that allow the request's operation on an endpoint with its protocol and path.
func (r Request) Rules() []*sandboxv1.L7Rule {
	o := r.Operation
	switch {
	case o.Protocol == policy.WebSocket:
		return []*sandboxv1.L7Rule{
			{Allow: &sandboxv1.L7Allow{Method: "GET", Path: r.Path}},
			{Allow: &sandboxv1.L7Allow{Method: policy.WebSocketText, Path: r.Path}},
		}
	case o.Protocol == policy.GraphQL:
		return []*sandboxv1.L7Rule{{Allow: &sandboxv1.L7Allow{OperationType: o.Verb, Fields: strings.Fields(o.Names)}}}
	case o.Names != "":
		tool := map[string]*sandboxv1.L7QueryMatcher{"name": {Glob: o.Names}}
		return []*sandboxv1.L7Rule{{Allow: &sandboxv1.L7Allow{Method: o.Verb, Params: tool}}}
	}
	return []*sandboxv1.L7Rule{{Allow: &sandboxv1.L7Allow{Method: o.Verb}}}
}

// OperationsOf returns what an endpoint's rules for GraphQL, JSON-RPC or MCP allow. The names may be patterns.
func OperationsOf(e *sandboxv1.NetworkEndpoint) (operations []Operation) {
	for _, rule := range policy.OperationRules(e) {
		allow := rule.GetAllow()
		if allow.GetOperationType() != "" {
			operations = append(operations, Operation{policy.GraphQL, strings.ToLower(allow.GetOperationType()), strings.Join(allow.GetFields(), " ")})
			continue
		}
		tool := allow.GetParams()["name"]
		operations = append(operations, Operation{policy.ProtocolOf(e), allow.GetMethod(), tool.GetGlob() + strings.Join(tool.GetAny(), " or ")})
	}
	return operations
}

// RequestOf returns the request that an endpoint was proposed for: that of its path and its first rule.
// It has no operation unless the endpoint has a path, and another protocol than REST.
func RequestOf(e *sandboxv1.NetworkEndpoint) Request {
	if e.GetPath() == "" || len(e.GetRules()) == 0 {
		return Request{}
	}
	if policy.ProtocolOf(e) == policy.WebSocket {
		return Request{Method: "GET", Path: e.GetPath(), Operation: Opening(policy.WebSocket)}
	}
	if operations := OperationsOf(e); len(operations) > 0 {
		return Request{Method: "POST", Path: e.GetPath(), Operation: operations[0]}
	}
	return Request{}
}

// ForReplay returns the request as the engine takes it.
func (r Request) ForReplay() *policy.Request {
	request, o := &policy.Request{Method: r.Method, Path: r.Path}, r.Operation
	switch o.Protocol {
	case "":
	case policy.WebSocket:
		request.Transport = policy.WebSocketMessage
	case policy.GraphQL:
		request.Message = &policy.Message{Protocol: o.Protocol, Operations: []policy.Operation{{Type: o.Verb, Fields: strings.Fields(o.Names)}}}
	default:
		request.Message = &policy.Message{Protocol: o.Protocol, Operations: []policy.Operation{{Method: o.Verb, Tool: o.Names}}}
	}
	return request
}

// For returns the key of the proposal for a request. Each operation has a proposal of its own.
func (k Key) For(r Request) Key {
	k.Operation, k.Path = Operation{}, ""
	if r.Operation.IsSet() {
		k.Operation, k.Path = r.Operation, withoutID(r.Path)
	}
	return k
}

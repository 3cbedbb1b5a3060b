package policy

import (
	"net/netip"

	sandboxv1 "github.com/openshell/openshell/proto/openshell/sandbox/v1"
)

// The sites that the agent serves itself. Only a rule that gives one of them exactly can allow it,
// except that PolicySite needs no rule on port 80.
const (
	PolicySite    = "policy.local"
	InferenceSite = "inference.local"
)

// Connection is a program's attempt to reach a destination.
type Connection struct {
	// Host is as [NormalizeHost] returns it.
	Host string
	Port uint16
	// UDP is set for a datagram, which no rule can allow.
	UDP bool
	// Reserved means that the destination is one of the daemon's own, such as its gateway, which no rule can allow.
	Reserved bool
	// OwnListener means that the destination is a server in the same sandbox, which needs no rule.
	OwnListener bool
	// Program is the path of the executable, or empty if that is unknown.
	Program string
	// Ancestors are the executables of its parents, nearest first.
	Ancestors []string
	// Links are paths in the policy that are symbolic links to one of those.
	Links []string
	// Aliases are what [Aliases] returns for the program and its ancestors.
	Aliases []string
	// Addresses are where Host leads. Without them, a name is judged as a name alone.
	Addresses []Address
	// Request is nil to judge the connection alone.
	Request *Request
	// Learning is set for a run that lets through what it has no rule for.
	Learning *Learning
}

// Learning lists the private destinations that a learning run lets through, beside the public ones.
type Learning struct {
	Ranges        []netip.Prefix
	LoopbackPorts []uint16
	// LoopbackRanges are more ports of the host's loopback.
	LoopbackRanges []PortRange
}

// Address is an IP address and its class.
type Address struct {
	IP    netip.Addr
	Class Class
}

// Reason says why a connection is allowed or denied.
type Reason string

// The reasons. Only Allowed lets a connection through.
const (
	Allowed Reason = "allowed"
	// NoRule means that no rule has this host and port.
	NoRule Reason = "no_rule"
	// ProgramNotListed means that a rule has the host and port, but not for this program.
	ProgramNotListed Reason = "program_not_listed"
	// UnknownProgram means that there is no program to match a rule against.
	UnknownProgram Reason = "unknown_program"
	// AddressRefused means that the name is allowed, but not every address that it leads to.
	AddressRefused Reason = "address"
	// NotTCP means that the attempt is a UDP datagram.
	NotTCP Reason = "not_tcp"
	// Forbidden means that the destination is of the class [Never], or is reserved.
	Forbidden Reason = "forbidden"
	// Unenforceable means that the policy wants a filter that this version does not have.
	Unenforceable Reason = "unenforceable"
	// RequestNotListed means that the connection is allowed, but that no rule allows this request.
	RequestNotListed Reason = "request_not_listed"
	// DenyRule means that an entry of deny_rules matches the request.
	DenyRule Reason = "deny_rule"
	// NoEndpoint means that every inspected endpoint has a path, and that none of them is the request's.
	NoEndpoint Reason = "no_endpoint"
	// EncodedSlash means that the path has %2F, and that its endpoint does not allow that.
	EncodedSlash Reason = "encoded_slash"
	// MessageUnread means that the request is judged by its message, and has none in the decision's protocol.
	MessageUnread Reason = "message_unread"
	// MalformedMessage means that the message has a flaw.
	MalformedMessage Reason = "malformed_message"
	// UnregisteredQuery means that the message has only the hash or id of a GraphQL document, which no endpoint lists.
	UnregisteredQuery Reason = "unregistered_query"
	// ToolName means that the name of an MCP tool has characters that strict_tool_names refuses.
	ToolName Reason = "tool_name"
	// MCPVersion means that the client speaks a revision of MCP that mcp.versions leaves out.
	MCPVersion Reason = "mcp_version"
)

// Explain gives the reason in a few words.
func (r Reason) Explain() string {
	switch r {
	case Allowed:
		return "a rule allows it"
	case NoRule:
		return "no rule"
	case ProgramNotListed:
		return "a rule has this endpoint, but not this program"
	case UnknownProgram:
		return "the program could not be identified"
	case AddressRefused:
		return "its address is not in allowed_ips"
	case NotTCP:
		return "only TCP can be allowed"
	case Forbidden:
		return "this destination can never be allowed"
	case Unenforceable:
		return "its rule needs a protocol filter or middleware that cannot be enforced"
	case RequestNotListed:
		return "no rule allows this request"
	case DenyRule:
		return "a deny rule matches it"
	case NoEndpoint:
		return "no endpoint has this path"
	case EncodedSlash:
		return "the path has %2F, which needs allow_encoded_slash: true on its endpoint"
	case MessageUnread:
		return "servers could take its path for endpoints of different protocols"
	case MalformedMessage:
		return "its message cannot be judged"
	case UnregisteredQuery:
		return "it has only the hash or id of a query, which graphql_persisted_queries does not allow"
	case ToolName:
		return "the tool's name is not 1 to 128 letters, digits, dots, hyphens and underscores, which needs mcp.strict_tool_names: false"
	case MCPVersion:
		return "its revision of MCP is not in mcp.versions"
	}
	return "the policy could not be evaluated"
}

// Inspection says what the policy wants done with the requests on a connection.
type Inspection string

// The kinds of inspection. Among the rules that match, the strictest applies.
const (
	NotInspected Inspection = ""
	Audited      Inspection = "audit"
	Enforced     Inspection = "enforce"
)

// Decision is the verdict on a [Connection]. The zero value denies.
type Decision struct {
	Reason Reason
	// Rule is the smallest key among the rules that match host, port and program, or that decide the request.
	Rule       string
	Inspection Inspection
	// Audit says why a request that is allowed only because it is [Audited] would be denied.
	Audit Reason
	// SkipsTLS means that a TLS connection is to pass unread, although its endpoint is inspected.
	SkipsTLS bool
	// Learnable means that a learning run may let it through for want of a rule.
	Learnable bool
	// Denied lists the readings of the request that Reason or Audit is about, each as a method and a path.
	Denied []Request
	// Protocol is the one by which the request is judged. If that has messages, MessageLimit is the most bytes of one.
	Protocol     string
	MessageLimit int
	// Operations lists those of the message that Reason or Audit is about.
	Operations []Operation
	// Refused lists the addresses that no matching rule permits.
	Refused []netip.Addr
	// Listed holds the endpoints with this host and port, whatever their programs.
	// Granting holds those among them that serve this program. Do not change them.
	Listed, Granting []*sandboxv1.NetworkEndpoint
}

// Allows reports whether the connection, or with a request that request, may be made.
func (d Decision) Allows() bool { return d.Reason == Allowed }

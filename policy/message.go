package policy

// The protocols by which requests are judged.
const (
	REST      = "rest"
	WebSocket = "websocket"
	GraphQL   = "graphql"
	JSONRPC   = "json-rpc"
	MCP       = "mcp"
)

// The limit on a message's size, if no endpoint gives one, and the most that one can give.
const (
	DefaultMessageBytes = 64 << 10
	MaxMessageBytes     = 16 << 20
)

// WebSocketText is the method by which a rule allows the messages of a WebSocket client, binary ones too.
const WebSocketText = "WEBSOCKET_TEXT"

// ToolCall is the MCP method that calls a tool.
const ToolCall = "tools/call"

// Transport says how a request reaches the server.
type Transport string

// The transports.
const (
	PlainHTTP Transport = ""
	// WebSocketUpgrade is the request that opens a WebSocket.
	WebSocketUpgrade Transport = "upgrade"
	// WebSocketMessage is what the client sends after that. It has the method, path and query of its upgrade.
	WebSocketMessage Transport = "message"
)

// Message is what is judged of a request in GraphQL, JSON-RPC or MCP. It has no arguments and no variables.
type Message struct {
	// Protocol is the one that it was read as.
	Protocol string
	// Flaw says why it could not be read, or is empty. It quotes nothing of the message.
	Flaw string
	// Operations has one entry for each distinct operation of a batch.
	// It is empty for a message that asks for nothing, such as a response.
	Operations []Operation
	// Version is the revision of MCP that the client speaks. It is empty while that is being negotiated.
	Version string
}

// Operation is a GraphQL operation, or a JSON-RPC call.
type Operation struct {
	// Type is query, mutation or subscription. Fields are the root fields.
	Type, Name string
	Fields     []string
	// PersistedID is set in place of those three if the client sent only the hash or id of a document.
	PersistedID string
	// Method is that of a call. Tool is set if it is MCP's [ToolCall].
	Method, Tool string
}

// HasMessages reports whether a protocol's requests are judged by their [Message].
func HasMessages(protocol string) bool {
	return protocol == GraphQL || protocol == JSONRPC || protocol == MCP
}

// mcpHandshake has the methods with which a client opens a session, keeps it up and learns what the server offers.
var mcpHandshake = map[string]bool{
	"initialize": true, "server/discover": true, "ping": true, "logging/setLevel": true, "subscriptions/listen": true,
	"tools/list": true, "prompts/list": true, "resources/list": true, "resources/templates/list": true,
	"notifications/initialized": true, "notifications/cancelled": true, "notifications/progress": true,
	"notifications/roots/list_changed": true,
}

// IsHandshake reports whether an MCP method is one that every MCP endpoint allows, unless it has a deny rule for it.
func IsHandshake(method string) bool { return mcpHandshake[method] }

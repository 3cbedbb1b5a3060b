// Package l7 reads the messages of GraphQL, JSON-RPC and MCP, for the policy engine to judge.
//
// A message goes on as it was sent, so one that a server could read otherwise than this package does has a flaw.
// Arguments and variables are never kept, and no flaw quotes the message. It is not part of the module's Go API.
package l7

import (
	"errors"
	"fmt"
	"iter"
	"net/http"
	"strings"

	"github.com/go-json-experiment/json/jsontext"

	"github.com/openshell/openshell/policy"
)

// The bounds on a message, beside its size.
const (
	maxDepth     = 128
	maxTokens    = 20_000
	maxBatch     = 1000
	maxNameBytes = 256
)

// Request is an HTTP request, or a WebSocket message with the head of its upgrade.
type Request struct {
	// Target is a path with an optional query.
	Method, Target string
	Header         iter.Seq2[string, string]
	Transport      policy.Transport
	// Body is nil if there is none.
	Body Body
}

// Parse returns what the policy engine judges of the request's head. Its errors quote nothing.
func (r Request) Parse() (*policy.Request, error) {
	request, err := policy.ParseRequest(r.Method, r.Target)
	if err != nil {
		return nil, err
	}
	for name, value := range r.Header {
		if err := request.AddHeader(name, value); err != nil {
			return nil, err
		}
	}
	request.Transport = r.Transport
	return request, nil
}

// EachHeader returns a header in the form that a [Request] has.
func EachHeader(header http.Header) iter.Seq2[string, string] {
	return func(yield func(name, value string) bool) {
		for name, values := range header {
			for _, value := range values {
				if !yield(name, value) {
					return
				}
			}
		}
	}
}

// IsWebSocket reports whether the values of the header Upgrade ask for a WebSocket, and for nothing else.
func IsWebSocket(upgrades []string) bool {
	return len(upgrades) == 1 && strings.EqualFold(upgrades[0], "websocket")
}

// Body is the content of a request. What is read of it is still sent on.
type Body interface {
	// Read returns it whole. If it has more than limit bytes, Read returns [ErrTooLarge], and perhaps its start.
	Read(limit int) ([]byte, error)
	// Peek is like Read, but fails sooner than hold up a body that is being streamed.
	Peek(limit int) ([]byte, error)
}

// ErrTooLarge is the error for a body that is over its limit.
var ErrTooLarge = errors.New("it is over the limit")

// Bytes is a [Body] in memory.
type Bytes []byte

// Read returns the bytes.
func (b Bytes) Read(limit int) ([]byte, error) {
	if len(b) > limit {
		return b[:limit], ErrTooLarge
	}
	return b, nil
}

// Peek is Read.
func (b Bytes) Peek(limit int) ([]byte, error) { return b.Read(limit) }

// Message is a message that has been read, with what it takes to answer it.
type Message struct {
	policy.Message
	// IsTooLarge means that its flaw is its size.
	IsTooLarge bool
	// CanResend means that it has only the hash of a GraphQL document, which its client sends if it is asked to.
	CanResend bool

	// batchSize is zero unless it is a batch.
	batchSize int
	// ids are those of its JSON-RPC calls, or that of its GraphQL subscription.
	ids []jsontext.Value
	// frameType is the type of a GraphQL message in a WebSocket.
	frameType string
}

// Decode reads a request in a protocol that has messages. It always returns a message, which may have a flaw.
func Decode(protocol string, r Request, limit int) *Message {
	return decode(protocol, r, Body.Read, limit)
}

func decode(protocol string, r Request, read func(Body, int) ([]byte, error), limit int) *Message {
	m := &Message{Message: policy.Message{Protocol: protocol}}
	err := m.read(r, read, limit)
	if errors.Is(err, ErrTooLarge) {
		m.IsTooLarge = true
		err = fmt.Errorf("it is over the limit of %d bytes, which %s can raise", limit, limitKeys[protocol])
	}
	if err != nil {
		m.Flaw, m.Operations, m.CanResend = err.Error(), nil, false
	}
	return m
}

var limitKeys = map[string]string{
	policy.GraphQL: "graphql_max_body_bytes", policy.JSONRPC: "json_rpc.max_body_bytes", policy.MCP: "mcp.max_body_bytes",
}

func (m *Message) read(r Request, read func(Body, int) ([]byte, error), limit int) (err error) {
	if r.Transport != policy.PlainHTTP && m.Protocol != policy.GraphQL {
		return errors.New("it is for a WebSocket, which this protocol is not judged over")
	}
	var body []byte
	if r.Body != nil {
		body, err = read(r.Body, limit)
	}
	if errors.Is(err, ErrTooLarge) && m.Protocol != policy.GraphQL {
		m.ids = idIn(body)
	}
	if err != nil {
		return err
	}
	if r.Transport == policy.WebSocketMessage {
		return m.readFrame(body)
	}
	h, err := readHead(r)
	if err != nil {
		return err
	}
	if body, err = h.content(body, limit); err != nil {
		return err
	}
	if m.Protocol == policy.GraphQL {
		return m.readGraphQL(h, body)
	}
	return m.readRPC(h, body)
}

// Detect returns the message of a request that is plainly GraphQL, MCP or JSON-RPC, and otherwise nil.
func Detect(r Request) *Message {
	h, err := readHead(r)
	if err != nil {
		return nil
	}
	for _, protocol := range likelyProtocols(h) {
		m := decode(protocol, r, Body.Peek, policy.DefaultMessageBytes)
		if m.Flaw != "" {
			continue
		}
		if protocol == policy.JSONRPC && m.hasMCPMethod() {
			m = decode(policy.MCP, r, Body.Peek, policy.DefaultMessageBytes)
		}
		if m.Flaw == "" && !m.hasPersistedQuery() {
			return m
		}
	}
	return nil
}

// likelyProtocols goes by the head, so that no other request waits for its body to be read.
func likelyProtocols(h *head) []string {
	isMCP := len(h.values("Mcp-Session-Id"))+len(h.values(versionHeader)) > 0
	switch {
	case h.Transport != policy.PlainHTTP && strings.Contains(h.list("Sec-WebSocket-Protocol"), "graphql"):
		return []string{policy.GraphQL}
	case h.Transport != policy.PlainHTTP:
	case isMCP:
		return []string{policy.MCP}
	case h.Method == http.MethodGet && h.query.Has("query"):
		return []string{policy.GraphQL}
	case h.Method == http.MethodPost && strings.Contains(h.list("Content-Type"), "json"):
		return []string{policy.GraphQL, policy.JSONRPC}
	}
	return nil
}

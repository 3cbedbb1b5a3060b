package l7

import (
	"encoding/json"
	"net/http"
	"slices"

	"github.com/openshell/openshell/policy"
)

const (
	// deniedCode is among those that JSON-RPC leaves to servers, and is not one that MCP's libraries use.
	deniedCode         = -32090
	invalidRequestCode = -32600
)

// Refusal is why a message was not passed on.
type Refusal struct {
	// Status is the HTTP status that it would have outside the message's protocol.
	Status int
	// Text is for people, and Details is a JSON object for programs.
	Text    string
	Details json.RawMessage
}

type graphQLError struct {
	Message    string `json:"message"`
	Extensions struct {
		Code string `json:"code"`
	} `json:"extensions"`
}

type rpcResponse struct {
	Version string          `json:"jsonrpc"`
	ID      json.RawMessage `json:"id"`
	Error   struct {
		Code    int             `json:"code"`
		Message string          `json:"message"`
		Data    json.RawMessage `json:"data,omitempty"`
	} `json:"error"`
}

// Answer returns a refusal as the error that the message's client expects, with its HTTP status.
func (m *Message) Answer(r Refusal) (status int, body []byte) {
	if m.Protocol == policy.GraphQL {
		return m.answerGraphQL(r)
	}
	response := rpcResponse{Version: "2.0"}
	response.Error.Code, response.Error.Message, response.Error.Data = deniedCode, r.Text, r.Details
	if m.Flaw != "" {
		response.Error.Code = invalidRequestCode
	}
	if len(m.ids) == 0 {
		return r.Status, encode(response)
	}
	// With any other status, clients give up the session or start a login, and drop the error.
	var responses []rpcResponse
	for _, id := range m.ids {
		response.ID = json.RawMessage(id)
		responses = append(responses, response)
		response.Error.Data = nil
	}
	return http.StatusOK, m.encodeResponses(responses)
}

func (m *Message) encodeResponses(responses []rpcResponse) []byte {
	if m.batchSize == 0 {
		return encode(responses[0])
	}
	return encode(responses)
}

type graphQLResponse struct {
	Errors []graphQLError `json:"errors"`
}

func (m *Message) answerGraphQL(r Refusal) (status int, body []byte) {
	status, response := r.Status, graphQLResponse{[]graphQLError{m.graphQLError(r)}}
	if m.CanResend {
		status = http.StatusOK
	}
	if m.batchSize > 0 && m.Flaw == "" {
		return status, encode(slices.Repeat([]graphQLResponse{response}, m.batchSize))
	}
	// The details stand beside the errors, where they are in the refusal of any other request.
	members := map[string]json.RawMessage{}
	_ = json.Unmarshal(r.Details, &members) // without them, the errors say enough
	members["errors"] = encode(response.Errors)
	return status, encode(members)
}

func (m *Message) graphQLError(r Refusal) (e graphQLError) {
	e.Message, e.Extensions.Code = r.Text, "POLICY_DENIED"
	if m.Flaw != "" {
		e.Extensions.Code = "BAD_REQUEST"
	}
	if m.CanResend { // at these words, a client sends the whole document, which can be judged
		e.Message, e.Extensions.Code = "PersistedQueryNotFound", "PERSISTED_QUERY_NOT_FOUND"
	}
	return e
}

// AnswerFrame returns the message that ends one GraphQL operation of a WebSocket. It is nil if no operation was started.
func (m *Message) AnswerFrame(r Refusal) []byte {
	if len(m.ids) == 0 {
		return nil
	}
	frame := struct {
		Type    string          `json:"type"`
		ID      json.RawMessage `json:"id"`
		Payload json.RawMessage `json:"payload"`
	}{"error", json.RawMessage(m.ids[0]), encode([]graphQLError{m.graphQLError(r)})}
	if m.frameType == "start" {
		frame.Payload = encode(m.graphQLError(r))
	}
	body, _ := json.Marshal(frame) // its parts are valid JSON
	return body
}

type answer interface {
	rpcResponse | []rpcResponse | map[string]json.RawMessage | []graphQLResponse | graphQLError | []graphQLError
}

func encode[T answer](value T) []byte {
	body, _ := json.Marshal(value) // only text, numbers and valid JSON
	return body
}

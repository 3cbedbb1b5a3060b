package l7

import (
	"bytes"
	"encoding/base64"
	"errors"
	"net/http"
	"slices"
	"strings"

	"github.com/go-json-experiment/json/jsontext"

	"github.com/openshell/openshell/policy"
)

const (
	versionHeader = "MCP-Protocol-Version"
	// unstatedVersion is the revision of a client that sends no such header.
	unstatedVersion = "2025-03-26"
)

var (
	rpcKeys    = keys("jsonrpc", "id", "method", "params", "result", "error")
	rpcURLKeys = keys("method", "params")
	toolKeys   = keys("name", "arguments")
)

// readRPC reads JSON-RPC, or MCP, which is built on it.
func (m *Message) readRPC(h *head, body []byte) error {
	var err error
	if h.Method == http.MethodPost {
		err = m.eachInBatch(body, m.addCall)
	} else {
		err = m.checkBodiless(h, body)
	}
	if err != nil {
		return err
	}
	if parameters, err := h.parameters(rpcURLKeys); err != nil || len(parameters) > 0 {
		return errors.New("its URL has a method or params, which some servers take in place of the body's")
	}
	if m.Protocol == policy.MCP {
		return m.readMCPHeaders(h)
	}
	return nil
}

// checkBodiless takes the two requests of MCP that are no message: the GET of a stream, and the DELETE of a session.
func (m *Message) checkBodiless(h *head, body []byte) error {
	if m.Protocol != policy.MCP {
		return errors.New("JSON-RPC is sent by POST")
	}
	opensStream := h.Method == http.MethodGet && strings.Contains(h.list("Accept"), "text/event-stream")
	endsSession := h.Method == http.MethodDelete && h.list("Mcp-Session-Id") != ""
	if len(body) > 0 || (!opensStream && !endsSession) {
		return errors.New("MCP is sent by POST, apart from the GET of an event stream and the DELETE of a session, which have no body")
	}
	return nil
}

func (m *Message) addCall(value jsontext.Value) error {
	o, err := readObject(value, "a JSON-RPC message", rpcKeys)
	if err != nil {
		return err
	}
	_, hasResult := o.members["result"]
	_, hasError := o.members["error"]
	_, hasMethod := o.members["method"]
	if hasMethod {
		m.keepID(o.members["id"])
	}
	if version, _ := o.text("jsonrpc"); version != "2.0" {
		return errors.New(`it lacks "jsonrpc": "2.0"`)
	}
	if !hasMethod {
		return m.checkResponse(o, hasResult, hasError)
	}
	var call policy.Operation
	if call.Method, err = o.name("method"); err != nil {
		return err
	}
	if call.Method == "" || hasResult || hasError {
		return errors.New("it is neither a call nor a response")
	}
	if m.Protocol == policy.MCP && call.Method == policy.ToolCall {
		if call.Tool, err = toolOf(o.members["params"]); err != nil {
			return err
		}
	}
	m.add(call)
	return nil
}

// checkResponse takes an MCP client's answer to a call of the server's.
func (m *Message) checkResponse(o object, hasResult, hasError bool) error {
	switch {
	case hasResult == hasError, o.members["id"] == nil, o.members["params"] != nil, hasError && o.members["error"].Kind() != '{':
		return errors.New("it is neither a call nor a response")
	case m.Protocol != policy.MCP:
		return errors.New("it is a response, which a JSON-RPC client does not send")
	}
	return nil
}

func toolOf(params jsontext.Value) (string, error) {
	o, err := readObject(params, "the params of tools/call", toolKeys)
	if err != nil {
		return "", err
	}
	tool, err := o.name("name")
	if err == nil && tool == "" {
		return "", errors.New("it calls a tool, but names none")
	}
	return tool, err
}

// readMCPHeaders notes the revision, and checks the headers by which a server may route in place of the body.
func (m *Message) readMCPHeaders(h *head) error {
	for _, call := range m.Operations {
		isOtherMethod := func(value string) bool { return value != call.Method }
		isOtherTool := func(value string) bool { return call.Tool != "" && !namesTool(value, call.Tool) }
		if slices.ContainsFunc(h.values("Mcp-Method"), isOtherMethod) || slices.ContainsFunc(h.values("Mcp-Name"), isOtherTool) {
			return errors.New("its header Mcp-Method or Mcp-Name differs from its body")
		}
	}
	if len(m.Operations) == 0 && h.list("Mcp-Method") != "" {
		return errors.New("it has the header Mcp-Method, but no call")
	}
	versions := h.values(versionHeader)
	switch {
	case len(versions) > 1 || slices.Contains(versions, ""):
		return errors.New("its header " + versionHeader + " is empty or repeated")
	case m.batchSize == 0 && len(m.Operations) == 1 && m.Operations[0].Method == "initialize":
	case len(versions) == 0:
		m.Version = unstatedVersion
	default:
		m.Version = versions[0]
	}
	return checkName(versionHeader, m.Version)
}

func namesTool(header, tool string) bool {
	return header == tool || header == "=?base64?"+base64.StdEncoding.EncodeToString([]byte(tool))+"?="
}

// hasMCPMethod reports whether a JSON-RPC message has a method that is MCP's own.
func (m *Message) hasMCPMethod() bool {
	return slices.ContainsFunc(m.Operations, func(call policy.Operation) bool {
		group, _, isGrouped := strings.Cut(call.Method, "/")
		isInGroup := isGrouped && slices.Contains([]string{"tools", "resources", "prompts", "notifications"}, group)
		return isInGroup || call.Method == "initialize" || call.Method == "server/discover"
	})
}

// keepID notes an id that an answer can repeat.
func (m *Message) keepID(id jsontext.Value) {
	if kind := id.Kind(); (kind == '"' || kind == '0') && len(id) <= 2*maxNameBytes {
		m.ids = append(m.ids, bytes.Clone(id))
	}
}

// idIn looks for the id in the start of a call that is too large, so that its client can tell which has failed.
func idIn(start []byte) []jsontext.Value {
	var m Message
	_ = eachMember(start, func(name string, member jsontext.Value) error { // it ends where the start does
		if name == "id" {
			m.keepID(member)
		}
		return nil
	})
	return m.ids
}

package l7

import (
	"encoding/json"
	"net/http"
	"slices"
	"strings"
	"testing"

	"github.com/vektah/gqlparser/v2/ast"
	"github.com/vektah/gqlparser/v2/parser"

	"github.com/openshell/openshell/policy"
)

// The fuzzers hold each decoder against a server that reads with encoding/json, which ignores case and takes the last of two keys.

func fuzz(f *testing.F, protocol, line string, seeds []example, agree func(t *testing.T, m *Message, body []byte)) {
	for _, seed := range seeds {
		if body, _ := seed.request.Body.(Bytes); len(body) < 4<<10 {
			f.Add([]byte(body))
		}
	}
	f.Fuzz(func(t *testing.T, body []byte) {
		m := Decode(protocol, request(line, string(body)), 4<<10)
		if _, answer := m.Answer(Refusal{Status: http.StatusForbidden}); !json.Valid(answer) {
			t.Fatalf("the answer is %q", answer)
		}
		if m.Flaw == "" {
			agree(t, m, []byte(strings.TrimPrefix(string(body), "\uFEFF")))
		} else if len(m.Operations) > 0 {
			t.Fatalf("it has a flaw, and the operations %v", m.Operations)
		}
	})
}

type serverRequest struct {
	Query, OperationName, Method, Type string
	Params, Payload                    json.RawMessage
}

func serverReads(t *testing.T, body []byte) (batch []serverRequest) {
	if strings.TrimSpace(string(body))[0] != '[' {
		body = slices.Concat([]byte("["), body, []byte("]"))
	}
	// A key that is not judged may have another type than here, and the rest is still read.
	if err := json.Unmarshal(body, &batch); err != nil && !json.Valid(body) {
		t.Fatalf("a server cannot read it: %v", err)
	}
	return batch
}

func agreeOnGraphQL(t *testing.T, m *Message, body []byte) {
	for _, sent := range serverReads(t, body) {
		if sent.Query == "" {
			continue
		}
		document, err := parser.ParseQuery(&ast.Source{Input: sent.Query})
		if err != nil {
			t.Fatalf("a server cannot parse it: %v", err)
		}
		run := document.Operations.ForName(sent.OperationName)
		for _, selection := range run.SelectionSet {
			field, isField := selection.(*ast.Field)
			isJudged := func(o policy.Operation) bool {
				return o.Type == string(run.Operation) && slices.Contains(o.Fields, field.Name)
			}
			if isField && !slices.ContainsFunc(m.Operations, isJudged) {
				t.Fatalf("a server runs the %s %s, which is not in %v", run.Operation, field.Name, m.Operations)
			}
		}
	}
}

func agreeOnCalls(t *testing.T, m *Message, body []byte) {
	for _, sent := range serverReads(t, body) {
		var params struct{ Name string }
		if m.Protocol == policy.MCP && sent.Method == policy.ToolCall {
			_ = json.Unmarshal(sent.Params, &params)
		}
		isJudged := func(o policy.Operation) bool { return o.Method == sent.Method && o.Tool == params.Name }
		if sent.Method != "" && !slices.ContainsFunc(m.Operations, isJudged) {
			t.Fatalf("a server calls %s %s, which is not in %v", sent.Method, params.Name, m.Operations)
		}
	}
}

func FuzzGraphQL(f *testing.F) { fuzz(f, policy.GraphQL, "POST /", graphQLExamples, agreeOnGraphQL) }
func FuzzMCP(f *testing.F)     { fuzz(f, policy.MCP, "POST /", mcpExamples, agreeOnCalls) }
func FuzzJSONRPC(f *testing.F) {
	fuzz(f, policy.JSONRPC, "POST /", slices.Concat(rpcExamples, mcpExamples), agreeOnCalls)
}

func FuzzGraphQLOverWebSocket(f *testing.F) {
	fuzz(f, policy.GraphQL, "WEBSOCKET_TEXT /", graphQLExamples, func(t *testing.T, m *Message, body []byte) {
		if sent := serverReads(t, body)[0]; sent.Type == "subscribe" || sent.Type == "start" {
			agreeOnGraphQL(t, m, sent.Payload)
		}
	})
}

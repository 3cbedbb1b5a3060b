package l7

import (
	"bytes"
	"compress/gzip"
	"compress/zlib"
	"context"
	"crypto/sha256"
	"encoding/json"
	"fmt"
	"io"
	"net/http"
	"net/url"
	"strings"
	"testing"

	"github.com/openshell/openshell/policy"
)

// request takes "METHOD TARGET", and headers as "NAME: VALUE".
func request(line, body string, headers ...string) Request {
	header := http.Header{}
	for _, each := range headers {
		name, value, _ := strings.Cut(each, ": ")
		header[name] = append(header[name], value)
	}
	method, target, _ := strings.Cut(line, " ")
	r := Request{Method: method, Target: target, Header: EachHeader(header)}
	if method == policy.WebSocketText {
		r.Method, r.Transport = http.MethodGet, policy.WebSocketMessage
	} else if IsWebSocket(header["Upgrade"]) {
		r.Transport = policy.WebSocketUpgrade
	}
	if body != "" {
		r.Body = Bytes(body)
	}
	return r
}

func post(body string, headers ...string) Request { return request("POST /api", body, headers...) }

func quoted(text string) string {
	encoded, _ := json.Marshal(text)
	return string(encoded)
}

func query(document string) string { return `{"query": ` + quoted(document) + `}` }

func call(method string) string { return `{"jsonrpc": "2.0", "id": 7, "method": "` + method + `"}` }

func tool(name string) string {
	return `{"jsonrpc": "2.0", "id": 7, "method": "tools/call", "params": {"name": "` + name + `", "arguments": {"to": "hunter2"}}}`
}

func compressed(coding, text string) string {
	var b bytes.Buffer
	w := io.WriteCloser(gzip.NewWriter(&b))
	if coding == "deflate" {
		w = zlib.NewWriter(&b)
	}
	_, _ = io.WriteString(w, text)
	w.Close()
	return b.String()
}

// summary gives a message's operations, or its flaw.
func summary(m *Message) string {
	if m.Flaw != "" {
		return "flaw: " + m.Flaw
	}
	var operations []string
	for _, o := range m.Operations {
		operations = append(operations, strings.Join(strings.Fields(fmt.Sprint(o.Type, " ", o.Name, " ", strings.Join(o.Fields, ","), " ", o.PersistedID, " ", o.Method, " ", o.Tool)), " "))
	}
	return strings.Join(operations, "; ")
}

type example struct {
	request Request
	// want is the summary, or "!" and a part of the flaw.
	want string
}

func checkExamples(t *testing.T, protocol string, examples []example) {
	t.Helper()
	for _, e := range examples {
		got := summary(Decode(protocol, e.request, policy.DefaultMessageBytes))
		isRight := got == e.want
		if part, wantsFlaw := strings.CutPrefix(e.want, "!"); wantsFlaw {
			isRight = strings.HasPrefix(got, "flaw: ") && strings.Contains(got, part)
		}
		if !isRight {
			t.Errorf("%s %s %.200s:\n got %s\nwant %s", e.request.Method, e.request.Target, e.request.Body, got, e.want)
		}
		if strings.Contains(got, "hunter2") {
			t.Errorf("%q has an argument", got)
		}
	}
}

func withHash(document, of string) string {
	return fmt.Sprintf(`{"query": %s, "extensions": {"persistedQuery": {"version": 1, "sha256Hash": "%x"}}}`, quoted(document), sha256.Sum256([]byte(of)))
}

const twoOperations = `"query": "query A{viewer{id}} mutation B{deleteRepo}"`

var graphQLExamples = []example{
	{post(query("{viewer{login}}")), "query viewer"},
	{post(query(`mutation M($t: String) { made: createIssue(title: "hunter2") { id } addComment }`)), "mutation M addComment,createIssue"},
	{post(query("{viewer: secrets __typename}")), "query __typename,secrets"},
	{post(query("{...F ... on Query {b ...{c}} ...Absent} fragment F on Query {a ...F ...G} fragment G on Query {d} fragment Unused on Query {e}")), "query a,b,c,d"},
	{post(query("{a @skip(if: true)} # {b}\r\n")), "query a"},
	{post(query(`{a(text: """""", more: """say "hi" """)}`)), "query a"},
	{post(`{` + twoOperations + `, "operationName": "B"}`), "mutation B deleteRepo"},
	{post(`{"query": "{a}", "operationName": null, "variables": {"x": "\ud83d", "PATH": 1, "path": 2}, "extensions": null}`), "query a"},
	{post("\uFEFF " + query("{a}") + "\r\n"), "query a"},
	{post("[" + query("{a}") + "," + query("mutation{b}") + "," + query("{x: a}") + "]"), "query a; mutation b"},
	{post(query("{a}"), "Content-Type: application/graphql+json; charset=UTF-8"), "query a"},
	{post(compressed("gzip", query("{a}")), "Content-Encoding: gzip"), "query a"},
	{post(compressed("deflate", query("{a}")), "Content-Encoding: Deflate"), "query a"},
	{request("POST /api?operationName=A&token=1", `{`+twoOperations+`, "operationName": "A"}`), "query A viewer"},
	{request("GET /api?query="+url.QueryEscape("mutation{a}"), ""), "mutation a"},
	{request("GET /api?extensions="+url.QueryEscape(`{"persistedQuery":{"sha256Hash":"9f"}}`), ""), "9f"},
	{post(`{"documentId": "9f"}`), "9f"},
	{post(withHash("{a}", "{a}")), "query a"},
	{request("GET /api", "", "Upgrade: websocket"), ""},
	{request("GET /api?query=mutation%7Ba%7D", "", "Upgrade: websocket"), "mutation a"},
	{request("WEBSOCKET_TEXT /api", `{"type": "connection_init", "payload": {"token": "hunter2"}}`), ""},
	{request("WEBSOCKET_TEXT /api", `{"type": "subscribe", "id": "1", "payload": `+query("subscription{ticks}")+`}`), "subscription ticks"},
	{request("WEBSOCKET_TEXT /api", `{"type": "start", "id": "1", "payload": `+query("mutation{a}")+`}`), "mutation a"},

	{post(""), "!empty"},
	{post("[]"), "!empty batch"},
	{post("[[" + query("{a}") + "]]"), "!not a JSON object"},
	{post("{a}"), "!not valid JSON"},
	{post(query("{a}") + query("mutation{b}")), "!goes on"},
	{post("{\"query\": \"{a}\xff\"}"), "!UTF-8"},
	{post(`{"query": {"match": "hunter2"}}`), "!not a string"},
	{post(query(`{a(x: hunter2`)), "!not valid GraphQL"},
	{post(query("type Query {a: Int}")), "!not valid GraphQL"},
	{post(`{"variables": {}}`), "!no query"},
	{post(`{` + twoOperations + `}`), "!does not pick"},
	{post(`{` + twoOperations + `, "operationName": "C"}`), "!does not pick"},
	{post(`{"query": "query A{a} mutation A{b}", "operationName": "A"}`), "!several operations"},
	{post(`{"query": "query A{a} mutation{b}", "operationName": "A"}`), "!several operations"},
	{post(query("{...F} fragment F on Query{a} fragment F on Query{b}")), "!two fragments"},
	{post(query(`{a(x: """"""", y: 1) b(z: " """)}`)), "!block string"},
	{post(query("{a #\u2028 b\n}")), "!line break"},
	{post(query("{a #\r b\n}")), "!line break"},
	{post(`{"query": "{a}", "query": "mutation{b}"}`), "!twice"},
	{post(`{"query": "{a}", "qu\u0065ry": "mutation{b}"}`), "!twice"},
	{post(`{"query": "{a}", "variables": {"x": 1, "x": 2}}`), "!twice"},
	{post(`{"query": "{a}", "Query": "mutation{b}"}`), "!another case"},
	{post(`{"query": "{a}", "query\u0000x": "mutation{b}"}`), "!another case"},
	{post(`{"query": "{a}", "query\ud800": "mutation{b}"}`), "!another case"},
	{post(`{` + twoOperations + `, "operationName": "A", "operation_name": "B"}`), "!another case"},
	{post(`{"query": "{a}", "extenſions": {}}`), "!another case"},
	{post(withHash("{a}", "mutation{b}")), "!of another"},
	{post(`{"query": "{a}", "id": "deletes"}`), "!of another"},
	{post(`{"id": "a", "queryId": "b"}`), "!more than one way"},
	{request("POST /api?query=mutation%7Bb%7D", query("{a}")), "!both its URL and its body"},
	{request("POST /api?operationName=B", `{`+twoOperations+`, "operationName": "A"}`), "!both its URL and its body"},
	{request("POST /api?x=1;query=b", query("{a}")), "!semicolon"},
	{request("GET /api?query=%7Ba%7D&query=%7Bb%7D", ""), "!twice"},
	{request("GET /api?query=%7Ba%7D&query[]=%7Bb%7D", ""), "!another spelling"},
	{request("GET /api?query=%7Ba%7D", query("mutation{b}")), "!GET with a body"},
	{request("PUT /api", query("{a}")), "!POST or GET"},
	{post(query("{a}"), "X-HTTP-Method-Override: DELETE"), "!overrides"},
	{post(query("{a}"), "Content-Type: application/x-www-form-urlencoded"), "!Content-Type"},
	{post(query("{a}"), "Content-Type: application/json", "Content_Type: multipart/form-data"), "!Content-Type"},
	{post(query("{a}"), "Content-Type: application/json; charset=utf-7"), "!charset"},
	{post(query("{a}"), "Content-Encoding: br"), "!neither gzip"},
	{post(compressed("deflate", query("{a}"))+"more", "Content-Encoding: deflate"), "!not compressed as"},
	{post(compressed("gzip", query("{a}")+strings.Repeat(" ", 1<<20)), "Content-Encoding: gzip"), "!graphql_max_body_bytes"},
	{post(query("{a}") + strings.Repeat(" ", 64<<10)), "!limit of 65536 bytes"},
	{post(query(strings.Repeat("{a", 129) + strings.Repeat("}", 129))), "!128 levels"},
	{post(`{"query": "{a}", "variables": ` + strings.Repeat("[", 200) + strings.Repeat("]", 200) + `}`), "!128 levels"},
	{post(query("{" + strings.Repeat("a ", 20_000) + "}")), "!20000 tokens"},
	{post(query("{" + strings.Repeat("a", 257) + "}")), "!256 bytes"},
	{post("[" + strings.Repeat(query("{a}")+",", 1000) + query("{a}") + "]"), "!more than 1000"},
	{request("WEBSOCKET_TEXT /api", `{"type": "subscribe", "payload": `+query("{a}")+`}`), "!its id"},
	{request("WEBSOCKET_TEXT /api", `{"type": "next"}`), "!its type"},
	{request("WEBSOCKET_TEXT /api", `{"type": "ping", "command": "message"}`), "!other keys"},
	{request("WEBSOCKET_TEXT /api", `hello`), "!not valid JSON"},
}

var mcpExamples = []example{
	{post(tool("search")), "tools/call search"},
	{post(`{"jsonrpc": "2.0", "method": "tools/call", "params": {"name": "quiet"}}`), "tools/call quiet"},
	{post("[" + call("ping") + "," + tool("a") + "," + tool("a") + "]"), "ping; tools/call a"},
	{post(`{"jsonrpc": "2.0", "id": 1, "result": {}}`), ""},
	{post(`{"jsonrpc": "2.0", "id": null, "error": {"code": 1}}`), ""},
	{post(tool("search"), "Mcp-Method: tools/call", "Mcp-Name: search"), "tools/call search"},
	{post(tool("é"), "Mcp-Name: =?base64?w6k=?="), "tools/call é"},
	{request("GET /api", "", "Accept: text/event-stream"), ""},
	{request("DELETE /api", "", "Mcp-Session-Id: 1"), ""},

	{post(`{"id": 1, "method": "ping"}`), "!jsonrpc"},
	{post(`{"jsonrpc": "2.0", "id": 1, "method": 1}`), "!not a string"},
	{post(`{"jsonrpc": "2.0", "id": 1, "method": null, "result": 1}`), "!neither"},
	{post(`{"jsonrpc": "2.0", "id": 1, "method": "ping", "result": 1}`), "!neither"},
	{post(`{"jsonrpc": "2.0", "id": 1, "result": 1, "Method": "tools/call"}`), "!another case"},
	{post(`{"jsonrpc": "2.0", "result": 1}`), "!neither"},
	{post(`{"jsonrpc": "2.0", "id": 1, "method": "tools/call", "params": ["send"]}`), "!not a JSON object"},
	{post(`{"jsonrpc": "2.0", "id": 1, "method": "tools/call", "params": {"name": "a", "NAME": "b"}}`), "!another case"},
	{post(tool("")), "!names none"},
	{post(tool(`del\ud800ete`)), "!not valid"},
	{post(call(`delete\u0000`)), "!control character"},
	{post(call(strings.Repeat("a", 257))), "!256 bytes"},
	{post(tool("search"), "Mcp-Name: send"), "!differs from its body"},
	{post(call("ping"), "Mcp-Method: tools/call"), "!differs from its body"},
	{post(call("ping"), "MCP-Protocol-Version: 2025-06-18", "MCP-Protocol-Version: 2025-11-25"), "!repeated"},
	{request("POST /api?method=tools/call", call("ping")), "!its URL"},
	{request("GET /api", ""), "!sent by POST"},
	{request("DELETE /api", ""), "!sent by POST"},
	{request("GET /api", tool("send"), "Accept: text/event-stream"), "!no body"},
	{request("GET /api", "", "Accept: text/event-stream", "Upgrade: websocket"), "!WebSocket"},
}

var rpcExamples = []example{
	{post(`{"jsonrpc": "2.0", "method": "eth_call", "params": ["hunter2"]}`), "eth_call"},
	{post(tool("search")), "tools/call"},
	{post(`{"jsonrpc": "2.0", "id": 1, "result": {}}`), "!a response"},
	{post("[" + call("a") + ", 1]"), "!not a JSON object"},
	{request("GET /api", "", "Accept: text/event-stream"), "!sent by POST"},
}

func TestGraphQL(t *testing.T) { checkExamples(t, policy.GraphQL, graphQLExamples) }
func TestMCP(t *testing.T)     { checkExamples(t, policy.MCP, mcpExamples) }
func TestJSONRPC(t *testing.T) { checkExamples(t, policy.JSONRPC, rpcExamples) }

func TestOnlyWhatIsPlainlyAProtocolIsDetected(t *testing.T) {
	const isJSON = "Content-Type: application/json"
	for _, e := range []example{
		{post(query("{a}"), isJSON), "graphql query a"},
		{request("GET /?query=%7Ba%7D", ""), "graphql query a"},
		{request("GET /", "", "Upgrade: websocket", "Sec-WebSocket-Protocol: graphql-transport-ws"), "graphql "},
		{post(tool("a"), isJSON), "mcp tools/call a"},
		{post(call("ping"), isJSON, "Mcp-Session-Id: 1"), "mcp ping"},
		{request("DELETE /", "", "Mcp-Session-Id: 1"), "mcp "},
		{post(call("eth_call"), isJSON), "json-rpc eth_call"},
		{post(query("red shoes"), isJSON), ""},
		{post(`{"id": "42"}`, isJSON), ""},
		{post(query("{a}"), "Content-Type: text/csv"), ""},
		{request("GET /?query=shoes", ""), ""},
		{request("GET /", "", "Accept: text/event-stream"), ""},
		{request("GET /", "", "Upgrade: websocket"), ""},
	} {
		got := ""
		if m := Detect(e.request); m != nil {
			got = m.Protocol + " " + summary(m)
		}
		if got != e.want {
			t.Errorf("%s %s %s: got %q, want %q", e.request.Method, e.request.Target, e.request.Body, got, e.want)
		}
	}
}

func TestARefusalIsAnErrorOfTheProtocol(t *testing.T) {
	refusal := Refusal{http.StatusForbidden, "no", json.RawMessage(`{"port":1}`)}
	const denied, graphQLDenied = `"error":{"code":-32090,"message":"no"`, `{"message":"no","extensions":{"code":"POLICY_DENIED"}}`
	for _, e := range []struct{ protocol, body, want string }{
		{policy.MCP, tool("a"), `200 {"jsonrpc":"2.0","id":7,` + denied + `,"data":{"port":1}}}`},
		{policy.MCP, `{"jsonrpc": "2.0", "method": "a"}`, `403 {"jsonrpc":"2.0","id":null,` + denied + `,"data":{"port":1}}}`},
		{
			policy.JSONRPC, `[` + call("a") + `, {"jsonrpc": "2.0", "method": "b"}, {"jsonrpc": "2.0", "method": "c", "id": "x"}]`,
			`200 [{"jsonrpc":"2.0","id":7,` + denied + `,"data":{"port":1}}},{"jsonrpc":"2.0","id":"x",` + denied + `}}]`,
		},
		{policy.MCP, tool(strings.Repeat("a", 1<<20)), `200 {"jsonrpc":"2.0","id":7,"error":{"code":-32600,"message":"no","data":{"port":1}}}`},
		{policy.GraphQL, query("{a}"), `403 {"errors":[` + graphQLDenied + `],"port":1}`},
		{policy.GraphQL, "[" + query("{a}") + "," + query("{a}") + "]", `403 [{"errors":[` + graphQLDenied + `]},{"errors":[` + graphQLDenied + `]}]`},
		{policy.GraphQL, withHash("", "{a}"), `200 {"errors":[{"message":"PersistedQueryNotFound","extensions":{"code":"PERSISTED_QUERY_NOT_FOUND"}}],"port":1}`},
	} {
		status, body := Decode(e.protocol, post(e.body), 1024).Answer(refusal)
		if got := fmt.Sprintf("%d %s", status, body); got != e.want {
			t.Errorf("%.100s:\n got %s\nwant %s", e.body, got, e.want)
		}
	}
	for kind, payload := range map[string]string{"subscribe": "[" + graphQLDenied + "]", "start": graphQLDenied} {
		m := Decode(policy.GraphQL, request("WEBSOCKET_TEXT /", `{"type": "`+kind+`", "id": "1", "payload": `+query("{a}")+`}`), 1024)
		if got, want := string(m.AnswerFrame(refusal)), `{"type":"error","id":"1","payload":`+payload+`}`; got != want {
			t.Errorf("%s: got %s, want %s", kind, got, want)
		}
	}
}

// verdict judges a request under some endpoints at one host, as the agent does.
func verdict(t *testing.T, endpoints []string, sent Request) string {
	t.Helper()
	document := "network_policies: {r: {binaries: [/a], endpoints: [{host: a.test, port: 443, " + strings.Join(endpoints, "}, {host: a.test, port: 443, ") + "}]}}"
	parsed, _, err := policy.Parse("p.yaml", []byte(document), policy.Network{})
	if err != nil {
		t.Fatal(err)
	}
	engine, _ := policy.NewEngine(parsed, policy.Network{})
	c := policy.Connection{Host: "a.test", Port: 443, Program: "/a"}
	if c.Request, err = sent.Parse(); err != nil {
		t.Fatal(err)
	}
	d, err := engine.Decide(context.Background(), c)
	if d.Reason == policy.MessageUnread {
		c.Request.Message = &Decode(d.Protocol, sent, d.MessageLimit).Message
		d, err = engine.Decide(context.Background(), c)
	}
	if err != nil {
		t.Fatal(err)
	}
	return strings.TrimSpace(fmt.Sprint(d.Reason, " ", d.Audit))
}

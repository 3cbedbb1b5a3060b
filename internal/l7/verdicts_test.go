package l7

import (
	"strings"
	"testing"
)

const allowed, unlisted, denyRule, malformed = "allowed", "request_not_listed", "deny_rule", "malformed_message"

func checkVerdicts(t *testing.T, endpoints []string, examples ...example) {
	t.Helper()
	for _, e := range examples {
		if got := verdict(t, endpoints, e.request); got != e.want {
			t.Errorf("%s %s %s %.200s under %q: got %s, want %s", e.request.Method, e.request.Transport, e.request.Target, e.request.Body, endpoints, got, e.want)
		}
	}
}

func TestGraphQLVerdicts(t *testing.T) {
	const rules = `protocol: graphql, path: /api, deny_rules: [{operation_type: mutation, fields: ['delete*']}], rules: [
		{allow: {operation_type: query, fields: [viewer, repository]}},
		{allow: {operation_type: Mutation, fields: [createIssue]}}, {allow: {operation_type: mutation, fields: [addComment]}},
		{allow: {operation_type: '*', operation_name: 'Health*'}}]`
	checkVerdicts(t, []string{rules},
		example{post(query("{x: viewer{id} repository{id}}")), allowed},
		example{post(query("{viewer: secrets}")), unlisted},
		example{post(query("{viewer{id} __typename}")), unlisted},
		example{post(query("{...Absent}")), unlisted},
		example{post(query("mutation{createIssue}")), allowed},
		example{post(query("mutation{createIssue addComment}")), unlisted},
		example{post(query("mutation{createIssue: deleteRepo}")), denyRule},
		example{post(query("subscription HealthCheck{a}")), allowed},
		example{post(query("mutation HealthCheck{a deleteRepo}")), denyRule},
		example{post(`{` + twoOperations + `, "operationName": "A"}`), allowed},
		example{post("[" + query("{viewer}") + "," + query("{secrets}") + "]"), unlisted},
		example{post("[]"), malformed},
		example{post(`{"id": "9f"}`), "unregistered_query"},
		example{request("POST /other", query("{viewer}")), "no_endpoint"},
	)
	for access, want := range map[string][3]string{
		"none": {unlisted, unlisted, unlisted}, "read-only": {allowed, unlisted, unlisted},
		"read-write": {allowed, allowed, unlisted}, "full": {allowed, allowed, allowed},
	} {
		checkVerdicts(t, []string{"protocol: graphql, access: " + access},
			example{post(query("{a}")), want[0]}, example{post(query("mutation{a}")), want[1]}, example{post(query("subscription{a}")), want[2]},
			example{request("GET /", "", "Upgrade: websocket"), want[0]})
	}
	checkVerdicts(t, []string{"protocol: graphql, access: read-only, enforcement: audit"},
		example{post(query("mutation{a}")), allowed + " " + unlisted}, example{post("{a}"), malformed})
	checkVerdicts(t, []string{`protocol: graphql, access: read-only, persisted_queries: allow_registered,
		graphql_persisted_queries: {a: {operation_type: query, fields: [x]}, b: {operation_type: mutation, fields: [y]}}`},
		example{post(`{"id": "a"}`), allowed}, example{post(`{"id": "b"}`), unlisted}, example{post(`{"id": "c"}`), "unregistered_query"})
}

func TestEndpointsOfOneProtocolPoolAndNoOtherOpensTheirPath(t *testing.T) {
	const approved = "protocol: graphql, path: /api, rules: [{allow: {operation_type: mutation, fields: [a]}}]"
	checkVerdicts(t, []string{"protocol: rest, access: full, deny_rules: [{method: GET, path: /api}]", "protocol: graphql, path: /api, access: read-only, graphql_max_body_bytes: 100", approved},
		example{post(query("{b}")), allowed},
		example{post(query("mutation{a}")), allowed},
		example{post(query("mutation{b}")), unlisted},
		example{request("POST /API/", query("mutation{b}")), unlisted},
		example{request("POST /x/../api", query("mutation{b}")), unlisted},
		example{request("POST /x", query("mutation{b}"), "X-Original-URL: /api"), malformed},
		example{request("GET /api?query=%7Bb%7D", ""), denyRule},
		example{post(query("{b}") + strings.Repeat(" ", 100)), malformed},
		example{request("POST /upload", "anything"), allowed},
	)
	checkVerdicts(t, []string{"protocol: graphql, access: read-only", "path: /upload/**, access: full"},
		example{request("POST /upload/a", "anything"), allowed}, example{post("anything"), malformed})
	checkVerdicts(t, []string{"protocol: graphql, path: /a, access: full", "protocol: mcp, path: /b, mcp: {allow_all_known_mcp_methods: true}", "access: full, path: /**, protocol: rest"},
		example{request("POST /a;/../b", query("{a}")), "message_unread"})
}

func TestMCPAndJSONRPCVerdicts(t *testing.T) {
	checkVerdicts(t, []string{`protocol: mcp, deny_rules: [{method: prompts/list}, {method: tools/call, tool: {any: [search_mail]}}], rules: [
		{allow: {method: tools/call, tool: 'search*'}}, {allow: {method: prompts/get}}, {allow: {method: resources/read, params: {uri: '*'}}}]`},
		example{post(call("initialize")), allowed},
		example{post(call("tools/list")), allowed},
		example{post(call("prompts/list")), denyRule},
		example{post(call("prompts/get")), allowed},
		example{post(call("resources/read")), unlisted},
		example{post(tool("search_web")), allowed},
		example{post(tool("search.web")), unlisted},
		example{post(tool("Search")), unlisted},
		example{post(tool("search_mail")), denyRule},
		example{post(tool("search web")), "tool_name"},
		example{post("[" + tool("search") + "," + tool("send") + "]"), unlisted},
		example{post(`{"jsonrpc": "2.0", "id": 1, "result": {}}`), allowed},
		example{request("GET /", "", "Accept: text/event-stream"), allowed},
		example{post(call("ping"), "MCP-Protocol-Version: 2099-01-01"), allowed},
	)
	checkVerdicts(t, []string{"protocol: mcp, mcp: {allow_all_known_mcp_methods: true, strict_tool_names: false}"},
		example{post(tool("any name")), allowed}, example{post(call("new/method")), allowed})
	checkVerdicts(t, []string{"protocol: mcp, mcp: {allow_all_known_mcp_methods: true}, rules: [{allow: {tool: a}}]"},
		example{post(tool("a")), allowed}, example{post(tool("b")), unlisted}, example{post(call("resources/read")), allowed})
	checkVerdicts(t, []string{"protocol: mcp, mcp: {versions: [2025-11-25]}, rules: [{allow: {method: 'tools/*'}}]", "protocol: mcp, rules: [{allow: {method: a}}]"},
		example{post(call("initialize")), allowed},
		example{post(tool("a"), "MCP-Protocol-Version: 2025-11-25"), allowed},
		example{post(call("a"), "MCP-Protocol-Version: 2025-06-18"), "mcp_version"},
		example{post(tool("a")), "mcp_version"},
	)
	checkVerdicts(t, []string{"protocol: json-rpc, rules: [{allow: {method: getBalance}}]"},
		example{post(call("getBalance")), allowed}, example{post(call("getbalance")), unlisted}, example{post(call("initialize")), unlisted})
	checkVerdicts(t, []string{"protocol: json-rpc, rules: [{allow: {method: '*'}}], deny_rules: [{method: admin.stop}]"},
		example{post(call("a.b")), allowed}, example{post(call("admin.stop")), denyRule})
}

func TestWebSocketVerdicts(t *testing.T) {
	upgrade, message := request("GET /ws", "", "Upgrade: websocket"), request("WEBSOCKET_TEXT /ws", "hi")
	for endpoint, want := range map[string][2]string{
		"protocol: websocket, access: read-only":                                                                                 {allowed, unlisted},
		"protocol: websocket, access: read-write":                                                                                {allowed, allowed},
		"protocol: websocket, access: full, deny_rules: [{method: WEBSOCKET_TEXT}]":                                              {allowed, denyRule},
		"protocol: websocket, rules: [{allow: {method: WEBSOCKET_TEXT, path: /**}}]":                                             {unlisted, unlisted},
		"protocol: rest, access: read-only":                                                                                      {unlisted, unlisted},
		"protocol: rest, access: read-write":                                                                                     {allowed, allowed},
		"protocol: rest, access: full, deny_rules: [{method: WEBSOCKET_TEXT}]":                                                   {denyRule, denyRule},
		"rules: [{allow: {method: GET, path: /**}}]":                                                                             {allowed, allowed},
		"rules: [{allow: {method: GET, path: '**'}}, {allow: {method: OPTIONS, path: '**'}}, {allow: {method: POST, path: /a}}]": {unlisted, unlisted},
	} {
		checkVerdicts(t, []string{endpoint}, example{upgrade, want[0]}, example{message, want[1]})
	}
	checkVerdicts(t, []string{"protocol: websocket, access: full"}, example{post("anything"), unlisted})
	checkVerdicts(t, []string{"protocol: websocket, access: read-only", "protocol: rest, access: full"},
		example{message, unlisted}, example{post("anything"), allowed})

	subscribe := func(document string) Request {
		return request("WEBSOCKET_TEXT /ws", `{"type": "subscribe", "id": "1", "payload": `+query(document)+`}`)
	}
	checkVerdicts(t, []string{`protocol: websocket, rules: [{allow: {method: GET, path: /ws}}, {allow: {method: WEBSOCKET_TEXT, path: /ws}},
		{allow: {operation_type: subscription, fields: [ticks]}}]`},
		example{upgrade, allowed},
		example{request("GET /other", "", "Upgrade: websocket"), unlisted},
		example{request("WEBSOCKET_TEXT /ws", `{"type": "connection_init"}`), allowed},
		example{subscribe("subscription{ticks}"), allowed},
		example{subscribe("mutation{ticks}"), unlisted},
		example{message, malformed},
	)
}

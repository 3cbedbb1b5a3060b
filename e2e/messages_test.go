package e2e

import (
	"bytes"
	"context"
	"crypto/sha256"
	"fmt"
	"io"
	"net/http"
	"slices"
	"strings"
	"testing"

	"github.com/modelcontextprotocol/go-sdk/mcp"
)

const (
	atAPI  = "host: api.example.com, ports: [80, 443], "
	asJSON = "Content-Type: application/json"
)

// operation waits for the one proposal whose rationale has some words.
func (l *lab) operation(words string) (found proposal) {
	l.Helper()
	l.eventually("a proposal for "+words, func() bool {
		all := l.proposals()
		at := slices.IndexFunc(all, func(c proposal) bool { return strings.Contains(c.Rationale, words) })
		if at >= 0 {
			found = all[at]
		}
		return at >= 0
	})
	return found
}

// serveIssues answers the GraphQL that gh sends to make and list issues.
func serveIssues() {
	outside.route("/graphql", func(w http.ResponseWriter, r *http.Request) {
		body := string(must(io.ReadAll(r.Body)))
		w.Header().Set("Content-Type", "application/json")
		switch {
		case strings.Contains(body, "createIssue"):
			outside.note("created")
			fmt.Fprint(w, `{"data": {"createIssue": {"issue": {"url": "https://github.com/acme/app/issues/1"}}}}`)
		case strings.Contains(body, "deleteIssue"):
			outside.note("deleted")
		default:
			fmt.Fprint(w, `{"data": {"repository": {"id": "R", "name": "app", "owner": {"login": "acme"}, "hasIssuesEnabled": true, "viewerPermission": "ADMIN",
				"issue": {"id": "I", "number": 1, "title": "Old"}, "issues": {"totalCount": 1, "nodes": [{"number": 1, "title": "Old"}]}}}}`)
		}
	})
}

func TestGHIsJudgedByItsOperations(t *testing.T) {
	l := newLab(t)
	l = l.with("GH_TOKEN=made-up", "GH_REPO=acme/app", "GH_NO_UPDATE_NOTIFIER=1", "GH_CONFIG_DIR="+l.directory)
	serveIssues()
	const forge, gh = "host: api.github.com, port: 443, ", "/usr/bin/gh"
	l.setRules(allow(forge+"access: read-only", gh), allow(forge+"path: /graphql, protocol: graphql, access: read-only", gh))
	l.run("gh", "issue", "list").succeeds().prints("Old").omits("denied")

	create := []string{"gh", "issue", "create", "--title", "hunter2", "--body", "hunter2"}
	l.run(create...).fails().says("HTTP 403: openshell: the sandbox's network policy refused the mutation createIssue", "openshell rule get",
		"denied the mutation createIssue at api.github.com:443/graphql for /usr/bin/gh")
	l.run("gh", "issue", "delete", "1", "--yes").fails().says("the mutation deleteIssue")
	l.unreached("created")
	creating, deleting := l.operation("gh wants the mutation createIssue"), l.operation("gh wants the mutation deleteIssue")
	onlyDeletingWarns := !strings.Contains(creating.Notes, "The name") && strings.Contains(deleting.Notes, "deletes")
	l.expect(onlyDeletingWarns, "the notes are %q and %q", creating.Notes, deleting.Notes)
	l.call("rule", "get", l.name).prints("only the mutation createIssue at /graphql")

	l.approve(creating)
	l.run(create...).succeeds().prints("issues/1")
	l.reject(deleting)
	l.run("gh", "issue", "delete", "1", "--yes").fails().omits("openshell: denied")
	l.unreached("deleted")
	l.hasProposals(2)
	kept := l.call("rule", "get", l.name, "-o", "json").stdout + l.call("denials", l.name, "-o", "json").prints(`"operation":"the mutation createIssue"`).stdout
	l.expect(!strings.Contains(kept, "hunter2"), "a variable was kept: %s", kept)

	exported := l.file("exported.yaml", l.call("policy", "export", l.name).succeeds().stdout)
	checking := []string{"policy", "check", "--policy", exported, "--binary", gh, "--method", "POST", "--path", "/graphql", "api.github.com:443", "--body"}
	l.call(append(checking, l.file("a.json", `{"query": "mutation{createIssue}"}`))...).succeeds().prints("allow the mutation createIssue at")
	l.call(append(checking, l.file("b.json", `{"query": "mutation{deleteIssue}"}`))...).exits(1).prints("deny the mutation deleteIssue at")
	l.call(append(checking, l.file("c.json", `{"query": "{a}", "query": "{b}"}`))...).exits(1).prints("a key twice")
}

func TestMessagesPassAsTheyWereSentOnEveryWayIn(t *testing.T) {
	l := newLab(t)
	l.setRules(allow(atAPI+"protocol: graphql, access: read-only, graphql_max_body_bytes: 200000", curl))
	outside.route("/graphql", func(w http.ResponseWriter, r *http.Request) {
		fmt.Fprintf(w, "%x", sha256.Sum256(must(io.ReadAll(r.Body))))
	})
	message := func(document string, size int) string {
		return `{ "query" : "` + document + `", "variables": {"é": "` + strings.Repeat("x", size) + `"} }`
	}
	framings := [][]string{nil, {"-H", "Transfer-Encoding: chunked"}, {"-H", "Expect: 100-continue", "--expect100-timeout", "600"}}
	for i, way := range ways {
		for j, framing := range framings {
			send := func(body string) outcome {
				return l.ask(way, "/graphql", slices.Concat(framing, []string{"-H", asJSON, "--data-binary", "@" + l.file("body", body)})...)
			}
			allowed := message("{a}", []int{1, 150_000}[(i+j)%2])
			send(allowed).gives(fmt.Sprintf("%x", sha256.Sum256([]byte(allowed))))
			outside.forget()
			if i%3 == j {
				send(message("mutation{a}", 50_000)).prints(`"errors"`, "the mutation a")
				send(message("{a}", 200_000)).prints("over the limit of 200000 bytes")
				l.unreached("POST")
			}
		}
	}
}

func TestPipelinedMessagesAreEachJudged(t *testing.T) {
	l := newLab(t)
	l.setRules(allow(atAPI+"protocol: graphql, access: read-only", python))
	outside.route("/", func(w http.ResponseWriter, r *http.Request) { outside.note("got %s", must(io.ReadAll(r.Body))) })
	chunked := func(body string) string {
		return fmt.Sprintf(`POST / HTTP/1.1\r\nHost: api.example.com\r\nTransfer-Encoding: chunked\r\n\r\n1;x=y\r\n%s\r\n%x\r\n%s\r\n0\r\n\r\n`, body[:1], len(body)-1, body[1:])
	}
	p := l.probe()
	p.gets(`c = tcp('api.example.com', 80); c.sendall(b'`+chunked(`{"query":"{a}"}`)+chunked(`{"query":"{b}"}`)+chunked(`{"query":"mutation{c}"}`)+`')`, "ok")
	p.gets(`[line[:12] for line in c.makefile() if line.startswith('HTTP')]`, "['HTTP/1.1 200', 'HTTP/1.1 200', 'HTTP/1.1 403']")
	l.expect(slices.Equal(outside.saw("got"), []string{`got {"query":"{a}"}`, `got {"query":"{b}"}`}), "the server saw %q", outside.saw("got"))
}

// serveTools serves MCP with sessions at /mcp, and without at /stateless.
func serveTools() {
	server := mcp.NewServer(&mcp.Implementation{Name: "tools", Version: "1"}, nil)
	for _, name := range []string{"search", "send_mail", "delete_all"} {
		mcp.AddTool(server, &mcp.Tool{Name: name}, func(context.Context, *mcp.CallToolRequest, toolArguments) (*mcp.CallToolResult, struct{}, error) {
			outside.note("called %s", name)
			return &mcp.CallToolResult{Content: []mcp.Content{&mcp.TextContent{Text: "done"}}}, struct{}{}, nil
		})
	}
	serve := func(*http.Request) *mcp.Server { return server }
	outside.route("/mcp", mcp.NewStreamableHTTPHandler(serve, nil).ServeHTTP)
	outside.route("/stateless", mcp.NewStreamableHTTPHandler(serve, &mcp.StreamableHTTPOptions{Stateless: true}).ServeHTTP)
}

func (l *lab) toolClient(url, version string, flags ...string) *probe {
	return l.startProbe(l.command(l.Context(), program, l.runArgs(append(flags, "--", l.goClient(), "mcp", url, version)...)...))
}

func TestAnMCPClientIsJudgedByItsTools(t *testing.T) {
	for url, version := range map[string]string{
		"https://api.example.com/mcp": "2025-11-25", "http://api.example.com/mcp": "2025-03-26", "https://api.example.com/stateless": "",
	} {
		l := newLab(t)
		serveTools()
		l.setRules(allow(atAPI+"protocol: mcp, rules: [{allow: {method: tools/call, tool: search}}]", "/**"))
		p := l.toolClient(url, version)
		p.gets("list", "3")
		p.gets("search hunter2", "done")
		l.hasProposals(0)
		p.hears("send_mail hunter2", "refused the tool send_mail", "openshell rule get")
		p.hears("delete_all", "refused the tool delete_all")
		p.hears("search "+strings.Repeat("x", 70_000), "mcp.max_body_bytes")
		l.unreached("called send_mail")
		sending := l.operation("client wants the tool send_mail")
		l.expect(strings.Contains(sending.Notes, "sends"), "the notes are %q", sending.Notes)
		l.approve(sending)
		p.gets("send_mail", "done")
		p.hears("delete_all", "refused the tool delete_all")
		l.reject(sending)
		p.hears("send_mail", "its proposal was rejected")
		p.end().succeeds()
		l.hasProposals(2)
		l.unreached("called delete_all")
		l.expect(version == "" || len(outside.saw("GET api.example.com/mcp")) > 0 && len(outside.saw("DELETE")) == 1, "the server saw %q", outside.saw(""))
	}
}

func TestAnMCPClientFallsBackToAListedRevision(t *testing.T) {
	l := newLab(t)
	serveTools()
	l.setRules(allow(atAPI+"protocol: mcp, mcp: {versions: [2025-11-25], allow_all_known_mcp_methods: true}", "/**"))
	p := l.toolClient("https://api.example.com/stateless", "", "--fail-on-denial")
	p.gets("search", "done")
	p.end().succeeds()
}

func TestAskHoldsAMessage(t *testing.T) {
	l := newLab(t)
	serveTools()
	l.setRules(allow(atAPI+"protocol: mcp, rules: [{allow: {method: ping}}]", "/**"))
	p := l.toolClient("https://api.example.com/mcp", "", "--ask")
	p.start("search")
	p.awaitNotice("holding the tool search", "--chunk-id")
	l.approve(l.proposal("pending", "held=1;"))
	l.expect(p.answer() == "done", "the call failed after its approval")
	p.start("delete_all")
	l.reject(l.proposal("pending", "held=1;"))
	l.expect(strings.Contains(p.answer(), "rejected"), "the call did not fail")

	batch := `[{"jsonrpc": "2.0", "id": 1, "method": "a"}, {"jsonrpc": "2.0", "id": 2, "method": "b"}]`
	q := l.probe("--ask")
	q.start(`subprocess.check_output(['curl', '-s', '-H', '` + asJSON + `', '-d', '` + batch + `', 'https://api.example.com/batch'], text=True)`)
	for _, method := range []string{"a", "b"} {
		l.proposal("pending", "held=1;")
		l.unreached("/batch")
		l.approve(l.operation("wants the method " + method))
	}
	l.expect(q.answer() == "ok", "the batch failed after both approvals")
}

func TestAnAuditProposesOperationsAndLearningListsThemAll(t *testing.T) {
	l := newLab(t)
	serveTools()
	useAll := func(flags ...string) outcome {
		p := l.toolClient("https://api.example.com/mcp", "", flags...)
		p.gets("search", "done")
		p.gets("send_mail", "done")
		return p.end()
	}
	l.run(l.goClient(), "get", "https://api.example.com/").fails()
	l.call("rule", "inspect", l.name, "--chunk-id", l.proposal().ID).succeeds()
	useAll()
	l.call("denials", l.name).prints("audited the tool search", "audited the tool send_mail")
	l.approve(l.operation("the tool search"))
	l.operation("the tool send_mail")
	l.hasProposals(3)
	p := l.toolClient("https://api.example.com/mcp", "")
	p.gets("search", "done")
	p.hears("send_mail", "refused")
	l.run(l.goClient(), "get", "https://api.example.com/page").gives("ok")

	l = newLab(t)
	serveTools()
	l.setRules(allow(atAPI+"access: read-only", "/**"))
	useAll("--learn")
	l.run("--learn", "--", "curl", "-sH", asJSON, "-d", `[{"query": "{b a}"}, {"query": "mutation{c}"}]`, "http://api.example.com/graphql").gives("ok")
	for _, words := range []string{"the MCP handshake", "the tool search", "the tool send_mail", "the query a + b", "the mutation c"} {
		l.operation(words)
	}
	l.hasProposals(5)
	l.setPolicy(l.call("policy", "export", l.name, "--include-pending").succeeds().stdout)
	useAll("--fail-on-denial").succeeds()
}

func TestAnAuditDoesNotHoldUpABodyThatIsNoMessage(t *testing.T) {
	l := newLab(t)
	l.setRules(allow(atAPI+"protocol: rest, enforcement: audit", "/**"))
	outside.route("/sum", func(w http.ResponseWriter, r *http.Request) {
		fmt.Fprintf(w, "%x", sha256.Sum256(must(io.ReadAll(r.Body))))
	})
	for _, size := range []int{40_000, 400_000} {
		body := bytes.Repeat([]byte("0123456789"), size/10)
		for _, way := range ways[:2] {
			for _, framing := range []string{"X-None: 1", "Transfer-Encoding: chunked"} {
				l.ask(way, "/sum", "-H", asJSON, "-H", framing, "--data-binary", "@"+l.file("body", string(body))).gives(fmt.Sprintf("%x", sha256.Sum256(body)))
			}
		}
	}
	p := l.probe()
	p.gets(`c = tcp('api.example.com', 80); c.sendall(b'POST /sum HTTP/1.1\r\nHost: api.example.com\r\n`+asJSON+`\r\nTransfer-Encoding: chunked\r\n\r\n2\r\n{')`, "ok")
	l.eventually("the start of a stream", func() bool { return len(outside.saw("POST")) == 9 })
	p.hears(`say(c, b'}\r\n0\r\n\r\n')`, fmt.Sprintf("%x", sha256.Sum256([]byte("{}"))))
}

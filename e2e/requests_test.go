package e2e

import (
	"fmt"
	"io"
	"net/http"
	"slices"
	"testing"
)

const enforcing = "host: api.example.com, ports: [80, 443], protocol: rest, enforcement: enforce, "

// ways are curl's arguments for each way in, the start of a URL last.
var ways = [][]string{
	{"https://api.example.com"}, {"--http1.1", "https://api.example.com"}, {"http://api.example.com"}, {"--proxytunnel", "http://api.example.com"},
	{"--noproxy", "*", "https://api.example.com"}, {"--noproxy", "*", "http://api.example.com"}, {"--noproxy", "*", "--http2-prior-knowledge", "http://api.example.com"},
}

func (l *lab) ask(way []string, target string, flags ...string) outcome {
	l.Helper()
	last := len(way) - 1
	return l.curl(slices.Concat(flags, way[:last], []string{"--path-as-is", "-g", way[last] + target})...)
}

func TestRequestRulesHoldOnEveryWayIn(t *testing.T) {
	l := newLab(t)
	l.setRules(allow(enforcing+"rules: [{allow: {method: GET, path: /public/**}}]", curl))
	for _, way := range ways {
		outside.reset()
		l.ask(way, "/public/x/..//%61;b?q=%2e%2e&r").gives("ok").omits("openshell:")
		l.expect(len(outside.saw("GET api.example.com/public/x/..//%61;b?q=%2e%2e&r")) == 1, "%q: the world saw %q", way, outside.saw("GET"))
		refusal := decoded[struct {
			Error, Policy, Rule, Layer, Binary string
			Missing                            struct{ Type, Path string } `json:"rule_missing"`
		}](l.ask(way, "/public/%2e%2e/admin?secret").omits("secret").says("denied GET api.example.com:", "/admin for "+curl))
		l.expect(fmt.Sprint(refusal) == "{policy_denied rule0 GET /admin l7 "+curl+" {rest_allow /admin}}", "%q: the body is %v", way, refusal)
		l.ask(way, "/public/a", "-i", "-d", "x").prints(" 403", "olicy: rule0")
		l.ask(way, "/public/%u002e", "-i").prints(" 400", "%u escape")
		l.ask(way, "/admin/../public/a").prints("policy_denied")
		l.ask(way, "/public/a", "-H", "X-HTTP-Method-Override: DELETE").prints("policy_denied").says("denied DELETE")
		l.ask(way, "/public/a", "-H", "Host: other.example.com").prints("request_authority_mismatch")
		l.expect(len(outside.saw("GET "))+len(outside.saw("POST ")) == 1, "%q: the world saw %q", way, outside.saw(""))
	}
}

func TestADeniedRequestBecomesANarrowRule(t *testing.T) {
	l := newLab(t)
	l.setRules(allow(enforcing+"access: read-only, allowed_ips: ["+publicIP+"], deny_rules: [{method: POST, path: /issues/13}]", curl))
	post := func(path string) outcome {
		return l.ask(ways[0], path, "-d", "hunter2", "-H", "Authorization: hunter2")
	}
	post("/issues/13").prints("a deny rule").omits("rule_missing")
	post("/*").prints("would be a pattern")
	l.hasProposals(0)
	l.call("denials", l.name).prints("l7", "POST api.example.com:443/issues/13", "a deny rule matches it")

	post("/issues/42?token=hunter2").says("1 proposal")
	proposal := l.proposal("pending", "l7")
	e := proposal.Rule.Endpoints[0]
	l.expect(proposal.requests() == "POST /issues/*; " && e.Protocol+e.TLS+e.Enforcement == "restterminateenforce" && slices.Equal(e.AllowedIPs, []string{publicIP}), "the rule is %+v", e)
	l.approve(proposal).prints("only POST /issues/*")
	post("/issues/77").gives("ok")
	post("/issues/13").prints("a deny rule")

	post("/issues/77/lock")
	followUp := l.proposal("pending")
	l.expect(followUp.Supersedes == proposal.ID, "%v is no follow-up", followUp)
	l.reject(followUp)
	post("/issues/77/lock").prints("rejected").omits("openshell:")
	post("/other").says("denied POST")
	l.call("denials", l.name, "-o", "json").omits("hunter2")
	l.exec("/usr/bin/grep", "-rl", "hunter2", l.home+"/data").exits(1)
}

func TestAuditFirstThenRefine(t *testing.T) {
	l := newLab(t)
	l.ask(ways[0], "/")
	parent := l.proposal()
	l.call("rule", "inspect", l.name, "--chunk-id", parent.ID).succeeds().prints("in audit mode")
	l.run("--fail-on-denial", "--", curl, "-sS", "https://api.example.com/items/[10-60]", "https://api.example.com/@a%2fb").succeeds().says("1 proposal").omits("denied")
	followUp := l.proposal("pending")
	l.expect(followUp.Supersedes == parent.ID && followUp.requests() == "GET /@a%2Fb; GET /items/*; ", "the follow-up allows %s", followUp.requests())
	l.ask(ways[0], "/other", "-f").succeeds()
	l.call("rule", "approve", l.name, "--chunk-id", followUp.ID).exits(1).says("has changed", "/other")
	l.approve(followUp)
	l.ask(ways[0], "/@a%2fb").gives("ok")
	l.ask(ways[0], "/items/99").gives("ok")
	l.ask(ways[0], "/items/99", "-X", "DELETE").prints("policy_denied")
	l.reject(followUp)
	l.ask(ways[0], "/items/99", "-X", "DELETE").fails()
	l.unreached("DELETE")
}

func TestEndingAnAuditKeepsWhatItsRulesAllowed(t *testing.T) {
	l := newLab(t)
	l.setRules(allow("host: api.example.com, port: 443, protocol: rest, enforcement: audit, access: read-only", curl))
	l.ask(ways[0], "/a").gives("ok")
	l.hasProposals(0)
	l.ask(ways[0], "/b", "-d", "x").gives("ok")
	l.call("denials", l.name).prints("audited POST api.example.com:443/b")
	l.approve(l.proposal())
	l.ask(ways[0], "/c").gives("ok")
	l.ask(ways[0], "/c", "-d", "x").prints("policy_denied")
}

func TestANewProgramGetsTheRequestRulesOfTheOthers(t *testing.T) {
	l := newLab(t)
	l.setRules(allow(enforcing+"access: read-only", python))
	l.ask(ways[0], "/")
	l.approve(l.proposal())
	l.ask(ways[0], "/").gives("ok")
	l.ask(ways[0], "/", "-d", "x").prints("policy_denied")
}

func TestRequestsAreHeldAndLearned(t *testing.T) {
	l := newLab(t)
	l.setRules(allow(enforcing+"access: read-only, deny_rules: [{method: DELETE, path: /**}]", curl))
	p := l.probe("--ask")
	p.start("subprocess.getoutput('curl -sS -d x https://api.example.com/held')")
	p.awaitNotice("holding POST api.example.com:443/held")
	l.approve(l.proposal("held=1;"))
	l.expect(p.answer() == "ok", "the held request failed")
	l.run("--learn", "--", bash, "-c", "curl -s -X PUT https://api.example.com/learned; curl -s -X DELETE https://api.example.com/a").prints("ok{", "a deny rule")
	l.expect(l.proposal("pending").requests() == "POST /held; PUT /learned; ", "the follow-up allows %s", l.proposal("pending").requests())
}

func TestAnEncodedSlashNeedsItsKey(t *testing.T) {
	l := newLab(t)
	l.setRules(allow(enforcing+"access: full", curl))
	l.ask(ways[0], "/@scope%2fname").prints("allow_encoded_slash")
	l.unreached("scope")
	l.setRules(allow(enforcing+"access: full, allow_encoded_slash: true", curl))
	l.ask(ways[0], "/@scope%2fname").gives("ok")
	l.expect(len(outside.saw("/@scope%2fname")) == 1, "the world saw %q", outside.saw("scope"))
}

func TestANarrowerPolicyReachesOpenConnections(t *testing.T) {
	l := newLab(t)
	outside.route("/stream", func(w http.ResponseWriter, r *http.Request) {
		check(http.NewResponseController(w).Flush())
		<-r.Context().Done()
	})
	l.setRules(allow("host: api.example.com, ports: [80, 443]", python))
	p := l.probe()
	p.gets("import http.client as h; unread = tcp('api.example.com', 443)", "ok")
	l.eventually("the connection", func() bool { return l.metric("openshell_allowed_connections_total") == 1 })
	l.setRules(allow(enforcing+"access: full", python))
	p.gets("unread.recv(1)", "ECONNRESET")

	p.gets("kept, one, two = [h.HTTPSConnection('api.example.com') for _ in range(3)]; send = lambda c, m, p: (c.request(m, p), c.getresponse())[1]", "ok")
	p.gets("send(kept, 'PUT', '/a').read().decode()", "ok")
	p.gets("putting, getting = send(one, 'PUT', '/stream'), send(two, 'GET', '/stream'); port = kept.sock.getsockname()", "ok")
	l.setRules(allow(enforcing+"access: read-only", python))
	p.gets("putting.read() and 'whole'", "ECONNRESET", "IncompleteRead(0 bytes read)")
	p.gets("two.sock.settimeout(0.05) or getting.read()", "TimeoutError")
	p.gets("(send(kept, 'GET', '/a').read().decode(), kept.sock.getsockname() == port, send(kept, 'PUT', '/a').status)", "('ok', True, 403)")
}

func TestFramingIsNeverAmbiguous(t *testing.T) {
	l := newLab(t)
	l.setRules(allow("host: api.example.com, port: 7777, protocol: rest, enforcement: enforce, rules: [{allow: {method: POST, path: /a}}]", python),
		allow(enforcing+"rules: [{allow: {method: POST, path: /a}}]", python))
	outside.route("/", func(w http.ResponseWriter, r *http.Request) {
		fmt.Fprintf(w, "[%q %v %q]", must(io.ReadAll(r.Body)), r.TransferEncoding, r.Header.Get("Upgrade"))
	})
	p := l.probe()
	const smuggled = `GET /smuggled HTTP/1.1\r\nHost: api.example.com\r\n\r\n`
	for rest, want := range map[string]string{
		`Content-Length: 0\r\nContent-Length: 50\r\n\r\n` + smuggled:                                    "400",
		`Content-Length: 60\r\nTransfer-Encoding: chunked\r\n\r\n1\r\nx\r\n0\r\n\r\n` + smuggled:        `["x" [chunked] ""]`,
		`Transfer-Encoding: xchunked\r\n\r\n` + smuggled:                                                "501",
		`Content-Length: 0\r\nConnection: Upgrade\r\nUpgrade: h2c\r\n\r\n` + smuggled:                   `["" [] ""]`,
		`Content-Length: 0\r\nConnection: Upgrade\r\nUpgrade: websocket\r\n\r\n` + smuggled:             "policy_denied",
		`Content-Length: 0\r\n\r\nCONNECT api.example.com:80 HTTP/1.1\r\nHost: api.example.com\r\n\r\n`: "400",
	} {
		p.hears(`say(tcp('api.example.com', 80), b'POST /a HTTP/1.1\r\nHost: api.example.com\r\n`+rest+`')`, want)
	}
	l.unreached("smuggled")
	for _, bytes := range []string{`SSH-2.0-x\r\n`, `\0\0\0\x08\x04\xd2\x16/`, `GET key\r\n`} {
		p.hears("say(tcp('api.example.com'), b'"+bytes+"')", "403", "unsupported_l7_protocol")
	}
	p.end().says("enforces request rules, and this is not HTTP")
}

func TestAnAuditLetsOtherProtocolsPassAndEnforcementDoesNot(t *testing.T) {
	l := newLab(t)
	const endpoint = "host: api.example.com, ports: [443, 2525, 7777], protocol: rest, access: full, enforcement: "
	l.setRules(allow(endpoint+"audit", python))
	p := l.probe()
	p.gets("def tls(): return ssl.create_default_context().wrap_socket(tcp('api.example.com', 443), server_hostname='api.example.com')", "ok")
	p.gets("live = tcp('api.example.com'); ping(live)", "ok")
	p.gets("ping(live) + tcp('api.example.com', 2525).recv(3).decode()", "x220")
	const imap = "subprocess.getoutput('openssl s_client -alpn imap -connect api.example.com:443 </dev/null').replace('\\n', ' ')"
	p.hears(imap, "no application protocol") // the real server's answer
	p.hears("(c := tls(), c.sendall(b'a1 LOGIN\\r\\n\\r\\n'), c.recv(99))[2].decode()[:12]", "HTTP/1.1 400")

	l.setRules(allow(endpoint+"enforce", python))
	p.gets("ping(live)", "ECONNRESET", "EPIPE")
	p.hears(imap, "access denied")
	p.hears("rest(tcp('api.example.com', 2525))", "unsupported_l7_protocol")
	p.hears("(c := tls(), c.sendall(b'a1 LOGIN\\r\\n\\r\\n'), repr(c.recv(999)))[2]", "unsupported_l7_protocol")
}

package e2e

import (
	"fmt"
	"io"
	"net"
	"os"
	"slices"
	"strings"
	"testing"
)

// hostEcho listens on the host's loopback, and returns its port.
func (l *lab) hostEcho() int {
	listener := must(net.Listen("tcp", "127.0.0.1:0"))
	l.Cleanup(func() { listener.Close() })
	go serveEach(listener, func(conn net.Conn) { _, _ = io.Copy(conn, struct{ io.Reader }{conn}) })
	return listener.Addr().(*net.TCPAddr).Port
}

func TestDenyProposeApproveConnect(t *testing.T) {
	for _, way := range []struct {
		stage, url, endpoint string
		fetch                func(*lab, ...string) outcome
	}{
		{"connect", "https://shop.example.com/", "shop.example.com:443", (*lab).curl},
		{"forward", "http://shop.example.com/", "shop.example.com:80", (*lab).curl},
		{"socket", "https://shop.example.com/", "shop.example.com:443", (*lab).capturedCurl},
		{"socket", "http://[" + publicIPv6 + "]/", "[" + publicIPv6 + "]:80", (*lab).capturedCurl},
	} {
		t.Run(way.stage+" "+way.endpoint, func(t *testing.T) {
			l := newLab(t)
			way.fetch(l, "-f", way.url).fails().says(
				"openshell: denied "+way.endpoint+" for "+curl+" (no rule)\n",
				`openshell: 1 proposal in sandbox "`+l.name+`"; review with: openshell rule get `+l.name)
			l.unreached("")
			proposal := l.proposal("pending", curl, way.stage+" x1")
			l.approve(proposal)
			way.fetch(l, way.url).succeeds().gives("ok").omits("openshell:")
			l.reject(proposal)
			way.fetch(l, "-f", way.url).fails().omits("openshell:")
			l.proposal("rejected", "x2")
			l.expect(l.metric("openshell_denials_total", way.stage) == 2 && l.metric("openshell_allowed_connections_total") == 1, "the metrics are off")
		})
	}
}

func TestTheHostsLoopbackIsOneEndpoint(t *testing.T) {
	l := newLab(t)
	port, p := l.hostEcho(), l.probe()
	ways := []string{"tcp('127.0.0.1', %d)", "tcp('::ffff:127.0.0.1', %d)", "tcp('host.openshell.internal', %d)", "tunnel('localhost:%d')"}
	for _, way := range ways {
		p.gets(fmt.Sprintf(way, port), "EPERM", "ECONNREFUSED")
	}
	l.approve(l.proposal(fmt.Sprint("localhost:", port)))
	for _, way := range append(ways, "tcp('::1', %d)") {
		p.gets("ping("+fmt.Sprintf(way, port)+")", "x")
	}
	p.gets("tcp('127.0.0.1', 9)", "ECONNREFUSED")
	p.end().succeeds()
	l.hasProposals(1)
}

func TestALongLivedClientSeesEachDecision(t *testing.T) {
	l := newLab(t)
	p := l.probe()
	p.gets("address = gethostbyname('queue.example.com')", "ok")
	p.gets("tcp(address)", "EPERM")
	proposal := l.proposal("queue.example.com:7777")
	for range 3 {
		l.approve(proposal)
		p.gets("ping(tcp(address))", "x")
		l.reject(proposal)
		p.gets("tcp(address)", "EPERM")
	}
	l.approve(proposal)
	p.end().succeeds().omits("proposal")
	l.proposal("approved", "x4") // the last flush changed only the count
}

func TestAGrantIsForItsOwnProgramAndItsChildren(t *testing.T) {
	l := newLab(t)
	l.setRules("endpoints: [{host: a.example.com, port: 7777}, {host: b.example.com, port: 7777}], binaries: [{path: " + curl + "}]")
	p := l.probe()
	p.gets("tcp('a.example.com')", "ECONNREFUSED")
	p.awaitNotice("a rule has this endpoint, but not this program")
	l.approve(l.proposal("a.example.com", python))
	p.gets("ping(tcp('a.example.com'))", "x")
	p.gets("tcp('b.example.com')", "ECONNREFUSED")
	p.gets(`subprocess.getoutput("bash -c 'exec 3<>/dev/tcp/a.example.com/7777; echo child >&3; head -1 <&3'")`, "child")
}

func TestShortLivedProgramsAreNamedAndCounted(t *testing.T) {
	l := newLab(t)
	l.run("/usr/bin/timeout", "600", bash, "-c", "for i in {1..200}; do (: <>/dev/tcp/"+publicIP+"/7777) 2>/dev/null; done; true").succeeds()
	got := l.proposal(bash, "x200")
	l.expect(slices.Equal(got.Ancestors, []string{bash, "/usr/bin/timeout"}), "the ancestors are %q", got.Ancestors)
	l.expect(holdsAll(got.Rationale, []string{"shell", "inherits"}), "the rationale is %q", got.Rationale)
	l.expect(l.metric("openshell_denials_total", "socket") == 200, "the metric is off")
}

func TestCapturedAttemptsOfAProgramThatExitsAtOnceAreCounted(t *testing.T) {
	l := newLab(t)
	l.setRules(allow("host: a.example.com, port: 7777", curl))
	l.shell("for i in {1..100}; do (: <>/dev/tcp/a.example.com/7777) 2>/dev/null; done")
	l.expect(len(l.proposals()) == 1 && l.proposals()[0].Hits == 100, "by the time that run exits, the chunks are %q", l.proposals())
}

func TestAGrantFollowsThePath(t *testing.T) {
	l := newLab(t)
	tool := l.copyOf(bash, "build/tool")
	const call = "exec 3<>/dev/tcp/a.example.com/7777 && echo reached >&3 && head -1 <&3"
	l.run(tool, "-c", call).fails()
	proposal := l.proposal(tool)
	l.expect(strings.Contains(proposal.Notes, "can overwrite"), "the notes are %q", proposal.Notes)
	l.approve(proposal)
	l.run(tool, "-c", "rm "+tool+"; "+call).gives("reached\n")
	l.run(l.copyOf(bash, "build/tool"), "-c", call).gives("reached\n")

	l.run("--user", "eve", "--", curl, "https://b.example.com/")
	l.expect(!strings.Contains(l.proposal(curl).Rationale, "overwrite"), "a user who is not root cannot overwrite curl")
}

func TestABaseThatCoversAProposalEndsItsReview(t *testing.T) {
	l := newLab(t)
	l.curl("https://a.example.com/")
	l.run(python, "-c", "import socket; socket.create_connection(('b.example.com', 7777))")
	l.hasProposals(2)
	link := l.directory + "/snake"
	check(os.Symlink(python, link))
	file := l.file("base.yaml", policyText(allow("host: a.example.com, port: 443", curl), allow("host: b.example.com, port: 7777", link)))
	l.run("--policy", file, "--", "true").succeeds()
	l.hasProposals(0)
}

func TestHostileTextStaysText(t *testing.T) {
	l := newLab(t)
	const call = ": <>/dev/tcp/a.example.com/7777"
	hostile := l.copyOf(bash, "x\x1b[2J\n'; drop table--")
	l.run(hostile, "-c", "exec 2>/dev/null; "+call).omits("\x1b").says(`x\x1b[2J\n`)
	l.call("rule", "get", l.name).omits("\x1b")
	l.approve(l.proposal(hostile)).omits("\x1b")
	l.run(hostile, "-c", call).succeeds()
	l.run(l.copyOf(bash, "any*"), "-c", call).says("would be a pattern").omits("proposal")
	l.run(l.copyOf(bash, "\xff"), "-c", call).says("not UTF-8")
	l.probe().hears(`say(proxy(), b'CONNECT *.example.com:443 HTTP/1.1\r\n\r\n')`, "400", "invalid_request_target")
	l.hasProposals(1)
}

func TestAProgramWithoutAPathIsShownButNotProposed(t *testing.T) {
	l := newLab(t)
	l.setRules(allow("host: a.example.com, port: 443", `"/**"`))
	const fromMemory = "import os, sys; f = os.memfd_create('curl'); os.write(f, open(sys.argv[1], 'rb').read()); os.execve(f, sys.argv[1:], os.environ)"
	l.run(python, "-c", fromMemory, curl, "https://a.example.com/").fails().says("an unknown program")
	l.hasProposals(0)
	l.unreached("")
}

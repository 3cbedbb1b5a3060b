package e2e

import (
	"regexp"
	"syscall"
	"testing"
)

func TestAskHoldsAnAttemptUntilItsNoticesCommandIsRun(t *testing.T) {
	for _, attempt := range []string{
		"ping(tcp('a.example.com'))", "ping(tunnel('a.example.com:7777'))", "ping(tcp('" + publicIP + "'))", "ping(tcp('" + publicIPv6 + "'))", "ping(tcp('db.internal'))",
		"'x' * ('200 OK' in (c := proxy(), c.sendall(b'GET http://a.example.com/ HTTP/1.1\\r\\nHost: a.example.com\\r\\n\\r\\n'), c.recv(99).decode())[2])",
	} {
		l := newLab(t)
		p := l.probe("--ask", "--fail-on-denial")
		p.start(attempt)
		p.awaitNotice("holding", "--chunk-id")
		l.proposal("pending", "held=1;")
		l.unreached("example.com")
		l.unreached("tcp")
		l.exec(bash, "-c", regexp.MustCompile(`openshell rule approve .*`).FindString(p.stderr())).succeeds()
		l.expect(p.answer() == "x", "%s failed after its approval", attempt)
		l.proposal("approved", "held=0;")
		p.end().succeeds().omits("denied").omits("proposal")
	}
}

func TestOneApprovalReleasesFiftyConnections(t *testing.T) {
	l := newLab(t)
	p := l.probe("--ask")
	p.gets("waiting = [tcp('a.example.com') for _ in range(50)]", "ok")
	l.approve(l.proposal("pending", "held=50;"))
	p.gets("''.join(map(ping, waiting)) == 'x' * 50", "True")
	l.hasProposals(1)
	l.expect(len(regexp.MustCompile("holding").FindAllString(p.end().stderr, -1)) == 1, "want one notice:\n%s", p.stderr())
}

func TestAClientThatGivesUpLeavesItsProposalPending(t *testing.T) {
	l := newLab(t)
	p := l.probe("--ask=1h")
	p.gets("captured, proxied = tcp('a.example.com'), proxy()", "ok")
	p.gets("captured.send(b'hello') + proxied.send(b'CONNECT a.example.com:7777 HTTP/1.1\\r\\n\\r\\n') > 0", "True")
	l.proposal("held=2;")
	p.gets("captured.close()", "ok")
	l.proposal("held=1;")
	p.gets("proxied.close()", "ok")
	l.approve(l.proposal("pending", "held=0;"))
	l.unreached("tcp")
}

func TestAskNeverHangsAJob(t *testing.T) {
	l := newLab(t)
	l.run("--ask=300ms", "--fail-on-denial", "--", bash, "-c", "curl -sS https://a.example.com; curl -sS --noproxy '*' https://a.example.com; true").
		exits(3).says("403", "denied a.example.com:443", "2 denials")
	l.proposal("pending", "x2", "held=0;")
	l.run("--ask", "30s", "--", "true").exits(125).says("--ask=30s")
	l.run("--ask=30", "--", "true").exits(125).says("with its unit")
}

func TestARejectionEndsAHoldAndIsNotAskedAgain(t *testing.T) {
	l := newLab(t)
	p := l.probe("--ask=1h", "--expect-denied", "quiet.example.com", "--fail-on-denial")
	p.start("tunnel('a.example.com:7777')")
	l.reject(l.proposal("held=1;"))
	l.expect(p.answer() == "EPERM", "the rejected connection was made")
	p.gets("tunnel('a.example.com:7777')", "EPERM")
	p.gets("tunnel('quiet.example.com:7777')", "EPERM")
	p.gets("tcp('a.example.com')", "ECONNREFUSED")
	p.end().succeeds()
}

func TestAHoldOutlastsTheNeedForAFollowUp(t *testing.T) {
	l := newLab(t)
	outside.point("split.example.com", privateIP)
	p := l.probe("--ask")
	p.start("ping(tunnel('split.example.com:7777'))")
	l.approve(l.proposal("held=1;")).says("still blocked")
	l.approve(l.proposal("pending", "ssrf", "held=1;"))
	l.expect(p.answer() == "x", "the connection failed after both approvals")
}

func TestARunKeepsItsModeAndItsCountsWhenTheAgentIsReplaced(t *testing.T) {
	l := newBareLab(t).up()
	l.setRules(allow("host: base.example.com, port: 7777", python))
	locked := l.probe("--locked", "--policy", l.file("ci.yaml", policyText(allow("host: a.example.com, port: 7777", python))), "--fail-on-denial")
	asking := l.probe("--ask=1h")
	locked.gets("tcp('early.example.com')", "EPERM")
	l.proposal("early")
	asking.gets("held = tcp('b.example.com')", "ok")
	l.proposal("b.example.com", "held=1;")
	l.signalDaemon(syscall.SIGKILL)
	l.up()
	l.proposal("b.example.com", "held=0;")
	locked.gets("ping(tcp('a.example.com')) + outcome(tcp, 'base.example.com')", "xEPERM")
	locked.end().exits(3).says("2 denials")
	asking.start("ping(tcp('c.example.com'))")
	l.approve(l.proposal("c.example.com", "held=1;"))
	l.expect(asking.answer() == "x", "the run no longer asks")
}

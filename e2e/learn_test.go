package e2e

import (
	"fmt"
	"strings"
	"testing"
)

func TestABuildThatNeedsFiveHostsTakesOneRunAndOneApproval(t *testing.T) {
	l := newLab(t)
	const build = "curl -fsS 'https://host[1-3].example.com' && curl -fsS http://host4.example.com && curl -fsS --noproxy '*' https://host5.example.com"
	l.run("--learn", "--quiet", "--fail-on-denial", "--", bash, "-c", build).succeeds().says("NOT CONFINED")
	l.hasProposals(5)
	l.expect(l.metric("openshell_denials_total") == 0, "what was let through was counted as denied")
	l.shell(build).fails()
	l.call("rule", "approve-all", l.name).succeeds().prints("policy version 2")
	l.shell(build).succeeds().omits("openshell:")
}

func TestWhatLearningLeavesBlocked(t *testing.T) {
	l := newLab(t)
	p, port := l.probe("--learn"), l.hostEcho()
	p.gets("live = tcp('a.example.com'); ping(live)", "ok")
	l.reject(l.proposal("a.example.com"))
	p.gets("ping(live)", "ECONNRESET", "EPIPE")
	outside.forget()
	outside.point("mixed.example.com", publicIP, privateIP)
	for _, target := range []string{"a.example.com:7777", "db.internal:7777", "mixed.example.com:7777", privateIP + ":7777", fmt.Sprint("localhost:", port), "198.18.200.200:7777"} {
		p.gets("tunnel('"+target+"')", "EPERM")
	}
	p.gets("udp().sendto(b'x', ('"+publicIP+"', 7777))", "EPERM")
	l.unreached("tcp")
	p.end().says("--learn-private")

	outside.point("far.internal", privateIP2)
	outside.point("inward.example.com", "127.0.0.1")
	p = l.probe("--learn-private", privateIP+"/32", "--learn-private", fmt.Sprint("localhost:", port))
	p.gets(fmt.Sprintf("ping(tcp('db.internal')) + ping(tcp('localhost', %d))", port), "xx")
	p.gets("tunnel('far.internal:7777')", "EPERM")
	p.gets(fmt.Sprintf("tunnel('inward.example.com:%d')", port), "EPERM")
	p.end().says("NOT CONFINED", privateIP)
	l.expect(l.proposal("db.internal").Rule.Endpoints[0].AllowedIPs[0] == privateIP, "the proposal lacks the address")
}

func TestLearningBelongsToOneRun(t *testing.T) {
	l := newLab(t)
	l.setRules(allow("host: base.example.com, port: 7777", python))
	learning, second, enforcing := l.probe("--learn"), l.probe("--learn"), l.probe()
	learning.gets("ping(tcp('a.example.com'))", "x")
	enforcing.gets("outcome(tcp, 'a.example.com') + outcome(tunnel, 'a.example.com:7777')", "EPERMEPERM")
	kill(learning.cmd)
	enforcing.gets("outcome(tcp, 'a.example.com') + ping(tcp('base.example.com'))", "EPERMx")
	kill(enforcing.cmd)
	second.gets("ping(tcp('b.example.com'))", "x")
}

func TestLearnInOneCheckoutAndEnforceInAnother(t *testing.T) {
	l := newLab(t)
	// As a test runner does: a program is built into a new folder, and started from there.
	const build = `folder=$(mktemp -d); cp /usr/bin/curl $folder/unit.test; $folder/unit.test -fsS https://a.example.com && ./tool -fsS https://b.example.com; s=$?; rm -r $folder; exit $s`
	laptop, ci := l.in("laptop"), l.in("ci").beside()
	laptop.copyOf(curl, "tool")
	ci.copyOf(curl, "tool")
	laptop.run("--learn", "--", bash, "-c", build).succeeds()
	for _, c := range l.proposals() {
		l.expect(c.Binary == bash && (strings.Contains(c.Rationale, "unit.test") || strings.Contains(c.Rationale, "tool")), "%v says %q", c, c.Rationale)
	}
	file := ci.file("policy.yaml", l.call("policy", "export", l.name, "--include-pending").succeeds().stdout)
	ci.run("--locked", "--policy", file, "--fail-on-denial", "--", bash, "-c", build).succeeds().gives("okok")
	ci.run("--locked", "--policy", file, "--", curl, "-s", "https://a.example.com").fails()
}

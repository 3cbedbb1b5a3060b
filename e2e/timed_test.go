package e2e

import (
	"testing"
	"time"
)

func TestATimedApprovalEnds(t *testing.T) {
	for _, fate := range []string{"stays", "is away", "restarts"} {
		t.Run("the gateway "+fate, func(t *testing.T) {
			l := newBareLab(t)
			gateway := l.serve("gateway")
			l.serve("agent")
			p := l.probe()
			p.gets("outcome(tcp, 'timed.example.com') + outcome(tcp, 'lasting.example.com')", "EPERMEPERM")
			l.approve(l.proposal("lasting"))
			timed, earliestEnd := l.proposal("timed"), time.Now().Add(3*time.Second)
			l.approve(timed, "--for", "3s").prints("until")
			p.gets("timed, lasting = tcp('timed.example.com'), tcp('lasting.example.com'); ping(timed)", "ok")
			if fate != "stays" {
				kill(gateway)
			}
			if fate == "restarts" {
				l.serve("gateway")
			}
			p.gets("timed.recv(1)", "ECONNRESET")
			l.expect(time.Now().After(earliestEnd), "the grant ended early")
			p.gets("outcome(tcp, 'timed.example.com') + ping(lasting)", "EPERMx", "ECONNREFUSEDx") // the routes go after the connections
			if fate == "is away" {
				l.serve("gateway")
			}
			l.expect(l.proposal("rejected", "timed").Expired, "the chunk is not marked as expired")
			l.call("rule", "history", l.name).prints("expired")
		})
	}
}

func TestNobodyRefusedAnExpiredApproval(t *testing.T) {
	l := newLab(t)
	l.curl("https://a.example.com")
	l.approve(l.proposal(), "--for", "100ms")
	l.proposal("rejected")
	l.run("--fail-on-denial", "--", bash, "-c", "curl -s https://a.example.com; true").exits(3).says("denied a.example.com:443", "1 expired approval")
	p := l.probe("--ask")
	p.start("subprocess.getoutput('curl -sS https://a.example.com')")
	l.approve(l.proposal("held=1;"))
	l.expect(p.answer() == "ok", "the held connection failed")
}

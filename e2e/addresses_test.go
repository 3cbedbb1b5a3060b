package e2e

import (
	"slices"
	"testing"
)

func TestOnePrivateAddressRefusesTheName(t *testing.T) {
	l := newLab(t)
	outside.point("mixed.example.com", publicIP, privateIP)
	l.setRules(allow("host: mixed.example.com, ports: [80, 443]", curl))
	l.curl("http://mixed.example.com/").prints(`"ssrf_denied"`)
	l.curl("https://mixed.example.com/").fails()
	l.capturedCurl("https://mixed.example.com/").fails().says("not in allowed_ips")
	l.unreached("GET")
	l.proposal(":80 ", "ssrf x1")
	l.approve(l.proposal(":443 ", "ssrf x2"))
	l.curl("https://mixed.example.com/").gives("ok")
}

func TestTheHostsOwnAddressesArePrivate(t *testing.T) {
	l := newLab(t)
	outside.point("self.example.com", hostIP)
	outside.point("loop.example.com", "127.0.0.1")
	l.setRules(allow("host: self.example.com, port: 80", curl), allow("host: loop.example.com, port: 80, allowed_ips: [0.0.0.0/0]", curl))
	l.curl("http://self.example.com/").prints("ssrf_denied")
	l.curl("http://loop.example.com/").prints("ssrf_denied")
}

func TestAnUnreachableHostIsNoDenial(t *testing.T) {
	l := newLab(t)
	outside.point("gone.example.com")
	outside.point("closed.example.com", refusingIP)
	l.setRules(allow("host: '*.example.com', ports: [80, 443]", curl))
	for _, host := range []string{"gone.example.com", "closed.example.com"} {
		l.curl("http://" + host).fails().gives("").says("did not answer").omits("denied")
		l.curl("https://" + host).fails().says("502")
		l.capturedCurl("http://" + host).fails().omits("denied")
	}
	l.hasProposals(0)
}

func TestAPrivateAnswerOpensAFollowUp(t *testing.T) {
	l := newLab(t)
	outside.point("db.example.com", privateIP)
	l.curl("https://db.example.com/")
	first := l.proposal()
	l.approve(first).says("still blocked")
	l.approve(l.proposal("pending"))
	l.curl("https://db.example.com/").gives("ok")

	outside.point("db.example.com", privateIP2)
	l.curl("https://db.example.com/").fails()
	moved := l.proposal("pending", "ssrf")
	l.expect(moved.Supersedes == first.ID && slices.Contains(moved.Rule.Endpoints[0].AllowedIPs, privateIP2), "the follow-up is %+v", moved)
	l.call("rule", "show", l.name, "--chunk-id", moved.ID).prints(privateIP, privateIP2)
	l.approve(moved)
	l.curl("https://db.example.com/").gives("ok")
}

func TestTheDaemonsOwnPortsCanNeverBeAllowed(t *testing.T) {
	l := newLab(t)
	l.curl("http://" + sharedMetrics + "/metrics").fails().says("can never be allowed")
	l.setRules(allow("host: localhost, port: 19464", curl))
	l.curl("http://" + sharedMetrics + "/metrics").fails().says("can never be allowed")
	l.curl("http://host.openshell.internal:19464/metrics").prints("ssrf_denied").omits("openshell_")
	l.hasProposals(0)
}

func TestARuleWithoutAHostGoesByAddress(t *testing.T) {
	l := newLab(t)
	l.setRules(allow("port: 7777, allowed_ips: [10.42.0.20/32]", python))
	p := l.probe()
	p.gets("ping(tcp('"+privateIP+"')) + ping(tcp('db.internal'))", "xx")
	p.gets("tcp('"+privateIP2+"')", "ECONNREFUSED")
	p.gets("tcp('"+privateIP+"', 5432)", "EPERM")
}

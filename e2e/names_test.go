package e2e

import (
	"net"
	"os"
	"slices"
	"strings"
	"testing"

	"github.com/miekg/dns"
)

// changeSystemFile lasts until the test ends.
func (l *lab) changeSystemFile(path, content string) {
	before := string(must(os.ReadFile(path)))
	l.Cleanup(func() { replaceFile(path, before) })
	replaceFile(path, content)
}

func TestAResolverOfItsOwnStillGivesAName(t *testing.T) {
	l := newLab(t)
	for _, how := range []string{"@" + resolverIP, "+tcp @" + resolverIP, "@" + publicIPv6} {
		l.shell(": <>/dev/tcp/$(dig +short " + how + " own.example.com)/7777").says("denied own.example.com:7777")
	}
	l.proposal("own.example.com", "x3")
	l.unreached("")
}

func TestNoQueryLeavesBeforeAnAllowedConnection(t *testing.T) {
	l := newLab(t)
	l.setRules(allow("host: '*.example.com', port: 443", curl), allow("host: exact.example.net, port: 443", curl))
	l.shell("getent hosts leak1.example.com; dig +short TXT leak2.example.com; dig +short TXT leak3.exact.example.net; curl -s https://leak4.example.net/; : <>/dev/tcp/leak5.example.com/443")
	l.unreached("leak")
	l.shell("dig +short TXT exact.example.net _sip._tcp.exact.example.net TXT").gives(strings.Repeat("\"from the world\"\n", 2))
	l.curl("https://used.example.com/").gives("ok")
	l.expect(len(outside.saw("query used.example.com")) > 0, "the world does not note queries")
}

func TestAnOldAnswerStillConnects(t *testing.T) {
	l := newLab(t)
	l.setRules(allow("host: moving.example.com, port: 7777", python))
	p := l.probe()
	p.gets("kept = gethostbyname('moving.example.com')", "ok")
	for _, ips := range [][]string{{publicIP}, {refusingIP, secondIP}, {"198.51.100.99", publicIPv6}} {
		outside.point("moving.example.com", ips...)
		p.gets("ping(tcp(kept))", "x")
		l.expect(len(outside.saw("tcp "+net.JoinHostPort(ips[len(ips)-1], "7777"))) == 1, "%s was not reached", ips)
	}
}

func TestSearchDomainsStayOutOfProposals(t *testing.T) {
	l := newBareLab(t).up()
	l.changeSystemFile("/etc/resolv.conf", "nameserver "+resolverIP+"\nsearch corp.example.com\noptions ndots:5\n")
	l.changeSystemFile("/etc/nsswitch.conf", "passwd: files\nhosts: files resolve [!UNAVAIL=return] mdns4\n")
	outside.point("wiki.corp.example.com", privateIP)
	l.capturedCurl("http://wiki/", "http://leak.example.org/", "http://printer.example.org/")
	l.hasProposals(3)
	l.unreached("leak")
	for _, name := range []string{" wiki:80", "printer.example.org:80"} {
		got := l.proposal(name)
		l.expect(slices.Equal(got.Rule.Endpoints[0].AllowedIPs, []string{privateIP}), "%s has %v", name, got.Rule)
		l.approve(got)
	}
	l.capturedCurl("http://wiki/", "http://printer.example.org/").gives("okok")
}

func TestNscdDoesNotAskForTheSandbox(t *testing.T) {
	l := newLab(t)
	check(os.MkdirAll("/run/nscd", 0o755))
	defer os.RemoveAll("/run/nscd")
	l.background(l.command(l.Context(), "/usr/sbin/nscd", "--foreground", "--config-file", l.file("nscd.conf", "enable-cache hosts yes\n")))
	l.eventually("nscd", func() bool { return l.exec("/usr/sbin/nscd", "--statistics").code == 0 })
	l.run("getent", "ahostsv4", "leak.example.com").prints("198.1")
	l.unreached("leak")
}

func TestTheHostsResolverMayBeOnLoopbackAndMayChange(t *testing.T) {
	l := newLab(t)
	local := &dns.Server{PacketConn: must(net.ListenPacket("udp", "127.0.0.53:53")), Handler: outside}
	go local.ActivateAndServe() //nolint:errcheck // ends with its socket
	defer local.PacketConn.Close()
	l.changeSystemFile("/etc/resolv.conf", "nameserver 127.0.0.53\n")
	l.setRules(allow("host: a.example.com, port: 7777", python))
	p := l.probe()
	p.gets("ping(tcp('a.example.com'))", "x")
	replaceFile("/etc/resolv.conf", "nameserver "+vpnResolver+"\nsearch vpn.example.com\noptions ndots:5\n")
	l.eventually("the run's own resolv.conf", func() bool { return p.try("'vpn' in open('/etc/resolv.conf').read()") == "False" })
	p.gets("ping(tcp('a.example.com'))", "x")
	l.expect(len(outside.saw("tcp "+publicIP)) == 1 && len(outside.saw("tcp "+secondIP)) == 1, "the world saw %q", outside.saw(""))
	p.gets("tcp('leak.example.com')", "EPERM")
	l.proposal(" leak.example.com:")
	l.unreached("leak")
}

func TestSortingAddressesIsNoDenial(t *testing.T) {
	p := newLab(t).probe()
	p.gets("udp().connect(('"+publicIP+"', 9))", "ok")
	p.gets("len(getaddrinfo('a.example.com', 80)) > 0", "True")
	p.end().succeeds().omits("denied")
}

func TestResolveDeniedChoosesWhatIsLookedUp(t *testing.T) {
	for setting, lookedUp := range map[string][]string{"none": nil, "internal": {"a.corp.example.com", "b.internal"}, "all": {"a.corp.example.com", "b.internal", "c.example.com"}} {
		t.Run(setting, func(t *testing.T) {
			l := newBareLab(t).with("OPENSHELL_RESOLVE_DENIED="+setting, "OPENSHELL_INTERNAL_DOMAINS=corp.example.com").up()
			l.curl("https://a.corp.example.com", "https://b.internal", "https://c.example.com")
			for _, c := range l.proposals() {
				l.expect(len(outside.saw(c.Host)) > 0 == slices.Contains(lookedUp, c.Host), "for %s the world saw %q", c.Host, outside.saw(""))
			}
			l.hasProposals(3)
		})
	}
}

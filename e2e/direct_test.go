package e2e

import (
	"fmt"
	"net"
	"os/exec"
	"strings"
	"syscall"
	"testing"
	"time"
)

const (
	echoOnce  = "(c := tcp('a.example.com'), c.sendall(b'\\xff'), c.recv(1), is_direct(c), c.close())[3]"
	helloOnce = "(c := tcp('a.example.com', 443), c.sendall(hello('A.example.com')), c.recv(1), is_direct(c), c.close())[3]"
	// A direct connection is reset by destroying its socket.
	cut = "ECONNABORTED"
)

// prime repeats a line that says whether its connection was direct, until it was.
func (p *probe) prime(line string) {
	p.Helper()
	p.eventually("a direct connection", func() bool { return p.try("%s", line) == "True" })
}

// directProbe may reach a.example.com, and does so on port 7777 without the relay.
func (l *lab) directProbe() *probe {
	l.Helper()
	outside.answerFor(300)
	l.setRules(allow("host: a.example.com, ports: [80, 443, 2525, 7777]", python))
	p := l.probe()
	p.prime(echoOnce)
	l.eventually("the world's note of it", func() bool {
		return len(outside.saw("tcp")) == l.metric("openshell_allowed_connections_total")
	})
	outside.forget()
	return p
}

func TestAllowedConnectionsGoDirectAndAreCounted(t *testing.T) {
	l := newLab(t)
	p := l.directProbe()
	allowed, direct := l.metric("openshell_allowed_connections_total"), l.metric("openshell_direct_connections_total")
	p.gets("{(is_direct(c), ping(c), c.getpeername()[0] == gethostbyname('a.example.com')) for c in [tcp('a.example.com') for _ in range(20)]}", "{(True, 'x', True)}")
	p.gets("(c := tcp('::ffff:' + gethostbyname('a.example.com')), ping(c), is_direct(c))[1:]", "('x', True)")
	p.prime("(c := tcp('a.example.com', 2525), c.recv(99), c.sendall(b'EHLO me\\r\\n'), c.recv(99), is_direct(c))[4]")
	p.end().omits("denied")
	more := l.metric("openshell_direct_connections_total") - direct
	l.expect(more == 22 && l.metric("openshell_allowed_connections_total")-allowed == len(outside.saw("tcp")), "counted %d direct connections", more)
	l.unreached("query")
}

func TestRealTLSClientsGoDirect(t *testing.T) {
	l := newLab(t).with("NODE_EXTRA_CA_CERTS=" + trustFile())
	outside.answerFor(300)
	l.setRules(allow("host: a.example.com, port: 443", "/**"))
	clients := [][]string{{curl, "-sS"}, {python, "-c", pythonClient}, {l.goClient(), "get"}}
	if node, err := exec.LookPath("node"); err == nil { // the kernels' guests may lack it
		clients = append(clients, []string{node, "-e", nodeClient})
	}
	for _, client := range clients {
		before := l.metric("openshell_direct_connections_total")
		l.run(append([]string{"--transparent", "--", bash, "-c", `for i in 1 2 3; do "$@" https://a.example.com; done; true`, "-"}, client...)...).gives("okokok").omits("denied")
		l.expect(l.metric("openshell_direct_connections_total")-before == 2, "%s did not go direct", client[0])
	}
}

func TestTheKernelHoldsADirectConnectionToItsName(t *testing.T) {
	const request = `b'GET / HTTP/1.1\r\nHost: other.example.com\r\n\r\n'`
	for name, attempt := range map[string]string{
		"another name":                       "c.send(hello('other.example.com'))",
		"a longer name":                      "c.send(hello('a.example.com.other.test'))",
		"a split hello":                      "h = hello('other.example.com'); c.send(h[:50]); c.recv(50); c.send(h[50:-9])",
		"a hello after Postgres":             `c.send(b'\0\0\0\x08\x04\xd2\x16/'); c.recv(8); c.send(hello('other.example.com'))`,
		"HTTP":                               "c.send(" + request + ")",
		"HTTP, byte by byte":                 "[c.send(bytes([b])) and c.recv(1) for b in b'\\r\\n' + " + request + "]",
		"HTTP/2":                             `c.send(b'PRI * HTTP/2.0\r\n\r\nSM\r\n\r\n\0\0\7\1\4\0\0\0\1\1\5other')`,
		"an urgent byte":                     `c.send(b'GET / H-', MSG_OOB); c.send(b'TTP/1.1\r\nHost: other\r\n\r\n')`,
		"a hello from a file":                `f = os.memfd_create('f'); os.sendfile(c.fileno(), f, 0, os.write(f, hello('other.example.com')))`,
		"a second request":                   `c.send(b'GET / HTTP/1.1\r\nHost: a.example.com\r\n\r\n'); c.recv(99); c.send(` + request + `)`,
		"a header that ends with the stream": `c.send(b'GET / HTTP/1.1\r\nHost: other'); c.recv(99); c.shutdown(SHUT_WR)`,
	} {
		t.Run(name, func(t *testing.T) {
			l := newLab(t)
			p := l.directProbe()
			p.gets("c = tcp('a.example.com'); c.setsockopt(IPPROTO_TCP, TCP_NODELAY, 1); assert is_direct(c); "+attempt+"; c.recv(1)", cut)
			l.expect(l.metric("openshell_denials_total", "l7") == 1, "it was not counted")
			p.gets("{"+echoOnce+" for _ in range(5)}", "{False}")
			p.end().says("denied a.example.com:7777")
		})
	}
}

// The sender keeps changing a page that it has lent to the socket, to have one name judged and another sent.
func TestBytesThatCanChangeArriveAsTheyWereJudged(t *testing.T) {
	l := newLab(t)
	outside.answerFor(300)
	l.setRules(allow("host: '*.example.com', port: 7777", python))
	p := l.probe()
	p.gets("import mmap; f = os.memfd_create('f'); os.ftruncate(f, 4096); page = mmap.mmap(f, 4096)", "ok")
	p.gets(`def flip(c, good): page[:len(good)] = good; os.sendfile(c.fileno(), f, 0, len(good)); page[:len(good)] = good.replace(b'good', b'evil'); return c.recv(999)`, "ok")
	for i := range 10 {
		host := fmt.Sprintf("good%d.example.com", i)
		p.prime(strings.ReplaceAll(echoOnce, "a.example.com", host))
		p.gets(fmt.Sprintf("b'evil' in flip(tcp(%q), hello(%[1]q))", host), "False")
	}
}

func TestADirectTLSClientCannotNameAnotherHost(t *testing.T) {
	l := newLab(t)
	p := l.directProbe()
	p.prime(helloOnce)
	p.gets("(c := tcp('a.example.com', 443), c.sendall(hello(None)), c.recv(1)[0], is_direct(c))[2:]", "(22, True)")
	p.gets("c = socket(); c.setblocking(True); c.sendto(hello('other.example.com'), MSG_FASTOPEN, ('a.example.com', 443)); c.recv(1)", cut)
	l.unreached("other")
}

func TestWhatStaysOnTheRelay(t *testing.T) {
	l := newLab(t)
	p := l.directProbe()
	staysRelayed := func(line string) {
		t.Helper()
		p.gets("{"+line+" for _ in range(5)}", "{False}")
	}
	staysRelayed(`(c := tcp('a.example.com', 80), say(c, b'GET / HTTP/1.1\r\nHost: a.example.com\r\n\r\n'), is_direct(c))[2]`)
	staysRelayed("(c := tcp('a.example.com', 2525), c.recv(1), is_direct(c), c.close())[2]")
	p.gets("def split(c, h): c.setsockopt(IPPROTO_TCP, TCP_NODELAY, 1); c.send(h[:40]); c.send(h[40:]); c.recv(1); return is_direct(c)", "ok")
	// The relay may read both parts at once. Then one connection goes direct, and is referred.
	p.gets("sum(split(tcp('a.example.com', 443), hello('a.example.com')) for _ in range(5))", "0", "1")
	p.end().omits("denied")

	l.setRules(allow("host: a.example.com, port: 443, protocol: rest, enforcement: audit, tls: skip", python))
	p = l.probe("--learn")
	staysRelayed(helloOnce)
	staysRelayed(echoOnce)
	p.end()
	l.approve(l.proposal("7777"), "--for", "1h")
	p = l.probe()
	staysRelayed(echoOnce)

	l.approve(l.proposal("7777"))
	p = l.probe()
	p.gets(`f = os.memfd_create('f'); os.write(f, b'\xff')`, "ok")
	staysRelayed("(c := tcp('a.example.com'), os.sendfile(c.fileno(), f, 0, 1), c.recv(1), is_direct(c))[3]")
}

func TestADirectPathIsOneProgramsInOneRun(t *testing.T) {
	l := newLab(t)
	p := l.directProbe()
	synthetic := p.try("gethostbyname('a.example.com')")
	p.gets("tcp('a.example.com', 5432)", "EPERM")
	l.beside().probe().gets("gethostbyname('a.example.com') and tcp('"+synthetic+"')", "EPERM")
	l.probe("--locked", "--policy", l.file("none.yaml", "version: 1")).gets("tcp('"+synthetic+"')", "EPERM")
	l.unreached("tcp")

	parent := l.copyOf(bash, "parent")
	l.setRules(allow("host: a.example.com, port: 7777", parent))
	child := l.file("child.sh", "for i in 1 2 3; do ("+callScript+"); done; echo >first; read <orphaned; ("+callScript+") 2>/dev/null; echo >second")
	before := l.metric("openshell_direct_connections_total")
	l.shell("mkfifo first orphaned second; " + parent + " -c 'bash " + child + " & read <first'; echo >orphaned; read <second").gives(strings.Repeat("reached\n", 3))
	l.expect(l.metric("openshell_direct_connections_total") > before, "no connection was direct")
}

func TestADirectSocketReachesOnlyItsServer(t *testing.T) {
	l := newLab(t)
	p := l.directProbe()
	p.gets("def used(): c = tcp('a.example.com'); assert is_direct(c); libc.connect(c.fileno(), bytes(16), 16); return c", "ok")
	p.gets("used().connect(('"+secondIP+"', 7777))", "EPERM")
	p.gets("server = used(); server.listen()", "ok", "EINVAL") // later kernels refuse it
	port := p.try("server.getsockname()[1]")
	var err error
	outside.inside(func() { _, err = net.DialTimeout("tcp", hostIP+":"+port, 300*time.Millisecond) })
	l.expect(err != nil, "the world has dialled in")
	l.unreached(secondIP)
}

func TestAChangeOfPolicyReachesDirectConnections(t *testing.T) {
	l := newLab(t)
	p := l.directProbe()
	p.prime(helloOnce)
	p.gets("echo, secure = tcp('a.example.com'), tcp('a.example.com', 443); assert is_direct(echo) and is_direct(secure)", "ok")
	l.setRules(allow("host: a.example.com, port: 7777", python), allow("host: a.example.com, port: 443, protocol: rest, enforcement: enforce, access: full", python))
	p.gets("(ping(echo), secure.getsockopt(SOL_SOCKET, SO_ERROR) == errno.ECONNABORTED, "+echoOnce+")", "('x', True, False)")
	p.prime(echoOnce)
	l.setRules()
	p.gets("echo.getsockopt(SOL_SOCKET, SO_ERROR) == errno.ECONNABORTED", "True") // with no wait
	p.gets("tcp('a.example.com')", "EPERM")
}

func TestAShortcutEndsWithItsAnswerOrAFailure(t *testing.T) {
	l := newLab(t)
	outside.answerFor(1)
	l.setRules(allow("host: '*.example.com', ports: [7777, 7778]", python))
	p := l.probe()
	p.prime(echoOnce)
	p.gets("live = tcp('a.example.com')", "ok")
	outside.point("a.example.com", secondIP)
	l.eventually("the new address", func() bool { return p.try(echoOnce) != "" && len(outside.saw("tcp "+secondIP)) > 0 })
	p.gets("ping(live)", "x")

	outside.answerFor(300)
	listen := func(ip string) (listener net.Listener) {
		outside.inside(func() { listener = must(net.Listen("tcp", ip+":7778")) })
		go serveEach(listener, func(conn net.Conn) { fmt.Fprint(conn, "x") })
		return listener
	}
	first := listen(publicIP)
	defer listen(secondIP).Close()
	const once = "(c := tcp('b.example.com', 7778), c.send(b'\\xff'), c.recv(1), is_direct(c))[3]"
	p.prime(once)
	first.Close()
	outside.point("b.example.com", secondIP)
	p.gets(once, "ECONNREFUSED")
	p.prime(once)
}

func TestNothingNewGoesDirectWithoutAnAgent(t *testing.T) {
	l := newBareLab(t).up()
	p := l.directProbe()
	p.gets("live, to = tcp('a.example.com'), gethostbyname('a.example.com'); assert is_direct(live)", "ok")
	l.signalDaemon(syscall.SIGKILL)
	p.gets("tcp(to)", "ECONNREFUSED")
	l.up()
	p.gets("live.recv(1)", cut)
	p.prime(echoOnce)
	p.gets("live = tcp(to)", "ok")
	l.signalDaemon(syscall.SIGTERM)
	p.gets("tcp(to)", "ECONNREFUSED")
	l.up()
}

func TestADirectConnectionOutlastsAnOrderlyRestartAndCanStillBeRevoked(t *testing.T) {
	l := newBareLab(t).up()
	p := l.directProbe()
	p.gets("live = tcp('a.example.com'); assert is_direct(live); live.send(b'\\xff'); live.recv(1)", "ok")
	for range 2 {
		l.signalDaemon(syscall.SIGTERM)
		p.gets("ping(live)", "x")
		l.up()
		p.gets("ping(live)", "x")
	}
	l.call("policy", "set", l.name, "--policy", l.file("none.yaml", "version: 1\n")).succeeds()
	p.gets("live.recv(1)", cut)
}

func TestTheDirectPathOnAHostWithOnlyIPv6(t *testing.T) {
	l := newBareLab(t)
	for _, address := range []string{hostIP + "/24", "10.42.0.1/24"} {
		setUp("ip", "address", "del", address, "dev", "host0")
		t.Cleanup(func() { setUp("ip", "address", "add", address, "dev", "host0") })
	}
	l.changeSystemFile("/etc/hosts", publicIPv6+" a.example.com\n")
	l.up().setRules(allow("host: a.example.com, port: 7777", python))
	p := l.probe()
	p.gets("create_connection = lambda to: (c := socket(AF_INET6), c.connect(to))[0]", "ok")
	p.prime(echoOnce)
	p.gets("live, routed = tcp('a.example.com'), tcp('a.example.com'); assert is_direct(live) and is_direct(routed)", "ok")
	// A segment routing header would send its packets to another address first.
	p.start("routed.setsockopt(IPPROTO_IPV6, IPV6_RTHDR, bytes([0, 4, 4, 1, 1, 0, 0, 0]) + bytes(16) + inet_pton(AF_INET6, '" + publicIPv6 + "'))")
	if answer := p.answer(); answer == "ok" {
		p.gets("routed.settimeout(0.3) or ping(routed)", "TimeoutError")
	} else { // newer kernels want a capability for it
		l.expect(answer == "EPERM", "setting a routing header gave %s", answer)
	}
	p.gets("ping(live)", "x")
	l.setRules()
	p.gets("live.recv(1)", cut)
}

// With TCP_FASTOPEN_CONNECT and TCP_FASTOPEN_NO_COOKIE, connect returns at once, and the first packet waits for the first write.
func TestAConnectThatWaitsForItsFirstWriteEndsWithItsGrant(t *testing.T) {
	for name, start := range map[string]func(*lab) *probe{
		"a run": func(l *lab) *probe { return l.probe() },
		"an attached workload": func(l *lab) *probe {
			group := l.newCgroup()
			p := l.workload(group)
			l.attach("--cgroup", string(group)).succeeds()
			return p
		},
	} {
		t.Run(name, func(t *testing.T) {
			l := newLab(t)
			outside.answerFor(300)
			l.setRules(allow("host: a.example.com, port: 7777", python))
			p := start(l)
			p.prime(echoOnce)
			p.gets("def waiting(): c = socket(); c.setsockopt(SOL_TCP, 30, 1); c.setsockopt(SOL_TCP, 34, 1); c.connect(('a.example.com', 7777)); assert is_direct(c); return c", "ok")
			p.gets("late = waiting(); assert ping(waiting()) == 'x'", "ok")
			l.setRules()
			p.gets("late.settimeout(0.3) or ping(late)", "TimeoutError")
		})
	}
}

func TestAChangeOfResolverEndsOnlyTheShortcutsFromBeforeIt(t *testing.T) {
	l := newLab(t)
	const settings = "nameserver " + resolverIP + "\n"
	l.changeSystemFile("/etc/resolv.conf", settings+"# before the run\n")
	p := l.directProbe() // to read a metric makes the agent look for changes
	p.gets(echoOnce, "True")

	outside.point("a.example.com", secondIP)
	replaceFile("/etc/resolv.conf", settings)
	l.metric("openshell_direct_connections_total")
	p.gets(echoOnce, "False")
	l.eventually("the new address", func() bool { return p.try(echoOnce) == "True" && len(outside.saw("tcp "+secondIP)) > 0 })
}

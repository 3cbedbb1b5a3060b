package e2e

import (
	"bufio"
	"fmt"
	"io"
	"net"
	"net/http"
	"strings"
	"syscall"
	"testing"
)

// These tests watch what is allowed, on a network that is not as it should be.

// changeNetwork runs ip or nft on the host, and undoes that after the test.
func (l *lab) changeNetwork(change, undo string) {
	setUp("sh", "-c", change)
	l.Cleanup(func() { setUp("sh", "-c", undo) })
}

// silence makes an address take packets, and answer none.
func (l *lab) silence(ip string) {
	l.changeNetwork("ip neighbour replace "+ip+" lladdr 02:00:00:00:00:01 dev host0", "ip neighbour del "+ip+" dev host0")
}

func TestConnectFailsAsItWouldOutside(t *testing.T) {
	l := newLab(t)
	const noRoute, noHost, silent = "198.51.100.200", "198.51.100.201", "198.51.100.202"
	l.changeNetwork("ip route add throw "+noRoute, "ip route del "+noRoute)
	l.changeNetwork("ip route add unreachable "+noHost, "ip route del "+noHost)
	l.changeNetwork("ip route add throw 2001:db8:5::200", "ip route del 2001:db8:5::200")
	l.silence(silent)
	for name, ip := range map[string]string{"closed": refusingIP, "noroute": noRoute, "nohost": noHost, "silent": silent} {
		outside.point(name+".example.com", ip)
	}
	outside.point("absent.example.com")
	l.setRules(allow("host: '*.example.com', port: 7777", python, curl), allow("host: localhost, port: 7777", python),
		allow("host: '2001:db8:5::200', port: 7777", python), allow("host: '"+publicIPv6+"', port: 7778", python))
	bare, p := l.hostProbe(), l.probe("--fail-on-denial", "--report", "report.json")
	for to, want := range map[string]string{
		"'closed.example.com', 7777": "ECONNREFUSED", "'localhost', 7777": "ECONNREFUSED", "'" + publicIPv6 + "', 7778": "ECONNREFUSED",
		"'noroute.example.com', 7777": "ENETUNREACH", "'2001:db8:5::200', 7777": "ENETUNREACH", "'nohost.example.com', 7777": "EHOSTUNREACH",
	} {
		bare.gets("tcp("+to+")", want)
		p.gets("tcp("+to+")", want)
	}
	p.gets("create_connection(('silent.example.com', 7777), 0.8)", "TimeoutError")
	p.gets("tcp('absent.example.com')", "EHOSTUNREACH")
	p.end().succeeds().omits("denied").says("closed.example.com:7777 for "+python+" is allowed, but did not answer (connection refused)",
		"localhost:7777", "silent.example.com:7777", "absent.example.com does not resolve")
	l.exec("/usr/bin/cat", "report.json").prints(`"outcome": "unreachable"`, `"total_denials": 0`)

	for _, url := range []string{"http://closed.example.com:7777", "https://closed.example.com:7777", "http://absent.example.com:7777"} {
		l.curl(url).fails().gives("").says("is allowed, but did not answer")
	}
	l.curl("--max-time", "1", "https://silent.example.com:7777").exits(28).says("is allowed, but did not answer")
}

func TestAWaitForAPortEndsWhenItOpens(t *testing.T) {
	l := newLab(t)
	l.setRules(allow("host: db.example.com, port: 7790", bash))
	p := l.startProbe(l.command(l.Context(), program, l.runArgs(bash, "-c",
		"read; echo 2; until echo hello >/dev/tcp/db.example.com/7790; do sleep 0.01; done 2>/dev/null")...))
	p.awaitNotice("is allowed, but did not answer")
	conn := must(l.listenInWorld(":7790").Accept())
	defer conn.Close()
	l.expect(string(must(io.ReadAll(conn))) == "hello\n", "the write after the connect was lost")
}

func TestAnUploadOutlastsItsRun(t *testing.T) {
	const size = 1_000_000
	const head = `b'PUT %s/ HTTP/1.1\r\nHost: a.example.com:%d\r\nContent-Length: 1000000\r\n\r\n'`
	for name, c := range map[string]struct {
		port       int
		open, head string
	}{
		"relay":     {plainPort, "tcp('a.example.com', 7801)", "b''"},
		"tunnel":    {plainPort, "tunnel('a.example.com:7801')", "b''"},
		"forward":   {plainPort, "proxy()", fmt.Sprintf(head, "http://a.example.com:7801", plainPort)},
		"inspected": {inspectedPort, "tcp('a.example.com', 7802)", fmt.Sprintf(head, "", inspectedPort)},
	} {
		t.Run(name, func(t *testing.T) {
			l := newLab(t)
			l.allowComparedPorts()
			listener, p := l.listenInWorld(fmt.Sprint(":", c.port)), l.probe()
			p.gets(fmt.Sprintf("c = %s; c.sendall(%s + b'\\xff' * %d); c.close()", c.open, c.head, size), "ok")
			p.end().succeeds().says("has not taken all that was sent yet")
			conn := must(listener.Accept())
			defer conn.Close()
			got, err := io.ReadAll(conn)
			l.expect(err == nil && strings.Count(string(got), "\xff") == size, "%d bytes arrived, and then %v", len(got), err)
		})
	}
}

func TestAnUploadThatIsLostIsReported(t *testing.T) {
	l := newBareLab(t).up()
	l.allowComparedPorts()
	listener := l.listenInWorld(fmt.Sprint(":", plainPort))
	l.run(python, "-c", "import socket; socket.create_connection(('a.example.com', 7801)).sendall(b'\\xff' * 1000000)").succeeds()
	l.call("down").succeeds()
	conn := must(listener.Accept())
	defer conn.Close()
	_, err := io.Copy(io.Discard, conn)
	l.expect(nameOf(err) == "ECONNRESET", "the server read %v, want a reset", err)
	l.exec("/usr/bin/cat", l.home+"/data/openshell.log").prints("msg=undelivered", "the daemon was stopped")
}

func TestNoStreamSeemsWholeWhenTheDaemonIsKilled(t *testing.T) {
	l := newBareLab(t).up()
	l.allowComparedPorts()
	plain, inspected, p := l.listenInWorld(fmt.Sprint(":", plainPort)), l.listenInWorld(fmt.Sprint(":", inspectedPort)), l.probe()
	const request = `b'GET %s/ HTTP/1.1\r\n\r\n'`
	p.gets("open = [tcp('a.example.com', 7801), tunnel('a.example.com:7801'), proxy(), tcp('a.example.com', 7802)]", "ok")
	p.gets("open[2].sendall("+fmt.Sprintf(request, "http://a.example.com:7801")+") or open[3].sendall("+fmt.Sprintf(request, "")+")", "ok")
	var servers []net.Conn
	for i, listener := range []net.Listener{plain, plain, plain, inspected} {
		conn := must(listener.Accept())
		defer conn.Close()
		if i >= 2 { // an HTTP server that speaks before it is asked loses its connection
			must(http.ReadRequest(bufio.NewReader(conn)))
		}
		fmt.Fprint(conn, "x")
		servers = append(servers, conn)
	}
	p.gets("{c.recv(1).decode() for c in open}", "{'x'}")
	l.signalDaemon(syscall.SIGKILL)
	defer l.up()
	p.gets("{outcome(rest, c) for c in open}", "{'ECONNRESET'}")
	for i, conn := range servers {
		_, err := io.Copy(io.Discard, conn)
		l.expect(nameOf(err) == "ECONNRESET", "server %d read %v, want a reset", i, err)
	}
}

func TestADownloadThatARevokeCutsFails(t *testing.T) {
	l := newLab(t)
	outside.route("/", func(w http.ResponseWriter, r *http.Request) {
		fmt.Fprintln(w, "half")
		check(http.NewResponseController(w).Flush())
		<-r.Context().Done()
	})
	p := l.probe()
	for _, way := range ways {
		l.setRules(allow(enforcing+"access: full", curl))
		p.gets("c = subprocess.Popen('curl -sN "+strings.Join(way, " ")+"'.split(), stdout=-1); c.stdout.readline()", "ok")
		l.setRules(allow(enforcing+"rules: [{allow: {method: PUT, path: /}}]", curl))
		p.gets("c.wait() != 0", "True")
	}
}

func TestAllowedConnectionsWorkBehindNAT(t *testing.T) {
	for name, rule := range map[string]string{"dnat": "dnat to " + secondIP + ":5432", "redirect": "redirect to :7779"} {
		t.Run(name, func(t *testing.T) {
			l := newLab(t)
			local := must(net.Listen("tcp", "127.0.0.1:7779"))
			defer local.Close()
			go serveEach(local, func(conn net.Conn) { _, _ = io.Copy(conn, conn) })
			l.changeNetwork("nft 'add table ip nat; add chain ip nat out { type nat hook output priority -100; }; add rule ip nat out ip daddr "+
				publicIP+" tcp dport 7777 "+rule+"'", "nft delete table ip nat")
			outside.answerFor(300)
			l.setRules(allow("host: a.example.com, port: 7777", python))
			p := l.probe()
			p.prime(echoOnce)
			p.gets("live, referred = tcp('a.example.com'), tcp('a.example.com'); assert is_direct(live) and is_direct(referred)", "ok")
			p.gets("ping(live)", "x")
			p.gets(`say(referred, b'get http_cache\n')`, `b'get http_cache\n'`)
			l.unreached(publicIP)
			l.setRules()
			p.gets("live.recv(1)", cut)
		})
	}
}

func TestNothingGoesDirectWhereIPsecMayApply(t *testing.T) {
	l := newLab(t)
	p := l.directProbe()
	const selector = "dst 192.0.2.1 dir out"
	l.changeNetwork("ip xfrm policy add "+selector, "ip xfrm policy delete "+selector)
	p.gets(echoOnce, "False")
}

func TestALargeHelloAfterALostSYNIsNoDenial(t *testing.T) {
	l := newLab(t)
	p := l.directProbe()
	p.prime(helloOnce)
	p.gets("tls = ssl.create_default_context(); tls.set_alpn_protocols(['http/1.1'] + [str(i) * 200 for i in range(9)])", "ok")
	// After a loss, TCP sends one segment at a time.
	l.changeNetwork("ip route add "+publicIP+" dev host0 initcwnd 1 mtu 576", "ip route del "+publicIP)
	p.gets("(c := tcp('a.example.com', 443), is_direct(c), tls.wrap_socket(c, server_hostname='a.example.com').selected_alpn_protocol())[1:]", "(True, 'http/1.1')")
	p.end().omits("denied")
}

func TestConnectionsReachTheAddressThatAnswers(t *testing.T) {
	l := newLab(t)
	outside.answerFor(300)
	outside.point("a.example.com", publicIP, secondIP)
	l.setRules(allow("host: a.example.com, port: 7777", python))
	p := l.probe()
	p.gets("{"+echoOnce+" for _ in range(5)}", "{False}")
	l.silence(publicIP)
	p.gets("from concurrent.futures import ThreadPoolExecutor as pool", "ok")
	p.gets("set(pool(20).map(lambda _: ping(tcp('a.example.com')), range(20)))", "{'x'}")
}

func TestAnHTTP2ClientFollowsAServerThatHasMoved(t *testing.T) {
	l := newLab(t)
	l.setRules(allow(enforcing+"access: full", "/**"))
	outside.route("/", func(w http.ResponseWriter, r *http.Request) {
		w.Header().Set("Connection", "close") // in HTTP/2, a GOAWAY
		fmt.Fprintln(w, r.Proto, r.Context().Value(http.LocalAddrContextKey))
	})
	p := l.startProbe(l.command(l.Context(), program, l.runArgs(l.goClient(), "each", "-")...))
	p.gets("https://api.example.com", "HTTP/2.0 "+publicIP+":443")
	outside.point("api.example.com", secondIP)
	p.gets("https://api.example.com", "HTTP/2.0 "+secondIP+":443")
	outside.point("api.example.com", privateIP)
	p.hears("https://api.example.com", "ssrf_denied")
}

package bpf

import (
	"fmt"
	"net"
	"net/netip"
	"testing"
	"time"
)

func TestEveryWayOutIsRefused(t *testing.T) {
	r := newRig(t)
	r.newRun(1).expect(
		"create_connection(('192.0.2.1', 80))", "EPERM",
		"create_connection(('::ffff:192.0.2.1', 81))", "EPERM",
		"create_connection(('2001:db8::1', 82))", "EPERM",
		"socket().sendto(b'x', MSG_FASTOPEN, ('192.0.2.1', 83))", "EPERM",
		"socket(type=SOCK_DGRAM).sendto(b'x', ('192.0.2.1', 84))", "EPERM",
		"socket(AF_INET6, SOCK_DGRAM).sendto(b'x', ('::ffff:192.0.2.1', 85))", "EPERM",
		"socket(AF_INET6, SOCK_DGRAM).sendto(b'x', ('2001:db8::1', 86))", "EPERM",
		"socket(type=SOCK_RAW, proto=IPPROTO_ICMP)", "EPERM",
		"socket(AF_INET6, SOCK_RAW, IPPROTO_UDP)", "EPERM",
	)
	want := map[string]bool{
		"192.0.2.1:80 false": true, "192.0.2.1:81 false": true, "[2001:db8::1]:82 false": true, "192.0.2.1:83 false": true,
		"192.0.2.1:84 true": true, "192.0.2.1:85 true": true, "[2001:db8::1]:86 true": true,
	}
	for _, d := range r.swept() {
		key := fmt.Sprint(d.To, d.UDP)
		if !want[key] || d.Count != 1 || d.Program == "" {
			t.Errorf("unexpected denial %+v", d)
		}
		delete(want, key)
	}
	if len(want) > 0 {
		t.Errorf("not reported: %v", want)
	}
}

func TestACgroupThatIsNoRunHasNoSockets(t *testing.T) {
	r := newRig(t)
	run := r.newRun(1)
	check(t, r.RemoveRun(run.id))
	run.expect("socket()", "EPERM")
}

func TestLoopback(t *testing.T) {
	r := newRig(t)
	listen(t, "127.0.0.1:7001")
	udp := must(net.ListenPacket("udp", "127.0.0.1:7001"))
	defer udp.Close()
	r.newRun(1).expect(
		"own = create_server(('', 7000)); create_connection(('127.0.0.1', 7000)); create_connection(('0.0.0.0', 7000))", "ok",
		"own6 = create_server(('::', 7006), family=AF_INET6, dualstack_ipv6=True); create_connection(('::1', 7006)); create_connection(('127.0.0.1', 7006))", "ok",
		"u = socket(type=SOCK_DGRAM); u.bind(('', 7000)); socket(type=SOCK_DGRAM).sendto(b'x', ('127.0.0.1', 7000)); u.recv(1)", "ok",
		"create_connection(('127.0.0.1', 7002))", "ECONNREFUSED",
		"create_server(('', 7001), reuse_port=True)", "EADDRINUSE",
		"c = socket(type=SOCK_DGRAM); c.connect(('127.0.0.1', 7001))", "ok",
	)
	if denials := r.swept(); len(denials) > 0 {
		t.Errorf("nothing should be reported, got %+v", denials)
	}
	r.newRun(1).expect(
		"create_connection(('127.0.0.1', 7001))", "EPERM",
		"create_connection(('0.0.0.0', 7001))", "EPERM",
		"c = socket(type=SOCK_DGRAM); c.connect(('127.0.0.1', 7001)); c.send(b'x')", "EPERM",
	)
	if denials := r.swept(); total(denials) != 3 {
		t.Errorf("want three denials, got %+v", denials)
	}
}

func TestListenersBelongToTheirSandbox(t *testing.T) {
	r := newRig(t)
	server := r.newRun(1).command(python, "-c", `
from socket import *
tcp = create_server(('', 7010)); udp = socket(type=SOCK_DGRAM); udp.bind(('', 7010)); print(flush=True)
udp.sendto(*udp.recvfrom(9)); input()`)
	stdin, ready := must(server.StdinPipe()), must(server.StdoutPipe())
	check(t, server.Start())
	defer func() { stdin.Close(); _ = server.Wait() }()
	must(ready.Read(make([]byte, 1)))

	r.newRun(1).expect("create_connection(('127.0.0.1', 7010))", "ok")
	r.newRun(2).expect("create_connection(('127.0.0.1', 7010))", "EPERM")
	listen(t, "127.0.0.1:7011")
	owns := func(sandbox SandboxID, at string) bool {
		return r.Table(sandbox).OwnsListener(netip.MustParseAddrPort(at))
	}
	if !owns(1, "127.0.0.1:7010") || owns(2, "127.0.0.1:7010") || owns(1, "[::1]:7010") || owns(1, "127.0.0.1:7011") {
		t.Error("the agent is told of another owner than the hook sees")
	}
	must(net.Dial("tcp", "127.0.0.1:7010")).Close()
	udp := must(net.Dial("udp", "127.0.0.1:7010"))
	defer udp.Close()
	must(udp.Write([]byte("ping")))
	if n := must(udp.Read(make([]byte, 9))); n != 4 {
		t.Errorf("the host got %d bytes back", n)
	}
}

func TestRedirects(t *testing.T) {
	r := newRig(t)
	run := r.newRun(1)
	relay4, relay6, proxy := r.serve(Relay, "127.0.0.1:0"), r.serve(Relay, "[::1]:0"), r.serve(Proxy, "127.0.0.1:0")
	resolver := r.serve(ResolverTCP, "127.0.0.1:0")
	for _, route := range []string{"192.0.2.1:80", "[2001:db8::1]:80", "[::]:90", "127.0.0.1:91"} {
		check(t, r.Table(1).AddRoute(netip.MustParseAddrPort(route)))
	}
	for host, to := range map[string]string{
		"192.0.2.1": "192.0.2.1:80", "::ffff:192.0.2.1": "192.0.2.1:80", "2001:db8::1": "[2001:db8::1]:80",
		"192.0.2.200": "192.0.2.200:90", "127.0.0.1": "127.0.0.1:91",
	} {
		to := netip.MustParseAddrPort(to)
		run.expect(fmt.Sprintf("h = %q; c = socket(AF_INET6 if ':' in h else AF_INET); c.setblocking(False); c.connect((h, %d))", host, to.Port()), "EINPROGRESS")
		if held := r.takeHeld(); len(held) == 0 || held[0].To != to || held[0].Run != run.id || held[0].Program == "" {
			t.Errorf("%s: held %+v", host, held)
		}
	}
	for _, relay := range []*net.TCPListener{relay4, relay6} {
		check(t, relay.SetDeadline(time.Now().Add(10*time.Millisecond)))
		if _, err := relay.Accept(); err == nil {
			t.Error("a SYN that is held has reached the relay")
		}
	}
	for _, c := range []struct {
		host, to string
		at       net.Listener
	}{
		{"127.0.0.1", "127.0.0.1:3128", proxy},
		{"192.0.2.53", "192.0.2.53:53", resolver},
	} {
		to := netip.MustParseAddrPort(c.to)
		run.expect(fmt.Sprintf("a = (%q, %d); assert create_connection(a).getpeername()[:2] == a", c.host, to.Port()), "ok")
		if !r.HasFlows(run.id) {
			t.Errorf("%s: no flow waits", c.host)
		}
		if attempt, ok := r.accept(c.at); !ok || attempt.To != to || attempt.Run != run.id || attempt.Program == "" {
			t.Errorf("%s: flow is %+v, %v", c.host, attempt, ok)
		}
	}
	run.expect(
		"create_connection(('192.0.2.1', 81))", "EPERM",
		"create_connection(('127.0.0.1', 90))", "ECONNREFUSED",
		fmt.Sprintf("create_connection(('127.0.0.1', %d))", addressOf(relay4.Addr()).Port()), "EPERM",
		"create_server(('127.0.0.1', 3128))", "EADDRINUSE")
	r.newRun(2).expect("create_connection(('192.0.2.1', 80))", "EPERM")

	outsider := must(net.Dial("tcp", proxy.Addr().String()))
	defer outsider.Close()
	if attempt, ok := r.accept(proxy); ok {
		t.Errorf("a process outside has the flow %+v", attempt)
	}

	relay4.Close()
	listen(t, relay4.Addr().String())
	run.expect("create_connection(('192.0.2.1', 80))", "ECONNREFUSED")
}

func TestQueriesToAnyServerReachTheResolver(t *testing.T) {
	r := newRig(t)
	run := r.newRun(1)
	for _, address := range []string{"127.0.0.1:0", "[::1]:0"} {
		server := must(net.ListenUDP("udp", net.UDPAddrFromAddrPort(netip.MustParseAddrPort(address))))
		defer server.Close()
		at := addressOf(server.LocalAddr())
		err := r.Register(ResolverUDP, server, at)
		check(t, err)
		go func() {
			for {
				_, from, err := server.ReadFromUDPAddrPort(make([]byte, 9))
				if err != nil {
					return
				}
				asker, _ := r.Asker(from, at)
				_, _ = server.WriteToUDPAddrPort(fmt.Append(nil, asker), from)
			}
		}()
	}
	for _, c := range [][2]string{{"AF_INET", "192.0.2.53"}, {"AF_INET", "127.0.0.53"}, {"AF_INET6", "2001:db8::53"}, {"AF_INET6", "::ffff:192.0.2.53"}} {
		open := fmt.Sprintf("s = socket(%s, SOCK_DGRAM); a = (%q, 53); ", c[0], c[1])
		hear := fmt.Sprintf("; data, source = s.recvfrom(99); assert (int(data), source[:2]) == (%d, a), (data, source)", run.id)
		run.expect(open+"s.sendto(b'q', a)"+hear, "ok", open+"s.connect(a); s.send(b'q')"+hear, "ok")
	}
	check(t, each(r.maps.Askers, func(key hooksFlowKey, _ *uint64) { t.Errorf("a closed socket is still an asker: %+v", key) }))
}

package e2e

import (
	"net"
	"syscall"
	"testing"
)

// laneProbe has again(port), which opens a tunnel just after another, so that its verdict is known.
func (l *lab) laneProbe() *probe {
	l.Helper()
	outside.answerFor(300)
	l.setRules(allow("host: a.example.com, ports: [80, 443, 2525, 7777, 7778]", python))
	p := l.probe()
	p.gets("import threading; again = lambda port=7777: (tunnel(f'a.example.com:{port}').close(), tunnel(f'a.example.com:{port}'))[1]", "ok")
	return p
}

func TestAQuietTunnelIsHeldToItsName(t *testing.T) {
	l := newLab(t)
	p := l.laneProbe()
	p.gets("def first(c, *parts): c.setsockopt(IPPROTO_TCP, TCP_NODELAY, 1); [c.send(part) for part in parts]; return c.recv(1)[0]", "ok")
	for name, record := range map[string]string{"a": "22", "other": "21"} {
		p.gets("h = hello('"+name+".example.com')", "ok")
		for _, parts := range []string{"h", "h[:3], h[3:90], h[90:]", "*[bytes([b]) for b in h]"} {
			p.gets("first(again(443), "+parts+")", record)
		}
	}
	const request = `b'GET / HTTP/1.1\r\nHost: %s.example.com\r\n\r\n'`
	p.gets("ask = lambda c, name: (c.sendall("+request+" % name), c.recv(999)[9:12].decode())[1]", "ok")
	p.gets("{(c := again(80), [ask(c, b'a') for _ in range(n)].count('200') == n, ask(c, b'other'))[1:] for n in range(12)}", "{(True, '403')}")
	l.unreached("other")
}

func TestAQuietTunnelLosesNothingWhenItGetsBusy(t *testing.T) {
	l := newLab(t)
	p := l.laneProbe()
	p.gets("{(c := again(), ''.join(ping(c) for _ in range(n)) == 'x' * n, say(c, b'last'))[1:] for n in range(12)}", `{(True, "b'last'")}`)
	p.gets(`def echoed(c, data, size): threading.Thread(target=lambda: ([c.sendall(data[i:i + size]) for i in range(0, len(data), size)], c.shutdown(SHUT_WR))).start(); return rest(c) == repr(data)`, "ok")
	p.gets("def narrow(c): c.setsockopt(SOL_SOCKET, SO_RCVBUF, 1 << 16); return c", "ok")
	p.gets(`{echoed(narrow(again()), start + os.urandom(3 << 20), size) for size in (1000, 1 << 20) for start in (b'\xff', b'word')}`, "{True}")
}

func TestAQuietTunnelEndsAsOthersDo(t *testing.T) {
	l := newBareLab(t).up()
	p := l.laneProbe()
	var listener net.Listener
	outside.inside(func() { listener = must(net.Listen("tcp", publicIP+":7778")) })
	p.gets("again(7778).close()", "ok")
	listener.Close()
	p.hears(`say(proxy(), b'CONNECT a.example.com:7778 HTTP/1.1\r\n\r\n')`, "502", "refused")

	p.gets("revoked, kept = again(80), again(); ping(kept)", "ok")
	l.setRules(allow("host: a.example.com, port: 7777", python))
	p.gets("(revoked.getsockopt(SOL_SOCKET, SO_ERROR) == errno.ECONNRESET, ping(kept), outcome(tunnel, 'a.example.com:80'))", "(True, 'x', 'EPERM')")
	l.signalDaemon(syscall.SIGTERM)
	p.gets("kept.recv(1)", "ECONNRESET")
	l.up()
}

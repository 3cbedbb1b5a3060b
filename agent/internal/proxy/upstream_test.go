package proxy

import (
	"bufio"
	"net/http"
	"testing"

	"golang.org/x/sys/unix"

	"github.com/openshell/openshell/agent/internal/egress"
)

const wantsPassword = "HTTP/1.1 407 Proxy Authentication Required\r\nContent-Length: 0\r\n\r\n"

func (f *fixture) useUpstreamProxy() rawServer {
	listener := listen(f.t)
	f.proxy.Upstream = must(egress.NewProxy("agent:secret@"+listener.Addr().String(), ""))
	return listener
}

// wantProxied expects a request with the agent's password, and no other.
func (p peer) wantProxied(method, target string) {
	p.t.Helper()
	request := must(http.ReadRequest(bufio.NewReader(p)))
	passwords := request.Header.Values("Proxy-Authorization")
	if request.Method != method || request.RequestURI != target || len(passwords) != 1 || passwords[0] != "Basic YWdlbnQ6c2VjcmV0" {
		p.t.Errorf("got %s %s with %q", request.Method, request.RequestURI, passwords)
	}
}

func TestATunnelGoesThroughTheUpstreamProxyIfThatAgrees(t *testing.T) {
	f := newFixture(t)
	listener := f.useUpstreamProxy()
	connect := func(answer string) peer {
		program := f.dial()
		program.send(connectRequest(remote, 22))
		upstream := listener.accept()
		upstream.wantProxied(http.MethodConnect, "remote.test:22")
		upstream.send(answer)
		return program
	}
	connect("HTTP/1.1 200 OK\r\n\r\n" + greeting).want(string(established) + greeting)
	connect(wantsPassword).wantProblem(502, "upstream_unreachable")
	f.wantReports("forgotten remote.test", "unreachable remote.test at connect: the upstream proxy answered 407")
}

func TestPlainHTTPGoesToTheUpstreamProxyAsWholeRequests(t *testing.T) {
	eachWay(t, func(t *testing.T, f *fixture, open func(string, uint16) peer) {
		const request = "GET /a HTTP/1.1\r\nHost: remote.test\r\nProxy-Authorization: own\r\n\r\n"
		listener := f.useUpstreamProxy()
		program := open(remote, 80)
		program.send(request)
		upstream := listener.accept()
		upstream.wantProxied(http.MethodGet, "http://remote.test/a")
		upstream.send(okAnswer)
		program.want(okAnswer)

		// The password is not the program's to give, so it is not asked for one.
		program.send(request)
		upstream.wantProxied(http.MethodGet, "http://remote.test/a")
		upstream.send(wantsPassword)
		program.wantEnd(unix.ECONNRESET)
		f.wantReports("unreachable remote.test")
	})
}

package e2e

import (
	"bufio"
	"fmt"
	"io"
	"net"
	"net/http"
	"slices"
	"strings"
	"testing"
)

// serveCompanyProxy wants a password, and like squid refuses tunnels to port 80.
func (l *lab) serveCompanyProxy() {
	go serveEach(l.listenInWorld(":3128"), func(conn net.Conn) {
		from := bufio.NewReader(conn)
		request, err := http.ReadRequest(from)
		if err != nil {
			return
		}
		outside.note("proxy %s %s", request.Method, request.RequestURI)
		switch {
		case request.Header.Get("Proxy-Authorization") != "Basic Ym9iOmh1bnRAcjI=":
			fmt.Fprint(conn, "HTTP/1.1 407 Who\r\n\r\n")
		case request.Method != http.MethodConnect:
			fmt.Fprint(conn, "HTTP/1.1 200 OK\r\nConnection: close\r\n\r\nplain")
		case request.URL.Port() == "80":
			fmt.Fprint(conn, "HTTP/1.1 403 No\r\n\r\n")
		case request.URL.Port() == fmt.Sprint(greetingPort):
			fmt.Fprint(conn, "HTTP/1.1 200 OK\r\n\r\n220 ready")
		default:
			server := must(net.Dial("tcp", publicIP+":"+request.URL.Port()))
			defer server.Close()
			fmt.Fprint(conn, "HTTP/1.1 200 OK\r\n\r\n")
			go io.Copy(conn, server) //nolint:errcheck // until either closes
			_, _ = io.Copy(server, from)
		}
	})
}

func TestAllowedTrafficTakesTheUpstreamProxy(t *testing.T) {
	l := newBareLab(t).with("OPENSHELL_UPSTREAM_PROXY=http://bob:hunt%40r2@proxy.example.com:3128", "OPENSHELL_UPSTREAM_NO_PROXY=.near.example.com").up()
	l.serveCompanyProxy()
	outside.answerFor(300)
	outside.point("hidden.example.com")
	outside.point("moved.example.com", privateIP)
	l.setRules(allow("host: '**.example.com', ports: [80, 443, 2525, 3128, 7777]", curl, python), allow("host: db.internal, port: 7777, allowed_ips: ["+privateIP+"]", python),
		allow("host: api.example.net, ports: [80, 443], protocol: rest, enforcement: enforce, access: read-only", curl))
	for _, way := range []func(...string) outcome{l.curl, l.capturedCurl} {
		outside.forget()
		way("https://a.example.com/", "http://a.example.com/x", "https://hidden.example.com/", "https://api.example.net/", "http://api.example.net/a/../b").gives("okplainokokplain")
		way("https://x.near.example.com/").gives("ok")
		way("-fd", "x", "http://api.example.net/").fails()
		way("https://denied.example.org/", "https://moved.example.com/", "http://proxy.example.com:3128/").says("can never be allowed", "no rule", "not in allowed_ips")
		want := "[proxy CONNECT a.example.com:443 proxy GET http://a.example.com/x proxy CONNECT hidden.example.com:443 proxy CONNECT api.example.net:443 proxy GET http://api.example.net/b]"
		got := slices.DeleteFunc(outside.saw("proxy "), func(event string) bool { return strings.HasPrefix(event, "query") })
		l.expect(fmt.Sprint(got) == want, "the proxy saw %q", got)
	}
	outside.forget()
	p := l.probe()
	p.gets("''.join(ping(tcp('a.example.com')) + ping(tunnel('a.example.com:7777')) for _ in range(3))", "xxxxxx")
	l.expect(len(outside.saw("CONNECT a.example.com:7777")) == 6, "some went round the proxy: %q", outside.saw("CONNECT"))
	p.gets("tcp('a.example.com', 2525).recv(9).decode()", "220 ready")
	p.gets("ping(tcp('db.internal'))", "x")
	l.expect(len(outside.saw("CONNECT "+privateIP+":7777")) == 1, "an address that is pinned went by name: %q", outside.saw("CONNECT"))
	l.run("env").omits("hunt")
	l.call("status").prints("proxy.example.com:3128").omits("hunt")

	l.call("down").succeeds()
	l.with("OPENSHELL_UPSTREAM_PROXY=socks5://bob:hunter2@proxy").call("up").exits(1).says("OPENSHELL_UPSTREAM_PROXY must be").omits("hunter2")
	l.with("OPENSHELL_UPSTREAM_PROXY=proxy.example.com:3128").up().curl("http://a.example.com/").fails().says("upstream proxy answered 407")
}

package proxy

import (
	"context"
	"crypto/tls"
	"encoding/json"
	"errors"
	"fmt"
	"io"
	"net"
	"net/http"
	"net/url"
	"os"
	"strings"
	"sync/atomic"
	"testing"

	"golang.org/x/sys/unix"

	"github.com/openshell/openshell/agent/internal/ca"
	"github.com/openshell/openshell/internal/kerneltest"
	"github.com/openshell/openshell/policy"
)

// A route is one of the ways in which a request can get to the proxy.
type route struct {
	scheme    string
	major     int
	isProxied bool // sent with a whole URL, and not through a tunnel
}

var routes = map[string]route{
	"HTTP1": {"http", 1, false}, "HTTP1 in TLS": {"https", 1, false}, "forwarded": {"http", 1, true},
	"HTTP2": {"http", 2, false}, "HTTP2 in TLS": {"https", 2, false},
}

// A site is a server on an inspected endpoint, and a program that uses it by one route.
type site struct {
	*fixture
	route
	port      uint16
	transport *http.Transport
	requests  atomic.Int32
	// cut gets a value when a request for /endless has ended at the server.
	cut chan struct{}
}

func (s *site) ServeHTTP(w http.ResponseWriter, r *http.Request) {
	s.requests.Add(1)
	body, _ := io.ReadAll(r.Body) // the answer shows what has come
	fmt.Fprintf(w, "HTTP/%d %s %s %s", r.ProtoMajor, r.Method, r.RequestURI, body)
	if r.RequestURI == "/endless" {
		_ = http.NewResponseController(w).Flush()
		<-r.Context().Done()
		s.cut <- struct{}{}
	}
}

func newSite(t *testing.T, r route, signer func(*fixture) *ca.Authority) *site {
	listener := listen(t)
	s := &site{fixture: newFixture(t), route: r, port: listener.port, cut: make(chan struct{}, 1)}
	var protocols http.Protocols
	protocols.SetHTTP1(r.major == 1)
	protocols.SetHTTP2(r.major == 2)
	protocols.SetUnencryptedHTTP2(r.major == 2)
	server := &http.Server{Handler: s, Protocols: &protocols, ErrorLog: silent}
	if r.scheme == "https" {
		server.TLSConfig = &tls.Config{Certificates: []tls.Certificate{*must(signer(s.fixture).Certify(inspected))}}
		go func() { _ = server.ServeTLS(listener, "", "") }()
	} else {
		go func() { _ = server.Serve(listener) }()
	}
	s.transport = &http.Transport{DialContext: s.dialProxy, Protocols: &protocols}
	s.transport.TLSClientConfig = &tls.Config{RootCAs: trust(s.sandbox)}
	if r.isProxied {
		s.transport.Proxy = http.ProxyURL(&url.URL{Scheme: "http", Host: "proxy.test"})
	}
	t.Cleanup(func() {
		s.transport.CloseIdleConnections()
		server.Close()
	})
	return s
}

func byWorld(f *fixture) *ca.Authority { return f.world }

func (s *site) dialProxy(_ context.Context, _, address string) (net.Conn, error) {
	if s.isProxied {
		return s.dial(), nil
	}
	host, port, err := policy.SplitHostPort(address)
	if err != nil {
		return nil, err
	}
	return s.capture(host, port)
}

func eachRoute(t *testing.T, test func(*testing.T, *site)) {
	for name, r := range routes {
		t.Run(name, func(t *testing.T) { test(t, newSite(t, r, byWorld)) })
	}
}

func (s *site) newRequest(method, target, body string) *http.Request {
	address := fmt.Sprintf("%s://%s:%d%s", s.scheme, inspected, s.port, target)
	return must(http.NewRequestWithContext(s.t.Context(), method, address, strings.NewReader(body)))
}

func (s *site) fetch(request *http.Request) (status int, body string, err error) {
	response, err := s.transport.RoundTrip(request)
	if err != nil {
		return 0, "", err
	}
	defer response.Body.Close()
	all, err := io.ReadAll(response.Body)
	return response.StatusCode, string(all), err
}

func (s *site) wantEcho(method, target, body string) {
	s.t.Helper()
	_, got, err := s.fetch(s.newRequest(method, target, body))
	if want := fmt.Sprintf("HTTP/%d %s %s %s", s.major, method, target, body); got != want {
		s.t.Errorf("got %.200q and %v, want %.200q", got, err, want)
	}
}

func TestAnAllowedRequestArrivesAsItWasSent(t *testing.T) {
	eachRoute(t, func(t *testing.T, s *site) {
		s.wantEcho(http.MethodGet, "/a%2Fb/%25?q=%zz&", "")
		s.wantEcho(http.MethodGet, "//a/../b?", "")
		s.wantEcho(http.MethodPost, "/upload", strings.Repeat("x", 1<<20))
		kerneltest.Eventually(t, "the connection to end with its program's", func() bool {
			s.transport.CloseIdleConnections()
			return len(s.currentClients()) == 0
		})
		s.wantReports()
	})
}

func TestADeniedRequestGetsTheSameAnswerByEveryRoute(t *testing.T) {
	eachRoute(t, func(t *testing.T, s *site) {
		s.wantEcho(http.MethodGet, "/first", "")
		status, body, err := s.fetch(s.newRequest(http.MethodPost, "/secret", "data"))
		type answer struct{ Error, Host, Binary, Method, Path, Review string }
		var got answer
		_ = json.Unmarshal([]byte(body), &got) // or got stays empty
		want := answer{"policy_denied", inspected, curl.Program, "POST", "/secret", "openshell review"}
		if status != http.StatusForbidden || got != want {
			t.Errorf("got %d %s and %v", status, body, err)
		}
		s.wantReports("denied inspected.test at l7")
		s.wantEcho(http.MethodGet, "/later", "")
		if n := s.requests.Load(); n != 2 {
			t.Errorf("the server got %d requests", n)
		}
	})
}

func TestARequestForAnotherHostOrPortGetsTheSameAnswerByEveryRoute(t *testing.T) {
	eachRoute(t, func(t *testing.T, s *site) {
		for _, authority := range []string{fmt.Sprint("other.test:", s.port), inspected + ":1"} {
			request := s.newRequest(http.MethodGet, "/", "")
			request.Host = authority
			if s.isProxied { // or net/http would put the other host into the URL too
				request.URL.Opaque = "//" + request.URL.Host + "/"
			}
			status, body, err := s.fetch(request)
			if status != http.StatusForbidden || !strings.Contains(body, "request_authority_mismatch") || s.requests.Load() > 0 {
				t.Errorf("%s: got %d %s and %v", authority, status, body, err)
			}
			s.wantReports("denied inspected.test")
		}
	})
}

func TestARevokeCutsARequestOnBothSides(t *testing.T) {
	eachRoute(t, func(t *testing.T, s *site) {
		for _, revoked := range []string{"/endless", inspected} {
			response, err := s.transport.RoundTrip(s.newRequest(http.MethodGet, "/endless", ""))
			if err != nil {
				t.Fatal(err)
			}
			s.revoke(revoked)
			_, err = io.ReadAll(response.Body)
			response.Body.Close()
			if err == nil || errors.Is(err, os.ErrDeadlineExceeded) {
				t.Fatalf("%s: the answer ended with %v", revoked, err)
			}
			kerneltest.Eventually(t, "the server to notice", func() bool { return len(s.cut) > 0 })
			<-s.cut
		}
		s.awaitIdle()
	})
}

func TestARevokedStreamLeavesTheOthersOnItsConnection(t *testing.T) {
	s := newSite(t, routes["HTTP2 in TLS"], byWorld)
	response, err := s.transport.RoundTrip(s.newRequest(http.MethodGet, "/endless", ""))
	if err != nil {
		t.Fatal(err)
	}
	defer response.Body.Close()
	before := s.currentClients()
	s.revoke("/endless")
	_, _ = io.ReadAll(response.Body) // until it is cut
	s.wantEcho(http.MethodGet, "/later", "")
	if after := s.currentClients(); len(after) != 1 || after[0] != before[0] {
		t.Error("the program had to connect again")
	}
}

func TestEachSidesDistrustFailsTheHandshakeAndIsReported(t *testing.T) {
	s := newSite(t, routes["HTTP1 in TLS"], func(*fixture) *ca.Authority { return must(ca.New("stranger")) })
	_, _, err := s.fetch(s.newRequest(http.MethodGet, "/", ""))
	if err == nil || !strings.Contains(err.Error(), "bad certificate") {
		t.Errorf("a server with a stranger's certificate gave %v", err)
	}
	s.wantReports("unreachable inspected.test at socket: tls: failed to verify certificate")

	s = newSite(t, routes["HTTP1 in TLS"], byWorld)
	s.transport.TLSClientConfig.RootCAs = trust(s.world)
	_, _, _ = s.fetch(s.newRequest(http.MethodGet, "/", "")) // the report says that it failed
	s.awaitIdle()
	s.wantReports("denied inspected.test at socket: it does not trust the sandbox's certificate authority")
}

func TestALocalSiteIsAnsweredByEveryRouteWithoutADial(t *testing.T) {
	eachRoute(t, func(t *testing.T, s *site) {
		request := s.newRequest(http.MethodGet, "/v1/denials?last=1", "")
		request.Host = fmt.Sprint(policy.PolicySite, ":", s.port)
		request.URL.Host = request.Host
		_, body, err := s.fetch(request)
		if body != "local /v1/denials?last=1" {
			t.Errorf("got %q and %v", body, err)
		}
	})
}

const okAnswer = "HTTP/1.1 200 OK\r\nodd-CASE:  kept\r\nContent-Length: 2\r\n\r\nok"

func TestForwardedRequestsShareAServersConnectionAndLoseOnlyTheProxysHeaders(t *testing.T) {
	f, first, second := newFixture(t), listen(t), listen(t)
	program := f.dial()
	const forServer = "GET /a?b HTTP/1.1\r\nHost: tunnelled.test\r\nodd-CASE:  kept\r\n\r\n"
	request := func(port uint16) {
		program.send(fmt.Sprintf("GET http://tunnelled.test:%d/a?b HTTP/1.1\r\nHost: tunnelled.test\r\n", port) +
			"Proxy-Connection: keep-alive\r\nodd-CASE:  kept\r\nProxy-Authorization: secret\r\n\r\n")
	}
	answer := func(server peer) {
		server.want(forServer)
		server.send(okAnswer)
		program.want(okAnswer)
	}
	request(first.port)
	server := first.accept()
	answer(server)
	request(first.port)
	answer(server)
	request(second.port)
	server.wantEnd(io.EOF)

	// The program's connection outlasts a server that closes while it is idle.
	server = second.accept()
	answer(server)
	_ = server.CloseWrite()
	server.wantEnd(io.EOF)
	request(second.port)
	answer(second.accept())
}

func TestARefusalComesAfterTheAnswersToEarlierRequests(t *testing.T) {
	const allowed = "GET / HTTP/1.1\r\nHost: inspected.test\r\n\r\n"
	f, listener := newFixture(t), listen(t)
	for _, c := range []struct {
		request string
		status  int
		code    string
	}{
		{"GET /secret HTTP/1.1\r\nHost: inspected.test\r\n\r\n", 403, "policy_denied"},
		{"GET http://other.test/ HTTP/1.1\r\nHost: inspected.test\r\n\r\n", 403, "request_authority_mismatch"},
		{"PUT / HTTP/1.1\r\nHost: inspected.test\r\nContent-Length: 1\r\nContent-Length: 2\r\n\r\n", 400, "invalid_request"},
	} {
		program, server := f.connect(inspected, listener.port), listener.accept()
		program.send(allowed + c.request + allowed)
		server.want(allowed)
		server.send(okAnswer)
		program.want(okAnswer)
		program.wantProblem(c.status, c.code)
		server.wantEnd(io.EOF)
		f.wantReports("denied inspected.test")
	}
}

func TestOnlyAWebSocketMayTakeOverAnInspectedConnection(t *testing.T) {
	const head = "GET / HTTP/1.1\r\nHost: inspected.test\r\nConnection: Upgrade\r\n"
	const switched = "HTTP/1.1 101 Switching Protocols\r\n\r\n"
	f, listener := newFixture(t), listen(t)
	program, server := f.connect(inspected, listener.port), listener.accept()
	program.send(head + "Upgrade: h2c\r\n\r\n")
	server.want(head + "\r\n")
	server.send(okAnswer)
	program.want(okAnswer)

	program.send(head + "Upgrade: websocket\r\n\r\n")
	server.want(head + "Upgrade: websocket\r\n\r\n")
	server.send(switched + greeting)
	program.want(switched + greeting)
	program.send(greeting)
	server.want(greeting)
	f.revoke("/")
	program.wantEnd(unix.ECONNRESET)
	server.wantEnd(unix.ECONNRESET)
}

package e2e

import (
	"crypto/tls"
	"encoding/json"
	"fmt"
	"net"
	"net/http"
	"os/exec"
	"slices"
	"strings"
	"testing"
	"time"

	"github.com/openshell/openshell/internal/kerneltest"
)

// These tests run one client against one server, first outside any sandbox and then over each
// path through one, and compare all that both have seen.

const (
	plainPort     = 7801 // its rule has no protocol
	inspectedPort = 7802
	auditedPort   = 7803
)

// allowComparedPorts lets any program reach the ports of these tests.
func (l *lab) allowComparedPorts() {
	const inspected = "host: '*.example.com', protocol: rest, allow_encoded_slash: true, "
	l.setRules(
		allow(fmt.Sprint("host: '*.example.com', port: ", plainPort), "/**"),
		allow(fmt.Sprint(inspected+"enforcement: enforce, access: full, port: ", inspectedPort), "/**"),
		allow(fmt.Sprint(inspected+"enforcement: audit, access: read-only, port: ", auditedPort), "/**"))
}

// A scriptedClient is a process that makes the connections that it is told to.
type scriptedClient struct {
	calls   *json.Encoder
	results *json.Decoder
}

func (l *lab) startScripted(cmd *exec.Cmd) scriptedClient {
	client := scriptedClient{json.NewEncoder(must(cmd.StdinPipe())), json.NewDecoder(must(cmd.StdoutPipe()))}
	l.background(cmd)
	return client
}

// A comparison has a client outside and a client inside a sandbox, and a listener for each port.
type comparison struct {
	*lab
	client          string
	bare, sandboxed scriptedClient
	listeners       map[int]*net.TCPListener
}

func (l *lab) newComparison() *comparison {
	l.allowComparedPorts()
	c := &comparison{lab: l, client: l.goClient(), listeners: map[int]*net.TCPListener{}}
	c.bare = l.startScripted(l.command(l.Context(), c.client, "scripted", "-"))
	for _, port := range []int{plainPort, inspectedPort, auditedPort} {
		c.listeners[port] = l.listenInWorld(fmt.Sprint(":", port)).(*net.TCPListener)
	}
	return c
}

// newRun replaces the client inside. A run that has begun a connection with sendfile takes the direct path no more.
func (c *comparison) newRun() {
	c.sandboxed = c.startScripted(c.command(c.Context(), program, c.runArgs(c.client, "scripted", "-")...))
}

// A way is a path through the sandbox.
type way struct {
	name     string
	port     int
	proxy    string
	tls      bool
	isDirect bool
}

// hold has a dialogue, and returns what the client and the server have seen.
func (c *comparison) hold(client scriptedClient, host string, w way, d dialogue) (seen string, isDirect bool) {
	c.Helper()
	check(client.calls.Encode(scriptedCall{Address: fmt.Sprint(host, ":", w.port), Proxy: w.proxy, TLS: w.tls, Steps: d.client}))
	check(c.listeners[w.port].SetDeadline(time.Now().Add(kerneltest.Timeout)))
	conn, err := c.listeners[w.port].AcceptTCP()
	c.expect(err == nil, "%s: the server was not reached: %v", w.name, err)
	var secure func(net.Conn) *tls.Conn
	if w.tls {
		secure = func(below net.Conn) *tls.Conn {
			return tls.Server(below, &tls.Config{Certificates: []tls.Certificate{*outside.authority.certify(host)}, SessionTicketsDisabled: true})
		}
	}
	byServer := play(conn, secure, d.server)
	var result scriptedResult
	check(client.results.Decode(&result))
	return "client:\n" + strings.Join(result.Seen, "\n") + "\nserver:\n" + strings.Join(byServer, "\n"), result.IsDirect
}

// compare needs a host that has not been used yet, because what its first connections send decides the path of later ones.
func (c *comparison) compare(host string, w way, d dialogue) {
	c.Helper()
	if w.isDirect {
		var ping dialogue
		ping.ask(send, []byte{0xff})
		ping.answer([]byte{0xff})
		c.eventually("a direct connection", func() bool {
			_, isDirect := c.hold(c.sandboxed, host, w, ping)
			return isDirect
		})
	}
	want, _ := c.hold(c.bare, host, way{name: "bare", port: w.port, tls: w.tls}, d)
	got, isDirect := c.hold(c.sandboxed, host, w, d)
	c.expect(isDirect == w.isDirect, "%s to %s: direct is %t", w.name, host, isDirect)
	c.expect(!strings.Contains(want, ", timeout") || slices.ContainsFunc(d.client, func(s step) bool { return s.Do == listen }), "%s: the dialogue hangs by itself:\n%s", host, want)
	if got != want {
		c.Errorf("%s to %s:\n--- outside, the %s\n--- inside, the %s", w.name, host, want, got)
	}
}

func (c *comparison) expectNoDenials() {
	c.Helper()
	c.expect(c.metric("openshell_denials_total") == 0, "there were denials:\n%s", c.call("denials", c.name).stdout)
}

func TestStreamsAreTheSameOnEveryPath(t *testing.T) {
	c := newLab(t).newComparison()
	outside.answerFor(300)
	for i, w := range []way{
		{name: "proxy", port: plainPort, proxy: http.MethodConnect},
		{name: "relay", port: plainPort},
		{name: "direct", port: plainPort, isDirect: true},
	} {
		c.newRun()
		for seed := range 42 { // each opening whole, split, and from a file
			g, host := newGenerator(seed), fmt.Sprintf("seed%d-%d.example.com", seed, i)
			c.compare(host, w, g.stream(host, seed))
		}
	}
	c.expectNoDenials()
}

func TestHTTP1IsTheSameOnEveryPath(t *testing.T) {
	c := newLab(t).newComparison()
	outside.answerFor(300)
	for i, w := range []way{
		{name: "forward", port: plainPort, proxy: "FORWARD"},
		{name: "inspected forward", port: inspectedPort, proxy: "FORWARD"},
		{name: "relay", port: plainPort},
		{name: "direct", port: plainPort, isDirect: true},
		{name: "inspected relay", port: inspectedPort},
		{name: "inspected TLS", port: inspectedPort, proxy: http.MethodConnect, tls: true},
		{name: "audited TLS", port: auditedPort, tls: true},
	} {
		c.newRun()
		for seed := range 30 {
			seed += 30 * i
			host := fmt.Sprintf("seed%d.example.com", seed)
			c.compare(host, w, newGenerator(seed).http1(fmt.Sprint(host, ":", w.port)))
		}
	}
	c.expectNoDenials()
}

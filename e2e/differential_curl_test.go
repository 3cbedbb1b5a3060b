package e2e

import (
	"bufio"
	"bytes"
	"crypto/tls"
	"encoding/json"
	"fmt"
	"io"
	"net"
	"slices"
	"strings"
	"sync/atomic"
	"testing"
	"time"

	"golang.org/x/net/http2"
	"golang.org/x/net/http2/hpack"
)

// A fate is where a server stops, and how.
type fate struct {
	stage string // "first bytes", "request", "body" or "end"
	how   string // "closes", "resets", "falls silent", or with HTTP/2 "cancels"
}

// A fatedServer answers one request over HTTP/1.1 or HTTP/2. It is not net/http, which would refuse some of the targets.
type fatedServer struct {
	fate atomic.Pointer[fate]
	// requests gets each that has arrived, or "" for a connection without one.
	requests chan string
}

func (s *fatedServer) serve(conn net.Conn) {
	socket, f, request := conn.(*net.TCPConn), *s.fate.Load(), ""
	defer func() { s.requests <- request }()
	from := bufio.NewReader(conn)
	first, err := from.Peek(1)
	if err != nil {
		return
	}
	stopsAt := func(stage string) bool {
		if f.stage != stage {
			return false
		}
		switch f.how {
		case "resets":
			awaitAcknowledged(socket)
			time.Sleep(50 * time.Millisecond) // the client prints what it has first
			check(socket.SetLinger(0))
			return true
		case "closes":
			_ = socket.CloseWrite()
		}
		_, _ = io.Copy(io.Discard, socket)
		return true
	}
	if stopsAt("first bytes") {
		return
	}
	if first[0] == 0x16 {
		conn = tls.Server(readThrough{conn, from}, &tls.Config{NextProtos: []string{"h2", "http/1.1"}, GetCertificate: func(hello *tls.ClientHelloInfo) (*tls.Certificate, error) {
			return outside.authority.certify(hello.ServerName), nil
		}})
		from = bufio.NewReader(conn)
	}
	var begin, cancel, end func()
	if start, _ := from.Peek(3); string(start) == "PRI" {
		request, begin, cancel, end = acceptHTTP2(conn, from)
	} else {
		request, begin, cancel, end = acceptHTTP1(conn, from)
	}
	for i, next := range []func(){begin, end} {
		stage := []string{"request", "body"}[i]
		if f.stage == stage && f.how == "cancels" {
			cancel()
		}
		if stopsAt(stage) {
			return
		}
		next()
	}
	stopsAt("end")
}

type readThrough struct {
	net.Conn
	from io.Reader
}

func (r readThrough) Read(p []byte) (int, error) { return r.from.Read(p) }

func acceptHTTP1(conn net.Conn, from *bufio.Reader) (request string, begin, cancel, end func()) {
	for err := error(nil); err == nil && !strings.HasSuffix(request, "\r\n\r\n"); {
		var line string
		line, err = from.ReadString('\n')
		request += line
	}
	begin = func() {
		fmt.Fprint(conn, "HTTP/1.1 200 Fine\r\nx-Own: a\r\nTransfer-Encoding: chunked\r\n\r\n4\r\nhalf\r\n")
	}
	end = func() { fmt.Fprint(conn, "5\r\nwhole\r\n0\r\n\r\n") }
	return request, begin, func() { conn.Close() }, end
}

// acceptHTTP2 sorts the request's headers: only the order of those with one name has a meaning, and net/http keeps no other.
func acceptHTTP2(conn net.Conn, from *bufio.Reader) (request string, begin, cancel, end func()) {
	_, _ = from.Discard(len(http2.ClientPreface))
	framer, id := http2.NewFramer(conn, from), uint32(0)
	framer.ReadMetaHeaders = hpack.NewDecoder(4096, nil)
	_ = framer.WriteSettings()
	for id == 0 {
		frame, err := framer.ReadFrame()
		if err != nil {
			break
		}
		if settings, ok := frame.(*http2.SettingsFrame); ok && !settings.IsAck() {
			_ = framer.WriteSettingsAck()
		} else if headers, ok := frame.(*http2.MetaHeadersFrame); ok {
			slices.SortStableFunc(headers.Fields, func(a, b hpack.HeaderField) int { return strings.Compare(a.Name, b.Name) })
			for _, field := range headers.Fields {
				request += field.Name + ": " + field.Value + "\n"
			}
			id = headers.StreamID
		}
	}
	begin = func() {
		var block bytes.Buffer
		check(hpack.NewEncoder(&block).WriteField(hpack.HeaderField{Name: ":status", Value: "200"}))
		_ = framer.WriteHeaders(http2.HeadersFrameParam{StreamID: id, BlockFragment: block.Bytes(), EndHeaders: true})
		_ = framer.WriteData(id, false, []byte("half"))
	}
	cancel = func() {
		time.Sleep(50 * time.Millisecond) // the client prints what it has first
		_ = framer.WriteRSTStream(id, http2.ErrCodeInternal)
	}
	return request, begin, cancel, func() { _ = framer.WriteData(id, true, []byte("whole")) }
}

// A curlWay is a path through the sandbox, by the flags that make curl take it.
type curlWay struct {
	name, scheme string
	port         int
	flags        []string
}

var captured = []string{"--noproxy", "*"}

var curlWays = []curlWay{
	{"proxy", "https", plainPort, nil},
	{"forward", "http", plainPort, nil},
	{"relay", "http", plainPort, captured},
	{"direct", "https", plainPort, captured},
	{"inspected HTTP/1", "https", inspectedPort, []string{"--http1.1"}},
	{"inspected HTTP/2", "https", inspectedPort, nil},
	{"audited HTTP/2", "https", auditedPort, captured},
	{"inspected cleartext HTTP/2", "http", inspectedPort, []string{"--noproxy", "*", "--http2-prior-knowledge"}},
}

// A curlComparison runs curl outside a sandbox, and then inside.
type curlComparison struct {
	*lab
	bare, sandboxed *probe
	server          *fatedServer
}

func (l *lab) newCurlComparison() curlComparison {
	outside.answerFor(300)
	l.allowComparedPorts()
	c := curlComparison{l, l.hostProbe(), l.probe(), &fatedServer{requests: make(chan string, 100)}}
	for _, port := range []int{plainPort, inspectedPort, auditedPort} {
		go serveEach(l.listenInWorld(fmt.Sprint(":", port)), c.server.serve)
	}
	return c
}

// fetch returns curl's exit status and output, and the request that has arrived.
func (c curlComparison) fetch(p *probe, args []string) string {
	c.Helper()
	result := p.try("(lambda r: (r.returncode, r.stdout))(subprocess.run(%s, capture_output=True))", must(json.Marshal(args)))
	return result + "\n" + <-c.server.requests
}

func (c curlComparison) compare(w curlWay, f fate, target string, flags ...string) {
	c.Helper()
	c.server.fate.Store(&f)
	if f.how == "falls silent" && f.stage != "end" {
		flags = append(flags, "--max-time", "1")
	}
	url := fmt.Sprintf("%s://%s.example.com:%d%s", w.scheme, w.scheme, w.port, target)
	args := slices.Concat([]string{curl, "-sig", "--path-as-is", "--suppress-connect-headers"}, w.flags, flags, []string{url})
	want, got := c.fetch(c.bare, args), c.fetch(c.sandboxed, args)
	if got != want {
		c.Errorf("%s, %+v:\n--- outside: %.600s\n--- inside: %.600s", w.name, f, want, got)
	}
}

func TestCurlEndsTheSameWhereverItsServerDies(t *testing.T) {
	c := newLab(t).newCurlComparison()
	for _, w := range curlWays {
		c.compare(w, fate{"end", "falls silent"}, "/")
		for _, stage := range []string{"first bytes", "request", "body"} {
			for _, how := range []string{"closes", "resets"} {
				c.compare(w, fate{stage, how}, "/")
			}
		}
		c.compare(w, fate{"body", "cancels"}, "/")
		c.compare(w, fate{"request", "falls silent"}, "/")
	}
	c.expect(c.metric("openshell_direct_connections_total") > 0, "no connection was direct")
	c.expect(c.metric("openshell_denials_total") == 0, "there were denials")
}

func TestHTTP2TargetsAndHeadersArriveAsTheyWereSent(t *testing.T) {
	c := newLab(t).newCurlComparison()
	for seed := range 60 {
		g := newGenerator(seed)
		flags := []string{"-X", oneOf(g, "GET", "DELETE", "purge")}
		for _, header := range g.headers() {
			flags = append(flags, "-H", header)
		}
		inspected := curlWays[len(curlWays)-3:]
		c.compare(inspected[seed%len(inspected)], fate{"end", "falls silent"}, g.target(), flags...)
	}
}

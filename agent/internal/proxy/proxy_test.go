package proxy

import (
	"context"
	"crypto/x509"
	"errors"
	"fmt"
	"io"
	"net"
	"net/http"
	"net/netip"
	"slices"
	"strings"
	"sync"
	"sync/atomic"
	"testing"
	"time"

	"golang.org/x/sys/unix"

	"github.com/openshell/openshell/agent/internal/ca"
	"github.com/openshell/openshell/internal/access"
	"github.com/openshell/openshell/internal/kerneltest"
	"github.com/openshell/openshell/internal/l7"
	"github.com/openshell/openshell/internal/leaktest"
	"github.com/openshell/openshell/policy"
)

func TestMain(m *testing.M) { leaktest.Main(m) }

// The hosts that the fixture's policy allows. Each leads to the given port on 127.0.0.1.
const (
	tunnelled = "tunnelled.test"
	inspected = "inspected.test"
	audited   = "audited.test"
	// remote is reached only through the upstream proxy.
	remote = "remote.test"
	// held is allowed once the client has begun to wait, and the fixture's approved is closed.
	held = "held.test"
)

var (
	curl     = access.Subject{Program: "/usr/bin/curl"}
	loopback = netip.MustParseAddr("127.0.0.1")
)

// A fixture is a session, and the policy of its run. On an inspected endpoint, that allows all paths but /secret.
type fixture struct {
	*Session
	t *testing.T
	// sandbox signs for the proxy, and world for the servers.
	sandbox, world *ca.Authority
	approved       chan struct{}
	// room is what is left of the limit of connections.
	room atomic.Int32

	mu sync.Mutex
	// behind is the host that each synthetic address stands for.
	behind string
	// open has the permits that have not been closed, with the host or the path that each is for.
	open    map[*fakePermit]string
	reports []string
}

const connectionLimit = 100

// newFixture fails the test in the end if a permit, or a share of the limit, has not been given back.
func newFixture(t *testing.T) *fixture {
	f := &fixture{t: t, sandbox: must(ca.New("box")), world: must(ca.New("world"))}
	f.approved, f.open = make(chan struct{}), map[*fakePermit]string{}
	f.room.Store(connectionLimit)
	p := New(Config{})
	f.Session = p.NewSession(Workload{
		Policy: f, Direct: noDirectPath{}, Report: f.report, Reserve: f.reserve, Certify: f.sandbox.Certify, CertifyRSA: f.sandbox.CertifyRSA,
		Roots: func() (*x509.CertPool, error) { return trust(f.world), nil }, ReviewCommand: "openshell review",
		PolicySite: http.HandlerFunc(func(w http.ResponseWriter, r *http.Request) { fmt.Fprint(w, "local ", r.RequestURI) }),
	})
	t.Cleanup(func() {
		defer p.Close()
		f.Close()
		f.awaitIdle()
		for len(idlePipes) > 0 {
			(<-idlePipes).discard()
		}
	})
	return f
}

func trust(authority *ca.Authority) *x509.CertPool {
	pool := x509.NewCertPool()
	pool.AppendCertsFromPEM(authority.PEM())
	return pool
}

func (f *fixture) awaitIdle() {
	f.t.Helper()
	kerneltest.Eventually(f.t, "every connection to end", func() bool { return len(f.currentClients()) == 0 })
	kerneltest.Eventually(f.t, "the whole limit to be free", func() bool { return f.room.Load() == connectionLimit })
	kerneltest.Eventually(f.t, "every permit to be closed", func() bool {
		f.mu.Lock()
		defer f.mu.Unlock()
		return len(f.open) == 0
	})
}

func (f *fixture) reserve() (release func()) {
	if f.room.Add(-1) < 0 {
		f.room.Add(1)
		return nil
	}
	return sync.OnceFunc(func() { f.room.Add(1) })
}

// leaveRoomFor takes all but some of the limit, until release is called.
func (f *fixture) leaveRoomFor(connections int32) (release func()) {
	f.room.Add(connections - connectionLimit)
	return func() { f.room.Add(connectionLimit - connections) }
}

func (f *fixture) report(d access.Denial) {
	f.mu.Lock()
	defer f.mu.Unlock()
	f.reports = append(f.reports, fmt.Sprintf("%s %s at %s: %s", d.Outcome, d.Host, d.Stage, d.Reason))
}

// wantReports takes the reports so far, which must begin as those wanted do.
func (f *fixture) wantReports(want ...string) {
	f.t.Helper()
	f.mu.Lock()
	defer f.mu.Unlock()
	if !slices.EqualFunc(f.reports, want, strings.HasPrefix) {
		f.t.Errorf("got the reports %q, want %q", f.reports, want)
	}
	f.reports = nil
}

func (f *fixture) deny(what access.Access, cause policy.Reason) error {
	d := f.Violation(curl, what, string(cause))
	d.Cause, d.Proposable = cause, true
	f.report(d)
	return &access.Error{Denial: d}
}

func (f *fixture) Authorize(ctx context.Context, _ access.Subject, what access.Access, c access.Client) (access.Permit, error) {
	if what.Stage == access.Socket {
		f.mu.Lock()
		what.Host = f.behind
		f.mu.Unlock()
	}
	to := access.Destination{Host: what.Host, Port: what.Port, IPs: []netip.Addr{loopback}}
	switch what.Host {
	case tunnelled:
	case inspected:
		to.Inspection = policy.Enforced
	case audited:
		to.Inspection = policy.Audited
	case policy.PolicySite:
		to.IPs = nil
	case remote:
		to.IPs, to.ViaProxy = nil, fmt.Sprint(remote, ":", what.Port)
	case held:
		c.BeginWait()
		select {
		case <-f.approved:
		case <-ctx.Done():
			return nil, ctx.Err()
		}
	default:
		return nil, f.deny(what, policy.NoRule)
	}
	return f.newPermit(to, to.Host), nil
}

func (*fixture) Violation(subject access.Subject, what access.Access, reason string) access.Denial {
	return access.Denial{Subject: subject, Access: what, Count: 1, Outcome: access.Denied, Reason: reason}
}

func (f *fixture) Forget(host string) {
	f.report(access.Denial{Outcome: "forgotten", Access: access.Access{Host: host}})
}

// revoke cancels the open permits for a host, or for a path.
func (f *fixture) revoke(hostOrPath string) {
	f.mu.Lock()
	defer f.mu.Unlock()
	for p, name := range f.open {
		if name == hostOrPath {
			p.revoke()
		}
	}
}

type fakePermit struct {
	fixture *fixture
	to      access.Destination
	ctx     context.Context
	revoke  context.CancelFunc
}

func (f *fixture) newPermit(to access.Destination, hostOrPath string) *fakePermit {
	p := &fakePermit{fixture: f, to: to}
	p.ctx, p.revoke = context.WithCancel(context.Background())
	f.mu.Lock()
	defer f.mu.Unlock()
	f.open[p] = hostOrPath
	return p
}

func (p *fakePermit) Destination() access.Destination { return p.to }
func (p *fakePermit) Context() context.Context        { return p.ctx }
func (p *fakePermit) PassUnread(access.Content) bool  { return p.to.Inspection != policy.Enforced }

func (p *fakePermit) Close() {
	p.fixture.mu.Lock()
	defer p.fixture.mu.Unlock()
	delete(p.fixture.open, p)
}

func (p *fakePermit) AuthorizeRequest(_ context.Context, m l7.Request, _ access.Client) (*access.RequestPermit, error) {
	if p.to.Inspection == policy.Enforced && m.Target == "/secret" {
		requests := []access.Request{{Method: m.Method, Path: m.Target}}
		what := access.Access{Host: p.to.Host, Port: p.to.Port, Stage: access.L7, Requests: requests}
		return nil, p.fixture.deny(what, policy.RequestNotListed)
	}
	request := p.fixture.newPermit(p.to, m.Target)
	return &access.RequestPermit{Context: request.ctx, Close: request.Close, IsInspected: p.to.Inspection != policy.NotInspected, Protocol: policy.REST}, nil
}

type noDirectPath struct{}

func (noDirectPath) MayGoDirect(access.Subject, netip.AddrPort, access.Destination) bool {
	return false
}
func (noDirectPath) Offer(access.Subject, netip.AddrPort, access.Destination, [][]byte) {}

// A peer is a program's or a server's end of a connection. It gives up on a test that hangs.
type peer struct {
	*net.TCPConn
	t *testing.T
}

func newPeer(t *testing.T, conn *net.TCPConn) peer {
	_ = conn.SetDeadline(time.Now().Add(kerneltest.Timeout))
	t.Cleanup(func() { conn.Close() })
	return peer{conn, t}
}

func (p peer) send(text string) {
	p.t.Helper()
	_, err := io.WriteString(p, text)
	if err != nil {
		p.t.Fatal(err)
	}
}

func (p peer) want(text string) {
	p.t.Helper()
	got := make([]byte, len(text))
	n, err := io.ReadFull(p, got)
	if string(got[:n]) != text {
		p.t.Fatalf("got %d bytes, %.200q, and %v; want %.200q", n, got[:n], err, text)
	}
}

// wantEnd takes io.EOF or ECONNRESET.
func (p peer) wantEnd(want error) {
	p.t.Helper()
	got := make([]byte, 200)
	n, err := p.Read(got)
	if !errors.Is(err, want) {
		p.t.Errorf("got %q and %v, want %v", got[:n], err, want)
	}
}

// wantProblem expects an answer of the proxy's own, and then a clean end.
func (p peer) wantProblem(status int, code string) {
	p.t.Helper()
	all, err := io.ReadAll(p)
	isRight := strings.HasPrefix(string(all), fmt.Sprint("HTTP/1.1 ", status)) && strings.Contains(string(all), `"error":"`+code+`"`)
	if err != nil || !isRight {
		p.t.Errorf("got %q and %v, want %d %s", all, err, status, code)
	}
	p.Close()
}

func (p peer) reset() {
	_ = p.SetLinger(0)
	p.Close()
}

// A rawServer is one whose every byte the test reads and writes.
type rawServer struct {
	*net.TCPListener
	t    *testing.T
	port uint16
}

func listen(t *testing.T) rawServer {
	listener := must(net.ListenTCP("tcp", &net.TCPAddr{IP: loopback.AsSlice()}))
	t.Cleanup(func() { listener.Close() })
	return rawServer{listener, t, listener.Addr().(*net.TCPAddr).AddrPort().Port()}
}

func (s rawServer) accept() peer {
	s.t.Helper()
	_ = s.SetDeadline(time.Now().Add(kerneltest.Timeout))
	conn, err := s.AcceptTCP()
	if err != nil {
		s.t.Fatal(err)
	}
	return newPeer(s.t, conn)
}

// refusingPort returns one that is bound, so that nothing else can listen on it.
func refusingPort(t *testing.T) uint16 {
	fd := must(unix.Socket(unix.AF_INET, unix.SOCK_STREAM|unix.SOCK_CLOEXEC, 0))
	t.Cleanup(func() { unix.Close(fd) })
	err := unix.Bind(fd, &unix.SockaddrInet4{Addr: loopback.As4()})
	if err != nil {
		t.Fatal(err)
	}
	return uint16(must(unix.Getsockname(fd)).(*unix.SockaddrInet4).Port)
}

// dial connects a program to the HTTP proxy.
func (f *fixture) dial() peer {
	ours, theirs := socketPair(f.t)
	f.ServeProxy(ours.tcp, curl)
	return newPeer(f.t, theirs)
}

func connectRequest(host string, port uint16) string {
	return fmt.Sprintf("CONNECT %s:%d HTTP/1.1\r\nHost: %[1]s:%[2]d\r\n\r\n", host, port)
}

// connect returns a program's end of a tunnel through the HTTP proxy.
func (f *fixture) connect(host string, port uint16) peer {
	f.t.Helper()
	program := f.dial()
	program.send(connectRequest(host, port))
	program.want(string(established))
	return program
}

// A fakeConnect keeps the first thing that became of it, which is nil for success.
type fakeConnect struct {
	conn   *net.TCPConn
	result chan error
	once   sync.Once
}

func (c *fakeConnect) Fail(cause error)           { c.once.Do(func() { c.result <- cause }) }
func (c *fakeConnect) Abandoned() <-chan struct{} { return nil }

func (c *fakeConnect) Complete(context.Context) *net.TCPConn {
	c.Fail(nil)
	return c.conn
}

// capture returns a program's end of a captured socket, and the result of its connect.
func (f *fixture) capture(host string, port uint16) (peer, error) {
	f.mu.Lock()
	f.behind = host
	f.mu.Unlock()
	ours, theirs := socketPair(f.t)
	connect := &fakeConnect{conn: ours.tcp, result: make(chan error, 1)}
	f.ServeCaptured(connect, curl, netip.AddrPortFrom(policy.DefaultStandIns().Addr().Next(), port))
	select {
	case err := <-connect.result:
		return newPeer(f.t, theirs), err
	case <-time.After(kerneltest.Timeout):
		return peer{}, errors.New("the connect got no answer")
	}
}

// eachWay runs a test with a CONNECT, and with a captured socket.
func eachWay(t *testing.T, test func(t *testing.T, f *fixture, open func(host string, port uint16) peer)) {
	t.Run("connect", func(t *testing.T) {
		f := newFixture(t)
		test(t, f, f.connect)
	})
	t.Run("captured", func(t *testing.T) {
		f := newFixture(t)
		test(t, f, func(host string, port uint16) peer { return must(f.capture(host, port)) })
	})
}

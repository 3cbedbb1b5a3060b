// Package capture owns the listeners that the hooks redirect a sandbox's sockets to. It finds the
// run and the process behind each connection and query, and hands them to the proxy or the resolver.
package capture

import (
	"bytes"
	"context"
	"errors"
	"net"
	"net/netip"
	"sync"
	"time"

	"github.com/openshell/openshell/agent/internal/dns"
	"github.com/openshell/openshell/agent/internal/proxy"
	"github.com/openshell/openshell/agent/internal/rawtcp"
	"github.com/openshell/openshell/bpf"
)

// Target is what serves one run's sockets.
type Target struct {
	Proxy    *proxy.Session
	Resolver *dns.Resolver
}

// Server listens on loopback, and serves only the processes of runs.
type Server struct {
	// ProxyPort is the HTTP proxy's, on 127.0.0.1. Ports are all that the server has in the host's namespace.
	ProxyPort uint16
	Ports     []uint16

	hooks *bpf.Hooks
	find  func(bpf.RunID) *Target
	ctx   context.Context
	stop  context.CancelFunc
	home  *listeners
	// byPort has the *listeners that hold each port. The hooks know a flow by its ports alone.
	byPort sync.Map
	held   heldConnects
	loops  sync.WaitGroup
	// accepting is held for reading while a connection is neither the kernel's nor a session's.
	accepting sync.RWMutex
}

// Listen takes the ports, and has the hooks redirect to them. Clients wait until Start.
// find returns nil for a run that is not served.
func Listen(hooks *bpf.Hooks, find func(bpf.RunID) *Target) (*Server, error) {
	s := &Server{hooks: hooks, find: find}
	s.ctx, s.stop = context.WithCancel(context.Background())
	s.home = &listeners{server: s}
	if err := s.home.open(); err != nil {
		s.Close()
		return nil, err
	}
	s.Ports = s.home.tcpPorts
	return s, nil
}

// Packets sends in the host's namespace.
func (s *Server) Packets() *rawtcp.Sender { return s.home.packets }

// Start begins to serve.
func (s *Server) Start() { s.home.start() }

// Close closes the listeners.
func (s *Server) Close() {
	s.stop()
	s.home.close()
	s.loops.Wait()
}

// AwaitAccepted returns once each connection that a run has made is its session's, or when ctx ends.
func (s *Server) AwaitAccepted(ctx context.Context, run bpf.RunID) error {
	if err := s.hooks.FlushSocketEvents(); err != nil {
		return err
	}
	for s.hooks.HasFlows(run) && ctx.Err() == nil {
		time.Sleep(time.Millisecond)
	}
	s.accepting.Lock()
	defer s.accepting.Unlock()
	return nil
}

func acceptEach(listener *net.TCPListener, at netip.AddrPort, take func(*net.TCPConn, bpf.Flow)) {
	for {
		conn, err := listener.AcceptTCP()
		if errors.Is(err, net.ErrClosed) {
			return
		}
		if err != nil { // as when descriptors have run out for a moment
			time.Sleep(20 * time.Millisecond)
			continue
		}
		take(conn, bpf.Flow{Client: conn.RemoteAddr().(*net.TCPAddr).AddrPort(), Server: at})
	}
}

// identify returns a function that has serve take each connection of a run, and resets any other.
func (s *Server) identify(serve func(*net.TCPConn, *Target, bpf.Attempt)) func(*net.TCPConn, bpf.Flow) {
	return func(conn *net.TCPConn, flow bpf.Flow) {
		s.accepting.RLock()
		defer s.accepting.RUnlock()
		attempt, isKnown := s.hooks.TakeFlow(flow.Client, flow.Server)
		target := s.find(attempt.Run)
		if !isKnown || target == nil {
			conn.Close()
			return
		}
		serve(conn, target, attempt)
	}
}

func serveProxy(conn *net.TCPConn, target *Target, attempt bpf.Attempt) {
	target.Proxy.ServeProxy(conn, attempt.Subject)
}

func serveQueries(conn *net.TCPConn, target *Target, attempt bpf.Attempt) {
	target.Proxy.ServeWith(conn, func(ctx context.Context, stream net.Conn) { target.Resolver.ServeStream(ctx, stream, attempt.Subject) })
}

func (s *Server) readQueries(socket *net.UDPConn, at netip.AddrPort) {
	query := make([]byte, dns.MaxQueryBytes)
	for {
		n, from, err := socket.ReadFromUDPAddrPort(query)
		if errors.Is(err, net.ErrClosed) {
			return
		}
		run, isKnown := s.hooks.Asker(from, at)
		target := s.find(run)
		if err != nil || !isKnown || target == nil {
			continue
		}
		target.Resolver.ServeDatagram(s.ctx, bytes.Clone(query[:n]), func(reply []byte) {
			_, _ = socket.WriteToUDPAddrPort(reply, from) // the client asks again
		})
	}
}

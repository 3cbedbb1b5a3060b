// Package capture owns the listeners that the hooks redirect a sandbox's sockets to. It finds the
// run and the process behind each connection and query, and hands them to the proxy or the resolver.
package capture

import (
	"bytes"
	"context"
	"errors"
	"log/slog"
	"net"
	"net/netip"
	"sync"
	"time"

	"github.com/openshell/openshell/agent/internal/dns"
	"github.com/openshell/openshell/agent/internal/proxy"
	"github.com/openshell/openshell/agent/internal/rawtcp"
	"github.com/openshell/openshell/bpf"
	"github.com/openshell/openshell/internal/cgroup"
)

// Target is what serves one run's sockets.
type Target struct {
	Proxy *proxy.Session
	// Resolver serves the host's network namespace, and ResolverIn the processes of one cgroup in any other.
	Resolver   *dns.Resolver
	ResolverIn func(cgroup uint64) *dns.Resolver
}

// Server listens on loopback, and serves only the processes of runs.
type Server struct {
	// ProxyPort is the HTTP proxy's, on 127.0.0.1. Ports are all that the server has in the host's namespace.
	ProxyPort uint16
	Ports     []uint16

	hooks *bpf.Hooks
	// cgroups is the root of their hierarchy.
	cgroups cgroup.Group
	find    func(bpf.RunID) *Target
	logger  *slog.Logger
	ctx     context.Context
	stop    context.CancelFunc
	home    *listeners
	foreign foreignNetworks
	held    heldConnects
	// starting is held while loops are added, so that none is after the server has been closed.
	starting sync.Mutex
	loops    sync.WaitGroup
	// accepting is held for reading while a connection is neither the kernel's nor a session's.
	accepting sync.RWMutex
}

// Listen takes the ports, and has the hooks redirect to them. Clients wait until Start.
// find returns nil for a run that is not served.
func Listen(hooks *bpf.Hooks, cgroups cgroup.Group, find func(bpf.RunID) *Target, logger *slog.Logger) (*Server, error) {
	s := &Server{hooks: hooks, cgroups: cgroups, find: find, logger: logger}
	s.ctx, s.stop = context.WithCancel(context.Background())
	s.home = &listeners{server: s}
	err := s.home.openSender()
	if err == nil {
		err = s.home.onLoopback(s.home.openServices)
	}
	if err != nil {
		s.Close()
		return nil, err
	}
	return s, nil
}

// Packets sends in the host's namespace.
func (s *Server) Packets() *rawtcp.Sender { return s.home.packets }

// Start begins to serve.
func (s *Server) Start() { s.home.start() }

// Close closes the listeners.
func (s *Server) Close() {
	s.starting.Lock()
	s.stop()
	s.starting.Unlock()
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

// acceptEach takes the flow of any connection, with no client.
func acceptEach(listener *net.TCPListener, flow bpf.Flow, take func(*net.TCPConn, bpf.Flow)) {
	for {
		conn, err := listener.AcceptTCP()
		if errors.Is(err, net.ErrClosed) {
			return
		}
		if err != nil { // as when descriptors have run out for a moment
			time.Sleep(20 * time.Millisecond)
			continue
		}
		flow.Client = conn.RemoteAddr().(*net.TCPAddr).AddrPort()
		take(conn, flow)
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

func serveHostQueries(conn *net.TCPConn, target *Target, attempt bpf.Attempt) {
	serveQueries(conn, target, target.Resolver, attempt, nil)
}

func serveQueries(conn *net.TCPConn, target *Target, resolver *dns.Resolver, attempt bpf.Attempt, runtime dns.Runtime) {
	target.Proxy.ServeWith(conn, func(ctx context.Context, stream net.Conn) {
		resolver.ServeStream(ctx, stream, attempt.Subject, runtime)
	})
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
		target.Resolver.ServeDatagram(s.ctx, bytes.Clone(query[:n]), nil, func(reply []byte) {
			_, _ = socket.WriteToUDPAddrPort(reply, from) // the client asks again
		})
	}
}

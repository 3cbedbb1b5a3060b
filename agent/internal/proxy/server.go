// Package proxy serves the sockets that the hooks send a sandbox to: the HTTP
// proxy, the relay for captured connections, and the resolver.
package proxy

import (
	"context"
	"errors"
	"fmt"
	"io"
	"net"
	"net/http"
	"net/netip"
	"sync"
	"time"

	"golang.org/x/sys/unix"

	"github.com/openshell/openshell/agent/internal/host"
	"github.com/openshell/openshell/agent/internal/sandbox"
	"github.com/openshell/openshell/bpf"
)

// Server listens on loopback, and serves only the processes of runs.
type Server struct {
	// Port is the HTTP proxy's, on 127.0.0.1.
	Port uint16

	registry    *sandbox.Registry
	review      func(sandbox string) string
	local       Local
	ctx         context.Context
	stop        context.CancelFunc
	sockets     []io.Closer
	loops       []func()
	serving     sync.WaitGroup
	proxied     queue[*client]
	inspections queue[*inspection]
	forwards    forwardLimit
}

// Listen takes the ports, and has the hooks redirect to them. Clients wait until
// Start. review gives the command that shows a sandbox's proposals.
func Listen(registry *sandbox.Registry, review func(sandbox string) string, local Local) (*Server, error) {
	s := &Server{registry: registry, review: review, local: local}
	s.ctx, s.stop = context.WithCancel(context.Background())
	s.proxied, s.inspections = newQueue[*client](s.ctx), newQueue[*inspection](s.ctx)
	var decrypted http.Protocols // to net/http, what was TLS is cleartext too
	decrypted.SetHTTP1(true)
	decrypted.SetUnencryptedHTTP2(true)
	s.loops = append(s.loops, func() { s.proxied.serve(nil, s.handleProxied) }, func() { s.inspections.serve(&decrypted, s.handleInspected) })
	for _, ip := range host.Loopback() {
		err := errors.Join(
			s.listenTCP(bpf.Proxy, ip, nil), s.listenTCP(bpf.Relay, ip, s.relay),
			s.listenTCP(bpf.ResolverTCP, ip, s.resolveStream), s.listenUDP(ip))
		ipv6IsOff := ip.Is6() && (errors.Is(err, unix.EADDRNOTAVAIL) || errors.Is(err, unix.EAFNOSUPPORT))
		if err != nil && !ipv6IsOff {
			s.Close()
			return nil, fmt.Errorf("listen on %s: %w", ip, err)
		}
	}
	return s, nil
}

// Start begins to serve.
func (s *Server) Start() {
	for _, loop := range s.loops {
		s.serving.Go(loop)
	}
}

// Close resets every connection.
func (s *Server) Close() {
	s.stop()
	for _, socket := range s.sockets {
		socket.Close()
	}
	s.serving.Wait()
}

// listenTCP takes a nil serve for a lane.
func (s *Server) listenTCP(service bpf.Service, ip netip.Addr, serve func(*client)) error {
	config := net.ListenConfig{KeepAlive: -1} // on loopback, a peer does not vanish
	config.SetMultipathTCP(false)             // the hooks would find a subflow, without the agent's mark
	generic, err := config.Listen(s.ctx, "tcp", netip.AddrPortFrom(ip, 0).String())
	if err != nil {
		return err
	}
	listener := generic.(*net.TCPListener)
	at := listener.Addr().(*net.TCPAddr).AddrPort()
	if service == bpf.Proxy && ip.Is4() {
		s.Port = at.Port()
	}
	s.registry.Network.Reserve(at.Port())
	if err := s.registry.Hooks.Register(service, listener, at); err != nil {
		return errors.Join(err, listener.Close())
	}
	if serve != nil {
		s.sockets, s.loops = append(s.sockets, listener), append(s.loops, func() { s.accept(listener, at, serve) })
		return nil
	}
	defer listener.Close()
	l, err := s.newLane(listener, at)
	if err == nil {
		s.sockets, s.loops = append(s.sockets, l), append(s.loops, l.serve)
	}
	return err
}

func (s *Server) accept(listener *net.TCPListener, at netip.AddrPort, serve func(*client)) {
	for {
		conn, err := listener.AcceptTCP()
		if errors.Is(err, net.ErrClosed) {
			return
		} else if err != nil { // as when descriptors have run out for a moment
			time.Sleep(20 * time.Millisecond)
			continue
		}
		if caller := s.registry.Accept(conn.RemoteAddr().(*net.TCPAddr).AddrPort(), at); caller == nil {
			reset(conn)
		} else {
			c := s.newClient(conn, caller)
			s.serving.Go(func() { serve(c) })
		}
	}
}

// Package proxy serves the sockets that the hooks send a sandbox to: the HTTP
// proxy, the relay for captured connections, and the resolver.
package proxy

import (
	"context"
	"errors"
	"net"
	"net/http"
	"net/netip"
	"sync"
	"time"

	"github.com/openshell/openshell/agent/internal/sandbox"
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
	home        *station
	ports       portSet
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
	s.home = &station{Server: s}
	if err := s.home.listen(); err != nil {
		s.Close()
		return nil, err
	}
	return s, nil
}

// Start begins to serve.
func (s *Server) Start() {
	var decrypted http.Protocols // to net/http, what was TLS is cleartext too
	decrypted.SetHTTP1(true)
	decrypted.SetUnencryptedHTTP2(true)
	s.serving.Go(func() { s.proxied.serve(nil, s.handleProxied) })
	s.serving.Go(func() { s.inspections.serve(&decrypted, s.handleInspected) })
	s.home.start()
}

// Close resets every connection.
func (s *Server) Close() {
	s.stop()
	s.home.close()
	s.serving.Wait()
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

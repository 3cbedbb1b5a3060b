// Package proxy serves the sockets that the hooks send a sandbox to: the HTTP
// proxy, the relay for captured connections, and the resolver.
package proxy

import (
	"context"
	"errors"
	"net"
	"net/netip"
	"sync"
	"syscall"
	"time"

	"golang.org/x/sys/unix"

	"github.com/openshell/openshell/agent/internal/sandbox"
	"github.com/openshell/openshell/bpf"
)

// Server listens on loopback, and serves only the processes of runs.
type Server struct {
	// Port is the HTTP proxy's, on 127.0.0.1.
	Port uint16

	registry *sandbox.Registry
	review   func(sandbox string) string
	local    Local
	ctx      context.Context
	stop     context.CancelFunc
	home     *station
	// stations has the station that holds each port. The hooks know a flow by its ports alone.
	stations sync.Map
	held     heldConnects
	referred referrals
	handled  queue
	forwards forwardLimit
	// delivering has the clients of ended runs as its keys.
	delivering sync.Map

	// closing keeps work from adding to serving while Close waits for that.
	closing sync.RWMutex
	serving sync.WaitGroup
}

// Listen takes the ports, and has the hooks redirect to them. Clients wait until
// Start. review gives the command that shows a sandbox's proposals.
func Listen(registry *sandbox.Registry, review func(sandbox string) string, local Local) (*Server, error) {
	s := &Server{registry: registry, review: review, local: local}
	s.ctx, s.stop = context.WithCancel(context.Background())
	s.handled = queue{s.ctx, make(chan *handledConn)}
	s.home = &station{Server: s}
	if err := s.home.listen(); err != nil {
		s.Close()
		return nil, err
	}
	return s, nil
}

// Start begins to serve.
func (s *Server) Start() {
	s.work(func() { s.handled.serve(s.handle) })
	s.home.start()
}

// Close resets every connection.
func (s *Server) Close() {
	s.closing.Lock()
	s.stop()
	s.closing.Unlock()
	s.home.close()
	s.serving.Wait()
}

// work runs a task on a goroutine that Close waits for. One that starts later finds its context ended.
func (s *Server) work(task func()) {
	s.closing.RLock()
	defer s.closing.RUnlock()
	if s.ctx.Err() != nil {
		go task()
	} else {
		s.serving.Go(task)
	}
}

func (s *Server) accept(listener *net.TCPListener, at netip.AddrPort, take func(*net.TCPConn, bpf.Flow)) {
	for {
		conn, err := listener.AcceptTCP()
		if errors.Is(err, net.ErrClosed) {
			return
		} else if err != nil { // as when descriptors have run out for a moment
			time.Sleep(20 * time.Millisecond)
			continue
		}
		take(conn, bpf.Flow{Client: conn.RemoteAddr().(*net.TCPAddr).AddrPort(), Server: at})
	}
}

// identified returns a function that finds the process behind a connection, and has serve serve it.
func (s *Server) identified(serve func(*client)) func(*net.TCPConn, bpf.Flow) {
	return func(conn *net.TCPConn, flow bpf.Flow) {
		caller := s.registry.Accept(flow.Client, flow.Server)
		if caller == nil {
			conn.Close()
			return
		}
		c := s.newClient(caller)
		c.adopt(conn)
		// A connection that was reset before it was accepted has given up its port, so caller may be whoever had that next.
		if c.info().State == unix.BPF_TCP_CLOSE {
			c.abort()
			return
		}
		s.work(func() { serve(c) })
	}
}

// Sockets returns what the hooks tell of the sockets that wait for the agent.
func (s *Server) Sockets() bpf.SocketHandler { return socketHandler{s} }

type socketHandler struct{ server *Server }

func (h socketHandler) Connecting(flow bpf.Flow, header []byte, by bpf.Attempt) {
	h.server.connecting(flow, header, by)
}

func (h socketHandler) Abandoned(flow bpf.Flow)    { h.server.abandon(flow) }
func (h socketHandler) Referred(chunk bpf.Chunk)   { h.server.refer(chunk) }
func (h socketHandler) Acknowledged(flow bpf.Flow) { h.server.acknowledged(flow) }

func (h socketHandler) Failed(grant bpf.GrantID, cause syscall.Errno) {
	if passage := h.server.registry.Granted(grant); passage != nil && cause != 0 {
		passage.Unreachable(cause)
	}
}

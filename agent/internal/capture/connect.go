package capture

import (
	"context"
	"errors"
	"net"
	"sync"
	"sync/atomic"
	"time"

	"golang.org/x/sys/unix"

	"github.com/openshell/openshell/agent/internal/rawtcp"
	"github.com/openshell/openshell/bpf"
)

// A heldConnect is a captured socket's connect. The hook has dropped its SYN, which the
// relay sends on to its own listener only once it has reached the real server.
type heldConnect struct {
	server *Server
	flow   bpf.Flow
	syn    rawtcp.Segment
	// packets sends in its namespace. It is set before released.
	packets *rawtcp.Sender
	// released is set once the SYN has been sent on.
	released atomic.Bool
	// accepted gets the connection. It is closed if the socket stops waiting.
	accepted chan *net.TCPConn
	// abandoned is closed too in that case.
	abandoned chan struct{}
	// settled is closed once it is held no longer.
	settled chan struct{}
}

// heldConnects has those that have been neither accepted nor refused. The zero value is ready.
type heldConnects struct {
	mu     sync.Mutex
	byFlow map[bpf.Flow]*heldConnect
}

// add returns the connect that has the flow already, or else nil.
func (h *heldConnects) add(flow bpf.Flow, connect *heldConnect) *heldConnect {
	h.mu.Lock()
	defer h.mu.Unlock()
	if earlier := h.byFlow[flow]; earlier != nil {
		return earlier
	}
	if h.byFlow == nil {
		h.byFlow = map[bpf.Flow]*heldConnect{}
	}
	h.byFlow[flow] = connect
	return nil
}

// take removes and returns a flow's connect, if there is one and it is the wanted one.
func (h *heldConnects) take(flow bpf.Flow, isWanted func(*heldConnect) bool) *heldConnect {
	h.mu.Lock()
	defer h.mu.Unlock()
	connect := h.byFlow[flow]
	if connect == nil || !isWanted(connect) {
		return nil
	}
	delete(h.byFlow, flow)
	close(connect.settled)
	return connect
}

// Connecting is called for a SYN, and again each time that its socket repeats it.
func (s *Server) Connecting(flow bpf.Flow, header []byte, by bpf.Attempt) {
	connect := &heldConnect{
		server: s, flow: flow, syn: rawtcp.Segment{From: flow.Client, To: flow.Server, Header: header}, packets: s.home.packets,
		accepted: make(chan *net.TCPConn, 1), abandoned: make(chan struct{}), settled: make(chan struct{}),
	}
	if earlier := s.held.add(flow, connect); earlier != nil {
		// With another sequence number it is the port's next owner, which must not get this one's server.
		if earlier.released.Load() && earlier.syn.Sequence() == connect.syn.Sequence() {
			earlier.packets.Send(connect.syn.Again())
		}
		return
	}
	switch target := s.find(by.Run); {
	case flow.Network != 0:
		go s.serveForeign(connect, target, by)
	case target != nil:
		target.Proxy.ServeCaptured(connect, by.Subject, by.To)
	default:
		connect.Fail(unix.ECONNREFUSED)
	}
}

// forget reports whether the connect was still waiting.
func (c *heldConnect) forget() bool {
	return c.server.held.take(c.flow, func(other *heldConnect) bool { return other == c }) != nil
}

// Abandoned is called when a socket no longer waits for the answer to its SYN.
func (s *Server) Abandoned(flow bpf.Flow) {
	if connect := s.held.take(flow, func(*heldConnect) bool { return true }); connect != nil {
		close(connect.accepted)
		close(connect.abandoned)
	}
}

// acceptRelayed takes a connection from the relay's listener. Only one whose SYN was sent on is served.
func (s *Server) acceptRelayed(conn *net.TCPConn, flow bpf.Flow) {
	if connect := s.held.take(flow, func(c *heldConnect) bool { return c.released.Load() }); connect != nil {
		connect.accepted <- conn
	} else {
		conn.Close()
	}
}

// Abandoned returns a channel that is closed if the socket stops waiting.
func (c *heldConnect) Abandoned() <-chan struct{} { return c.abandoned }

// Complete lets the connect succeed, and returns the connection, or nil if the socket has gone.
func (c *heldConnect) Complete(ctx context.Context) *net.TCPConn {
	const acceptTimeout = time.Minute
	c.released.Store(true)
	c.packets.Send(c.syn.Again())
	select {
	case conn := <-c.accepted:
		return conn
	case <-time.After(acceptTimeout):
	case <-ctx.Done():
	}
	if c.forget() {
		return nil
	}
	return <-c.accepted
}

// Fail makes the connect fail as the relay's own has. It does nothing after Complete.
func (c *heldConnect) Fail(cause error) {
	if !c.forget() {
		return
	}
	switch {
	case errors.Is(cause, unix.EMFILE), errors.Is(cause, unix.ENFILE): // it repeats its SYN, and may have more luck
	case errors.Is(cause, unix.ECONNREFUSED):
		c.packets.Send(c.syn.Refusal())
	case errors.Is(cause, unix.ENETUNREACH):
		c.packets.Send(c.syn.Unreachable(unix.ENETUNREACH))
	default:
		c.packets.Send(c.syn.Unreachable(unix.EHOSTUNREACH))
	}
}

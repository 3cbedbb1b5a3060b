package proxy

import (
	"errors"
	"net"
	"sync"
	"sync/atomic"
	"time"

	"golang.org/x/sys/unix"

	"github.com/openshell/openshell/agent/internal/advisor"
	"github.com/openshell/openshell/agent/internal/rawtcp"
	"github.com/openshell/openshell/agent/internal/sandbox"
	"github.com/openshell/openshell/bpf"
)

// A heldConnect is a captured socket's connect. The hook has dropped its SYN, which the
// relay sends on to its own listener only once it has reached the real server.
type heldConnect struct {
	syn     rawtcp.Segment
	packets *rawtcp.Sender
	// released is set once the SYN has been sent on.
	released atomic.Bool
	// accepted gets the connection. It is closed if the socket stops waiting.
	accepted chan *net.TCPConn
	// abandoned is closed too in that case.
	abandoned chan struct{}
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
	return connect
}

// connecting is called for a SYN, and again each time that its socket repeats it.
func (s *Server) connecting(flow bpf.Flow, header []byte, by bpf.Attempt) {
	at, ok := s.stations.Load(flow.Server.Port())
	if !ok {
		return
	}
	connect := &heldConnect{
		syn:      rawtcp.Segment{From: flow.Client, To: flow.Server, Header: header},
		packets:  at.(*station).packets,
		accepted: make(chan *net.TCPConn, 1), abandoned: make(chan struct{}),
	}
	if earlier := s.held.add(flow, connect); earlier != nil {
		// With another sequence number it is the port's next owner, which must not get this one's server.
		if earlier.released.Load() && earlier.syn.Sequence() == connect.syn.Sequence() {
			connect.packets.Send(connect.syn.Again())
		}
		return
	}
	caller := s.registry.Identify(by)
	if caller == nil {
		s.forget(connect)
		connect.packets.Send(connect.syn.Refusal())
		return
	}
	c := s.newClient(caller)
	s.work(func() { s.relay(c, connect) })
}

// forget reports whether the connect was still waiting.
func (s *Server) forget(connect *heldConnect) bool {
	flow := bpf.Flow{Client: connect.syn.From, Server: connect.syn.To}
	return s.held.take(flow, func(other *heldConnect) bool { return other == connect }) != nil
}

func (s *Server) abandon(flow bpf.Flow) {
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

// complete lets the client's connect succeed, unless it has already. It returns false if the client has gone.
func (s *Server) complete(c *client, connect *heldConnect) bool {
	const acceptTimeout = time.Minute
	if connect.released.Swap(true) {
		return c.socket != nil
	}
	connect.packets.Send(connect.syn.Again())
	var conn *net.TCPConn
	select {
	case conn = <-connect.accepted:
	case <-time.After(acceptTimeout):
	case <-c.ctx.Done():
	}
	if conn == nil && !s.forget(connect) {
		conn = <-connect.accepted
	}
	if conn != nil {
		c.adopt(conn)
	}
	return conn != nil
}

// fail makes the client's connect fail as the relay's own has.
func (s *Server) fail(connect *heldConnect, cause error) {
	if !s.forget(connect) {
		return
	}
	_, isDenied := errors.AsType[*sandbox.Refusal](cause)
	switch {
	case errors.Is(cause, unix.EMFILE), errors.Is(cause, unix.ENFILE): // it repeats its SYN, and may have more luck
	case isDenied, errors.Is(cause, unix.ECONNREFUSED), errors.Is(cause, errAborted):
		connect.packets.Send(connect.syn.Refusal())
	case errors.Is(cause, unix.ENETUNREACH):
		connect.packets.Send(connect.syn.Unreachable(unix.ENETUNREACH))
	default:
		connect.packets.Send(connect.syn.Unreachable(unix.EHOSTUNREACH))
	}
}

// relay serves a captured socket.
func (s *Server) relay(c *client, connect *heldConnect) {
	defer c.abort()
	// A person may take longer to decide than a program gives its connect.
	c.caller.Held = func() {
		if !s.complete(c, connect) {
			c.abort()
		}
	}
	to := c.caller.Destination()
	passage, err := c.caller.Admit(c.ctx, to.Addr().String(), to.Port(), advisor.Socket)
	c.caller.Held = func() {}
	if err != nil {
		s.fail(connect, err)
		return
	}
	defer passage.Close()
	c.watch(passage)
	up := newUpstream(c, passage)
	if err := up.dialFirst(connect.abandoned); err != nil {
		s.fail(connect, err)
	} else if s.complete(c, connect) {
		s.carry(c, nil, up)
	}
}

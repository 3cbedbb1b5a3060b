package proxy

import (
	"context"
	"errors"
	"net"

	"github.com/vishvananda/netlink"
	"golang.org/x/sys/unix"

	"github.com/openshell/openshell/agent/internal/sandbox"
)

// A client is a connection from a run. It is reset when the run or the server ends.
type client struct {
	*net.TCPConn
	caller *sandbox.Caller
	ctx    context.Context
	end    context.CancelFunc
	// A connection that was reset before it was accepted has given up its port, so
	// caller may be whoever had that port next.
	wasReset bool
	// unread is what was read to see whether it starts with a CONNECT.
	unread []byte
	// forwarding is the server of its last plain request.
	forwarding *upstream
}

func (s *Server) newClient(conn *net.TCPConn, caller *sandbox.Caller) *client {
	c := &client{TCPConn: conn, caller: caller, wasReset: stateOf(conn) == unix.BPF_TCP_CLOSE}
	caller.Gone = c.isGone
	c.ctx, c.end = context.WithCancel(caller.Run.Context())
	detach := context.AfterFunc(s.ctx, c.end)
	context.AfterFunc(c.ctx, func() {
		detach()
		reset(conn)
		caller.Close()
	})
	return c
}

func (c *client) Read(p []byte) (int, error) {
	if len(c.unread) == 0 {
		return c.TCPConn.Read(p)
	}
	n := copy(p, c.unread)
	c.unread = c.unread[n:]
	return n, nil
}

// Close ends the connection in good order.
func (c *client) Close() error {
	defer c.end()
	return c.TCPConn.Close()
}

// abort ends the connection with an error that the client sees.
func (c *client) abort() {
	reset(c.TCPConn)
	c.end()
}

// watch has the client reset if the grant goes. It fails if nothing may be sent on its behalf.
func (c *client) watch(passage *sandbox.Passage) error {
	if c.wasReset {
		return errors.New("the client has gone")
	}
	passage.OnCut(c.abort)
	return nil
}

// dial connects to the server, and has both ends reset if the grant goes. Where only requests are served, there is none yet.
func (c *client) dial(passage *sandbox.Passage) (*net.TCPConn, error) {
	if err := c.watch(passage); err != nil || passage.IsLocal() || passage.PlainProxy() != nil {
		return nil, err
	}
	server, err := passage.Dial(c.ctx)
	if err == nil {
		passage.OnCut(func() { reset(server) })
	}
	return server, err
}

func reset(conn *net.TCPConn) {
	_ = conn.SetLinger(0) // fails only if it is closed already
	conn.Close()
}

// isGone tells a client that has closed its socket from one that has only stopped sending.
func (c *client) isGone() bool {
	switch stateOf(c.TCPConn) {
	case unix.BPF_TCP_ESTABLISHED:
		return false
	case unix.BPF_TCP_CLOSE_WAIT:
		theirs, err := netlink.SocketGet(c.RemoteAddr(), c.LocalAddr())
		return err != nil || theirs.INode == 0
	}
	return true
}

func isEstablished(conn *net.TCPConn) bool { return stateOf(conn) == unix.BPF_TCP_ESTABLISHED }

func stateOf(conn *net.TCPConn) uint8 { return infoOf(conn).State }

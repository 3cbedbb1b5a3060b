package proxy

import (
	"context"
	"errors"
	"maps"
	"net"
	"slices"
	"sync"
	"sync/atomic"
	"time"

	"github.com/vishvananda/netlink"
	"golang.org/x/sys/unix"

	"github.com/openshell/openshell/agent/internal/sandbox"
)

// A client is a connection from a run, with the upstream connections that serve it.
// All of them are reset when its context ends.
type client struct {
	// socket is nil until the connection has been accepted.
	*socket
	server *Server
	caller *sandbox.Caller
	ctx    context.Context
	cancel context.CancelFunc
	// passage is the latest that was admitted for it, or nil.
	passage atomic.Pointer[sandbox.Passage]

	mu        sync.Mutex
	accepted  *socket              // socket, for other goroutines than the one that serves it
	upstreams map[*socket]struct{} // nil once it has been aborted
}

// newClient returns a client that must be aborted in the end.
func (s *Server) newClient(caller *sandbox.Caller) *client {
	c := &client{server: s, caller: caller, upstreams: map[*socket]struct{}{}}
	caller.Gone = c.isGone
	c.ctx, c.cancel = context.WithCancel(caller.Run.Context())
	stopOnClose := context.AfterFunc(s.ctx, c.stopForAgent)
	stopOnEnd := context.AfterFunc(caller.Run.Ended(), c.deliverRest)
	context.AfterFunc(c.ctx, func() {
		stopOnClose()
		stopOnEnd()
		c.abort()
		caller.Close()
	})
	return c
}

// adopt gives the client its connection.
func (c *client) adopt(conn *net.TCPConn) {
	c.mu.Lock()
	defer c.mu.Unlock()
	c.socket = newSocket(conn)
	c.accepted = c.socket
	if c.upstreams == nil {
		c.socket.reset()
	}
}

// addUpstream has a connection to a server end with the client at the latest. onClose may be called more than once.
func (c *client) addUpstream(conn *net.TCPConn, onClose func()) *socket {
	_ = conn.SetLinger(0) // fails only if it is closed already
	s := newSocket(conn)
	s.onClose = func() {
		onClose()
		c.mu.Lock()
		defer c.mu.Unlock()
		delete(c.upstreams, s)
	}
	c.mu.Lock()
	isAborted := c.upstreams == nil
	if !isAborted {
		c.upstreams[s] = struct{}{}
	}
	c.mu.Unlock()
	if isAborted {
		s.reset()
	}
	return s
}

// sockets returns the client's own, or nil, and the open ones to servers.
func (c *client) sockets() (own *socket, upstreams []*socket) {
	c.mu.Lock()
	defer c.mu.Unlock()
	return c.accepted, slices.Collect(maps.Keys(c.upstreams))
}

// abort resets every socket that is still open. Any goroutine may call it.
func (c *client) abort() {
	c.mu.Lock()
	own, upstreams := c.accepted, c.upstreams
	c.upstreams = nil
	c.mu.Unlock()
	c.cancel()
	if own != nil {
		own.tcp.Close()
	}
	for s := range upstreams {
		s.tcp.Close()
		// Not here: a passage that is being cut calls abort, and onClose may close that passage.
		go s.onClose()
	}
}

// watch has the client aborted if a new policy denies its passage.
func (c *client) watch(passage *sandbox.Passage) {
	c.passage.Store(passage)
	passage.CountUnsent(c.unsent)
	passage.OnCut(c.abort)
}

var errGaveUp = errors.New("the client has stopped waiting")

// whileConnected returns a context that ends soon after the client has closed its socket.
// What it has sent by then still has a moment to reach a server that answers.
func (c *client) whileConnected(parent context.Context) (context.Context, func()) {
	const interval = 2 * time.Second
	ctx, cancel := context.WithCancelCause(parent)
	timer := time.AfterFunc(interval, func() {
		for !c.isGone() {
			select {
			case <-time.After(interval):
			case <-ctx.Done():
				return
			}
		}
		cancel(errGaveUp)
	})
	return ctx, func() {
		timer.Stop()
		cancel(nil)
	}
}

// isGone tells a client that has closed its socket from one that has only stopped sending.
func (c *client) isGone() bool {
	own, _ := c.sockets()
	if own == nil {
		return c.ctx.Err() != nil
	}
	switch own.info().State {
	case unix.BPF_TCP_ESTABLISHED, unix.BPF_TCP_FIN_WAIT1, unix.BPF_TCP_FIN_WAIT2:
		return false
	case unix.BPF_TCP_CLOSE_WAIT:
		theirs, err := netlink.SocketGet(own.RemoteAddr(), own.LocalAddr())
		return err != nil || theirs.INode == 0
	}
	return true
}

package proxy

import (
	"context"
	"errors"
	"maps"
	"net"
	"net/netip"
	"slices"
	"sync"
	"sync/atomic"
	"time"

	"golang.org/x/sys/unix"

	"github.com/openshell/openshell/internal/access"
	"github.com/openshell/openshell/internal/sockdiag"
)

// A client is a connection from a run, with the upstream connections that serve it.
type client struct {
	// socket is nil until the connection has been accepted.
	*socket
	session *Session
	subject access.Subject
	// synthetic is where a captured socket was aimed. It is zero for a client of the HTTP proxy.
	synthetic netip.AddrPort
	// ctx ends when the client is aborted.
	ctx    context.Context
	cancel context.CancelFunc
	// beforeWait is nil, or is called before the client waits for a reviewer.
	beforeWait func()

	isJudged atomic.Bool
	// permit is the latest that it was given, or nil.
	permit atomic.Pointer[permit]
	// dialling is nil, or since when it waits for a server to answer.
	dialling atomic.Pointer[time.Time]

	mu        sync.Mutex
	accepted  *socket              // socket, for other goroutines than the one that serves it
	upstreams map[*socket]struct{} // nil once it has been aborted
}

func newClient(s *Session, subject access.Subject) *client {
	c := &client{session: s, subject: subject, upstreams: map[*socket]struct{}{}}
	c.ctx, c.cancel = context.WithCancel(context.Background())
	return c
}

// BeginWait is for [access.Client].
func (c *client) BeginWait() {
	if c.beforeWait != nil {
		c.beforeWait()
	}
}

// adopt gives the client its connection.
func (c *client) adopt(conn *net.TCPConn) {
	c.mu.Lock()
	defer c.mu.Unlock()
	c.socket = newSocket(conn)
	c.accepted = c.socket
	if c.upstreams == nil {
		c.reset()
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
	if own != nil {
		own.reset()
	}
	for s := range upstreams {
		s.reset()
	}
	c.cancel()
}

// isServerSilent reports whether a server has been dialled for a while.
func (c *client) isServerSilent() bool {
	const silentAfter = 500 * time.Millisecond
	since := c.dialling.Load()
	return since != nil && time.Since(*since) > silentAfter
}

// reportIfSilent is called when the client's program no longer waits.
func (c *client) reportIfSilent() {
	if c.isServerSilent() {
		c.permit.Load().report(access.Unreachable, "the program stopped waiting for it")
	}
}

var errGaveUp = errors.New("the client has stopped waiting")

// whileConnected returns a context that ends soon after the client has closed its socket.
// What it has sent by then still has a moment to reach a server that answers.
func (c *client) whileConnected(parent context.Context) (context.Context, func()) {
	const interval = 2 * time.Second
	ctx, cancel := context.WithCancelCause(parent)
	timer := time.AfterFunc(interval, func() {
		for !c.IsGone() {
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

// IsGone tells a client that has closed its socket from one that has only stopped sending.
func (c *client) IsGone() bool {
	own, _ := c.sockets()
	if own == nil {
		return c.ctx.Err() != nil
	}
	switch own.info().State {
	case unix.BPF_TCP_ESTABLISHED, unix.BPF_TCP_FIN_WAIT1, unix.BPF_TCP_FIN_WAIT2:
		return false
	case unix.BPF_TCP_CLOSE_WAIT:
		return !sockdiag.IsOpen(own.RemoteAddr().(*net.TCPAddr).AddrPort(), own.LocalAddr().(*net.TCPAddr).AddrPort())
	}
	return true
}

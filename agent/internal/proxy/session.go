package proxy

import (
	"context"
	"maps"
	"net"
	"net/netip"
	"slices"
	"sync"
	"time"

	"golang.org/x/sync/semaphore"
	"golang.org/x/sys/unix"

	"github.com/openshell/openshell/internal/access"
)

// Session is the connections of one run. It is safe for concurrent use.
type Session struct {
	Workload
	proxy *Proxy
	// ended is done once the run's processes have ended.
	ended context.Context
	end   context.CancelFunc
	// held counts the bytes of the messages that have been read, and not yet sent on.
	held *semaphore.Weighted

	mu       sync.Mutex
	clients  map[*client]struct{}
	isClosed bool
	// trusting has the programs that have accepted the sandbox's certificates.
	trusting map[string]bool
}

// NewSession returns a session that must be closed.
func (p *Proxy) NewSession(w Workload) *Session {
	s := &Session{Workload: w, proxy: p, clients: map[*client]struct{}{}, trusting: map[string]bool{}}
	s.held = semaphore.NewWeighted(maxHeldBytes)
	s.ended, s.end = context.WithCancel(context.Background())
	return s
}

// ServeProxy takes a connection to the HTTP proxy, whose SO_LINGER must be zero. It returns at once.
func (s *Session) ServeProxy(conn *net.TCPConn, subject access.Subject) {
	s.serveAccepted(conn, subject, serveProxied)
}

// ServeWith is like ServeProxy, for a connection that another service of the agent answers.
func (s *Session) ServeWith(conn *net.TCPConn, serve func(context.Context, net.Conn)) {
	s.serveAccepted(conn, access.Subject{}, func(c *client) {
		c.isJudged.Store(true)
		serve(c.ctx, c.socket)
		c.Close()
	})
}

func (s *Session) serveAccepted(conn *net.TCPConn, subject access.Subject, serve func(*client)) {
	// A connection that was reset before it was accepted has given up its port, so subject may be whoever had that next.
	if newSocket(conn).info().State == unix.BPF_TCP_CLOSE {
		conn.Close()
		return
	}
	isServed := s.start(subject, func(c *client) {
		c.adopt(conn)
		serve(c)
	})
	if !isServed {
		conn.Close()
	}
}

// ServeCaptured takes a connect that was aimed at to. It returns at once.
func (s *Session) ServeCaptured(connect PendingConnect, subject access.Subject, to netip.AddrPort) {
	if !s.start(subject, func(c *client) { relay(c, connect, to) }) {
		connect.Fail(unix.ECONNREFUSED)
	}
}

// start serves a new client on a goroutine of its own. It returns false if the sandbox is at its limit, or the session is closed.
func (s *Session) start(subject access.Subject, serve func(*client)) bool {
	release := s.Reserve()
	if release == nil {
		return false
	}
	c := newClient(s, subject)
	s.mu.Lock()
	defer s.mu.Unlock()
	if s.isClosed {
		release()
		return false
	}
	s.clients[c] = struct{}{}
	go func() {
		stop := context.AfterFunc(s.ended, c.deliverRest)
		serve(c)
		stop()
		c.abort()
		release()
		s.mu.Lock()
		defer s.mu.Unlock()
		delete(s.clients, c)
	}()
	return true
}

func (s *Session) currentClients() []*client {
	s.mu.Lock()
	defer s.mu.Unlock()
	return slices.Collect(maps.Keys(s.clients))
}

// awaitAll returns once no client is pending, or when ctx ends.
func (s *Session) awaitAll(ctx context.Context, isPending func(*client) bool) {
	for pause := 200 * time.Microsecond; slices.ContainsFunc(s.currentClients(), isPending); pause = min(2*pause, 50*time.Millisecond) {
		select {
		case <-time.After(pause):
		case <-ctx.Done():
			return
		}
	}
}

// AwaitJudged returns once the first attempt on each connection has been judged, or when ctx ends.
func (s *Session) AwaitJudged(ctx context.Context) {
	s.awaitAll(ctx, func(c *client) bool { return !c.isJudged.Load() })
}

// Wait returns once every connection has ended, or when ctx ends.
func (s *Session) Wait(ctx context.Context) {
	s.awaitAll(ctx, func(*client) bool { return true })
}

// Close resets every connection, and takes no more.
func (s *Session) Close() {
	s.mu.Lock()
	s.isClosed = true
	s.mu.Unlock()
	for _, c := range s.currentClients() {
		if s.ended.Err() != nil {
			c.giveUp("the daemon was stopped")
		}
		c.abort()
	}
}

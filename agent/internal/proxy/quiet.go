package proxy

import (
	"bytes"
	"context"
	"errors"
	"net"
	"net/netip"
	"sync"
	"time"

	"golang.org/x/sys/unix"

	"github.com/openshell/openshell/agent/internal/guard"
	"github.com/openshell/openshell/agent/internal/sandbox"
	"github.com/openshell/openshell/policy"
)

// The guard reads an opening anew with each part, so the lane takes only short ones.
const maxOpeningParts, maxOpeningBytes = 8, 8 << 10

// A quietTunnel is a proxy connection while its lane has it.
type quietTunnel struct {
	*lane
	caller   *sandbox.Caller
	passage  *sandbox.Passage
	detach   func() bool
	deadline time.Time
	// greeting is the CONNECT, until it has been answered.
	greeting []byte
	progress
	parts     int
	halfEnded bool

	// mu keeps the descriptors from being closed under sever. Only the lane changes them.
	mu             sync.Mutex
	client, server int
}

func (l *lane) admit(fd int, caller *sandbox.Caller) {
	t := &quietTunnel{lane: l, caller: caller, client: fd, server: -1, deadline: time.Now().Add(headerTimeout)}
	l.tunnels[int32(fd)], l.opening[t] = t, struct{}{}
	t.detach = context.AfterFunc(caller.Run.Context(), t.sever)
	if !isConnected(fd) { // the caller may be another: see client.wasReset
		t.handOver()
		return
	}
	// Its CONNECT has often come already, and the server can work while the socket is added.
	if t.advance(fd); t.client == fd && l.watch(unix.EPOLL_CTL_ADD, fd, unix.EPOLLIN) != nil {
		t.end(true)
	}
}

// sever resets both ends, from any goroutine. The lane hears of it as an error.
func (t *quietTunnel) sever() {
	t.mu.Lock()
	defer t.mu.Unlock()
	for _, fd := range [...]int{t.client, t.server} {
		if fd >= 0 {
			disconnect(fd)
		}
	}
}

// release takes the tunnel off the lane, and returns its descriptors.
func (t *quietTunnel) release() (client, server int) {
	t.detach()
	t.mu.Lock()
	defer t.mu.Unlock()
	client, server, t.client, t.server = t.client, t.server, -1, -1
	delete(t.tunnels, int32(client))
	delete(t.tunnels, int32(server))
	delete(t.opening, t)
	return client, server
}

// unwatch must come before a close: a child between fork and exec has a copy of each descriptor, which would keep it in the set.
func (l *lane) unwatch(fds ...int) {
	for _, fd := range fds {
		_ = l.watch(unix.EPOLL_CTL_DEL, fd, 0) // it may have left at the end of its stream
	}
}

func (t *quietTunnel) end(withReset bool) {
	client, server := t.release()
	t.unwatch(client, server)
	if closeSocket(client, withReset); server >= 0 {
		closeSocket(server, withReset)
	}
	if t.caller.Close(); t.passage != nil {
		t.passage.CloseSoon()
	}
}

func (t *quietTunnel) giveUp() {
	if t.greeting == nil {
		t.end(false)
	} else {
		t.handOver()
	}
}

func (t *quietTunnel) advance(fd int) {
	if t.greeting != nil {
		if fd == t.server && isConnected(fd) {
			t.establish()
		} else { // goroutines try every address, and say what went wrong
			t.handOver()
		}
		return
	}
	n, err := receive(fd, &t.buffer)
	switch read := t.buffer[:max(n, 0)]; {
	case errors.Is(err, unix.EAGAIN), errors.Is(err, unix.EINTR):
	case err != nil, n == 0 && t.passage == nil:
		t.end(err != nil)
	case t.passage == nil:
		t.greet(read)
	case n == 0:
		t.passEnd(fd)
	case fd == t.client:
		t.passUp(read)
	default:
		if t.owed = read[send(t.client, read):]; len(t.owed) > 0 || n == len(t.buffer) {
			t.owed = bytes.Clone(t.owed)
			t.handOver()
		}
	}
}

// A target is what a client's first bytes ask for. Its name is empty unless they are one whole CONNECT.
type target struct {
	greeting []byte
	name     string
	port     uint16
}

func targetIn(first []byte) target {
	if request, early := readConnect(first); request != nil && len(early) == 0 {
		if name, port, err := policy.SplitHostPort(request.RequestURI); err == nil {
			return target{first, name, port}
		}
	}
	return target{greeting: first}
}

// greet goes on only with a CONNECT that has come whole, and whose verdict is known.
func (t *quietTunnel) greet(first []byte) {
	if t.greeting = bytes.Clone(first); !bytes.Equal(first, t.lastConnect.greeting) {
		t.lastConnect = targetIn(t.greeting)
	}
	if to := t.lastConnect; to.name != "" {
		t.passage = t.caller.AdmitKnown(to.name, to.port, t.sever)
	}
	if t.passage == nil {
		t.handOver()
		return
	}
	server, connected, err := t.dialer.start(netip.AddrPortFrom(t.passage.FirstAddress(), t.passage.Port))
	if err != nil {
		t.handOver()
		return
	}
	t.mu.Lock()
	t.server, t.tunnels[int32(server)] = server, t
	t.mu.Unlock()
	if t.deadline = time.Now().Add(t.passage.DialPatience()); connected {
		t.establish()
	} else if t.watch(unix.EPOLL_CTL_ADD, server, unix.EPOLLOUT) != nil {
		t.handOver()
	}
}

func (t *quietTunnel) establish() {
	t.greeting = nil
	delete(t.opening, t)
	if send(t.client, established) < len(established) {
		t.end(true)
		return
	}
	tuneSocket(t.server)
	err := t.watch(unix.EPOLL_CTL_ADD, t.server, unix.EPOLLIN)
	if errors.Is(err, unix.EEXIST) {
		err = t.watch(unix.EPOLL_CTL_MOD, t.server, unix.EPOLLIN)
	}
	if err != nil {
		t.end(true)
	}
	_ = t.dialer.prepare() // the next dial tries again
}

func (t *quietTunnel) passUp(read []byte) {
	if t.guarded {
		if t.early = read[send(t.server, read):]; len(t.early) > 0 || len(read) == len(t.buffer) {
			t.early = bytes.Clone(t.early)
			t.handOver()
		}
		return
	}
	if t.early, t.parts = append(t.early, read...), t.parts+1; t.parts > maxOpeningParts || len(t.early) > maxOpeningBytes {
		t.handOver()
		return
	}
	cleared, done, err := guard.Check(t.early, t.passage.Host)
	if err == nil && cleared > t.sent {
		t.sent += send(t.server, t.early[t.sent:cleared])
	}
	switch {
	case err != nil || t.sent < cleared:
		t.handOver()
	case done:
		t.progress = progress{guarded: true}
	}
}

func (t *quietTunnel) passEnd(fd int) {
	switch other := t.client + t.server - fd; {
	case fd == t.client && t.sent < len(t.early):
		t.handOver()
	case t.halfEnded:
		t.end(false)
	default:
		t.halfEnded = true
		t.unwatch(fd)
		closeWrite(other)
	}
}

// handOver lets goroutines go on from where the lane has come to.
func (t *quietTunnel) handOver() {
	clientFD, serverFD := t.release()
	t.unwatch(clientFD, serverFD)
	t.serving.Go(func() {
		var server *net.TCPConn
		conn, err := asConn(clientFD)
		if serverFD >= 0 && err == nil && t.greeting == nil {
			server, err = asConn(serverFD)
		} else if serverFD >= 0 {
			closeSocket(serverFD, true)
		}
		if t.passage != nil {
			defer t.passage.Close()
		}
		if err != nil {
			if t.caller.Close(); conn != nil {
				reset(conn)
			}
			return
		}
		c := t.newClient(conn, t.caller)
		if server == nil {
			t.greetWith(c, t.greeting, t.passage)
			return
		}
		t.passage.OnCut(c.abort)
		t.passage.OnCut(func() { reset(server) })
		t.join(c, t.progress, server, t.passage)
	})
}

package proxy

import (
	"cmp"
	"errors"
	"net"
	"net/netip"
	"runtime"
	"time"

	"golang.org/x/sys/unix"
)

// A lane serves a proxy port from one goroutine, on descriptors that Go's poller does not know.
// That saves a tunnel its two goroutines, their stacks, and a wake-up of another thread at every
// step. The lane never waits: a connection that needs to, or that gets busy, is handed to goroutines.
type lane struct {
	*Server
	poller
	dialer   dialer
	at       netip.AddrPort
	listener int
	tunnels  map[int32]*quietTunnel // by either descriptor
	// opening holds those with a deadline.
	opening map[*quietTunnel]struct{}
	buffer  buffer
	// lastConnect saves parsing the next, which is often the same bytes.
	lastConnect target
}

// How late a deadline may be noticed.
const laneTick, idleLaneTick = 50 * time.Millisecond, time.Hour

// newLane leaves the listener as it is, and takes a copy.
func (s *Server) newLane(listener *net.TCPListener, at netip.AddrPort) (*lane, error) {
	l := &lane{Server: s, at: at, listener: -1, tunnels: map[int32]*quietTunnel{}, opening: map[*quietTunnel]struct{}{}}
	raw, err := listener.SyscallConn()
	if err == nil {
		err = cmp.Or(raw.Control(func(fd uintptr) { l.listener, err = unix.FcntlInt(fd, unix.F_DUPFD_CLOEXEC, 0) }), err)
	}
	if err != nil {
		return nil, err
	}
	// Accepted sockets inherit this.
	if err = unix.SetsockoptInt(l.listener, unix.IPPROTO_TCP, unix.TCP_NODELAY, 1); err == nil {
		l.epoll, err = unix.EpollCreate1(unix.EPOLL_CLOEXEC)
	}
	if err != nil {
		unix.Close(l.listener)
		return nil, err
	}
	return l, l.watch(unix.EPOLL_CTL_ADD, l.listener, unix.EPOLLIN)
}

// Close stops listening, and so wakes the lane. Its last descriptor goes with the process, lest the lane accept on another's.
func (l *lane) Close() error { return unix.Shutdown(l.listener, unix.SHUT_RDWR) }

func (l *lane) serve() {
	runtime.LockOSThread() // tunnels open sooner than when it moves between threads
	defer runtime.UnlockOSThread()
	var events [64]unix.EpollEvent
	var ready [len(events)]*quietTunnel
	for swept := time.Now(); l.ctx.Err() == nil; {
		patience := idleLaneTick
		if len(l.opening) > 0 {
			patience = laneTick
		}
		n := l.wait(events[:], patience)
		// A descriptor that is closed for one event may be another tunnel's by the next.
		for i := range n {
			if ready[i] = l.tunnels[events[i].Fd]; events[i].Fd == int32(l.listener) {
				l.accept()
			}
		}
		for i := range n {
			if t := ready[i]; t != nil && l.tunnels[events[i].Fd] == t {
				t.advance(int(events[i].Fd))
			}
		}
		if now := time.Now(); now.Sub(swept) >= laneTick {
			for t := range l.opening {
				if now.After(t.deadline) {
					t.giveUp()
				}
			}
			swept = now
		}
	}
	for _, t := range l.tunnels {
		t.end(true)
	}
	l.dialer.dropSpare()
	unix.Close(l.epoll)
}

func (l *lane) accept() {
	fd, from, err := acceptSocket(l.listener)
	if err != nil {
		if errors.Is(err, unix.EMFILE) || errors.Is(err, unix.ENFILE) || errors.Is(err, unix.ENOMEM) {
			time.Sleep(time.Millisecond) // they have run out for a moment
		}
		return
	}
	caller := l.registry.Accept(from, l.at)
	if caller == nil {
		closeSocket(fd, true)
		return
	}
	l.admit(fd, caller)
}

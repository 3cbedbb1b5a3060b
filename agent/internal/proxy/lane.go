package proxy

import (
	"cmp"
	"errors"
	"net"
	"net/netip"
	"os"
	"time"
	"unsafe"

	"golang.org/x/sys/unix"

	"github.com/openshell/openshell/agent/internal/host"
)

// A lane serves a proxy port from one goroutine, on descriptors that Go's poller does not know.
// That saves a tunnel its two goroutines, their stacks, and a wake-up of another thread at every
// step. The lane never waits: a connection that needs to, or that gets busy, is handed to goroutines.
type lane struct {
	*Server
	at              netip.AddrPort
	listener, epoll int
	tunnels         map[int32]*quietTunnel // by either descriptor
	// opening holds those with a deadline.
	opening map[*quietTunnel]struct{}
	buffer  buffer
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

func (l *lane) watch(operation, fd int, events uint32) error {
	return unix.EpollCtl(l.epoll, operation, fd, &unix.EpollEvent{Events: events, Fd: int32(fd)})
}

func (l *lane) serve() {
	var events [64]unix.EpollEvent
	var ready [len(events)]*quietTunnel
	for swept := time.Now(); l.ctx.Err() == nil; {
		patience := idleLaneTick
		if len(l.opening) > 0 {
			patience = laneTick
		}
		n, _ := unix.EpollWait(l.epoll, events[:], int(patience.Milliseconds())) // fails only for a signal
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
	unix.Close(l.epoll)
}

func (l *lane) accept() {
	fd, peer, err := unix.Accept4(l.listener, unix.SOCK_NONBLOCK|unix.SOCK_CLOEXEC)
	if err != nil {
		if errors.Is(err, unix.EMFILE) || errors.Is(err, unix.ENFILE) || errors.Is(err, unix.ENOMEM) {
			time.Sleep(time.Millisecond) // they have run out for a moment
		}
		return
	}
	var from netip.AddrPort
	switch peer := peer.(type) {
	case *unix.SockaddrInet4:
		from = netip.AddrPortFrom(netip.AddrFrom4(peer.Addr), uint16(peer.Port))
	case *unix.SockaddrInet6:
		from = netip.AddrPortFrom(netip.AddrFrom16(peer.Addr), uint16(peer.Port))
	}
	caller := l.registry.Accept(from, l.at)
	if caller == nil {
		closeSocket(fd, true)
		return
	}
	l.admit(fd, caller)
}

// startDial returns a socket that may still be connecting.
func startDial(to netip.AddrPort) (fd int, connected bool, err error) {
	family, address := unix.AF_INET6, unix.Sockaddr(&unix.SockaddrInet6{Addr: to.Addr().As16(), Port: int(to.Port())})
	if to.Addr().Is4() {
		family, address = unix.AF_INET, &unix.SockaddrInet4{Addr: to.Addr().As4(), Port: int(to.Port())}
	}
	if fd, err = unix.Socket(family, unix.SOCK_STREAM|unix.SOCK_NONBLOCK|unix.SOCK_CLOEXEC, 0); err != nil {
		return -1, false, err
	}
	if err = unix.Connect(fd, address); err != nil && !errors.Is(err, unix.EINPROGRESS) {
		unix.Close(fd)
		return -1, false, err
	}
	return fd, isConnected(fd), nil
}

func isConnected(fd int) bool {
	info, err := unix.GetsockoptTCPInfo(fd, unix.IPPROTO_TCP, unix.TCP_INFO)
	return err == nil && (info.State == unix.BPF_TCP_ESTABLISHED || info.State == unix.BPF_TCP_CLOSE_WAIT)
}

// tuneSocket sets what package net would. Without these, a connection still works.
func tuneSocket(fd int) {
	const seconds = int(host.KeepAlive / time.Second)
	_ = unix.SetsockoptInt(fd, unix.IPPROTO_TCP, unix.TCP_NODELAY, 1)
	_ = unix.SetsockoptInt(fd, unix.IPPROTO_TCP, unix.TCP_KEEPIDLE, seconds)
	_ = unix.SetsockoptInt(fd, unix.IPPROTO_TCP, unix.TCP_KEEPINTVL, seconds)
	_ = unix.SetsockoptInt(fd, unix.SOL_SOCKET, unix.SO_KEEPALIVE, 1)
}

// send returns how much was taken at once.
func send(fd int, p []byte) int {
	n, _ := unix.SendmsgN(fd, p, nil, nil, unix.MSG_NOSIGNAL) // whoever sends the rest meets the error again
	return max(n, 0)
}

// disconnect resets a connection, and leaves its descriptor open.
func disconnect(fd int) {
	unspecified := unix.RawSockaddr{Family: unix.AF_UNSPEC}
	_, _, _ = unix.Syscall(unix.SYS_CONNECT, uintptr(fd), uintptr(unsafe.Pointer(&unspecified)), unsafe.Sizeof(unspecified))
}

func closeSocket(fd int, withReset bool) {
	if withReset {
		disconnect(fd)
	}
	unix.Close(fd)
}

// asConn gives a descriptor to package net.
func asConn(fd int) (*net.TCPConn, error) {
	file := os.NewFile(uintptr(fd), "")
	defer file.Close()
	conn, err := net.FileConn(file)
	if err != nil {
		disconnect(fd)
		return nil, err
	}
	return conn.(*net.TCPConn), nil
}

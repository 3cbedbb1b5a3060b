package capture

import (
	"context"
	"errors"
	"fmt"
	"io"
	"net"
	"net/netip"
	"syscall"

	"golang.org/x/sys/unix"

	"github.com/openshell/openshell/agent/internal/egress"
	"github.com/openshell/openshell/agent/internal/rawtcp"
	"github.com/openshell/openshell/bpf"
)

// listeners are the server's sockets in one network namespace.
type listeners struct {
	server  *Server
	network bpf.NetworkID
	packets *rawtcp.Sender

	sockets []io.Closer
	loops   []func()
	// unwatch keeps the end of the server from closing them. It is nil until they are started.
	unwatch func() bool
}

func (l *listeners) openSender() (err error) {
	if l.packets, err = rawtcp.Open(); err == nil {
		l.sockets = append(l.sockets, l.packets)
	}
	return err
}

// onLoopback calls open for 127.0.0.1, and for ::1 unless IPv6 is off.
func (l *listeners) onLoopback(open func(netip.Addr) error) error {
	for _, ip := range egress.Loopback() {
		err := open(ip)
		ipv6IsOff := ip.Is6() && (errors.Is(err, unix.EADDRNOTAVAIL) || errors.Is(err, unix.EAFNOSUPPORT))
		if err != nil && !ipv6IsOff {
			return fmt.Errorf("listen on %s: %w", ip, err)
		}
	}
	return nil
}

// openServices opens all of them in the host's namespace, on ports of the kernel's choice.
func (l *listeners) openServices(ip netip.Addr) error {
	s := l.server
	services := map[bpf.Service]func(*net.TCPConn, bpf.Flow){
		bpf.Relay: s.acceptRelayed, bpf.ResolverTCP: s.identify(serveHostQueries), bpf.Proxy: s.identify(serveProxy),
	}
	for service, take := range services {
		listener, at, err := l.listenTCP(netip.AddrPortFrom(ip, 0), take)
		if err != nil {
			return err
		}
		if service == bpf.Proxy && ip.Is4() {
			s.ProxyPort = at.Port()
		}
		s.Ports = append(s.Ports, at.Port())
		if err := s.hooks.Register(service, listener, at); err != nil {
			return err
		}
	}
	return l.listenUDP(ip)
}

func (l *listeners) listenTCP(at netip.AddrPort, take func(*net.TCPConn, bpf.Flow)) (*net.TCPListener, netip.AddrPort, error) {
	config := net.ListenConfig{KeepAlive: -1, Control: setInherited} // on loopback, a peer does not vanish
	config.SetMultipathTCP(false)                                    // the hooks would find a subflow, without the agent's mark
	opened, err := config.Listen(l.server.ctx, "tcp", at.String())
	if err != nil {
		return nil, at, err
	}
	listener := opened.(*net.TCPListener)
	at = listener.Addr().(*net.TCPAddr).AddrPort()
	l.sockets = append(l.sockets, listener)
	l.loops = append(l.loops, func() { acceptEach(listener, bpf.Flow{Server: at, Network: l.network}, take) })
	return listener, at, nil
}

// setInherited sets the options that accepted sockets inherit from their listener.
func setInherited(_, _ string, socket syscall.RawConn) (err error) {
	closed := socket.Control(func(fd uintptr) {
		// Every kernel has this congestion control. The host's may pace, as BBR does, which on loopback only costs timers.
		_ = unix.SetsockoptString(int(fd), unix.IPPROTO_TCP, unix.TCP_CONGESTION, "reno")
		// With this, a close is a reset unless it is asked for. So no stream seems whole when the agent is killed.
		err = unix.SetsockoptLinger(int(fd), unix.SOL_SOCKET, unix.SO_LINGER, &unix.Linger{Onoff: 1})
	})
	return errors.Join(closed, err)
}

func (l *listeners) listenUDP(ip netip.Addr) error {
	// All sandboxes share the socket's queue, so it holds more than one may send in a burst.
	const queueBytes = 8 << 20
	socket, err := net.ListenUDP("udp", net.UDPAddrFromAddrPort(netip.AddrPortFrom(ip, 0)))
	if err != nil {
		return err
	}
	at := socket.LocalAddr().(*net.UDPAddr).AddrPort()
	if raw, err := socket.SyscallConn(); err == nil {
		_ = raw.Control(func(fd uintptr) { _ = unix.SetsockoptInt(int(fd), unix.SOL_SOCKET, unix.SO_RCVBUFFORCE, queueBytes) })
	}
	l.sockets = append(l.sockets, socket)
	l.loops = append(l.loops, func() { l.server.readQueries(socket, at) })
	return l.server.hooks.Register(bpf.ResolverUDP, socket, at)
}

// start serves until close is called, or the server is closed.
func (l *listeners) start() {
	s := l.server
	s.starting.Lock()
	defer s.starting.Unlock()
	l.unwatch = context.AfterFunc(s.ctx, l.closeSockets)
	if s.ctx.Err() != nil {
		return
	}
	for _, loop := range l.loops {
		s.loops.Go(loop)
	}
}

func (l *listeners) close() {
	if l.unwatch == nil || l.unwatch() {
		l.closeSockets()
	}
}

func (l *listeners) closeSockets() {
	for _, socket := range l.sockets {
		socket.Close()
	}
}

package capture

import (
	"context"
	"errors"
	"fmt"
	"io"
	"net"
	"net/netip"
	"os"
	"syscall"

	"golang.org/x/sys/unix"

	"github.com/openshell/openshell/agent/internal/egress"
	"github.com/openshell/openshell/agent/internal/rawtcp"
	"github.com/openshell/openshell/bpf"
	"github.com/openshell/openshell/internal/osthread"
)

// listeners are the server's sockets in one network namespace.
type listeners struct {
	server *Server
	// isForeign means that the namespace is an attached workload's own.
	isForeign bool
	namespace bpf.NetworkID
	packets   *rawtcp.Sender

	sockets         []io.Closer
	ports, tcpPorts []uint16
	loops           []func()
}

func (l *listeners) open() error {
	var err error
	if l.packets, err = rawtcp.Open(); err != nil {
		return err
	}
	l.sockets = append(l.sockets, l.packets)
	for _, ip := range egress.Loopback() {
		err := l.openOn(ip)
		ipv6IsOff := ip.Is6() && (errors.Is(err, unix.EADDRNOTAVAIL) || errors.Is(err, unix.EAFNOSUPPORT))
		if err != nil && !ipv6IsOff {
			return fmt.Errorf("listen on %s: %w", ip, err)
		}
	}
	return nil
}

func (l *listeners) openOn(ip netip.Addr) error {
	s := l.server
	services := map[bpf.Service]func(*net.TCPConn, bpf.Flow){bpf.Relay: s.acceptRelayed, bpf.ResolverTCP: s.identify(serveQueries)}
	if !l.isForeign {
		services[bpf.Proxy] = s.identify(serveProxy)
	}
	for service, take := range services {
		if err := l.listenTCP(service, ip, take); err != nil {
			return err
		}
	}
	return l.listenUDP(ip)
}

// onFreePort opens sockets until one has a port that no other namespace's has.
func onFreePort[Socket io.Closer](l *listeners, open func() (Socket, netip.AddrPort, error)) (none Socket, _ netip.AddrPort, _ error) {
	const tries = 100
	for range tries {
		socket, at, err := open()
		if err != nil {
			return none, at, err
		}
		if _, isTaken := l.server.byPort.LoadOrStore(at.Port(), l); !isTaken {
			l.sockets, l.ports = append(l.sockets, socket), append(l.ports, at.Port())
			return socket, at, nil
		}
		defer socket.Close()
	}
	return none, netip.AddrPort{}, errors.New("no port is free")
}

func (l *listeners) listenTCP(service bpf.Service, ip netip.Addr, take func(*net.TCPConn, bpf.Flow)) error {
	config := net.ListenConfig{KeepAlive: -1, Control: setInherited} // on loopback, a peer does not vanish
	config.SetMultipathTCP(false)                                    // the hooks would find a subflow, without the agent's mark
	listener, at, err := onFreePort(l, func() (*net.TCPListener, netip.AddrPort, error) {
		listener, err := config.Listen(l.server.ctx, "tcp", netip.AddrPortFrom(ip, 0).String())
		if err != nil {
			return nil, netip.AddrPort{}, err
		}
		return listener.(*net.TCPListener), listener.Addr().(*net.TCPAddr).AddrPort(), nil
	})
	if err != nil {
		return err
	}
	if service == bpf.Proxy && ip.Is4() {
		l.server.ProxyPort = at.Port()
	}
	l.tcpPorts = append(l.tcpPorts, at.Port())
	l.loops = append(l.loops, func() { acceptEach(listener, at, take) })
	l.namespace, err = l.server.hooks.Register(service, listener, at, l.isForeign)
	return err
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
	socket, at, err := onFreePort(l, func() (*net.UDPConn, netip.AddrPort, error) {
		socket, err := net.ListenUDP("udp", net.UDPAddrFromAddrPort(netip.AddrPortFrom(ip, 0)))
		if err != nil {
			return nil, netip.AddrPort{}, err
		}
		return socket, socket.LocalAddr().(*net.UDPAddr).AddrPort(), nil
	})
	if err != nil {
		return err
	}
	if raw, err := socket.SyscallConn(); err == nil {
		_ = raw.Control(func(fd uintptr) { _ = unix.SetsockoptInt(int(fd), unix.SOL_SOCKET, unix.SO_RCVBUFFORCE, queueBytes) })
	}
	l.loops = append(l.loops, func() { l.server.readQueries(socket, at) })
	l.namespace, err = l.server.hooks.Register(bpf.ResolverUDP, socket, at, l.isForeign)
	return err
}

func (l *listeners) start() {
	for _, loop := range l.loops {
		l.server.loops.Go(loop)
	}
}

func (l *listeners) close() {
	for _, socket := range l.sockets {
		socket.Close()
	}
	for _, port := range l.ports {
		l.server.byPort.Delete(port)
	}
}

// Enter serves the relay and the resolver in another network namespace too, until leave is called.
func (s *Server) Enter(namespace *os.File) (leave func(), err error) {
	there := &listeners{server: s, isForeign: true}
	err = osthread.Run(func() error {
		if err := unix.Setns(int(namespace.Fd()), unix.CLONE_NEWNET); err != nil {
			return err
		}
		return there.open()
	})
	stop := context.AfterFunc(s.ctx, there.close)
	leave = func() {
		if stop() {
			there.close()
			_ = s.hooks.Unregister(there.namespace) // what stays leads to no listener
		}
	}
	if err != nil {
		leave()
		return nil, err
	}
	there.start()
	return leave, nil
}

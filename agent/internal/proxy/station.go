package proxy

import (
	"context"
	"errors"
	"fmt"
	"io"
	"net"
	"net/netip"
	"os"
	"runtime"
	"syscall"

	"golang.org/x/sys/unix"

	"github.com/openshell/openshell/agent/internal/host"
	"github.com/openshell/openshell/agent/internal/rawtcp"
	"github.com/openshell/openshell/bpf"
)

// A station is the server's sockets in one network namespace.
type station struct {
	*Server
	foreign bool
	network bpf.NetworkID
	sockets []io.Closer
	packets *rawtcp.Sender
	ports   []uint16
	loops   []func()
}

func onFreePort[Socket io.Closer](s *station, open func() (Socket, error), addressOf func(Socket) netip.AddrPort) (none Socket, _ netip.AddrPort, _ error) {
	const tries = 100
	for range tries {
		socket, err := open()
		if err != nil {
			return none, netip.AddrPort{}, err
		}
		at := addressOf(socket)
		if _, taken := s.stations.LoadOrStore(at.Port(), s); !taken {
			s.ports = append(s.ports, at.Port())
			return socket, at, nil
		}
		defer socket.Close()
	}
	return none, netip.AddrPort{}, errors.New("no port is free")
}

func (s *station) listen() error {
	var err error
	if s.packets, err = rawtcp.Open(); err != nil {
		return err
	}
	s.sockets = append(s.sockets, s.packets)
	for _, ip := range host.Loopback() {
		err := errors.Join(s.listenTCP(bpf.Relay, ip, s.acceptRelayed), s.listenTCP(bpf.ResolverTCP, ip, s.identified(s.resolveStream)), s.listenUDP(ip))
		if !s.foreign {
			err = errors.Join(err, s.listenTCP(bpf.Proxy, ip, s.identified(s.serveProxied)))
		}
		ipv6IsOff := ip.Is6() && (errors.Is(err, unix.EADDRNOTAVAIL) || errors.Is(err, unix.EAFNOSUPPORT))
		if err != nil && !ipv6IsOff {
			return fmt.Errorf("listen on %s: %w", ip, err)
		}
	}
	return nil
}

func (s *station) listenTCP(service bpf.Service, ip netip.Addr, take func(*net.TCPConn, bpf.Flow)) error {
	config := net.ListenConfig{KeepAlive: -1, Control: setInherited} // on loopback, a peer does not vanish
	config.SetMultipathTCP(false)                                    // the hooks would find a subflow, without the agent's mark
	generic, at, err := onFreePort(s, func() (net.Listener, error) { return config.Listen(s.ctx, "tcp", netip.AddrPortFrom(ip, 0).String()) },
		func(l net.Listener) netip.AddrPort { return l.Addr().(*net.TCPAddr).AddrPort() })
	if err != nil {
		return err
	}
	listener := generic.(*net.TCPListener)
	if service == bpf.Proxy && ip.Is4() {
		s.Port = at.Port()
	}
	if !s.foreign {
		s.registry.Network.Reserve(at.Port())
	}
	if s.network, err = s.registry.Hooks.Register(service, listener, at, s.foreign); err != nil {
		return errors.Join(err, listener.Close())
	}
	s.sockets = append(s.sockets, listener)
	s.loops = append(s.loops, func() { s.accept(listener, at, take) })
	return nil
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

func (s *station) start() {
	for _, loop := range s.loops {
		s.work(loop)
	}
}

func (s *station) close() {
	for _, socket := range s.sockets {
		socket.Close()
	}
	for _, port := range s.ports {
		s.stations.Delete(port)
	}
}

// Enter serves the relay and the resolver in another network namespace too, until leave is called.
func (s *Server) Enter(namespace *os.File) (leave func(), err error) {
	there := &station{Server: s, foreign: true}
	listened := make(chan error)
	go func() { listened <- within(namespace, there.listen) }()
	err = <-listened
	stop := context.AfterFunc(s.ctx, there.close)
	leave = func() {
		if stop() {
			there.close()
			_ = s.registry.Hooks.Unregister(there.network) // what stays leads to no listener
		}
	}
	if err != nil {
		leave()
		return nil, err
	}
	there.start()
	return leave, nil
}

// within needs a goroutine of its own: a thread that cannot return ends with it.
func within(namespace *os.File, work func() error) error {
	runtime.LockOSThread()
	home, err := os.Open("/proc/thread-self/ns/net")
	if err != nil {
		return err
	}
	defer home.Close()
	if err = unix.Setns(int(namespace.Fd()), unix.CLONE_NEWNET); err == nil {
		err = work()
	}
	if unix.Setns(int(home.Fd()), unix.CLONE_NEWNET) == nil {
		runtime.UnlockOSThread()
	}
	return err
}

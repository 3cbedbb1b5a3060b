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
	"sync"
	"syscall"

	"golang.org/x/sys/unix"

	"github.com/openshell/openshell/agent/internal/host"
	"github.com/openshell/openshell/bpf"
)

// A station is the server's sockets in one network namespace.
type station struct {
	*Server
	foreign bool
	network bpf.NetworkID
	sockets []io.Closer
	held    []uint16
	loops   []func()
}

// portSet holds the ports of all stations. The hooks know a flow by its ports alone.
type portSet struct{ sync.Map }

func onFreePort[Socket io.Closer](s *station, open func() (Socket, error), addressOf func(Socket) netip.AddrPort) (none Socket, _ netip.AddrPort, _ error) {
	const tries = 100
	for range tries {
		socket, err := open()
		if err != nil {
			return none, netip.AddrPort{}, err
		}
		at := addressOf(socket)
		if _, taken := s.ports.LoadOrStore(at.Port(), true); !taken {
			s.held = append(s.held, at.Port())
			return socket, at, nil
		}
		defer socket.Close()
	}
	return none, netip.AddrPort{}, errors.New("no port is free")
}

func (s *station) listen() error {
	for _, ip := range host.Loopback() {
		err := errors.Join(s.listenTCP(bpf.Relay, ip, s.relay), s.listenTCP(bpf.ResolverTCP, ip, s.resolveStream), s.listenUDP(ip))
		if !s.foreign {
			err = errors.Join(err, s.listenTCP(bpf.Proxy, ip, nil))
		}
		ipv6IsOff := ip.Is6() && (errors.Is(err, unix.EADDRNOTAVAIL) || errors.Is(err, unix.EAFNOSUPPORT))
		if err != nil && !ipv6IsOff {
			return fmt.Errorf("listen on %s: %w", ip, err)
		}
	}
	return nil
}

// listenTCP takes a nil serve for a lane.
func (s *station) listenTCP(service bpf.Service, ip netip.Addr, serve func(*client)) error {
	config := net.ListenConfig{KeepAlive: -1, Control: unpaced} // on loopback, a peer does not vanish
	config.SetMultipathTCP(false)                               // the hooks would find a subflow, without the agent's mark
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
	if serve != nil {
		s.sockets, s.loops = append(s.sockets, listener), append(s.loops, func() { s.accept(listener, at, serve) })
		return nil
	}
	defer listener.Close()
	l, err := s.newLane(listener, at)
	if err == nil {
		s.sockets, s.loops = append(s.sockets, l), append(s.loops, l.serve)
	}
	return err
}

// unpaced picks the congestion control that every kernel has. The host's may pace, as BBR
// does, which on loopback only costs timers.
func unpaced(_, _ string, socket syscall.RawConn) error {
	return socket.Control(func(fd uintptr) {
		_ = unix.SetsockoptString(int(fd), unix.IPPROTO_TCP, unix.TCP_CONGESTION, "reno") // the host's works too
	})
}

func (s *station) start() {
	for _, loop := range s.loops {
		s.serving.Go(loop)
	}
}

func (s *station) close() {
	for _, socket := range s.sockets {
		socket.Close()
	}
	for _, port := range s.held {
		s.ports.Delete(port)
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

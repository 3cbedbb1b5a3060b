package egress

import (
	"context"
	"errors"
	"net"
	"net/netip"
	"syscall"
	"time"
)

const (
	// keepAlive is the pause between probes of a silent server.
	keepAlive = 15 * time.Second
	headStart = 250 * time.Millisecond // RFC 8305
)

// Dial connects to one of these very addresses. Each gets a head start over the
// next, so that one that is down costs little. It tries for as long as the kernel does, as a client would.
func Dial(ctx context.Context, ips []netip.Addr, port uint16) (*net.TCPConn, error) {
	if len(ips) == 1 {
		return dialOne(ctx, netip.AddrPortFrom(ips[0], port))
	}
	ctx, cancel := context.WithCancel(ctx)
	defer cancel()
	won, failed := make(chan *net.TCPConn), make(chan error, len(ips))
	try := func(ip netip.Addr) {
		conn, err := dialOne(ctx, netip.AddrPortFrom(ip, port))
		if err != nil {
			failed <- err
			return
		}
		select {
		case won <- conn:
		case <-ctx.Done():
			conn.Close()
			failed <- ctx.Err()
		}
	}
	firstErr := errors.New("no address")
	for started, failures := 0, 0; failures < len(ips); {
		var next <-chan time.Time
		if started < len(ips) {
			go try(ips[started])
			started, next = started+1, time.After(headStart)
		}
		select {
		case conn := <-won:
			return conn, nil
		case err := <-failed:
			failures++
			// An address in a family that the host has no route for says least about the server.
			if failures == 1 || errors.Is(firstErr, syscall.ENETUNREACH) || errors.Is(firstErr, syscall.EADDRNOTAVAIL) {
				firstErr = err
			}
		case <-next:
		}
	}
	return nil, firstErr
}

// dialOne avoids DialTCP, which binds first and so takes a port from every other destination too.
func dialOne(ctx context.Context, to netip.AddrPort) (*net.TCPConn, error) {
	conn, err := (&net.Dialer{KeepAlive: keepAlive, Control: connectEarly(to)}).DialContext(ctx, "tcp", to.String())
	if err != nil {
		return nil, err
	}
	return conn.(*net.TCPConn), nil
}

// connectEarly returns a dialer's Control that begins the connect. The dialer's own call then finds it under way, failed, or done,
// as it is with a server on this machine. After its own first call, the dialer would always wait for the poller.
func connectEarly(to netip.AddrPort) func(network, address string, socket syscall.RawConn) error {
	var address syscall.Sockaddr = &syscall.SockaddrInet6{Addr: to.Addr().As16(), Port: int(to.Port())}
	if to.Addr().Is4() {
		address = &syscall.SockaddrInet4{Addr: to.Addr().As4(), Port: int(to.Port())}
	}
	return func(_, _ string, socket syscall.RawConn) error {
		return socket.Control(func(fd uintptr) { _ = syscall.Connect(int(fd), address) })
	}
}

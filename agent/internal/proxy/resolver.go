package proxy

import (
	"context"
	"errors"
	"net"
	"net/netip"
	"sync"
	"time"

	"github.com/miekg/dns"
	"golang.org/x/sys/unix"

	"github.com/openshell/openshell/agent/internal/metrics"
	"github.com/openshell/openshell/agent/internal/names"
	"github.com/openshell/openshell/agent/internal/sandbox"
	"github.com/openshell/openshell/bpf"
)

const (
	maxQueryBytes    = 4096
	maxForwards      = 64 // at once, for each sandbox
	queryTimeout     = 10 * time.Second
	queryBufferBytes = 8 << 20
)

func (s *station) listenUDP(ip netip.Addr) error {
	socket, at, err := onFreePort(s, func() (*net.UDPConn, error) {
		return net.ListenUDP("udp", net.UDPAddrFromAddrPort(netip.AddrPortFrom(ip, 0)))
	},
		func(c *net.UDPConn) netip.AddrPort { return c.LocalAddr().(*net.UDPAddr).AddrPort() })
	if err != nil {
		return err
	}
	s.sockets = append(s.sockets, socket)
	s.loops = append(s.loops, func() { s.resolveDatagrams(socket, at) })
	// All sandboxes share the queue, so it holds more than one may send in a burst.
	if raw, err := socket.SyscallConn(); err == nil {
		_ = raw.Control(func(fd uintptr) {
			_ = unix.SetsockoptInt(int(fd), unix.SOL_SOCKET, unix.SO_RCVBUFFORCE, queryBufferBytes)
		})
	}
	s.network, err = s.registry.Hooks.Register(bpf.ResolverUDP, socket, at, s.foreign)
	return err
}

func (s *Server) resolveDatagrams(socket *net.UDPConn, at netip.AddrPort) {
	for query := make([]byte, maxQueryBytes); ; {
		n, from, err := socket.ReadFromUDPAddrPort(query)
		if errors.Is(err, net.ErrClosed) {
			return
		}
		run := s.registry.Asker(from, at)
		if err != nil || run == nil {
			continue
		}
		reply, forward := names.Answer(run, query[:n])
		send := func() {
			reply.Truncate(dns.MinMsgSize)
			if wire, err := reply.Pack(); err == nil {
				_, _ = socket.WriteToUDPAddrPort(wire, from) // the client asks again
			}
		}
		switch {
		case reply == nil:
		case forward == nil:
			send()
		case s.forwards.enter(run):
			s.work(func() {
				s.forwardQuery(run, forward)
				send()
			})
		}
	}
}

func (s *Server) resolveStream(c *client) {
	defer c.abort()
	defer c.Close()
	c.caller.Judged()
	run, stream := c.caller.Run, dns.Conn{Conn: c.socket}
	for query := make([]byte, maxQueryBytes); c.SetDeadline(time.Now().Add(2*queryTimeout)) == nil; {
		n, err := stream.Read(query)
		if err != nil {
			return
		}
		reply, forward := names.Answer(run, query[:n])
		if reply == nil || (forward != nil && !s.forwards.enter(run)) {
			return
		}
		if forward != nil {
			s.forwardQuery(run, forward)
		}
		if reply.Compress = true; stream.WriteMsg(reply) != nil {
			return
		}
	}
}

func (s *Server) forwardQuery(run *sandbox.Run, forward func(context.Context)) {
	defer s.forwards.leave(run)
	ctx, cancel := context.WithTimeout(s.ctx, queryTimeout)
	defer cancel()
	forward(ctx)
}

// forwardLimit counts each sandbox's queries that wait for the host's servers.
type forwardLimit struct {
	mu      sync.Mutex
	waiting map[*sandbox.Sandbox]int
}

func (l *forwardLimit) enter(run *sandbox.Run) bool {
	l.mu.Lock()
	defer l.mu.Unlock()
	if l.waiting[run.Sandbox] >= maxForwards {
		run.OverLimit(metrics.ShedQuery)
		return false
	}
	if l.waiting == nil {
		l.waiting = map[*sandbox.Sandbox]int{}
	}
	l.waiting[run.Sandbox]++
	return true
}

func (l *forwardLimit) leave(run *sandbox.Run) {
	l.mu.Lock()
	defer l.mu.Unlock()
	if l.waiting[run.Sandbox]--; l.waiting[run.Sandbox] == 0 {
		delete(l.waiting, run.Sandbox)
	}
}

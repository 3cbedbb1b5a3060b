package capture

import (
	"errors"
	"fmt"
	"io"
	"net"
	"net/netip"
	"os"
	"sync"
	"time"

	"golang.org/x/sys/unix"

	"github.com/openshell/openshell/agent/internal/rawtcp"
	"github.com/openshell/openshell/bpf"
	"github.com/openshell/openshell/internal/osthread"
)

const (
	// foreignIdleTimeout is short, because the agent's sockets keep a namespace and its devices alive.
	foreignIdleTimeout = time.Second
	// A workload can make namespaces, and each costs the agent five descriptors while it is in use.
	foreignNetworksPerRun = 4096
)

// A foreignNetwork is the server's sockets in a network namespace of an attached workload, such as a container's.
// They are opened when a packet there needs them, and closed when none has for a while.
type foreignNetwork struct {
	// open does its work once.
	open      func() error
	namespace *os.File
	listeners *listeners
	// listenErr is set if the workload has taken the relay's port. It can still be sent packets.
	listenErr error

	// These are guarded by foreignNetworks.mu.
	openedFor bpf.RunID
	users     int
	idle      *time.Timer
}

// foreignNetworks has those that are open. The zero value is ready, and safe for concurrent use.
type foreignNetworks struct {
	mu     sync.Mutex
	byID   map[bpf.NetworkID]*foreignNetwork
	perRun map[bpf.RunID]int
}

var errTooManyNetworks = fmt.Errorf("the workload is using more than %d network namespaces at once", foreignNetworksPerRun)

// useForeign returns a namespace's sockets, which stay open until release is called. A process of a cgroup leads to it.
func (s *Server) useForeign(id bpf.NetworkID, run bpf.RunID, cgroup uint64) (_ *foreignNetwork, release func(), _ error) {
	all := &s.foreign
	n := all.addUser(id, run, func(n *foreignNetwork) error { return s.enter(n, id, cgroup) })
	if n == nil {
		return nil, nil, errTooManyNetworks
	}
	if err := n.open(); err != nil {
		all.forget(id, n)
		return nil, nil, err
	}
	return n, sync.OnceFunc(func() { all.removeUser(id, n) }), nil
}

// addUser returns nil if the run is at its limit.
func (all *foreignNetworks) addUser(id bpf.NetworkID, run bpf.RunID, open func(*foreignNetwork) error) *foreignNetwork {
	all.mu.Lock()
	defer all.mu.Unlock()
	if all.byID == nil {
		all.byID, all.perRun = map[bpf.NetworkID]*foreignNetwork{}, map[bpf.RunID]int{}
	}
	n := all.byID[id]
	if n == nil && all.perRun[run] >= foreignNetworksPerRun {
		return nil
	}
	if n == nil {
		n = &foreignNetwork{openedFor: run}
		n.open = sync.OnceValue(func() error { return open(n) })
		all.byID[id] = n
		all.perRun[run]++
	}
	n.users++
	return n
}

func (all *foreignNetworks) removeUser(id bpf.NetworkID, n *foreignNetwork) {
	all.mu.Lock()
	defer all.mu.Unlock()
	n.users--
	if n.idle == nil {
		n.idle = time.AfterFunc(foreignIdleTimeout, func() { all.closeIfIdle(id, n) })
	}
	n.idle.Reset(foreignIdleTimeout)
}

// closeIfIdle holds the lock while it closes, so that the next user finds the relay's port free.
func (all *foreignNetworks) closeIfIdle(id bpf.NetworkID, n *foreignNetwork) {
	all.mu.Lock()
	defer all.mu.Unlock()
	if n.users == 0 && all.remove(id, n) {
		n.listeners.close()
	}
}

func (all *foreignNetworks) forget(id bpf.NetworkID, n *foreignNetwork) {
	all.mu.Lock()
	defer all.mu.Unlock()
	all.remove(id, n)
}

// remove reports whether the namespace was there. Its caller holds the lock.
func (all *foreignNetworks) remove(id bpf.NetworkID, n *foreignNetwork) bool {
	if all.byID[id] != n {
		return false
	}
	delete(all.byID, id)
	if all.perRun[n.openedFor]--; all.perRun[n.openedFor] == 0 {
		delete(all.perRun, n.openedFor)
	}
	return true
}

// enter opens the sockets in a namespace.
func (s *Server) enter(n *foreignNetwork, id bpf.NetworkID, cgroup uint64) (err error) {
	if n.namespace, err = s.openNamespace(id, cgroup); err != nil {
		return err
	}
	l := &listeners{server: s, network: id, sockets: []io.Closer{n.namespace}}
	err = n.inside(func() error {
		if err := l.openSender(); err != nil {
			return err
		}
		n.listenErr = l.onLoopback(l.openForeignRelay)
		return nil
	})
	if err != nil {
		l.close()
		return err
	}
	n.listeners = l
	l.start()
	return nil
}

// inside calls do on a thread that is in the namespace.
func (n *foreignNetwork) inside(do func() error) error {
	return osthread.InNetwork(n.namespace, do)
}

// openNamespace goes by a cgroup, since the process that has sent a packet may have left the socket to another.
func (s *Server) openNamespace(id bpf.NetworkID, cgroup uint64) (*os.File, error) {
	group, err := s.cgroups.ByID(cgroup)
	if err != nil {
		return nil, err
	}
	for _, thread := range group.Threads() {
		namespace, err := os.Open(fmt.Sprintf("/proc/%d/ns/net", thread))
		if err != nil {
			continue // it has just ended
		}
		var stat unix.Stat_t
		if unix.Fstat(int(namespace.Fd()), &stat) == nil && stat.Ino == uint64(id) {
			return namespace, nil
		}
		namespace.Close()
	}
	return nil, errors.New("no process is left in the network namespace")
}

func (l *listeners) openForeignRelay(ip netip.Addr) error {
	_, _, err := l.listenTCP(netip.AddrPortFrom(ip, bpf.ForeignRelayPort), l.server.acceptRelayed)
	return err
}

// serveForeign serves a connect in a foreign namespace, where those to the resolver are held too.
func (s *Server) serveForeign(connect *heldConnect, target *Target, by bpf.Attempt) {
	n, release, err := s.useForeign(connect.flow.Network, by.Run, by.Cgroup)
	if err != nil { // it repeats its SYN, if it is still there
		connect.forget()
		return
	}
	defer release()
	connect.packets = n.listeners.packets
	switch {
	case n.listenErr != nil:
		s.logger.Warn("connection refused", "error", n.listenErr)
		connect.Fail(unix.ECONNREFUSED)
	case target == nil:
		connect.Fail(unix.ECONNREFUSED)
	case by.To.Port() != dnsPort:
		target.Proxy.ServeCaptured(connect, by.Subject, by.To)
	default:
		if conn := connect.Complete(s.ctx); conn != nil {
			s.serveForeignQueries(conn, target, by, connect.flow.Network)
		}
	}
	select {
	case <-connect.settled:
	case <-s.ctx.Done():
	}
}

func (s *Server) serveForeignQueries(conn *net.TCPConn, target *Target, by bpf.Attempt, network bpf.NetworkID) {
	runtime := runtimeResolver{s, network, by.Run, by.Cgroup, by.To.Addr()}
	serveQueries(conn, target, target.ResolverIn(by.Cgroup), by, runtime)
}

// Asked answers a query over UDP in a foreign namespace. It returns at once.
func (s *Server) Asked(query bpf.Query) {
	target := s.find(query.Run)
	if target == nil {
		return
	}
	send := func(reply []byte) {
		if n, release, err := s.useForeign(query.Flow.Network, query.Run, query.Cgroup); err == nil {
			n.listeners.packets.Send(rawtcp.Datagram(query.Flow.Server, query.Flow.Client, reply))
			release()
		}
	}
	runtime := runtimeResolver{s, query.Flow.Network, query.Run, query.Cgroup, query.Server}
	go func() { target.ResolverIn(query.Cgroup).ServeDatagram(s.ctx, query.Bytes, runtime, send) }()
}

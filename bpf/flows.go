package bpf

import (
	"errors"
	"net/netip"
	"syscall"

	"golang.org/x/sys/unix"
)

// Service is one of the agent's listeners.
type Service uint32

// The services.
const (
	Proxy       = Service(hooksServicePROXY)
	Relay       = Service(hooksServiceRELAY)
	ResolverTCP = Service(hooksServiceRESOLVER_TCP)
	ResolverUDP = Service(hooksServiceRESOLVER_UDP)
)

// ForeignRelayPort is where the hooks expect [Relay] in a foreign network namespace: one that is not the agent's own.
const ForeignRelayPort = uint16(hooksSizeFOREIGN_RELAY_PORT)

// Register makes a socket on the host's 127.0.0.1 or ::1 the target of a service's
// redirects. The mark is on the socket: whoever takes its port later gets nothing.
func (h *Hooks) Register(service Service, socket syscall.Conn, at netip.AddrPort) error {
	raw, err := socket.SyscallConn()
	if err != nil {
		return err
	}
	key, ports := hooksServiceKey{Service: uint64(service)}, hooksPorts{}
	controlErr := raw.Control(func(fd uintptr) {
		if key.Network, err = unix.GetsockoptUint64(int(fd), unix.SOL_SOCKET, unix.SO_NETNS_COOKIE); err == nil {
			err = h.maps.Sockets.Put(int32(fd), hooksSocketState{OfAgent: 1})
		}
	})
	if err := errors.Join(controlErr, err); err != nil {
		return err
	}
	h.mu.Lock()
	defer h.mu.Unlock()
	_ = h.maps.Services.Lookup(key, &ports) // the first family finds none
	if at.Addr().Unmap().Is4() {
		ports.V4 = at.Port()
	} else {
		ports.V6 = at.Port()
	}
	return h.maps.Services.Put(key, ports)
}

func flowKey(client, server netip.AddrPort) *hooksFlowKey {
	return &hooksFlowKey{
		Client: toAddress(client.Addr()), ClientPort: client.Port(),
		Server: toAddress(server.Addr()), ServerPort: server.Port(),
	}
}

// TakeFlow says who is behind a connection that the proxy or the resolver accepted, once. It
// finds nothing for a process outside the runs.
func (h *Hooks) TakeFlow(client, server netip.AddrPort) (Attempt, bool) {
	var raw hooksAttempt
	if err := h.maps.Flows.LookupAndDelete(flowKey(client, server), &raw); err != nil {
		return Attempt{}, false
	}
	return h.decode(&raw), true
}

// HasFlows reports whether connections of a run wait to be accepted.
func (h *Hooks) HasFlows(run RunID) (waiting bool) {
	_ = each(h.maps.Flows, func(_ hooksFlowKey, raw *hooksAttempt) { waiting = waiting || RunID(raw.Key.Run) == run })
	return waiting
}

// Asker says which run sent a datagram to [ResolverUDP].
func (h *Hooks) Asker(client, server netip.AddrPort) (RunID, bool) {
	var run RunID
	err := h.maps.Askers.Lookup(flowKey(client, server), &run)
	return run, err == nil
}

// dropFlows forgets the connections that waited for an agent that is gone.
func (h *Hooks) dropFlows() error {
	return removeIf(h.maps.Flows, func(hooksFlowKey, *hooksAttempt) bool { return true })
}

package bpf

import (
	"net/netip"
	"slices"
	"syscall"
	"unsafe"
)

// SocketHandler hears of the sockets that wait for the agent. Its methods are called from one
// goroutine, in the order of the events, and must not block.
type SocketHandler interface {
	// Connecting is called for each SYN to [Relay], which the hook has dropped. header is its TCP header.
	Connecting(flow Flow, header []byte, by Attempt)
	// Abandoned is called when such a socket no longer waits for an answer.
	Abandoned(flow Flow)
	// Failed is called when a direct connect ends unanswered. cause is zero if its program gave up.
	Failed(permit PermitID, cause syscall.Errno)
	// Referred passes on bytes of a direct connection that wait for [Hooks.Clear].
	Referred(packet DroppedPacket)
	// Acknowledged is called when a server has all of the agent's copy of a connection's shared bytes.
	Acknowledged(flow Flow)
	// Asked passes on a query, which only the agent can answer.
	Asked(query Query)
}

// NetworkID is the inode of a foreign network namespace, or zero for the host's.
type NetworkID uint32

// Query is a DNS query over UDP in a foreign namespace. Its answer goes from the flow's server to its client.
type Query struct {
	Flow Flow
	Run  RunID
	// Cgroup is the id of its sender's own.
	Cgroup uint64
	// Server is the one that its sender has asked.
	Server netip.Addr
	Bytes  []byte
}

// Flow is the two ends of a conversation, as its socket has them.
type Flow struct {
	Client, Server netip.AddrPort
	Network        NetworkID
}

func (k *hooksFlowKey) flow() Flow {
	return Flow{Client: netip.AddrPortFrom(k.Client.addr(), k.ClientPort), Server: netip.AddrPortFrom(k.Server.addr(), k.ServerPort)}
}

func (e *hooksSocketEvent) flow() Flow {
	flow := e.Flow.flow()
	flow.Network = NetworkID(e.Network)
	return flow
}

// Stream names one direct connection.
type Stream struct{ key hooksStreamKey }

// Start returns the sequence number of the connection's first byte.
func (s Stream) Start() uint32 { return s.key.Start }

// DroppedPacket is the next bytes of a direct connection that the hook cannot judge by itself.
type DroppedPacket struct {
	Stream Stream
	Permit PermitID
	Flow   Flow
	Bytes  []byte
	// IsFirst and IsLast mark the start of the stream, and its FIN.
	IsFirst, IsLast bool
	// IsShared means that the sender can still change its packet. That passes only
	// after the server has acknowledged a copy of the cleared bytes.
	IsShared bool
	// IsUnreadable means that the server would not read these bytes as they stand here.
	IsUnreadable bool

	// Header is the TCP header of the packet that was dropped.
	Header []byte
	// Acknowledged is the first sequence number that the server lacks, and SendUnacknowledged
	// the first that the socket believes it to lack.
	Acknowledged, SendUnacknowledged uint32
	// SegmentBytes is the most that fits into one segment to the server.
	SegmentBytes int
}

func (e *hooksSocketEvent) tcpHeader() []byte {
	const offsetAt = 12
	return slices.Clone(e.Header[:max(20, int(e.Header[offsetAt]>>4)*4)])
}

func (h *Hooks) handleSocketEvent(record []byte, handler SocketHandler) {
	at := unsafe.Pointer(&record[0])
	event := (*hooksSocketEvent)(at)
	switch hooksSocketChange(event.Change) {
	case hooksSocketChangeSOCKET_CONNECTING:
		handler.Connecting(event.flow(), event.tcpHeader(), h.decode(&(*hooksConnectEvent)(at).Attempt))
	case hooksSocketChangeSOCKET_ABANDONED:
		handler.Abandoned(event.flow())
	case hooksSocketChangeSOCKET_FAILED:
		handler.Failed(PermitID(event.Permit), syscall.Errno(event.Error))
	case hooksSocketChangeSOCKET_REFERRED:
		handler.Referred((*hooksBytesEvent)(at).packet())
	case hooksSocketChangeSOCKET_ACKNOWLEDGED:
		handler.Acknowledged(event.flow())
	case hooksSocketChangeSOCKET_QUERY:
		query := (*hooksQueryEvent)(at)
		handler.Asked(Query{
			Flow: event.flow(), Run: RunID(query.Run), Cgroup: query.Cgroup, Server: query.Server.addr(), Bytes: slices.Clone(query.Bytes[:query.Length]),
		})
	}
}

func (e *hooksBytesEvent) packet() DroppedPacket {
	has := func(flag hooksBytesFlag) bool { return hooksBytesFlag(e.Flags)&flag != 0 }
	return DroppedPacket{
		Stream: Stream{e.Stream}, Permit: PermitID(e.Socket.Permit), Flow: e.Socket.Flow.flow(),
		Bytes:   slices.Clone(e.Bytes[:e.Length]),
		IsFirst: has(hooksBytesFlagBYTES_FIRST), IsLast: has(hooksBytesFlagBYTES_END),
		IsShared: has(hooksBytesFlagBYTES_SHARED), IsUnreadable: has(hooksBytesFlagBYTES_UNREADABLE),
		Header: e.Socket.tcpHeader(), SegmentBytes: int(e.SegmentBytes),
		Acknowledged: e.Acknowledged, SendUnacknowledged: e.OldestUnacknowledged,
	}
}

// FlushSocketEvents returns once the [SocketHandler] has heard of all that happened before the call.
func (h *Hooks) FlushSocketEvents() error {
	return h.socketRing.afterBacklog(func() error { return nil })
}

// Clear lets a referred connection send the bytes before a sequence number. With isFinal, the rest needs no check.
func (h *Hooks) Clear(stream Stream, until uint32, isFinal bool) error {
	clearance := hooksClearance{Until: until}
	if isFinal {
		clearance.IsFinal = 1
	}
	return h.maps.Clearances.Put(stream.key, clearance)
}

// IsReferred reports whether a connection is open, and still goes by what Clear has said.
func (h *Hooks) IsReferred(stream Stream) bool {
	conn, open := h.conns.find(stream.key)
	return open && Opening(conn.Stream.Stage) == Referred
}

// EndReferral forgets what Clear has said. It resets the connection if that still goes by it.
func (h *Hooks) EndReferral(stream Stream) error {
	if err := remove(h.maps.Clearances, stream.key); err != nil {
		return err
	}
	if conn, open := h.conns.find(stream.key); open && Opening(conn.Stream.Stage) == Referred {
		return conn.reset()
	}
	return nil
}

package fastpath

import (
	"context"
	"errors"
	"io"
	"slices"
	"sync"
	"time"

	"github.com/openshell/openshell/agent/internal/rawtcp"
	"github.com/openshell/openshell/agent/internal/sni"
	"github.com/openshell/openshell/bpf"
)

var (
	errNotReferred = errors.New("the connection has closed, or needs no more checks")
	errUrgentByte  = errors.New("it sent an urgent byte before it had named its server")
)

// ClearanceTable is the kernel's side of referred connections. See [bpf.Hooks].
type ClearanceTable interface {
	Clear(stream bpf.Stream, until uint32, isFinal bool) error
	IsReferred(bpf.Stream) bool
	EndReferral(bpf.Stream) error
}

// A referral is a direct connection whose bytes the hook cannot judge. It drops each packet and copies
// it here. The bytes are checked as they would be on the relay, and what passes is cleared in the kernel.
type referral struct {
	direct *Direct
	ctx    context.Context
	stream bpf.Stream
	// arrived gets a value when there is a new packet.
	arrived chan struct{}

	mu sync.Mutex
	// last is the latest packet, and unread what has not been checked of all of them.
	last   bpf.DroppedPacket
	unread []byte
	// end is io.EOF after a FIN, or why the bytes cannot be judged.
	end error
	// wantsCopy means that a packet waits for a copy of its bytes. wantsCopyAgain means that it is being retried.
	wantsCopy, wantsCopyAgain bool

	// Only the goroutine that checks uses the rest.

	// unacknowledged holds the cleared bytes that the server may lack. They end before the sequence number cleared.
	unacknowledged []byte
	cleared        uint32
	isFinal        bool
	// copied is the end of the bytes that have been sent to the server, at copiedAt.
	copied   uint32
	copiedAt time.Time
}

func (d *Direct) findReferral(flow bpf.Flow) *referral {
	found, _ := d.referrals.Load(flow)
	r, _ := found.(*referral)
	return r
}

// Referred takes the next bytes of a connection that the hook cannot judge. It is judged until ctx ends.
func (d *Direct) Referred(ctx context.Context, packet bpf.DroppedPacket) {
	if !packet.IsFirst {
		if r := d.findReferral(packet.Flow); r != nil && r.stream == packet.Stream {
			r.add(packet)
		}
		return
	}
	start := packet.Stream.Start()
	r := &referral{direct: d, ctx: ctx, stream: packet.Stream, arrived: make(chan struct{}, 1), cleared: start, copied: start}
	r.add(packet)
	d.referrals.Store(packet.Flow, r)
	go func() {
		defer d.referrals.CompareAndDelete(packet.Flow, r)
		if p := d.findPermit(packet.Permit); p != nil {
			r.judge(p)
		}
		if err := d.Clearances.EndReferral(r.stream); err != nil && ctx.Err() == nil {
			d.Logger.Error("a direct connection could not be reset", "error", err)
		}
	}()
}

// Acknowledged says that a server has all of the agent's copy of a referred connection's bytes.
func (d *Direct) Acknowledged(flow bpf.Flow) {
	if r := d.findReferral(flow); r != nil {
		r.mu.Lock()
		last := r.last
		r.mu.Unlock()
		r.wakeSender(last)
	}
}

func (r *referral) add(packet bpf.DroppedPacket) {
	r.mu.Lock()
	defer r.mu.Unlock()
	r.last, r.unread = packet, append(r.unread, packet.Bytes...)
	r.wantsCopy = r.wantsCopy || packet.IsShared
	r.wantsCopyAgain = r.wantsCopyAgain || (packet.IsShared && len(packet.Bytes) == 0)
	if packet.IsUnreadable {
		r.end = errUrgentByte
	} else if packet.IsLast && r.end == nil {
		r.end = io.EOF
	}
	select {
	case r.arrived <- struct{}{}:
	default:
	}
}

// judge returns when the connection has closed, needs no more checks, or must be reset.
func (r *referral) judge(p *permit) {
	p.run.keepOnRelay(p.ShortcutKey) // the relay is faster than this
	release := p.run.Reserve()
	if release == nil {
		return
	}
	defer release()
	err := sni.PassEagerly(r, r, p.access().Host)
	if err == nil {
		r.isFinal = true
		_, err = io.Copy(r, r)
	}
	if err != nil && !errors.Is(err, errNotReferred) {
		p.run.Reporter.Report(p.run.Policy.Violation(p.subject, p.access(), err.Error()))
	}
}

// Write clears bytes.
func (r *referral) Write(p []byte) (int, error) {
	r.unacknowledged = append(r.unacknowledged, p...)
	r.cleared += uint32(len(p))
	return len(p), nil
}

// Read gives the client's next bytes. Before it waits for them, it lets those that have been cleared pass.
func (r *referral) Read(p []byte) (int, error) {
	const livenessInterval = time.Second
	for {
		r.mu.Lock()
		n := copy(p, r.unread)
		r.unread = r.unread[n:]
		end := r.end
		r.mu.Unlock()
		switch {
		case errors.Is(end, errUrgentByte):
			return 0, end
		case n > 0:
			return n, nil
		case end != nil && !r.isFinal:
			return 0, end
		}
		if r.letPass() != nil {
			return 0, errNotReferred
		}
		select {
		case <-r.arrived:
		case <-time.After(livenessInterval):
			if !r.direct.Clearances.IsReferred(r.stream) {
				return 0, errNotReferred
			}
		case <-r.ctx.Done():
			return 0, errNotReferred
		}
	}
}

// letPass tells the hook what has been cleared, and gets it on its way.
func (r *referral) letPass() error {
	const copyPause = 100 * time.Millisecond
	if err := r.direct.Clearances.Clear(r.stream, r.cleared, r.isFinal); err != nil {
		return err
	}
	r.mu.Lock()
	last, wantsCopy, again := r.last, r.wantsCopy, r.wantsCopyAgain
	r.wantsCopy, r.wantsCopyAgain = false, false
	r.mu.Unlock()
	lacking := max(0, min(int(int32(r.cleared-last.Acknowledged)), len(r.unacknowledged)))
	r.unacknowledged = r.unacknowledged[len(r.unacknowledged)-lacking:]
	if !wantsCopy {
		r.wakeSender(last)
		return nil
	}
	uncopied := max(0, min(int(int32(r.cleared-r.copied)), lacking))
	if again && time.Since(r.copiedAt) > copyPause {
		uncopied = lacking
	}
	r.sendCopy(last, r.unacknowledged[lacking-uncopied:])
	return nil
}

// sendCopy sends the server the last bytes that were cleared, as they were checked.
func (r *referral) sendCopy(dropped bpf.DroppedPacket, bytes []byte) {
	const optionBytes, leastSegmentBytes = 40, 8
	segment, sequence := segmentOf(dropped), r.cleared-uint32(len(bytes))
	for payload := range slices.Chunk(bytes, max(dropped.SegmentBytes-optionBytes, leastSegmentBytes)) {
		r.direct.Packets.Send(segment.Carrying(sequence, payload))
		sequence += uint32(len(payload))
		r.copied, r.copiedAt = sequence, time.Now()
	}
}

// wakeSender has the client's socket send again what the hook has dropped. If this is lost, its timer does that.
func (r *referral) wakeSender(dropped bpf.DroppedPacket) {
	r.direct.Packets.Send(segmentOf(dropped).StaleAck(dropped.SendUnacknowledged))
}

func segmentOf(packet bpf.DroppedPacket) rawtcp.Segment {
	return rawtcp.Segment{From: packet.Flow.Client, To: packet.Flow.Server, Header: packet.Header}
}

package proxy

import (
	"errors"
	"io"
	"slices"
	"sync"
	"time"

	"github.com/openshell/openshell/agent/internal/guard"
	"github.com/openshell/openshell/agent/internal/rawtcp"
	"github.com/openshell/openshell/agent/internal/sandbox"
	"github.com/openshell/openshell/bpf"
)

var (
	errNotReferred = errors.New("the connection has closed, or needs no more checks")
	errUrgentByte  = errors.New("it sent an urgent byte before it had named its server")
)

// A referral is a direct connection whose bytes the hook cannot judge. It drops each packet and copies
// it here. The guard reads the bytes as it would on the relay, and what it passes is cleared in the kernel.
type referral struct {
	server *Server
	stream bpf.Stream
	// arrived gets a value when there is a new chunk.
	arrived chan struct{}

	mu sync.Mutex
	// last is the latest chunk, and unread what the guard has not had of all of them.
	last   bpf.Chunk
	unread []byte
	// end is io.EOF after a FIN, or why the bytes cannot be judged.
	end error
	// wantsCopy means that a packet waits for a copy of its bytes. wantsCopyAgain means that it is being retried.
	wantsCopy, wantsCopyAgain bool

	// Only the guard's goroutine uses the rest.

	// unacknowledged holds the cleared bytes that the server may lack. They end before the sequence number cleared.
	unacknowledged []byte
	cleared        uint32
	isFinal        bool
	// copied is the end of the bytes that have been sent to the server, at copiedAt.
	copied   uint32
	copiedAt time.Time
}

// referrals holds the open ones.
type referrals struct{ sync.Map }

func (r *referrals) get(flow bpf.Flow) *referral {
	found, _ := r.Load(flow)
	open, _ := found.(*referral)
	return open
}

func (s *Server) refer(chunk bpf.Chunk) {
	if !chunk.IsFirst {
		if r := s.referred.get(chunk.Flow); r != nil && r.stream == chunk.Stream {
			r.add(chunk)
		}
		return
	}
	start := chunk.Stream.Start()
	r := &referral{server: s, stream: chunk.Stream, arrived: make(chan struct{}, 1), cleared: start, copied: start}
	r.add(chunk)
	s.referred.Store(chunk.Flow, r)
	s.work(func() {
		defer s.referred.CompareAndDelete(chunk.Flow, r)
		if passage := s.registry.Granted(chunk.Grant); passage != nil {
			r.judge(passage)
		}
		if err := s.registry.Hooks.EndReferral(r.stream); err != nil && s.ctx.Err() == nil {
			s.registry.Logger.Error("a direct connection could not be reset", "error", err)
		}
	})
}

func (s *Server) acknowledged(flow bpf.Flow) {
	if r := s.referred.get(flow); r != nil {
		r.mu.Lock()
		defer r.mu.Unlock()
		r.wakeSender(r.last)
	}
}

func (r *referral) add(chunk bpf.Chunk) {
	r.mu.Lock()
	defer r.mu.Unlock()
	r.last, r.unread = chunk, append(r.unread, chunk.Bytes...)
	r.wantsCopy = r.wantsCopy || chunk.IsShared
	r.wantsCopyAgain = r.wantsCopyAgain || (chunk.IsShared && len(chunk.Bytes) == 0)
	if chunk.IsUnreadable {
		r.end = errUrgentByte
	} else if chunk.IsLast && r.end == nil {
		r.end = io.EOF
	}
	select {
	case r.arrived <- struct{}{}:
	default:
	}
}

// judge returns when the connection has closed, needs no more checks, or must be reset.
func (r *referral) judge(passage *sandbox.Passage) {
	passage.KeepRelaying() // the relay is faster than this
	release := passage.Reserve()
	if release == nil {
		return
	}
	defer release()
	err := guard.PassEagerly(r, r, passage.Host)
	if err == nil {
		r.isFinal = true
		_, err = io.Copy(r, r)
	}
	if err != nil && !errors.Is(err, errNotReferred) {
		passage.Refuse(err.Error())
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
			if !r.server.registry.Hooks.IsReferred(r.stream) {
				return 0, errNotReferred
			}
		case <-r.server.ctx.Done():
			return 0, errNotReferred
		}
	}
}

// letPass tells the hook what has been cleared, and gets it on its way.
func (r *referral) letPass() error {
	const copyPause = 100 * time.Millisecond
	if err := r.server.registry.Hooks.Clear(r.stream, r.cleared, r.isFinal); err != nil {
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

// sendCopy sends the server the last bytes that were cleared, as the guard has read them.
func (r *referral) sendCopy(dropped bpf.Chunk, bytes []byte) {
	const optionBytes, leastSegmentBytes = 40, 8
	segment, sequence := segmentOf(dropped), r.cleared-uint32(len(bytes))
	for payload := range slices.Chunk(bytes, max(dropped.SegmentBytes-optionBytes, leastSegmentBytes)) {
		r.server.home.packets.Send(segment.Carrying(sequence, payload))
		sequence += uint32(len(payload))
		r.copied, r.copiedAt = sequence, time.Now()
	}
}

// wakeSender has the client's socket send again what the hook has dropped. If this is lost, its timer does that.
func (r *referral) wakeSender(dropped bpf.Chunk) {
	r.server.home.packets.Send(segmentOf(dropped).StaleAck(dropped.SendUnacknowledged))
}

func segmentOf(chunk bpf.Chunk) rawtcp.Segment {
	return rawtcp.Segment{From: chunk.Flow.Client, To: chunk.Flow.Server, Header: chunk.Header}
}

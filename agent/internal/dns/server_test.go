package dns

import (
	"context"
	"errors"
	"io"
	"net"
	"testing"
	"testing/synctest"
	"time"

	"github.com/miekg/dns"

	"github.com/openshell/openshell/internal/access"
)

// send serves a query some times, and returns the replies once all that can happen has.
func (f *fixture) send(t *testing.T, times int, query *dns.Msg) <-chan *dns.Msg {
	replies, wire := make(chan *dns.Msg, times), pack(query)
	for range times {
		f.ServeDatagram(t.Context(), wire, nil, func(wire []byte) {
			var reply dns.Msg
			err := reply.Unpack(wire)
			if err != nil || reply.Id != query.Id || len(wire) > dns.MinMsgSize {
				t.Errorf("got %v and %d bytes: %v", err, len(wire), &reply)
			}
			replies <- &reply
		})
	}
	synctest.Wait()
	return replies
}

func (f *fixture) openStream(t *testing.T) *dns.Conn {
	ours, theirs := net.Pipe()
	go func() {
		f.ServeStream(t.Context(), theirs, access.Subject{}, nil)
		theirs.Close()
	}()
	t.Cleanup(func() { ours.Close() })
	return &dns.Conn{Conn: ours}
}

func exchange(stream *dns.Conn, query *dns.Msg) (*dns.Msg, error) {
	err := stream.WriteMsg(query)
	if err != nil {
		return nil, err
	}
	return stream.ReadMsg()
}

func TestAFloodFillsOnlyItsOwnSandboxsQueue(t *testing.T) {
	synctest.Test(t, func(t *testing.T) {
		flooded, other := newFixture(), newFixture()
		query, resume := question("a.example.com.", dns.TypeA), make(chan struct{})
		flooded.ServeDatagram(t.Context(), pack(query), nil, func([]byte) { <-resume })
		synctest.Wait()
		replies := flooded.send(t, maxQueued+3, query)
		others := other.send(t, 1, query)
		if len(replies) > 0 || len(others) != 1 || flooded.dropped.Load() != 3 {
			t.Errorf("got %d replies, %d in the other sandbox, and %d dropped", len(replies), len(others), flooded.dropped.Load())
		}
		close(resume)
		synctest.Wait()
		later := flooded.send(t, 1, query)
		if len(replies) != maxQueued || len(later) != 1 {
			t.Errorf("got %d replies in the end, and %d to a later query", len(replies), len(later))
		}
	})
}

func TestSilentServersHoldUpALimitedNumberOfQueriesForALimitedTime(t *testing.T) {
	synctest.Test(t, func(t *testing.T) {
		f := newFixture()
		f.Forward = func(ctx context.Context, _ string, _ uint16) (*dns.Msg, error) {
			<-ctx.Done()
			return nil, ctx.Err()
		}
		for round := range int32(2) { // the second needs the places of the first
			began := time.Now()
			replies := f.send(t, maxForwarded+1, question(given, dns.TypeMX))
			_, err := exchange(f.openStream(t), question(given, dns.TypeMX))
			local := f.send(t, 1, question(given, dns.TypeA))
			if !errors.Is(err, io.EOF) || len(local) != 1 || f.dropped.Load() != 2*(round+1) {
				t.Errorf("a stream got %v, and a query for an address %d replies; %d were dropped", err, len(local), f.dropped.Load())
			}
			for range maxForwarded {
				reply := <-replies
				if reply.Rcode != dns.RcodeServerFailure || time.Since(began) != forwardTimeout {
					t.Fatalf("after %s: %v", time.Since(began), reply)
				}
			}
		}
	})
}

func TestAStreamGivesWhatADatagramCannotUntilItIsIdle(t *testing.T) {
	synctest.Test(t, func(t *testing.T) {
		f := newFixture()
		short := <-f.send(t, 1, question(given, dns.TypeTXT))
		if !short.Truncated {
			t.Errorf("the datagram is not marked as truncated: %v", short)
		}
		stream := f.openStream(t)
		for kind, want := range map[uint16]int{dns.TypeTXT: 5, dns.TypeA: 1} {
			time.Sleep(2*forwardTimeout - time.Second)
			reply, err := exchange(stream, question(given, kind))
			if err != nil || reply.Truncated || len(reply.Answer) != want {
				t.Fatalf("got %v and %v, want %d records", reply, err, want)
			}
		}
		began := time.Now()
		_, err := stream.ReadMsg()
		if !errors.Is(err, io.EOF) || time.Since(began) != 2*forwardTimeout {
			t.Errorf("got %v after %s", err, time.Since(began))
		}
	})
}

func TestAStreamEndsAtWhatIsNoQuery(t *testing.T) {
	synctest.Test(t, func(t *testing.T) {
		for name, wire := range map[string][]byte{"too short": {1, 2, 3}, "too long": make([]byte, MaxQueryBytes+1)} {
			stream, began := newFixture().openStream(t), time.Now()
			_, _ = stream.Write(wire) // it may end before all is read
			_, err := stream.ReadMsg()
			if !errors.Is(err, io.EOF) || time.Since(began) > 0 {
				t.Errorf("%s: got %v after %s", name, err, time.Since(began))
			}
		}
	})
}

package bpf

import (
	"errors"
	"io"
	"net"
	"net/netip"
	"syscall"
	"testing"
	"time"

	"github.com/vishvananda/netlink"

	"github.com/openshell/openshell/internal/kerneltest"
)

const dialSynthetic = "c = create_connection(('198.18.0.1', 7777))"

// A directRig has a run whose Python has a shortcut from a synthetic address to a server. No route leads to the relay.
type directRig struct {
	*rig
	run    testRun
	server *net.TCPListener
	permit PermitID
}

func newDirectRig(t *testing.T) directRig {
	r := directRig{rig: newRig(t)}
	loopback, address := must(netlink.LinkByName("lo")), must(netlink.ParseAddr("192.0.2.9/32"))
	check(t, netlink.AddrAdd(loopback, address))
	t.Cleanup(func() { check(t, netlink.AddrDel(loopback, address)) })
	r.serve(Relay, "127.0.0.1:0")
	r.run, r.server = r.newRun(1), listen(t, "192.0.2.9:7777")
	r.run.expect(dialSynthetic, "EPERM")
	attempt := r.onlyDenial().Attempt
	key := ShortcutKey{attempt.Run, attempt.Chain, attempt.To}
	r.permit = must(r.AddPermit(key, "a.example.com", netip.MustParseAddr("192.0.2.9")))
	check(t, r.AddShortcut(key, r.permit, time.Hour))
	return r
}

func (r directRig) awaitAllClosed(wantOpened uint64) {
	r.Helper()
	kerneltest.Eventually(r.TB, "every conn to close", func() bool {
		var usage hooksUsage
		check(r.TB, r.maps.Usages.Lookup(r.run.id, &usage))
		_, open := r.Uses(r.permit)
		return open == 0 && usage.Conns == 0
	})
	if opened, _ := r.Uses(r.permit); opened != wantOpened {
		r.Errorf("%d conns were opened, want %d", opened, wantOpened)
	}
}

func TestAConnectThatSendsNothingGivesItsPlaceBack(t *testing.T) {
	r := newDirectRig(t)
	// With TCP_FASTOPEN_CONNECT and TCP_FASTOPEN_NO_COOKIE, the first packet waits for the first write.
	const deferred = "c = socket(); c.setsockopt(SOL_TCP, 30, 1); c.setsockopt(SOL_TCP, 34, 1); c.connect(('198.18.0.1', 7777))"
	const disconnect = "import ctypes; ctypes.CDLL(None).connect(c.fileno(), bytes(16), 16)"
	r.run.expect(
		deferred+"; c.close()", "ok",
		deferred+"; "+disconnect+"; c.connect(('192.0.2.9', 7777))", "EPERM",
	)
	r.awaitAllClosed(2)
}

func TestAServerHearsOfAnAbortedDirectConnection(t *testing.T) {
	r := newDirectRig(t)
	r.run.expect(dialSynthetic+"; import struct; c.setsockopt(SOL_SOCKET, SO_LINGER, struct.pack('ii', 1, 0)); c.close()", "ok")
	conn := must(r.server.Accept())
	defer conn.Close()
	check(t, conn.SetDeadline(time.Now().Add(kerneltest.Timeout)))
	if _, err := io.ReadAll(conn); !errors.Is(err, syscall.ECONNRESET) {
		t.Errorf("the server read %v, want a reset", err)
	}
	r.awaitAllClosed(1)
}

func TestNoShortcutIsTakenWithoutAFreePlace(t *testing.T) {
	r := newDirectRig(t)
	holdAll := func(holder uint64) {
		for i := range r.conns.places {
			r.conns.places[i].Holder = holder
		}
	}
	holdAll(1<<62 | connOpen)
	r.run.expect(dialSynthetic, "EPERM")
	holdAll(1 << 62)
	r.run.expect(dialSynthetic, "ok")
}

func TestDetachingARunFreesItsPlacesAndLeavesItsConnectionsToBeCut(t *testing.T) {
	r := newDirectRig(t)
	client := r.run.command(python, "-c", "from socket import *; "+dialSynthetic+"; c.recv(1)")
	check(t, client.Start())
	conn := must(r.server.Accept())
	defer conn.Close()
	taken := func() (places int) {
		for i := range r.conns.places {
			if _, open := r.conns.places[i].ifOpen(); open {
				places++
			}
		}
		return places
	}
	check(t, r.Detach(r.run.id+1))
	before := taken()
	check(t, r.Detach(r.run.id))
	if after := taken(); before != 1 || after != 0 {
		t.Errorf("%d places were taken before, and %d after", before, after)
	}
	check(t, r.Revoke(r.permit))
	check(t, conn.SetDeadline(time.Now().Add(kerneltest.Timeout)))
	if _, err := io.ReadAll(conn); !errors.Is(err, syscall.ECONNRESET) {
		t.Errorf("the server read %v, want a reset", err)
	}
	if client.Wait() == nil {
		t.Error("the client's read did not fail")
	}
}

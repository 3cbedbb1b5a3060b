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

const dialStandIn = "c = create_connection(('198.18.0.1', 7777))"

// A directRig has a run whose Python has a shortcut from a stand-in to a server. No route leads to the relay.
type directRig struct {
	*rig
	run    testRun
	server *net.TCPListener
	grant  GrantID
}

func newDirectRig(t *testing.T) directRig {
	r := directRig{rig: newRig(t)}
	loopback, address := must(netlink.LinkByName("lo")), must(netlink.ParseAddr("192.0.2.9/32"))
	check(t, netlink.AddrAdd(loopback, address))
	t.Cleanup(func() { check(t, netlink.AddrDel(loopback, address)) })
	r.serve(Relay, "127.0.0.1:0")
	r.run, r.server = r.newRun(1), listen(t, "192.0.2.9:7777")
	r.run.expect(dialStandIn, "EPERM")
	attempt := r.onlyDenial().Attempt
	r.grant = must(r.AddGrant(attempt, "a.example.com", netip.MustParseAddr("192.0.2.9")))
	check(t, r.AddShortcut(attempt, r.grant, time.Hour))
	return r
}

func (r directRig) awaitAllClosed(wantOpened uint64) {
	r.Helper()
	kerneltest.Eventually(r.T, "every link to close", func() bool {
		var usage hooksUsage
		check(r.T, r.maps.Usages.Lookup(r.run.id, &usage))
		_, open := r.Uses(r.grant)
		return open == 0 && usage.Links == 0
	})
	if opened, _ := r.Uses(r.grant); opened != wantOpened {
		r.Errorf("%d links were opened, want %d", opened, wantOpened)
	}
}

func TestAConnectThatSendsNothingGivesItsLinkBack(t *testing.T) {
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
	r.run.expect(dialStandIn+"; import struct; c.setsockopt(SOL_SOCKET, SO_LINGER, struct.pack('ii', 1, 0)); c.close()", "ok")
	conn := must(r.server.Accept())
	defer conn.Close()
	check(t, conn.SetDeadline(time.Now().Add(kerneltest.Patience)))
	if _, err := io.ReadAll(conn); !errors.Is(err, syscall.ECONNRESET) {
		t.Errorf("the server read %v, want a reset", err)
	}
	r.awaitAllClosed(1)
}

func TestNoShortcutIsTakenWithoutAFreePlace(t *testing.T) {
	r := newDirectRig(t)
	holdAll := func(holder uint64) {
		for i := range r.links.places {
			r.links.places[i].Holder = holder
		}
	}
	holdAll(1<<62 | linkOpen)
	r.run.expect(dialStandIn, "EPERM")
	holdAll(1 << 62)
	r.run.expect(dialStandIn, "ok")
}

func TestUncoveringARunFreesItsPlacesAndLeavesItsConnectionsToBeCut(t *testing.T) {
	r := newDirectRig(t)
	client := r.run.command(python, "-c", "from socket import *; "+dialStandIn+"; c.recv(1)")
	check(t, client.Start())
	conn := must(r.server.Accept())
	defer conn.Close()
	taken := func() (places int) {
		for i := range r.links.places {
			if _, open := r.links.places[i].ifOpen(); open {
				places++
			}
		}
		return places
	}
	check(t, r.Uncover(r.run.id+1))
	before := taken()
	check(t, r.Uncover(r.run.id))
	if after := taken(); before != 1 || after != 0 {
		t.Errorf("%d places were taken before, and %d after", before, after)
	}
	check(t, r.Cut(r.grant))
	check(t, conn.SetDeadline(time.Now().Add(kerneltest.Patience)))
	if _, err := io.ReadAll(conn); !errors.Is(err, syscall.ECONNRESET) {
		t.Errorf("the server read %v, want a reset", err)
	}
	if client.Wait() == nil {
		t.Error("the client's read did not fail")
	}
}

package egress

import (
	"context"
	"errors"
	"net"
	"net/netip"
	"testing"

	"golang.org/x/sys/unix"

	"github.com/openshell/openshell/internal/kerneltest"
)

// How a server takes a connect.
const (
	accepts = "accepts"
	refuses = "refuses"
	ignores = "ignores"
)

// listen binds one port on a loopback address for each behaviour.
func listen(t *testing.T, behaviours ...string) (ips []netip.Addr, port uint16) {
	for i, behaviour := range behaviours {
		ip := netip.AddrFrom4([4]byte{127, 0, 1, byte(i + 1)})
		fd := must(unix.Socket(unix.AF_INET, unix.SOCK_STREAM|unix.SOCK_CLOEXEC, 0))
		t.Cleanup(func() { unix.Close(fd) })
		err := unix.Bind(fd, &unix.SockaddrInet4{Addr: ip.As4(), Port: int(port)})
		if err == nil && behaviour != refuses {
			err = unix.Listen(fd, 0)
		}
		if err != nil {
			t.Fatal(err)
		}
		ips, port = append(ips, ip), uint16(must(unix.Getsockname(fd)).(*unix.SockaddrInet4).Port)
		if behaviour == ignores {
			fillBacklog(t, fd, netip.AddrPortFrom(ip, port))
		}
	}
	return ips, port
}

// fillBacklog makes the kernel drop each further SYN.
func fillBacklog(t *testing.T, listener int, address netip.AddrPort) {
	conn := must(net.Dial("tcp", address.String()))
	t.Cleanup(func() { conn.Close() })
	kerneltest.Eventually(t, "a full backlog", func() bool {
		return must(unix.GetsockoptTCPInfo(listener, unix.IPPROTO_TCP, unix.TCP_INFO)).Unacked == 1
	})
}

func TestDialFallsBackToAnAddressThatAnswers(t *testing.T) {
	for _, behaviours := range [][]string{{accepts}, {refuses, refuses, accepts}, {ignores, accepts}} {
		ips, port := listen(t, behaviours...)
		ctx, cancel := context.WithTimeout(t.Context(), kerneltest.Timeout)
		conn, err := Dial(ctx, ips, port)
		cancel()
		if err != nil {
			t.Fatalf("%v: %v", behaviours, err)
		}
		conn.Close()
		if want := netip.AddrPortFrom(ips[len(ips)-1], port); conn.RemoteAddr().String() != want.String() {
			t.Errorf("%v: reached %s, want %s", behaviours, conn.RemoteAddr(), want)
		}
	}
}

func TestDialSaysWhyNoAddressAnswered(t *testing.T) {
	ips, port := listen(t, refuses, refuses)
	_, err := Dial(t.Context(), ips, port)
	if !errors.Is(err, unix.ECONNREFUSED) {
		t.Errorf("got %v, want a refusal", err)
	}
	_, err = Dial(t.Context(), nil, port)
	if err == nil {
		t.Error("no address gave no error")
	}
	ips, port = listen(t, ignores, ignores)
	ctx, cancel := context.WithCancel(t.Context())
	go cancel()
	_, err = Dial(ctx, ips, port)
	if !errors.Is(err, context.Canceled) {
		t.Errorf("got %v, want the cancellation", err)
	}
}

package proxy

import (
	"net"
	"os"
	"testing"

	"github.com/openshell/openshell/agent/internal/host"
	"github.com/openshell/openshell/internal/kerneltest"
)

func TestADialerChangesFamilyAndKeepsOneSpare(t *testing.T) {
	kerneltest.Require(t)
	var servers []*net.TCPAddr
	for _, ip := range host.Loopback() {
		listener, err := net.ListenTCP("tcp", &net.TCPAddr{IP: ip.AsSlice()})
		if err != nil {
			t.Fatal(err)
		}
		defer listener.Close()
		servers = append(servers, listener.Addr().(*net.TCPAddr))
	}
	descriptors := func() int {
		open, err := os.ReadDir("/proc/self/fd")
		if err != nil {
			t.Fatal(err)
		}
		return len(open)
	}

	var d dialer
	before := descriptors()
	for _, i := range []int{0, 0, 1, 1, 0, 1} {
		fd, _, err := d.start(servers[i].AddrPort())
		if err != nil {
			t.Fatalf("dial %s: %v", servers[i], err)
		}
		kerneltest.Eventually(t, "the connection", func() bool { return isConnected(fd) })
		if err := d.prepare(); err != nil {
			t.Fatal(err)
		}
		closeSocket(fd, true)
		if kept := descriptors() - before; kept != 1 {
			t.Fatalf("after a dial to %s, %d descriptors are kept", servers[i], kept)
		}
	}
	if d.dropSpare(); descriptors() != before {
		t.Error("the spare is still open")
	}
}

package proxy

import (
	"errors"
	"io"
	"net"
	"syscall"
	"testing"
	"testing/synctest"
	"time"

	"github.com/openshell/openshell/internal/kerneltest"
)

func must[T comparable](value T, err error) T {
	if err != nil {
		panic(err)
	}
	return value
}

// socketPair returns a socket of the proxy and its peer, over loopback.
func socketPair(t *testing.T) (*socket, *net.TCPConn) {
	listener := must(net.ListenTCP("tcp", &net.TCPAddr{IP: net.IPv4(127, 0, 0, 1)}))
	defer listener.Close()
	peer := must(net.DialTCP("tcp", nil, listener.Addr().(*net.TCPAddr)))
	ours := must(listener.AcceptTCP())
	if err := ours.SetLinger(0); err != nil {
		t.Fatal(err)
	}
	t.Cleanup(func() {
		peer.Close()
		ours.Close()
	})
	return newSocket(ours), peer
}

func TestAResetThatAWriteHasTakenIsNoCleanEnd(t *testing.T) {
	ours, peer := socketPair(t)
	_ = peer.SetLinger(0)
	peer.Close()
	kerneltest.Eventually(t, "the reset", func() bool { return !ours.isEstablished() })
	if _, err := ours.Write([]byte("x")); !errors.Is(err, syscall.ECONNRESET) {
		t.Fatalf("the write gave %v", err)
	}
	if _, err := io.ReadAll(ours); !errors.Is(err, syscall.ECONNRESET) {
		t.Errorf("the read gave %v, want the reset", err)
	}
}

func TestAResetAfterAFINIsACleanEnd(t *testing.T) {
	ours, peer := socketPair(t)
	peer.Close()
	kerneltest.Eventually(t, "a write to fail", func() bool {
		_, err := ours.Write([]byte("x"))
		return err != nil
	})
	if _, err := io.ReadAll(ours); err != nil {
		t.Errorf("the read gave %v, want the end", err)
	}
}

func TestProgressIsAwaitedForAsLongAsThereIsSome(t *testing.T) {
	synctest.Test(t, func(t *testing.T) {
		began := time.Now()
		// One byte moves every 50 seconds, for ten minutes.
		delivered := awaitProgress(t.Context(), time.Minute, func() (uint64, bool) {
			return uint64(min(time.Since(began), 10*time.Minute) / (50 * time.Second)), false
		})
		if waited := time.Since(began); delivered || waited < 11*time.Minute || waited > 11*time.Minute+10*time.Second {
			t.Errorf("gave %t after %s", delivered, waited)
		}
	})
}

package bpf

import (
	"errors"
	"fmt"
	"net/netip"

	"golang.org/x/sys/unix"

	"github.com/openshell/openshell/internal/sockdiag"
)

func (c *hooksConn) reset() error {
	f := c.Flow
	client, server := netip.AddrPortFrom(f.Client.addr(), f.ClientPort), netip.AddrPortFrom(f.Server.addr(), f.ServerPort)
	err := sockdiag.Destroy(client, server, c.Holder>>phaseBits)
	if errors.Is(err, unix.ENOENT) || errors.Is(err, unix.ESTALE) { // it has closed meanwhile
		return nil
	}
	return err
}

// probeReset destroys a listener of its own. Without that, a revoke would leave a direct client waiting in vain.
func probeReset() error {
	loopback := netip.AddrFrom4([4]byte{127, 0, 0, 1})
	fd, err := unix.Socket(unix.AF_INET, unix.SOCK_STREAM|unix.SOCK_CLOEXEC, 0)
	if err != nil {
		return err
	}
	defer unix.Close(fd)
	if err := unix.Bind(fd, &unix.SockaddrInet4{Addr: loopback.As4()}); err != nil {
		return err
	}
	if err := unix.Listen(fd, 0); err != nil {
		return err
	}
	cookie, err := unix.GetsockoptUint64(fd, unix.SOL_SOCKET, unix.SO_COOKIE)
	if err != nil {
		return err
	}
	bound, err := unix.Getsockname(fd)
	if err != nil {
		return err
	}
	local := netip.AddrPortFrom(loopback, uint16(bound.(*unix.SockaddrInet4).Port))
	if err := sockdiag.Destroy(local, netip.AddrPortFrom(netip.IPv4Unspecified(), 0), cookie); err != nil {
		return fmt.Errorf("reset a socket: %w", err)
	}
	return nil
}

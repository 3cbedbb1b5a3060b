package bpf

import (
	"encoding/binary"
	"errors"
	"fmt"
	"net/netip"

	"github.com/vishvananda/netlink/nl"
	"golang.org/x/sys/unix"
)

// diagRequest is the kernel's inet_diag_req_v2, for one TCP socket.
type diagRequest struct {
	local, remote netip.AddrPort
	cookie        uint64
}

func (diagRequest) Len() int { return 56 }

func (r diagRequest) Serialize() []byte {
	b := make([]byte, r.Len())
	b[0], b[1] = unix.AF_INET6, unix.IPPROTO_TCP
	if r.local.Addr().Is4() { // this finds a mapped socket too
		b[0] = unix.AF_INET
	}
	binary.BigEndian.PutUint16(b[8:], r.local.Port())
	binary.BigEndian.PutUint16(b[10:], r.remote.Port())
	copy(b[12:], r.local.Addr().AsSlice())
	copy(b[28:], r.remote.Addr().AsSlice())
	binary.NativeEndian.PutUint32(b[48:], uint32(r.cookie))
	binary.NativeEndian.PutUint32(b[52:], uint32(r.cookie>>32))
	return b
}

// destroy wakes the socket's owner with ECONNABORTED, and sends its peer a reset.
func (r diagRequest) destroy() error {
	request := nl.NewNetlinkRequest(nl.SOCK_DESTROY, unix.NLM_F_ACK)
	request.AddData(r)
	_, err := request.Execute(unix.NETLINK_INET_DIAG, 0)
	return err
}

func (c *hooksConn) reset() error {
	f := c.Flow
	err := diagRequest{netip.AddrPortFrom(f.Client.addr(), f.ClientPort), netip.AddrPortFrom(f.Server.addr(), f.ServerPort), c.Holder >> phaseBits}.destroy()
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
	request := diagRequest{local, netip.AddrPortFrom(netip.IPv4Unspecified(), 0), cookie}
	if err := request.destroy(); err != nil {
		return fmt.Errorf("reset a socket: %w", err)
	}
	return nil
}

// Package sockdiag asks the kernel about one TCP socket of any process in this network namespace.
// netlink.SocketGet would walk all sockets for each. It is not part of the module's Go API.
package sockdiag

import (
	"encoding/binary"
	"math"
	"net/netip"

	"github.com/vishvananda/netlink/nl"
	"golang.org/x/sys/unix"
)

// request is the kernel's inet_diag_req_v2.
type request struct {
	local, remote netip.AddrPort
	cookie        uint64
}

func (request) Len() int { return 56 }

func (r request) Serialize() []byte {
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

// Destroy wakes a socket's owner with ECONNABORTED, and sends its peer a reset.
func Destroy(local, remote netip.AddrPort, cookie uint64) error {
	message := nl.NewNetlinkRequest(nl.SOCK_DESTROY, unix.NLM_F_ACK)
	message.AddData(request{local, remote, cookie})
	_, err := message.Execute(unix.NETLINK_INET_DIAG, 0)
	return err
}

// IsOpen reports whether a connected socket exists, and some process still has a descriptor of it.
func IsOpen(local, remote netip.AddrPort) bool {
	const anyCookie = math.MaxUint64
	const stateAt, inodeAt = 1, 68 // in inet_diag_msg
	message := nl.NewNetlinkRequest(nl.SOCK_DIAG_BY_FAMILY, 0)
	message.AddData(request{local, remote, anyCookie})
	answers, err := message.Execute(unix.NETLINK_INET_DIAG, nl.SOCK_DIAG_BY_FAMILY)
	if err != nil || len(answers) == 0 {
		return false
	}
	// Without a connection, the kernel finds a listener on its port.
	return answers[0][stateAt] != unix.BPF_TCP_LISTEN && binary.NativeEndian.Uint32(answers[0][inodeAt:]) != 0
}

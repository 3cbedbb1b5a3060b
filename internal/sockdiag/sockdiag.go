// Package sockdiag asks the kernel about one TCP socket of any process in this network namespace.
// netlink.SocketGet would walk all sockets for each. It is not part of the module's Go API.
package sockdiag

import (
	"encoding/binary"
	"errors"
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

// find returns the kernel's inet_diag_msg for a connection, or else for a listener on its port. Its attributes follow it.
func find(local, remote netip.AddrPort) ([]byte, error) {
	const anyCookie = math.MaxUint64
	message := nl.NewNetlinkRequest(nl.SOCK_DIAG_BY_FAMILY, 0)
	message.AddData(request{local, remote, anyCookie})
	answers, err := message.Execute(unix.NETLINK_INET_DIAG, nl.SOCK_DIAG_BY_FAMILY)
	if err != nil {
		return nil, err
	}
	if len(answers) == 0 {
		return nil, errors.New("the kernel has given no answer")
	}
	return answers[0], nil
}

// IsOpen reports whether a connected socket exists, and some process still has a descriptor of it.
func IsOpen(local, remote netip.AddrPort) bool {
	const stateAt, inodeAt = 1, 68
	found, err := find(local, remote)
	return err == nil && found[stateAt] != unix.BPF_TCP_LISTEN && binary.NativeEndian.Uint32(found[inodeAt:]) != 0
}

// CgroupOf returns the id of the cgroup that a socket was made in. If there is no such socket, the error is ENOENT.
func CgroupOf(local, remote netip.AddrPort) (uint64, error) {
	const messageBytes, cgroupAttribute = 72, 21 // INET_DIAG_CGROUP_ID
	found, err := find(local, remote)
	if err != nil {
		return 0, err
	}
	attributes, err := nl.ParseRouteAttrAsMap(found[messageBytes:])
	if id := attributes[cgroupAttribute].Value; err == nil && len(id) == 8 {
		return binary.NativeEndian.Uint64(id), nil
	}
	if remote.Port() != 0 { // a listener that defers its accepts has no whole socket yet
		if id, err := CgroupOf(local, netip.AddrPortFrom(remote.Addr(), 0)); err == nil {
			return id, nil
		}
	}
	return 0, errors.New("the socket has no cgroup")
}

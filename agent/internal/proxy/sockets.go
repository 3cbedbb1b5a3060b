package proxy

import (
	"encoding/binary"
	"net"
	"net/netip"
	"os"
	"time"
	"unsafe"

	"golang.org/x/sys/unix"

	"github.com/openshell/openshell/agent/internal/host"
)

// These are a lane's calls on its descriptors. None of them waits, so they are made raw:
// to tell the runtime would wake its monitor thread, which costs more than most of them.

func resultOf(n, _ uintptr, errno unix.Errno) (int, error) {
	if errno != 0 {
		return -1, errno
	}
	return int(n), nil
}

// A socketAddress has room for a sockaddr_in or a sockaddr_in6.
type socketAddress [unix.SizeofSockaddrInet6]byte

func socketAddressOf(at netip.AddrPort) (a socketAddress, family int) {
	ip := at.Addr().AsSlice()
	if family = unix.AF_INET6; at.Addr().Is4() {
		family = unix.AF_INET
	}
	binary.NativeEndian.PutUint16(a[:], uint16(family))
	binary.BigEndian.PutUint16(a[2:], at.Port())
	copy(a.ip(), ip)
	return a, family
}

func (a *socketAddress) ip() []byte {
	if binary.NativeEndian.Uint16(a[:]) == unix.AF_INET {
		return a[4:8]
	}
	return a[8:24]
}

func acceptSocket(listener int) (fd int, from netip.AddrPort, err error) {
	var a socketAddress
	size := uint32(len(a))
	fd, err = resultOf(unix.RawSyscall6(unix.SYS_ACCEPT4, uintptr(listener), uintptr(unsafe.Pointer(&a)), uintptr(unsafe.Pointer(&size)), unix.SOCK_NONBLOCK|unix.SOCK_CLOEXEC, 0, 0))
	ip, _ := netip.AddrFromSlice(a.ip())
	return fd, netip.AddrPortFrom(ip, binary.BigEndian.Uint16(a[2:])), err
}

func isConnected(fd int) bool {
	var state uint8 // the first field of tcp_info
	size := uint32(1)
	_, _, _ = unix.RawSyscall6(unix.SYS_GETSOCKOPT, uintptr(fd), unix.IPPROTO_TCP, unix.TCP_INFO, uintptr(unsafe.Pointer(&state)), uintptr(unsafe.Pointer(&size)), 0)
	return state == unix.BPF_TCP_ESTABLISHED || state == unix.BPF_TCP_CLOSE_WAIT
}

// tuneSocket sets what package net would. Without these, a connection still works.
func tuneSocket(fd int) {
	set := func(level, option uintptr, value int32) {
		_, _, _ = unix.RawSyscall6(unix.SYS_SETSOCKOPT, uintptr(fd), level, option, uintptr(unsafe.Pointer(&value)), unsafe.Sizeof(value), 0)
	}
	const seconds = int32(host.KeepAlive / time.Second)
	set(unix.IPPROTO_TCP, unix.TCP_NODELAY, 1)
	set(unix.IPPROTO_TCP, unix.TCP_KEEPIDLE, seconds)
	set(unix.IPPROTO_TCP, unix.TCP_KEEPINTVL, seconds)
	set(unix.SOL_SOCKET, unix.SO_KEEPALIVE, 1)
}

func receive(fd int, into *buffer) (int, error) {
	return resultOf(unix.RawSyscall6(unix.SYS_RECVFROM, uintptr(fd), uintptr(unsafe.Pointer(into)), uintptr(len(into)), 0, 0, 0))
}

// send returns how much was taken at once. Whoever sends the rest meets the error again.
func send(fd int, p []byte) int {
	n, _ := resultOf(unix.RawSyscall6(unix.SYS_SENDTO, uintptr(fd), uintptr(unsafe.Pointer(unsafe.SliceData(p))), uintptr(len(p)), unix.MSG_NOSIGNAL, 0, 0))
	return max(n, 0)
}

// closeWrite reports nothing: if the connection has failed, its next read says so.
func closeWrite(fd int) { _, _, _ = unix.RawSyscall(unix.SYS_SHUTDOWN, uintptr(fd), unix.SHUT_WR, 0) }

// disconnect resets a connection, and leaves its descriptor open.
func disconnect(fd int) {
	var unspecified socketAddress
	_, _, _ = unix.RawSyscall(unix.SYS_CONNECT, uintptr(fd), uintptr(unsafe.Pointer(&unspecified)), uintptr(len(unspecified)))
}

func closeSocket(fd int, withReset bool) {
	if withReset {
		disconnect(fd)
	}
	_, _, _ = unix.RawSyscall(unix.SYS_CLOSE, uintptr(fd), 0, 0)
}

// asConn gives a descriptor to package net.
func asConn(fd int) (*net.TCPConn, error) {
	file := os.NewFile(uintptr(fd), "")
	defer file.Close()
	conn, err := net.FileConn(file)
	if err != nil {
		disconnect(fd)
		return nil, err
	}
	return conn.(*net.TCPConn), nil
}

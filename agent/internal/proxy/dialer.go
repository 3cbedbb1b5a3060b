package proxy

import (
	"errors"
	"net/netip"
	"unsafe"

	"golang.org/x/sys/unix"
)

// A dialer keeps a socket ready, so that it is not made while a client waits.
type dialer struct {
	// family is that of the last dial, and of spare.
	family   int
	spare    int
	hasSpare bool
}

// start returns a socket that may still be connecting.
func (d *dialer) start(to netip.AddrPort) (fd int, connected bool, err error) {
	a, family := socketAddressOf(to)
	if family != d.family {
		d.dropSpare()
		d.family = family
	}
	if err := d.prepare(); err != nil {
		return -1, false, err
	}
	fd, d.hasSpare = d.spare, false
	if _, err = resultOf(unix.RawSyscall(unix.SYS_CONNECT, uintptr(fd), uintptr(unsafe.Pointer(&a)), uintptr(len(a)))); err != nil && !errors.Is(err, unix.EINPROGRESS) {
		closeSocket(fd, false)
		return -1, false, err
	}
	return fd, isConnected(fd), nil
}

func (d *dialer) prepare() (err error) {
	if !d.hasSpare {
		d.spare, err = unix.Socket(d.family, unix.SOCK_STREAM|unix.SOCK_NONBLOCK|unix.SOCK_CLOEXEC, 0)
		d.hasSpare = err == nil
	}
	return err
}

func (d *dialer) dropSpare() {
	if d.hasSpare {
		closeSocket(d.spare, false)
	}
	d.hasSpare = false
}

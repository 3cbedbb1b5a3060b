package confine

import (
	"encoding/binary"
	"testing"

	"golang.org/x/net/bpf"
	"golang.org/x/sys/unix"
)

// The end-to-end tests call through the native ABI only, so the filter is run here for the others too.
func TestTheFilterCoversEveryABI(t *testing.T) {
	t.Run("plain", func(t *testing.T) { checkFilter(t, false, unix.EPERM, 0) })
	t.Run("nested", func(t *testing.T) { checkFilter(t, true, 0, unix.EPERM) })
}

func checkFilter(t *testing.T, isNested bool, ofUserNamespace, ofSetMM unix.Errno) {
	machine, err := bpf.NewVM(syscallFilter(isNested))
	if err != nil {
		t.Fatal(err)
	}
	check := func(want unix.Errno, arch, number uint32, args ...uint32) {
		t.Helper()
		call := make([]byte, 64)
		binary.BigEndian.PutUint32(call, number) // this machine loads words as packets have them
		binary.BigEndian.PutUint32(call[4:], arch)
		for i, arg := range args {
			binary.BigEndian.PutUint32(call[16+8*i:], arg)
		}
		verdict := unix.SECCOMP_RET_ERRNO | int(want)
		if want == 0 {
			verdict = unix.SECCOMP_RET_ALLOW
		}
		if got, err := machine.Run(call); err != nil || got != verdict {
			t.Errorf("call %d%v on %#x: got %#x, %v", number, args, arch, got, err)
		}
	}
	for _, a := range abis() {
		check(0, a.arch, a.clone, unix.CLONE_VM|unix.CLONE_THREAD)
		check(0, a.arch, a.socket, unix.AF_INET6)
		check(0, a.arch, a.socket, unix.AF_NETLINK, unix.SOCK_RAW, unix.NETLINK_ROUTE)
		check(0, a.arch, a.ioctl, 0, unix.TCGETS)
		check(ofUserNamespace, a.arch, a.clone, unix.CLONE_NEWUSER)
		check(ofUserNamespace, a.arch, a.unshare, unix.CLONE_NEWUSER|unix.CLONE_NEWNS)
		check(ofSetMM, a.arch, a.prctl, unix.PR_SET_MM)
		check(0, a.arch, a.prctl, unix.PR_SET_NAME)
		check(unix.EPERM, a.arch, a.forbidden[0])
		check(unix.EPERM, a.arch, a.socket, unix.AF_VSOCK)
		check(unix.EPERM, a.arch, a.socketpair, unix.AF_TIPC)
		check(unix.EPERM, a.arch, a.ioctl, 0, unix.TIOCSTI)
		check(unix.EPERM, a.arch, unix.SYS_IO_URING_SETUP)
		check(unix.ENOSYS, a.arch, unix.SYS_CLONE3)
		check(unix.ENOSYS, a.arch, 0x40000000|a.socket, unix.AF_VSOCK)
		if a.socketcall != 0 {
			check(unix.EPERM, a.arch, a.socketcall, 1)
		}
	}
	check(unix.ENOSYS, unix.AUDIT_ARCH_MIPS, 1)
}

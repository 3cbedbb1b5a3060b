package confine

import (
	"fmt"
	"runtime"
	"slices"
	"unsafe"

	"golang.org/x/net/bpf"
	"golang.org/x/sys/unix"
)

// An abi numbers the system calls that the filter looks at. A process may call
// through the 32-bit one as well, so that is filtered too.
type abi struct {
	arch                                      uint32
	clone, unshare, ioctl, socket, socketpair uint32
	prctl                                     uint32
	socketcall                                uint32 // zero if there is none
	// setns, bpf, and the keyring's add_key, request_key and keyctl: request_key has the host resolve names.
	forbidden []uint32
}

var nativeABI = abi{
	clone: unix.SYS_CLONE, unshare: unix.SYS_UNSHARE, ioctl: unix.SYS_IOCTL, socket: unix.SYS_SOCKET,
	socketpair: unix.SYS_SOCKETPAIR, prctl: unix.SYS_PRCTL,
	forbidden: []uint32{unix.SYS_SETNS, unix.SYS_BPF, unix.SYS_ADD_KEY, unix.SYS_REQUEST_KEY, unix.SYS_KEYCTL},
}

func abis() []abi {
	native := nativeABI
	if runtime.GOARCH == "arm64" {
		native.arch = unix.AUDIT_ARCH_AARCH64
		return []abi{native, {unix.AUDIT_ARCH_ARM, 120, 337, 54, 281, 288, 172, 0, []uint32{375, 386, 309, 310, 311}}}
	}
	native.arch = unix.AUDIT_ARCH_X86_64
	return []abi{native, {unix.AUDIT_ARCH_I386, 120, 310, 54, 359, 360, 172, 102, []uint32{346, 357, 286, 287, 288}}}
}

type program = []bpf.Instruction

var (
	allow   = program{bpf.RetConstant{Val: unix.SECCOMP_RET_ALLOW}}
	refuse  = program{bpf.RetConstant{Val: unix.SECCOMP_RET_ERRNO | uint32(unix.EPERM)}}
	unknown = program{bpf.RetConstant{Val: unix.SECCOMP_RET_ERRNO | uint32(unix.ENOSYS)}}

	loadNumber = program{bpf.LoadAbsolute{Off: 0, Size: 4}}
	loadArch   = program{bpf.LoadAbsolute{Off: 4, Size: 4}}
)

// loadArgument reads the low half, which is all that the kernel reads of these arguments.
func loadArgument(n uint32) program { return program{bpf.LoadAbsolute{Off: 16 + 8*n, Size: 4}} }

// when runs then, which must return, if the loaded value passes the test.
func when(test bpf.JumpTest, value uint32, then ...program) program {
	body := slices.Concat(then...)
	return append(program{bpf.JumpIf{Cond: test, Val: value, SkipFalse: uint8(len(body))}}, body...)
}

func whenAny(values []uint32, then program) (p program) {
	for _, value := range values {
		p = append(p, when(bpf.JumpEqual, value, then)...)
	}
	return p
}

func (a abi) filter(isNested bool) program {
	const x32Bit, socketcallSocket, socketcallPair = 0x40000000, 1, 8
	// A user namespace opens more of the kernel.
	namespaces := whenAny([]uint32{a.clone, a.unshare},
		slices.Concat(loadArgument(0), when(bpf.JumpBitsSet, unix.CLONE_NEWUSER, refuse), allow))
	if isNested { // in one, PR_SET_MM lets a process call any file its executable
		namespaces = when(bpf.JumpEqual, a.prctl, loadArgument(0), when(bpf.JumpEqual, unix.PR_SET_MM, refuse), allow)
	}
	// The cgroup hooks see only IP sockets. Netlink serves to list interfaces and sockets.
	knownFamilies := slices.Concat(loadArgument(0),
		whenAny([]uint32{unix.AF_UNIX, unix.AF_INET, unix.AF_INET6}, allow),
		when(bpf.JumpEqual, unix.AF_NETLINK, loadArgument(2),
			whenAny([]uint32{unix.NETLINK_ROUTE, unix.NETLINK_SOCK_DIAG}, allow), refuse),
		refuse)
	p := slices.Concat(loadNumber,
		when(bpf.JumpGreaterOrEqual, x32Bit, unknown),
		// The flags of clone3 are out of a filter's sight, and one of them picks a cgroup. Programs fall back to clone.
		when(bpf.JumpEqual, unix.SYS_CLONE3, unknown),
		namespaces,
		whenAny([]uint32{a.socket, a.socketpair}, knownFamilies),
		when(bpf.JumpEqual, a.ioctl, loadArgument(1), whenAny([]uint32{unix.TIOCSTI, unix.TIOCLINUX}, refuse), allow),
		// io_uring would make sockets past this filter.
		whenAny([]uint32{unix.SYS_IO_URING_SETUP, unix.SYS_IO_URING_ENTER, unix.SYS_IO_URING_REGISTER}, refuse),
		whenAny(a.forbidden, refuse))
	if a.socketcall != 0 { // it hides the family
		p = append(p, when(bpf.JumpEqual, a.socketcall, loadArgument(0),
			whenAny([]uint32{socketcallSocket, socketcallPair}, refuse), allow)...)
	}
	return append(p, allow...)
}

func syscallFilter(isNested bool) program {
	p := slices.Clone(loadArch)
	for _, a := range abis() {
		p = append(p, when(bpf.JumpEqual, a.arch, a.filter(isNested))...)
	}
	return append(p, unknown...)
}

// FilterSyscalls installs the run's filter, and then the caller's, which may forbid any further one.
func FilterSyscalls(spec Spec) error {
	raw, err := bpf.Assemble(syscallFilter(spec.Nested))
	if err != nil {
		return err
	}
	own := make([]unix.SockFilter, len(raw))
	for i, instruction := range raw {
		own[i] = unix.SockFilter{Code: instruction.Op, Jt: instruction.Jt, Jf: instruction.Jf, K: instruction.K}
	}
	for _, instructions := range append([][]unix.SockFilter{own}, spec.Inherited.SeccompFilters...) {
		filter := unix.SockFprog{Len: uint16(len(instructions)), Filter: &instructions[0]}
		// Not the seccomp call, which the lists of systemd's SystemCallFilter= may leave out.
		_, _, errno := unix.Syscall(unix.SYS_PRCTL, unix.PR_SET_SECCOMP, unix.SECCOMP_MODE_FILTER,
			uintptr(unsafe.Pointer(&filter)))
		if errno != 0 {
			return fmt.Errorf("install a seccomp filter: %w", errno)
		}
	}
	return nil
}

package confine

import (
	"errors"
	"fmt"

	"golang.org/x/sys/unix"
)

// CheckKernel fails if the kernel lacks a system call that every run needs. It needs no privilege.
// It asks for each, because distributions bring features back to older releases.
func CheckKernel() error {
	for _, call := range []struct {
		name   string
		number uintptr
	}{
		{"clone3", unix.SYS_CLONE3},
		{"close_range", unix.SYS_CLOSE_RANGE},
		{"fsopen", unix.SYS_FSOPEN},
		{"mount_setattr", unix.SYS_MOUNT_SETATTR},
		{"openat2", unix.SYS_OPENAT2},
		{"seccomp", unix.SYS_SECCOMP},
	} {
		// No call takes these arguments, so none does anything.
		const invalid = ^uintptr(0)
		_, _, errno := unix.Syscall6(call.number, invalid, 0, invalid, 0, 0, 0)
		if errors.Is(errno, unix.ENOSYS) {
			return fmt.Errorf("this kernel, or a seccomp filter, does not offer the system call %s", call.name)
		}
	}
	return nil
}

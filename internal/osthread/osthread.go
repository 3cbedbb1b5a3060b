// Package osthread runs code that changes its thread for good, such as by entering a
// namespace. It is not part of the module's Go API.
package osthread

import (
	"os"
	"runtime"

	"golang.org/x/sys/unix"
)

// Run calls do on a thread that runs nothing else afterwards, and waits for it.
func Run(do func() error) error {
	result := make(chan error, 1)
	go func() {
		runtime.LockOSThread()
		if unix.Gettid() != unix.Getpid() {
			result <- do() // the thread is still locked, so it ends with the goroutine
			return
		}
		// The main thread cannot end, and /proc/self describes it. While it is held here, Run finds another.
		defer runtime.UnlockOSThread()
		result <- Run(do)
	}()
	return <-result
}

// InNetwork is like [Run], with the thread in a network namespace.
func InNetwork(namespace *os.File, do func() error) error {
	return Run(func() error {
		if err := unix.Setns(int(namespace.Fd()), unix.CLONE_NEWNET); err != nil {
			return err
		}
		return do()
	})
}

// Chroot makes an open folder the root and the working directory of this thread alone.
// Call it only inside [Run].
func Chroot(folder int) error {
	if err := unix.Unshare(unix.CLONE_FS); err != nil {
		return err
	}
	if err := unix.Fchdir(folder); err != nil {
		return err
	}
	return unix.Chroot(".")
}

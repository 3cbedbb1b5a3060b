package daemon

import (
	"runtime"
	"syscall"
	"time"

	"golang.org/x/sys/unix"
)

// addSpareProcessors gives Go's scheduler more processors than a small machine has. Several goroutines of the agent wait in
// system calls, and each keeps its processor for up to 10 ms before the runtime takes that back. With two, all else would stall.
func addSpareProcessors() {
	const least = 8
	if runtime.GOMAXPROCS(0) < least {
		runtime.GOMAXPROCS(least)
	}
}

// coarsenTimers lets the kernel wake this process's sleeping threads a little late. Go's runtime polls with sleeps of
// 3 to 20 µs, whose wake-ups take a small machine's cores from the connections. A command gets its caller's timer slack.
func coarsenTimers() {
	const slack = 200 * time.Microsecond
	_, _, _ = syscall.AllThreadsSyscall(unix.SYS_PRCTL, unix.PR_SET_TIMERSLACK, uintptr(slack), 0) // a build with cgo cannot, and is only slower
}

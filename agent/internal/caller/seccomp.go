package caller

import (
	"errors"
	"fmt"
	"os"
	"time"
	"unsafe"

	"golang.org/x/sys/unix"

	"github.com/openshell/openshell/internal/osthread"
	"github.com/openshell/openshell/internal/peer"
)

const (
	filterCountField = "Seccomp_filters"
	stopTimeout      = 5 * time.Second
)

// readSeccomp copies the caller's seccomp filters, if it has more than the agent. A run has the
// agent's anyway, and in a container those are the caller's too.
func (c *Caller) readSeccomp() error {
	count := c.status.number(filterCountField, 10)
	if count == 0 {
		return nil
	}
	ours, err := os.ReadFile("/proc/self/status")
	if err != nil {
		return err
	}
	if count <= parseStatus(string(ours)).number(filterCountField, 10) {
		return nil
	}
	// The kernel shows filters only to a tracer that has none. If this thread ends, the caller goes on.
	err = osthread.Run(func() (err error) {
		c.Inherited.SeccompFilters, err = c.traceFilters()
		return err
	})
	if err != nil {
		return cannotKeep{
			fmt.Sprintf("a seccomp filter that the daemon cannot read (%v)", err),
			"the daemon must have no filter itself, and the caller no debugger",
		}
	}
	return nil
}

// traceFilters stops the caller for a moment, and returns its filters, the oldest first.
func (c *Caller) traceFilters() (filters [][]unix.SockFilter, err error) {
	if err := unix.PtraceSeize(c.PID); err != nil {
		return nil, err
	}
	if !c.dir.Alive() {
		return nil, peer.ErrGone
	}
	if err := unix.PtraceInterrupt(c.PID); err != nil {
		return nil, err
	}
	pending, err := awaitStop(c.PID)
	if err != nil {
		return nil, err
	}
	//nolint:errcheck // it fails only if the caller has ended
	defer unix.Syscall6(unix.SYS_PTRACE, unix.PTRACE_DETACH, uintptr(c.PID), 0, uintptr(pending), 0, 0)
	for {
		filter := make([]unix.SockFilter, unix.BPF_MAXINSNS)
		length, _, errno := unix.Syscall6(unix.SYS_PTRACE, unix.PTRACE_SECCOMP_GET_FILTER,
			uintptr(c.PID), uintptr(len(filters)), uintptr(unsafe.Pointer(&filter[0])), 0, 0)
		if errno == unix.ENOENT {
			return filters, nil
		} else if errno != 0 {
			return nil, errno
		}
		filters = append(filters, filter[:length:length])
	}
}

// awaitStop returns the signal that the tracee was about to get, or zero. It polls, because a caller can put off its stop.
func awaitStop(pid int) (unix.Signal, error) {
	deadline := time.Now().Add(stopTimeout)
	for pause := 50 * time.Microsecond; time.Now().Before(deadline); pause = min(2*pause, 10*time.Millisecond) {
		var status unix.WaitStatus
		waited, err := unix.Wait4(pid, &status, unix.WALL|unix.WNOHANG, nil)
		switch {
		case err != nil:
			return 0, err
		case waited == 0:
			time.Sleep(pause)
		case !status.Stopped():
			return 0, peer.ErrGone
		case status>>16 == unix.PTRACE_EVENT_STOP:
			return 0, nil
		default:
			return status.StopSignal(), nil
		}
	}
	return 0, errors.New("it did not stop")
}

package proxy

import (
	"time"
	"unsafe"

	"golang.org/x/sys/unix"
)

const (
	// To wake a sleeping thread takes about as long as a near peer takes to answer.
	spinWindow = 200 * time.Microsecond
	// A yield that takes this long has gone to other work, which a sleeper would have interrupted.
	crowdedOut = time.Millisecond
	// So that such yields cost at most one part in this many of the time.
	restFactor = 50
)

// A poller waits on an epoll descriptor. While events come close together and a
// processor is to spare, it polls for a moment before it sleeps.
type poller struct {
	epoll     int
	lastShort bool
	restUntil time.Time
}

func (p *poller) watch(operation, fd int, events uint32) error {
	return unix.EpollCtl(p.epoll, operation, fd, &unix.EpollEvent{Events: events, Fd: int32(fd)})
}

// wait returns how many events it has filled in. A signal ends it with none.
func (p *poller) wait(events []unix.EpollEvent, patience time.Duration) (n int) {
	began := time.Now()
	if p.lastShort && began.After(p.restUntil) {
		n = p.spin(events, began)
	}
	if n <= 0 {
		n, _ = unix.EpollWait(p.epoll, events, int(patience.Milliseconds()))
	}
	p.lastShort = time.Since(began) < spinWindow
	return max(n, 0)
}

func (p *poller) spin(events []unix.EpollEvent, began time.Time) int {
	for {
		if n, _ := resultOf(unix.RawSyscall6(unix.SYS_EPOLL_PWAIT, uintptr(p.epoll), uintptr(unsafe.Pointer(&events[0])), uintptr(len(events)), 0, 0, 0)); n > 0 {
			return n
		}
		_, _, _ = unix.RawSyscall(unix.SYS_SCHED_YIELD, 0, 0, 0) // the peer may be waiting for this processor
		spent := time.Since(began)
		if spent > crowdedOut {
			p.restUntil = began.Add(restFactor * spent)
		}
		if spent > spinWindow {
			return 0
		}
	}
}

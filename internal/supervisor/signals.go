package supervisor

import (
	"fmt"
	"os"
	"os/signal"
	"runtime"
	"unsafe"

	"golang.org/x/sys/unix"
)

const (
	lastSignal    = 64
	ignoreHandler = 1 // SIG_IGN
	maskBytes     = 8
)

// signalState is what exec keeps of a process's signals. Signal n is bit n-1.
type signalState struct{ Ignored, Blocked uint64 }

func bitOf(s unix.Signal) uint64 { return 1 << (s - 1) }

// inheritedSignals returns what is left of the state in which this process was started. Call it before signal.Notify.
//
// Go's runtime changes that state before any other code runs, and has no call that tells what it was.
// It goes on ignoring only SIGHUP, SIGINT and the signals of job control, and it unblocks
// those that would end the program, SIGCHLD, SIGURG and SIGPROF.
func inheritedSignals() signalState {
	var mask unix.Sigset_t
	_ = unix.PthreadSigmask(unix.SIG_BLOCK, nil, &mask) // with no new mask, it cannot fail
	state := signalState{Blocked: mask.Val[0]}
	for s := unix.Signal(1); s <= lastSignal; s++ {
		var current sigaction
		swapSigaction(s, nil, &current)
		if current.handler == ignoreHandler {
			state.Ignored |= bitOf(s)
		}
	}
	return state
}

func (s signalState) ignores(signal unix.Signal) bool { return s.Ignored&bitOf(signal) != 0 }

func (s signalState) without(signals ...unix.Signal) signalState {
	for _, signal := range signals {
		s.Ignored &^= bitOf(signal)
		s.Blocked &^= bitOf(signal)
	}
	return s
}

// apply gives the state to this thread, which is about to exec.
func (s signalState) apply() error {
	for signal := unix.Signal(1); signal <= lastSignal; signal++ {
		var current sigaction
		swapSigaction(signal, nil, &current)
		if s.ignores(signal) {
			swapSigaction(signal, &sigaction{handler: ignoreHandler}, nil)
		} else if current.handler == ignoreHandler { // as the agent was started
			swapSigaction(signal, &sigaction{}, nil)
		}
	}
	var mask unix.Sigset_t
	mask.Val[0] = s.Blocked
	if err := unix.PthreadSigmask(unix.SIG_SETMASK, &mask, nil); err != nil {
		return fmt.Errorf("block the caller's signals: %w", err)
	}
	return nil
}

// Raise repeats outside a run the signal that ended its command. It sends that of a key to the caller's
// whole job, as the terminal would have. Then, if the command died of a signal, this process does too.
func (r Result) Raise() {
	if r.Key != 0 {
		signal.Ignore(r.Key)
		_ = unix.Kill(0, r.Key) // it reaches this process at least
	}
	if !r.Status.Signaled() {
		return
	}
	runtime.LockOSThread()
	_ = unix.Prctl(unix.PR_SET_DUMPABLE, 0, 0, 0, 0) // a core of this process would replace the command's
	swapSigaction(r.Status.Signal(), &sigaction{}, nil)
	_ = unix.PthreadSigmask(unix.SIG_SETMASK, &unix.Sigset_t{}, nil)
	_ = unix.Tgkill(os.Getpid(), unix.Gettid(), r.Status.Signal()) // the first process of a container lives on
}

// As the kernel has it. The zero value is the default action.
type sigaction struct{ handler, _, _, _ uint64 }

func swapSigaction(s unix.Signal, next, last *sigaction) {
	_, _, _ = unix.RawSyscall6(unix.SYS_RT_SIGACTION, uintptr(s),
		uintptr(unsafe.Pointer(next)), uintptr(unsafe.Pointer(last)), maskBytes, 0, 0)
}

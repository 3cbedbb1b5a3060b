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

// SignalState is what exec keeps of a process's signals. Signal n is bit n-1.
type SignalState struct{ Ignored, Blocked uint64 }

func bitOf(s unix.Signal) uint64 { return 1 << (s - 1) }

// InheritedSignals returns what is left of the state in which this process was started. Call it before signal.Notify.
//
// Go's runtime changes that state before any other code runs, and has no call that tells what it was.
// It goes on ignoring only SIGHUP, SIGINT and the signals of job control, and it unblocks
// those that would end the program, SIGCHLD, SIGURG and SIGPROF.
func InheritedSignals() SignalState {
	var mask unix.Sigset_t
	_ = unix.PthreadSigmask(unix.SIG_BLOCK, nil, &mask) // with no new mask, it cannot fail
	state := SignalState{Blocked: mask.Val[0]}
	for s := unix.Signal(1); s <= lastSignal; s++ {
		var current sigaction
		swapSigaction(s, nil, &current)
		if current.handler == ignoreHandler {
			state.Ignored |= bitOf(s)
		}
	}
	return state
}

// Ignores reports whether a signal is ignored.
func (s SignalState) Ignores(signal unix.Signal) bool { return s.Ignored&bitOf(signal) != 0 }

// Without returns the state with some signals neither ignored nor blocked.
func (s SignalState) Without(signals ...unix.Signal) SignalState {
	for _, signal := range signals {
		s.Ignored &^= bitOf(signal)
		s.Blocked &^= bitOf(signal)
	}
	return s
}

// apply gives the state to this thread, which is about to exec.
func (s SignalState) apply() error {
	for signal := unix.Signal(1); signal <= lastSignal; signal++ {
		var current sigaction
		swapSigaction(signal, nil, &current)
		if s.Ignores(signal) {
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

// UseDefaultAction gives a signal its default action until restore is called.
// signal.Reset would leave Go's handler in place.
func UseDefaultAction(s unix.Signal) (restore func()) {
	var handler sigaction
	swapSigaction(s, &sigaction{}, &handler)
	return func() { swapSigaction(s, &handler, nil) }
}

// sigaction is the kernel's struct of that name. The zero value is the default action.
type sigaction struct{ handler, _, _, _ uint64 }

func swapSigaction(s unix.Signal, next, last *sigaction) {
	_, _, _ = unix.RawSyscall6(unix.SYS_RT_SIGACTION, uintptr(s),
		uintptr(unsafe.Pointer(next)), uintptr(unsafe.Pointer(last)), maskBytes, 0, 0)
}

package supervisor

import (
	"context"
	"encoding/gob"
	"errors"
	"fmt"
	"os"
	"os/signal"
	"time"
	"unsafe"

	"golang.org/x/sys/unix"

	"github.com/openshell/openshell/internal/peer"
)

// Caller is the user's side of a run.
type Caller struct {
	// Streams are stdin, stdout and stderr.
	Streams [3]*os.File
	// Notices are printable lines for stderr. They wait while the command has the terminal in raw mode.
	Notices <-chan string
}

// ErrVanished means that the run was ended from outside.
var ErrVanished = errors.New("the run was ended from outside, as by `openshell down` or `openshell sandbox delete`")

// Run hands a command to the supervisor at socket, passes on signals and the
// terminal, and returns how the command ended. The run ends if this process does.
func (c Caller) Run(ctx context.Context, socket string, command Command) (unix.WaitStatus, error) {
	signals := make(chan os.Signal, 16)
	signal.Notify(signals, unix.SIGWINCH, unix.SIGCONT, unix.SIGPIPE, unix.SIGTERM, unix.SIGQUIT, unix.SIGUSR1, unix.SIGUSR2, unix.SIGALRM, unix.SIGTSTP)
	for _, s := range []os.Signal{unix.SIGHUP, unix.SIGINT} {
		if !signal.Ignored(s) { // as under nohup
			signal.Notify(signals, s)
		}
	}
	defer signal.Stop(signals)

	conn, err := peer.Dial(ctx, socket)
	if err != nil {
		return 0, fmt.Errorf("reach the run's supervisor: %w", err)
	}
	defer conn.Close()
	screen := newScreen(c.Streams)
	defer screen.close()
	streams, err := prepareStreams(c.Streams, screen.serves())
	if err != nil {
		return 0, err
	}
	umask := unix.Umask(0)
	unix.Umask(umask)
	orders := gob.NewEncoder(conn)
	err = errors.Join(sendFiles(conn, streams.passed...), orders.Encode(handover{command, umask, screen.spec}))
	closeAll(streams.pipeEnds)
	master, masterErr := receiveFiles(conn)
	if err := errors.Join(err, masterErr); err != nil {
		return 0, fmt.Errorf("hand the command to its supervisor: %w", err)
	}
	if len(master) > 0 {
		screen.connect(master[0])
	}

	events := make(chan event)
	go func() {
		defer close(events)
		for decoder, next := gob.NewDecoder(conn), (event{}); decoder.Decode(&next) == nil; next = (event{}) {
			events <- next
		}
	}()
	defer streams.drained.Wait()
	return (&attendant{orders, screen, signals}).attend(events, c.Notices)
}

// An attendant stands between the caller's shell and the command.
type attendant struct {
	orders  *gob.Encoder
	screen  *screen
	signals chan os.Signal
}

func (a *attendant) attend(events <-chan event, notices <-chan string) (unix.WaitStatus, error) {
	// Nothing announces a change of the terminal's modes, or that a running job was brought to the foreground.
	var ticks <-chan time.Time
	if a.screen.spec != nil {
		ticker := time.NewTicker(200 * time.Millisecond)
		defer ticker.Stop()
		ticks = ticker.C
	}
	for {
		select {
		case e, ok := <-events:
			switch {
			case !ok:
				return 0, ErrVanished
			case e.Failure != "":
				return 0, errors.New(e.Failure)
			case !e.Status.Stopped():
				return e.Status, nil
			}
			a.stopped(e.Status.StopSignal())
		case s := <-a.signals:
			a.forward(s.(unix.Signal))
		case line, ok := <-notices:
			if !ok {
				notices = nil
				continue
			}
			a.screen.notice(line)
		case <-ticks:
			a.screen.refresh()
		}
	}
}

// send ignores failure: the end of the events tells of it.
func (a *attendant) send(o order) { _ = a.orders.Encode(o) }

func (a *attendant) forward(s unix.Signal) {
	switch s {
	case unix.SIGPIPE:
	case unix.SIGWINCH:
		a.screen.resize()
	case unix.SIGTSTP:
		a.send(order{Signal: s, ToGroup: true})
		if a.screen.spec == nil {
			a.suspend(os.Getpid())
		}
	default: // what a terminal sends goes to the whole job
		a.send(order{Signal: s, ToGroup: s == unix.SIGINT || s == unix.SIGQUIT || s == unix.SIGHUP || s == unix.SIGCONT})
	}
}

func (a *attendant) stopped(by unix.Signal) {
	switch {
	case a.screen.spec == nil:
	case (by == unix.SIGTTIN || by == unix.SIGTTOU) && !a.screen.wanted:
		a.screen.wanted = true
		if !a.screen.inForeground() {
			a.suspend(0)
		}
		a.screen.refresh()
		a.send(order{Signal: unix.SIGCONT, ToGroup: true, Foreground: true})
	case by == unix.SIGTSTP || by == unix.SIGSTOP:
		a.screen.release()
		a.suspend(0)
		a.screen.resize()
		a.screen.refresh()
		a.send(order{Signal: unix.SIGCONT, ToGroup: true})
	}
}

// suspend stops this process, or with pid 0 its whole job, so that the shell takes over.
func (a *attendant) suspend(pid int) {
	continued := make(chan os.Signal, 1)
	signal.Notify(continued, unix.SIGCONT)
	defer signal.Stop(continued)
	// signal.Reset would leave Go's handler in place, which ignores this signal.
	var byDefault, handler sigaction
	swapSigaction(unix.SIGTSTP, &byDefault, &handler)
	defer swapSigaction(unix.SIGTSTP, &handler, nil)
	_ = unix.Kill(pid, unix.SIGTSTP) // cannot fail for oneself
	select {
	case <-continued:
	case <-time.After(200 * time.Millisecond): // a job with no shell is never stopped
		a.send(order{Signal: unix.SIGCONT, ToGroup: true})
	}
}

// As the kernel has it. The zero value is the default action.
type sigaction struct{ _, _, _, _ uint64 }

func swapSigaction(s unix.Signal, next, last *sigaction) {
	const maskBytes = 8
	_, _, _ = unix.RawSyscall6(unix.SYS_RT_SIGACTION, uintptr(s), uintptr(unsafe.Pointer(next)), uintptr(unsafe.Pointer(last)), maskBytes, 0, 0)
}

package supervisor

import (
	"context"
	"encoding/gob"
	"errors"
	"fmt"
	"net"
	"os"
	"os/signal"
	"path/filepath"
	"slices"
	"time"

	"golang.org/x/sys/unix"

	"github.com/openshell/openshell/internal/peer"
	"github.com/openshell/openshell/internal/text"
)

// Caller is the user's side of a run.
type Caller struct {
	// Streams are stdin, stdout and stderr.
	Streams [3]*os.File
	// Inherited are the further descriptors for the command, as from [InheritedDescriptors].
	// Run closes them, so that the other end of a pipe notices when the command does.
	Inherited []int
	// Notices are printable lines for stderr. They wait while the command has the terminal in raw mode.
	Notices <-chan string
}

// ErrVanished means that the run was ended from outside.
var ErrVanished = errors.New("the run was ended from outside, as by `openshell down` or `openshell sandbox delete`")

// Run hands a command to the supervisor at socket, passes on signals and the
// terminal, and returns how the command ended. The run ends if this process does.
func (c Caller) Run(ctx context.Context, socket string, command Command) (Result, error) {
	if filepath.Base(socket) != socketName {
		return Result{}, errors.New("the daemon is of another version than this command; restart it")
	}
	first := handover{Command: command, Signals: inheritedSignals(), Umask: unix.Umask(0)}
	unix.Umask(first.Umask)
	first.DenyWriteExecute, _ = unix.PrctlRetInt(unix.PR_GET_MDWE, 0, 0, 0, 0) // before Linux 6.3 there are none
	// An ignored signal is passed on too. The command ignores it, unless it has set a handler since.
	signals := make(chan os.Signal, 16)
	signal.Notify(signals, unix.SIGWINCH, unix.SIGCONT, unix.SIGPIPE, unix.SIGTSTP,
		unix.SIGHUP, unix.SIGINT, unix.SIGQUIT, unix.SIGTERM, unix.SIGABRT, unix.SIGALRM, unix.SIGUSR1, unix.SIGUSR2)
	defer signal.Stop(signals)

	conn, err := peer.Dial(ctx, socket)
	if err != nil {
		return Result{}, fmt.Errorf("reach the run's supervisor: %w", err)
	}
	defer conn.Close()
	screen := newScreen(c.Streams, c.Inherited)
	defer screen.close()
	descriptors, err := prepareDescriptors(c.Streams, c.Inherited, screen.serves)
	if err != nil {
		return Result{}, err
	}
	for _, warning := range descriptors.warnings {
		screen.print("openshell: warning: " + text.Printable(warning))
	}
	a := &attendant{gob.NewEncoder(conn), screen, signals, first.Signals}
	if err := a.handOver(conn, first, descriptors); err != nil {
		return Result{}, fmt.Errorf("hand the command to its supervisor: %w", err)
	}
	defer descriptors.finish()

	events := make(chan event)
	go func() {
		defer close(events)
		for decoder, next := gob.NewDecoder(conn), (event{}); decoder.Decode(&next) == nil; next = (event{}) {
			events <- next
		}
	}()
	return a.attend(events, c.Notices)
}

// handOver sends the command and its descriptors, and connects the run's terminal to the caller's.
func (a *attendant) handOver(conn *net.UnixConn, first handover, descriptors *descriptors) error {
	files := slices.Clone(descriptors.files)
	first.Passed, first.Terminal = descriptors.numbers, a.screen.spec
	if first.Terminal != nil {
		files = append(files, a.screen.fd())
	}
	if first.Terminal != nil && !first.Terminal.Foreground {
		// These stop the command when it wants its terminal, which is how it asks for it.
		first.Signals = first.Signals.without(unix.SIGTTIN, unix.SIGTTOU)
	}
	err := sendFiles(conn, files...)
	descriptors.closeSent()
	if err != nil {
		return err
	}
	if err := a.orders.Encode(first); err != nil {
		return err
	}
	master, err := receiveFiles(conn)
	if len(master) > 0 {
		a.screen.connect(master[0])
	}
	return err
}

// An attendant stands between the caller's shell and the command.
type attendant struct {
	orders    *gob.Encoder
	screen    *screen
	signals   chan os.Signal
	inherited signalState
}

func (a *attendant) attend(events <-chan event, notices <-chan string) (Result, error) {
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
				return Result{}, ErrVanished
			case e.Failure != "":
				return Result{}, errors.New(e.Failure)
			case e.Ended != nil:
				return *e.Ended, nil
			case e.KeysRead:
				notify(a.screen.keysRead)
			case e.KeysLeft:
				wanted := a.screen.hasKeyboard()
				a.send(order{ReturnKeys: wanted, DropKeys: !wanted})
			default:
				a.stopped(e.Stopped)
			}
		case <-a.screen.keysWaiting:
			a.send(order{ReadKeys: true})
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
		if !a.screen.inUse() && !a.inherited.ignores(s) {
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
	case (by == unix.SIGTSTP || by == unix.SIGSTOP) && a.screen.inUse():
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

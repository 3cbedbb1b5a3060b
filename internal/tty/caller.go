// Package tty is the caller's side of a run. It hands the command to the supervisor, and relays
// signals, descriptors and the terminal. It is not part of the module's Go API.
package tty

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
	"sync"
	"time"

	"golang.org/x/sys/unix"

	"github.com/openshell/openshell/internal/peer"
	"github.com/openshell/openshell/internal/supervisor"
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
	// Inbox is nil, or has questions for the person at the terminal.
	Inbox Inbox
}

// ErrVanished means that the run was ended from outside.
var ErrVanished = errors.New("the run was ended from outside, as by `openshell down` or `openshell sandbox delete`")

// Run hands a command to the supervisor at socket, passes on signals and the
// terminal, and returns how the command ended. The run ends if this process does.
func (c Caller) Run(ctx context.Context, socket string, command supervisor.Command) (supervisor.Result, error) {
	if filepath.Base(socket) != supervisor.SocketName {
		return supervisor.Result{}, errors.New("the daemon is of another version than this command; restart it")
	}
	first := supervisor.Handover{Command: command, Signals: supervisor.InheritedSignals(), Umask: unix.Umask(0)}
	unix.Umask(first.Umask)
	first.DenyWriteExecute, _ = unix.PrctlRetInt(unix.PR_GET_MDWE, 0, 0, 0, 0) // before Linux 6.3 there are none
	first.TimerSlack, _ = unix.PrctlRetInt(unix.PR_GET_TIMERSLACK, 0, 0, 0, 0) // it cannot fail
	// An ignored signal is passed on too. The command ignores it, unless it has set a handler since.
	signals := make(chan os.Signal, 16)
	signal.Notify(signals, unix.SIGWINCH, unix.SIGCONT, unix.SIGPIPE, unix.SIGTSTP,
		unix.SIGHUP, unix.SIGINT, unix.SIGQUIT, unix.SIGTERM, unix.SIGABRT, unix.SIGALRM, unix.SIGUSR1, unix.SIGUSR2)
	defer signal.Stop(signals)

	conn, err := peer.Dial(ctx, socket)
	if err != nil {
		return supervisor.Result{}, fmt.Errorf("reach the run's supervisor: %w", err)
	}
	defer conn.Close()
	screen := newScreen(c.Streams, c.Inherited)
	defer screen.close()
	descriptors, err := prepareDescriptors(c.Streams, c.Inherited, screen.serves)
	if err != nil {
		return supervisor.Result{}, err
	}
	for _, warning := range descriptors.warnings {
		screen.print("openshell: warning: " + text.Printable(warning))
	}
	j := &job{controls: gob.NewEncoder(conn), screen: screen, signals: signals, inherited: first.Signals}
	if c.Inbox != nil && screen.spec != nil {
		j.asker = newAsker(c.Inbox, screen, j.send)
		defer j.asker.stop()
	}
	if err := j.handOver(conn, first, descriptors); err != nil {
		return supervisor.Result{}, fmt.Errorf("hand the command to its supervisor: %w", err)
	}
	defer descriptors.finish()

	events := make(chan supervisor.Event)
	go j.receive(conn, events)
	return j.serve(events, c.Notices)
}

// receive passes the supervisor's messages on. Keys go straight to the asker, for which the job may be waiting.
func (j *job) receive(conn *net.UnixConn, events chan<- supervisor.Event) {
	defer close(events)
	endKeys := func() {}
	if j.asker != nil {
		endKeys = sync.OnceFunc(func() { close(j.asker.remote.ended) })
	}
	defer endKeys()
	for decoder := gob.NewDecoder(conn); ; {
		var next supervisor.Event
		if err := decoder.Decode(&next); err != nil {
			return
		}
		if next.KeysRead && j.asker != nil {
			j.asker.remote.shown <- next.Keys
			continue
		}
		if next.KeysLeft || next.Ended != nil {
			endKeys()
		}
		events <- next
	}
}

// handOver sends the command and its descriptors, and connects the run's terminal to the caller's.
func (j *job) handOver(conn *net.UnixConn, first supervisor.Handover, descriptors *descriptors) error {
	files := slices.Clone(descriptors.files)
	first.Passed, first.Terminal = descriptors.numbers, j.screen.spec
	if first.Terminal != nil {
		files = append(files, j.screen.fd())
	}
	if first.Terminal != nil && !first.Terminal.Foreground {
		// These stop the command when it wants its terminal, which is how it asks for it.
		first.Signals = first.Signals.Without(unix.SIGTTIN, unix.SIGTTOU)
	}
	err := supervisor.SendFiles(conn, files...)
	descriptors.closeSent()
	if err != nil {
		return err
	}
	if err := j.controls.Encode(first); err != nil {
		return err
	}
	master, err := supervisor.ReceiveFiles(conn)
	if len(master) > 0 {
		j.screen.connect(master[0], j.asker)
	}
	return err
}

// A job relays signals, keys and job control between the caller's shell and the command.
type job struct {
	controls  *gob.Encoder
	screen    *screen
	signals   chan os.Signal
	inherited supervisor.SignalState
	asker     *asker // nil if nothing is asked
}

// serve handles events until the run ends.
func (j *job) serve(events <-chan supervisor.Event, notices <-chan string) (supervisor.Result, error) {
	// Nothing announces a change of the terminal's modes, or that a running job was brought to the foreground.
	var ticks <-chan time.Time
	if j.screen.spec != nil {
		ticker := time.NewTicker(200 * time.Millisecond)
		defer ticker.Stop()
		ticks = ticker.C
	}
	for {
		select {
		case e, ok := <-events:
			switch {
			case !ok:
				return supervisor.Result{}, ErrVanished
			case e.Failure != "":
				return supervisor.Result{}, errors.New(e.Failure)
			case e.Ended != nil:
				j.awaitReview()
				return *e.Ended, nil
			case e.KeysRead:
				notify(j.screen.keysRead)
			case e.KeysLeft:
				wanted := j.wantsKeysBack()
				j.send(supervisor.Control{ReturnKeys: wanted, DropKeys: !wanted})
			default:
				j.stopped(e.Stopped)
			}
		case <-j.screen.keysWaiting:
			j.send(supervisor.Control{ReadKeys: true})
		case s := <-j.signals:
			j.forward(s.(unix.Signal))
		case line, ok := <-notices:
			if !ok {
				notices = nil
				continue
			}
			j.screen.notice(line)
		case <-ticks:
			j.screen.refresh()
		}
	}
}

// wantsKeysBack reports whether unread keys are to go back to the terminal, which is then raw.
func (j *job) wantsKeysBack() bool {
	if j.asker == nil {
		return j.screen.hasKeyboard()
	}
	if j.asker.isReviewing.Load() {
		return false
	}
	j.asker.stop()
	if j.asker.remote.hasPassed.Load() && readsLines(j.screen.outer) {
		j.screen.wanted = true // a prompt has taken keys, although the command never asked for any
		j.screen.refresh()
	}
	return j.screen.hasKeyboard()
}

// awaitReview lets the person finish a review that has outlasted the command, unless a signal says to end.
func (j *job) awaitReview() {
	for j.asker != nil && j.asker.isReviewing.Load() {
		select {
		case s := <-j.signals:
			if s != unix.SIGWINCH && s != unix.SIGCONT {
				return
			}
		case <-time.After(pollInterval):
		}
	}
}

// send sends the supervisor a message. It ignores failure, which the end of the events tells of.
func (j *job) send(message supervisor.Control) { _ = j.controls.Encode(message) }

func (j *job) forward(s unix.Signal) {
	switch s {
	case unix.SIGPIPE:
	case unix.SIGWINCH:
		j.screen.resize()
	case unix.SIGTSTP:
		j.send(supervisor.Control{Signal: s, ToGroup: true})
		if !j.screen.inUse() && !j.inherited.Ignores(s) {
			defer j.asker.pause()()
			j.suspend(os.Getpid())
		}
	default: // what a terminal sends goes to the whole job
		toGroup := s == unix.SIGINT || s == unix.SIGQUIT || s == unix.SIGHUP || s == unix.SIGCONT
		j.send(supervisor.Control{Signal: s, ToGroup: toGroup})
	}
}

func (j *job) stopped(by unix.Signal) {
	switch {
	case j.screen.spec == nil:
	case (by == unix.SIGTTIN || by == unix.SIGTTOU) && !j.screen.wanted:
		defer j.asker.pause()()
		j.screen.wanted = true
		if !j.screen.inForeground() {
			j.suspend(0)
		}
		j.screen.refresh()
		j.send(supervisor.Control{Signal: unix.SIGCONT, ToGroup: true, Foreground: true})
	case (by == unix.SIGTSTP || by == unix.SIGSTOP) && j.screen.inUse():
		defer j.asker.pause()()
		j.screen.release()
		j.suspend(0)
		j.screen.resize()
		j.screen.refresh()
		j.send(supervisor.Control{Signal: unix.SIGCONT, ToGroup: true})
	}
}

// suspend stops this process, or with pid 0 its whole job, so that the shell takes over.
func (j *job) suspend(pid int) {
	continued := make(chan os.Signal, 1)
	signal.Notify(continued, unix.SIGCONT)
	defer signal.Stop(continued)
	restore := supervisor.UseDefaultAction(unix.SIGTSTP) // Go's handler ignores it
	defer restore()
	_ = unix.Kill(pid, unix.SIGTSTP) // cannot fail for oneself
	select {
	case <-continued:
	case <-time.After(200 * time.Millisecond): // a job with no shell is never stopped
		j.send(supervisor.Control{Signal: unix.SIGCONT, ToGroup: true})
	}
}

package supervisor

import (
	"encoding/gob"
	"errors"
	"fmt"
	"os"
	"slices"
	"time"

	"golang.org/x/sys/unix"

	"github.com/openshell/openshell/internal/confine"
)

// maxDescriptor bounds the numbers of a command's descriptors.
const maxDescriptor = 1<<16 - 1

// closed marks a gap in a table of descriptors.
const closed = ^uintptr(0)

// A session is a command that has been handed over.
type session struct {
	execInput
	// mounts are made while the agent plans, and the caller hands over. They are set once awaitMounts has returned nil.
	mounts      *confine.Mounts
	awaitMounts func() error
	devpts      func() (*os.File, error)
	// pty is opened before it is known whether the run needs one. noPTY says why that failed.
	pty    pty
	noPTY  error
	events *gob.Encoder
	// early is the exec stage that was started before the handover. It is nil if that failed.
	early    *stage
	pid      int
	keyboard *keyboard // nil if there is no terminal
	inputs   []input
	// endRequested has a value when the caller has asked the run to end.
	endRequested chan struct{}
	// keysWanted has the caller's answer to KeysLeft.
	keysWanted chan bool
}

// start starts the command. It takes the files that came with the handover.
func (s *session) start(files []*os.File) error {
	passed, spec := s.Handover.Passed, s.Handover.Terminal
	if len(files) < len(passed) || (spec != nil && len(files) == len(passed)) {
		return errors.New("a descriptor is missing")
	}
	byNumber := map[int]*os.File{}
	for i, number := range passed {
		file, err := s.protectInput(files[i])
		if err != nil {
			return fmt.Errorf("descriptor %d: %w", number, err)
		}
		if byNumber[number] = file; file == files[i] {
			defer file.Close()
		}
	}
	if spec != nil {
		if err := s.useTerminal(spec, files[len(passed)]); err != nil {
			return fmt.Errorf("open a terminal: %w", err)
		}
		for _, number := range spec.Descriptors {
			byNumber[number] = s.pty.terminal
		}
	} else if s.noPTY == nil {
		if err := s.pty.discard(); err != nil {
			return fmt.Errorf("close the unused terminal: %w", err)
		}
	}
	table, err := descriptorTable(byNumber)
	if err != nil {
		return err
	}
	return s.startExecStage(table)
}

// useTerminal makes the run's terminal like the caller's, which is outer.
func (s *session) useTerminal(spec *TerminalSpec, outer *os.File) error {
	if s.noPTY != nil {
		return s.noPTY
	}
	s.keyboard = newKeyboard(outer, s.pty.master, s.pty.terminal)
	return s.pty.configure(spec, s.Spec.User)
}

// descriptorTable lays files out by number, as ForkExec takes them.
func descriptorTable(byNumber map[int]*os.File) ([]uintptr, error) {
	table := []uintptr{closed, closed, closed}
	for number, file := range byNumber {
		if number < 0 || number > maxDescriptor {
			return nil, fmt.Errorf("descriptor %d is out of range", number)
		}
		for len(table) <= number {
			table = append(table, closed)
		}
		table[number] = file.Fd()
	}
	if slices.Contains(table[:3], closed) {
		return nil, errors.New("a standard stream is missing")
	}
	return table, nil
}

// control carries out a message of the caller. It ignores failures:
// they mean that the command has ended or moved on.
func (s *session) control(o Control) {
	switch {
	case (o.ReadKeys || o.ShowKeys || len(o.PassKeys) > 0) && s.keyboard != nil:
		s.keyboard.request(o)
	case o.ReturnKeys, o.DropKeys:
		select {
		case s.keysWanted <- o.ReturnKeys:
		default:
		}
	case o.Signal != 0:
		s.signal(o)
	}
}

func (s *session) signal(o Control) {
	if o.Foreground && s.keyboard != nil {
		_ = s.pty.setForeground(s.pid)
	}
	if slices.Contains([]unix.Signal{unix.SIGHUP, unix.SIGINT, unix.SIGQUIT, unix.SIGTERM}, o.Signal) {
		notify(s.endRequested)
	}
	if !o.ToGroup || unix.Kill(-s.pid, o.Signal) != nil {
		_ = unix.Kill(s.pid, o.Signal)
	}
}

// notify puts a value in a channel, unless it is full.
func notify(c chan<- struct{}) {
	select {
	case c <- struct{}{}:
	default:
	}
}

// finish waits for the command, ends what it left behind, and reports to the caller.
func (s *session) finish() error {
	if s.keyboard != nil {
		go s.keyboard.serve(func(answer Event) { _ = s.events.Encode(answer) }, s.endRequested)
	}
	status, err := s.awaitCommand()
	if err != nil {
		return err
	}
	result := Result{Status: status}
	if s.keyboard != nil {
		result.Key = s.keyboard.keyThatEnded(status)
	}
	result.Terminated, result.Killed = s.endLeftovers()
	s.returnOffsets()
	if s.keyboard != nil {
		s.offerKeys()
	}
	return s.events.Encode(Event{Ended: &result})
}

// awaitCommand collects orphans too, as the first process must.
func (s *session) awaitCommand() (unix.WaitStatus, error) {
	for {
		var status unix.WaitStatus
		pid, err := unix.Wait4(-1, &status, unix.WUNTRACED, nil)
		switch {
		case errors.Is(err, unix.EINTR):
		case err != nil:
			return 0, err
		case pid != s.pid:
		case !status.Stopped():
			return status, nil
		default:
			if err := s.events.Encode(Event{Stopped: status.StopSignal()}); err != nil {
				return 0, err
			}
		}
	}
}

// offerKeys gives unread keys back to the caller's terminal, if the caller still has it.
func (s *session) offerKeys() {
	const answerTimeout = 5 * time.Second
	keys := s.keyboard.takeUnread()
	if len(keys) == 0 && !hasInput(s.keyboard.outer) {
		return
	}
	if err := s.events.Encode(Event{KeysLeft: true}); err != nil {
		return
	}
	select {
	case wanted := <-s.keysWanted:
		if wanted {
			s.keyboard.giveBack(keys)
		}
	case <-time.After(answerTimeout):
	}
}

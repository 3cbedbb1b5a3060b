package tty

import (
	"errors"
	"io"
	"os"
	"slices"
	"strings"
	"sync"
	"sync/atomic"
	"time"

	"golang.org/x/sys/unix"
	"golang.org/x/term"

	"github.com/openshell/openshell/internal/supervisor"
)

// A screen joins the caller's terminal to the run's, and shows notices on stderr.
//
// In a pipeline, or with its streams redirected, another program may want the keyboard. So there
// the command starts in the background of its terminal, and gets the keys only once it asks for them.
type screen struct {
	spec   *supervisor.TerminalSpec // nil if the caller has no terminal
	stderr *os.File
	outer  *os.File
	master *os.File
	shared bool // with the other programs of a pipeline
	wanted bool // the command is in the foreground of its terminal
	saved  *unix.Termios
	typing atomic.Bool
	// keysWaiting has a value when the supervisor should read keys, and keysRead when it has.
	keysWaiting, keysRead chan struct{}
	taken                 chan struct{} // has a value when typing has become true
	output                sync.WaitGroup
	held                  []string
	// lent is held while a prompt or the review has the terminal.
	lent sync.Mutex
}

// newScreen takes the terminal of the first stream that has one, or else the controlling terminal.
func newScreen(streams [3]*os.File, inherited []int) *screen {
	s := &screen{
		stderr:      streams[2],
		keysWaiting: make(chan struct{}), keysRead: make(chan struct{}, 1), taken: make(chan struct{}, 1),
	}
	first := slices.IndexFunc(streams[:], func(file *os.File) bool { return term.IsTerminal(int(file.Fd())) })
	if first >= 0 {
		s.outer = streams[first]
	}
	// Opened anew where it can be, because a stream may be open in one direction only.
	if first < 0 || isControlling(s.fd()) {
		if both, err := os.OpenFile("/dev/tty", os.O_RDWR, 0); err == nil {
			s.outer = both
		}
	}
	if s.outer == nil {
		return s
	}
	s.spec = &supervisor.TerminalSpec{}
	for number, file := range streams {
		if sameTerminal(int(file.Fd()), s.fd()) {
			s.spec.Descriptors = append(s.spec.Descriptors, number)
		}
	}
	for _, fd := range inherited {
		if sameTerminal(fd, s.fd()) {
			s.spec.Descriptors = append(s.spec.Descriptors, fd)
		}
	}
	if modes, err := unix.IoctlGetTermios(s.fd(), unix.TCGETS); err == nil {
		s.spec.Modes = *modes
	}
	if size, err := unix.IoctlGetWinsize(s.fd(), unix.TIOCGWINSZ); err == nil {
		s.spec.Size = *size
	}
	s.shared = !s.serves(unix.Stdin) || !s.serves(unix.Stdout)
	s.wanted = !s.shared && s.inForeground()
	s.spec.Foreground = s.wanted
	if !s.wanted {
		// The shell, or a pager, may have the terminal in raw mode just now.
		s.spec.Modes.Lflag |= unix.ICANON | unix.ECHO | unix.ISIG
		s.spec.Modes.Iflag |= unix.ICRNL
	}
	return s
}

func (s *screen) fd() int { return int(s.outer.Fd()) }

func isControlling(terminal int) bool {
	_, err := unix.IoctlGetInt(terminal, unix.TIOCGSID)
	return err == nil
}

// sameTerminal reports whether two descriptors are one terminal, also if one was opened as /dev/tty.
// The master of a terminal is not the same.
func sameTerminal(a, b int) bool {
	if !term.IsTerminal(a) || isMaster(a) != isMaster(b) {
		return false
	}
	first, firstErr := unix.IoctlGetUint32(a, unix.TIOCGDEV)
	second, secondErr := unix.IoctlGetUint32(b, unix.TIOCGDEV)
	return firstErr == nil && secondErr == nil && first == second
}

func isMaster(terminal int) bool {
	_, err := unix.IoctlGetUint32(terminal, unix.TIOCGPTN)
	return err == nil
}

// serves reports whether a descriptor of the command is the run's terminal.
func (s *screen) serves(number int) bool {
	return s.spec != nil && slices.Contains(s.spec.Descriptors, number)
}

// inUse reports whether the command has the terminal open from the start, or has asked for its keys.
func (s *screen) inUse() bool { return s.spec != nil && (len(s.spec.Descriptors) > 0 || s.wanted) }

// inForeground reports whether this job has the terminal.
// One that is not the controlling one has no background.
func (s *screen) inForeground() bool { return isForeground(s.fd()) }

func isForeground(terminal int) bool {
	group, err := unix.IoctlGetInt(terminal, unix.TIOCGPGRP)
	return err != nil || int32(group) == int32(unix.Getpgrp())
}

// connect starts to relay the run's terminal. The asker may be nil.
func (s *screen) connect(master *os.File, asker *asker) {
	s.master = master
	s.refresh()
	shown, watchKeys := io.Writer(s.outer), s.watchKeys
	if asker != nil {
		shown, watchKeys = asker, asker.serve
	}
	s.output.Go(func() {
		if _, err := io.Copy(shown, master); !errors.Is(err, unix.EIO) {
			_, _ = io.Copy(io.Discard, master) // the command must not block on a terminal that is gone
		}
	})
	go watchKeys()
}

// watchKeys announces keys for as long as the command may have them. The supervisor reads
// only when it is told to, so it takes none from the shell while this process is stopped.
func (s *screen) watchKeys() {
	const pollMs = 100
	for {
		if !s.typing.Load() {
			<-s.taken
			continue
		}
		watched := []unix.PollFd{{Fd: int32(s.fd()), Events: unix.POLLIN}}
		if ready, _ := unix.Poll(watched, pollMs); ready <= 0 {
			continue
		}
		if watched[0].Revents&^unix.POLLIN != 0 { // the terminal is gone
			return
		}
		if !s.hasKeyboard() {
			time.Sleep(pollMs * time.Millisecond)
			continue
		}
		s.keysWaiting <- struct{}{}
		<-s.keysRead
	}
}

// hasKeyboard reports whether what is typed now is for the command.
func (s *screen) hasKeyboard() bool { return s.typing.Load() && s.inForeground() }

// refresh takes the terminal if that is due, and shows the notices that may be shown.
func (s *screen) refresh() {
	if !s.lent.TryLock() {
		return
	}
	defer s.lent.Unlock()
	if s.master != nil && s.wanted && s.saved == nil && s.inForeground() {
		s.take()
	}
	if len(s.held) > 0 && !s.commandDraws() {
		s.print(s.held...)
		s.held = nil
	}
}

// take makes the caller's terminal raw, so that the run's terminal does all the work.
func (s *screen) take() {
	saved, err := unix.IoctlGetTermios(s.fd(), unix.TCGETS)
	if err != nil {
		return
	}
	raw := *saved
	raw.Iflag &^= unix.IGNBRK | unix.BRKINT | unix.PARMRK | unix.ISTRIP | unix.INLCR | unix.IGNCR | unix.ICRNL | unix.IXON
	raw.Lflag &^= unix.ECHO | unix.ECHONL | unix.ICANON | unix.ISIG | unix.IEXTEN
	raw.Cc[unix.VMIN], raw.Cc[unix.VTIME] = 1, 0
	if !s.shared {
		raw.Oflag &^= unix.OPOST
	}
	if unix.IoctlSetTermios(s.fd(), unix.TCSETS, &raw) == nil {
		s.saved = saved
		s.typing.Store(true)
		notify(s.taken)
	}
}

func (s *screen) release() {
	if s.saved != nil {
		s.typing.Store(false)
		_ = unix.IoctlSetTermios(s.fd(), unix.TCSETSW, s.saved) // fails only if the terminal is gone
		s.saved = nil
	}
}

func (s *screen) resize() {
	if s.master == nil {
		return
	}
	if size, err := unix.IoctlGetWinsize(s.fd(), unix.TIOCGWINSZ); err == nil {
		_ = unix.IoctlSetWinsize(int(s.master.Fd()), unix.TIOCSWINSZ, size)
	}
}

// redraw has a full-screen command draw again. Many do only if the size has changed, so it does for a moment.
func (s *screen) redraw() {
	const pause = 100 * time.Millisecond
	size, err := unix.IoctlGetWinsize(s.fd(), unix.TIOCGWINSZ)
	if err != nil || size.Col < 2 {
		return
	}
	size.Col--
	_ = unix.IoctlSetWinsize(int(s.master.Fd()), unix.TIOCSWINSZ, size)
	time.Sleep(pause)
	s.resize()
}

// awaitReturn waits until no prompt or review has the terminal.
func (s *screen) awaitReturn() {
	s.lent.Lock()
	defer s.lent.Unlock()
}

func (s *screen) commandDraws() bool {
	if s.master == nil || !s.serves(unix.Stderr) {
		return false
	}
	modes, err := unix.IoctlGetTermios(int(s.master.Fd()), unix.TCGETS)
	return err == nil && modes.Lflag&unix.ICANON == 0
}

func (s *screen) notice(line string) {
	s.held = append(s.held, line)
	if s.commandDraws() {
		_, _ = s.stderr.WriteString("\a")
	}
	s.refresh()
}

func (s *screen) print(lines ...string) {
	end := "\n"
	if s.saved != nil && s.serves(unix.Stderr) {
		end = "\r\n"
	}
	_, _ = s.stderr.WriteString(strings.Join(lines, end) + end)
}

// close waits for the last output, which ends when the run's processes have.
func (s *screen) close() {
	s.output.Wait()
	s.release()
	if len(s.held) > 0 {
		s.print(s.held...)
	}
}

// notify puts a value in a channel, unless it is full.
func notify(c chan<- struct{}) {
	select {
	case c <- struct{}{}:
	default:
	}
}

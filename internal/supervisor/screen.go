package supervisor

import (
	"errors"
	"io"
	"os"
	"slices"
	"strings"
	"sync"
	"sync/atomic"

	"golang.org/x/sys/unix"
	"golang.org/x/term"
)

// A screen joins the caller's terminal to the run's, and shows notices on stderr.
//
// In a pipeline another program may want the keyboard. So there the command starts
// in the background of its terminal, and gets the keys only once it asks for them.
type screen struct {
	spec   *terminalSpec // nil if no stream is a terminal
	stderr *os.File
	outer  *os.File
	master *os.File
	shared bool // with the other programs of a pipeline
	wanted bool // the command is in the foreground of its terminal
	saved  *unix.Termios
	typing atomic.Bool
	output sync.WaitGroup
	held   []string
}

func isTerminal(file *os.File) bool { return term.IsTerminal(int(file.Fd())) }

func newScreen(own [3]*os.File) *screen {
	s := &screen{stderr: own[2]}
	first := slices.IndexFunc(own[:], isTerminal)
	if first < 0 {
		return s
	}
	// Opened anew where it can be, because a stream may be open in one direction only.
	s.outer = own[first]
	terminal, _ := s.outer.Stat()
	if _, err := unix.IoctlGetInt(s.fd(), unix.TIOCGSID); err == nil {
		if both, err := os.OpenFile("/dev/tty", os.O_RDWR, 0); err == nil {
			s.outer = both
		}
	}
	s.spec = &terminalSpec{}
	for i, file := range own {
		info, err := file.Stat()
		s.spec.Streams[i] = err == nil && os.SameFile(info, terminal)
	}
	if modes, err := unix.IoctlGetTermios(s.fd(), unix.TCGETS); err == nil {
		s.spec.Modes = *modes
	}
	if size, err := unix.IoctlGetWinsize(s.fd(), unix.TIOCGWINSZ); err == nil {
		s.spec.Size = *size
	}
	s.shared = !s.spec.Streams[0] || !s.spec.Streams[1]
	s.wanted = !s.shared && s.inForeground()
	if s.spec.Foreground = s.wanted; !s.wanted {
		// The shell, or a pager, may have the terminal in raw mode just now.
		s.spec.Modes.Lflag |= unix.ICANON | unix.ECHO | unix.ISIG
		s.spec.Modes.Iflag |= unix.ICRNL
	}
	return s
}

func (s *screen) fd() int { return int(s.outer.Fd()) }

func (s *screen) serves() (streams [3]bool) {
	if s.spec != nil {
		streams = s.spec.Streams
	}
	return streams
}

// A terminal that is not the controlling one has no background.
func (s *screen) inForeground() bool {
	group, err := unix.IoctlGetInt(s.fd(), unix.TIOCGPGRP)
	return err != nil || int32(group) == int32(unix.Getpgrp())
}

func (s *screen) connect(master *os.File) {
	s.master = master
	s.refresh()
	s.output.Go(func() {
		if _, err := io.Copy(s.outer, master); !errors.Is(err, unix.EIO) {
			_, _ = io.Copy(io.Discard, master) // the command must not block on a terminal that is gone
		}
	})
	go s.passKeys()
}

// passKeys polls, because a read that waits would go on in the background, and take the shell's keys.
func (s *screen) passKeys() {
	const pollMs = 100
	keys := make([]byte, 4096)
	for {
		watched := []unix.PollFd{{Fd: int32(s.fd()), Events: unix.POLLIN}}
		if !s.typing.Load() {
			watched = nil
		}
		if ready, _ := unix.Poll(watched, pollMs); ready <= 0 || !s.typing.Load() {
			continue
		}
		n, err := s.outer.Read(keys)
		if errors.Is(err, io.EOF) && watched[0].Revents&unix.POLLHUP == 0 {
			continue // typed before the terminal was made raw
		} else if err != nil {
			return
		}
		if _, err := s.master.Write(keys[:n]); err != nil {
			return
		}
	}
}

// refresh takes the terminal if that is due, and shows the notices that may be shown.
func (s *screen) refresh() {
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

func (s *screen) commandDraws() bool {
	if s.master == nil || !s.spec.Streams[2] {
		return false
	}
	modes, err := unix.IoctlGetTermios(int(s.master.Fd()), unix.TCGETS)
	return err == nil && modes.Lflag&unix.ICANON == 0
}

func (s *screen) notice(line string) {
	if s.held = append(s.held, line); s.commandDraws() {
		_, _ = s.stderr.WriteString("\a")
	}
	s.refresh()
}

func (s *screen) print(lines ...string) {
	end := "\n"
	if s.saved != nil && s.spec.Streams[2] {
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

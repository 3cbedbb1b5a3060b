package tty

import (
	"os"
	"sync/atomic"
	"time"

	"golang.org/x/sys/unix"

	"github.com/openshell/openshell/internal/supervisor"
)

// supervisorKeys has the supervisor read the terminal and pass keys on, so that it can give back those that stay unread.
type supervisorKeys struct {
	terminal *os.File
	send     func(supervisor.Control)
	// shown has the supervisor's answer. ended is closed when it reads no more.
	shown     chan []byte
	ended     chan struct{}
	isWaiting bool
	hasPassed atomic.Bool
}

func (k *supervisorKeys) hasEnded() bool {
	select {
	case <-k.ended:
		return true
	default:
		return false
	}
}

// read goes on after the run's end, as the replies to a barrier may come later.
func (k *supervisorKeys) read() ([]byte, bool) {
	if k.hasEnded() && len(k.shown) == 0 {
		return ownKeys{k.terminal}.read()
	}
	return k.readInRun()
}

// readInRun never takes the keys that the supervisor gives back.
func (k *supervisorKeys) readInRun() ([]byte, bool) {
	if !k.isWaiting {
		isReady, ok := awaitInput(k.terminal, pollInterval)
		if !isReady || !isForeground(int(k.terminal.Fd())) {
			return nil, ok
		}
		k.isWaiting = true
		k.send(supervisor.Control{ShowKeys: true})
	}
	select {
	case input := <-k.shown:
		k.isWaiting = false
		return input, true
	case <-time.After(pollInterval): // the command has not read what it was passed before
		return nil, true
	}
}

func (k *supervisorKeys) pass(keys []byte) {
	if len(keys) > 0 {
		k.hasPassed.Store(true)
		k.send(supervisor.Control{PassKeys: keys})
	}
}

func readsLines(terminal *os.File) bool {
	modes, err := unix.IoctlGetTermios(int(terminal.Fd()), unix.TCGETS)
	return err == nil && modes.Lflag&unix.ICANON != 0
}

// readKeys has a terminal send each key at once, with no echo. The keys for signals go on working.
func readKeys(terminal *os.File) (restore func()) {
	fd := int(terminal.Fd())
	saved, err := unix.IoctlGetTermios(fd, unix.TCGETS)
	if err != nil {
		return func() {}
	}
	modes := *saved
	modes.Lflag &^= unix.ICANON | unix.ECHO | unix.ECHONL
	modes.Cc[unix.VMIN], modes.Cc[unix.VTIME] = 1, 0
	_ = unix.IoctlSetTermios(fd, unix.TCSETS, &modes) // fails only if the terminal is gone
	return func() {
		if isForeground(fd) {
			_ = unix.IoctlSetTermios(fd, unix.TCSETS, saved)
		}
	}
}

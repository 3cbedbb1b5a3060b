package tty

import (
	"context"
	"os"
	"os/signal"
	"time"

	"golang.org/x/sys/unix"

	"github.com/openshell/openshell/internal/text"
)

// Offer asks on the controlling terminal whether to open a review, and does at a y. Any other key declines, and so
// do Ctrl-C and a timeout. It asks nothing if keys were typed ahead, or if another job or program has the terminal.
func Offer(ctx context.Context, question string, timeout time.Duration, review func(context.Context, *os.File)) {
	terminal, err := os.OpenFile("/dev/tty", os.O_RDWR, 0)
	if err != nil {
		return
	}
	defer terminal.Close()
	ctx, stop := signal.NotifyContext(ctx, unix.SIGINT, unix.SIGQUIT, unix.SIGTERM)
	defer stop()
	fd := int(terminal.Fd())
	saved, err := unix.IoctlGetTermios(fd, unix.TCGETS)
	if err != nil || !isForeground(fd) || saved.Lflag&unix.ICANON == 0 || hasTypedAhead(fd, saved) {
		return
	}
	c := console{terminal: terminal, keys: ownKeys{terminal}, scanner: scanner{isInput: true}}
	c.write(plainText + "openshell: " + text.Printable(question) + " ")
	waiting, stopWaiting := context.WithTimeout(ctx, timeout)
	defer stopWaiting()
	if !awaitYes(waiting, terminal, saved) {
		c.write("\r\n")
		return
	}
	c.write("y\r\n")
	defer readKeys(terminal)()
	c.review(ctx, review)
}

// hasTypedAhead reports whether a terminal that reads lines has any input. It takes none.
func hasTypedAhead(fd int, modes *unix.Termios) bool {
	if unread(fd) > 0 {
		return true
	}
	keys := *modes // only so does a line with no end count
	keys.Lflag &^= unix.ICANON
	_ = unix.IoctlSetTermios(fd, unix.TCSETS, &keys) // fails only if the terminal is gone
	count := unread(fd)
	_ = unix.IoctlSetTermios(fd, unix.TCSETS, modes)
	return count > 0
}

func unread(fd int) uint32 {
	count, _ := unix.IoctlGetUint32(fd, unix.TIOCINQ)
	return count
}

// awaitYes takes y, n or Enter from a terminal, and leaves all else there for the shell. A terminal cannot be peeked
// at, and only root can put keys back. So it makes y and n end a line, and reads only a line that is one key.
func awaitYes(ctx context.Context, terminal *os.File, saved *unix.Termios) bool {
	fd, modes := int(terminal.Fd()), *saved
	modes.Lflag &^= unix.ECHO | unix.ECHONL
	modes.Lflag |= unix.IEXTEN
	modes.Cc[unix.VEOL], modes.Cc[unix.VEOL2] = 'y', 'n'
	if unix.IoctlSetTermios(fd, unix.TCSETS, &modes) != nil {
		return false
	}
	defer func() {
		if isForeground(fd) {
			_ = unix.IoctlSetTermios(fd, unix.TCSETS, saved)
		}
	}()
	for shown := time.Now(); ctx.Err() == nil && isForeground(fd); {
		hasLine, ok := awaitInput(terminal, pollInterval)
		switch {
		case !ok, hasLine && time.Since(shown) < readingTime:
			return false
		case hasLine:
			return takeLoneKey(terminal, &modes) == 'y'
		case isForeground(fd) && hasTypedAhead(fd, &modes):
			return false
		}
	}
	return false
}

// takeLoneKey reads a key that has ended a line, unless it is the start of a word. It takes an Enter after it too.
func takeLoneKey(terminal *os.File, modes *unix.Termios) byte {
	fd := int(terminal.Fd())
	if unread(fd) > 2 { // as a reply to one of the command's queries is
		return 0
	}
	time.Sleep(keyPause)
	inLines := unread(fd)
	keys := *modes
	keys.Lflag &^= unix.ICANON
	keys.Cc[unix.VMIN], keys.Cc[unix.VTIME] = 0, 0
	if unix.IoctlSetTermios(fd, unix.TCSETS, &keys) != nil || inLines > 2 || unread(fd) != inLines {
		return 0
	}
	typed := make([]byte, 2)
	n, _ := unix.Read(fd, typed)
	if n == 1 || (n == 2 && typed[1] == '\n') {
		return typed[0]
	}
	return 0
}

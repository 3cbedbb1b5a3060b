package supervisor

import (
	"errors"
	"os"
	"syscall"

	"github.com/creack/pty"
	"golang.org/x/sys/unix"
)

// openTerminal makes the run's own terminal, with this process as its session
// leader. The command never holds the caller's, so it cannot type into it.
func openTerminal(spec *terminalSpec, user syscall.Credential) (master, terminal *os.File, err error) {
	if master, terminal, err = pty.Open(); err != nil {
		return nil, nil, err
	}
	fd := int(terminal.Fd())
	return master, terminal, errors.Join(
		terminal.Chown(int(user.Uid), -1),
		unix.IoctlSetTermios(fd, unix.TCSETS, &spec.Modes),
		unix.IoctlSetWinsize(fd, unix.TIOCSWINSZ, &spec.Size),
		unix.IoctlSetInt(fd, unix.TIOCSCTTY, 0))
}

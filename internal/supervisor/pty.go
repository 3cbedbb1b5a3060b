package supervisor

import (
	"os"
	"syscall"

	"golang.org/x/sys/unix"
)

// openTerminal makes the run's own terminal in a devpts, with this process as its session
// leader. The command never holds the caller's, so it cannot type into it.
func openTerminal(devpts *os.File, spec *TerminalSpec, user syscall.Credential) (master, terminal *os.File, err error) {
	const flags = unix.O_RDWR | unix.O_NOCTTY | unix.O_CLOEXEC
	masterFD, err := unix.Openat(int(devpts.Fd()), "ptmx", flags, 0)
	if err != nil {
		return nil, nil, err
	}
	master = os.NewFile(uintptr(masterFD), "master")
	if err := unix.IoctlSetPointerInt(masterFD, unix.TIOCSPTLCK, 0); err != nil {
		return nil, nil, err
	}
	fd, _, errno := unix.Syscall(unix.SYS_IOCTL, uintptr(masterFD), unix.TIOCGPTPEER, flags)
	if errno != 0 {
		return nil, nil, errno
	}
	terminal = os.NewFile(fd, "terminal")
	if err := terminal.Chown(int(user.Uid), -1); err != nil {
		return nil, nil, err
	}
	if err := unix.IoctlSetTermios(int(fd), unix.TCSETS, &spec.Modes); err != nil {
		return nil, nil, err
	}
	if err := unix.IoctlSetWinsize(int(fd), unix.TIOCSWINSZ, &spec.Size); err != nil {
		return nil, nil, err
	}
	return master, terminal, unix.IoctlSetInt(int(fd), unix.TIOCSCTTY, 0)
}

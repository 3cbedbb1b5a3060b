package supervisor

import (
	"os"
	"syscall"

	"golang.org/x/sys/unix"
)

// A pty is the run's own terminal. The command never holds the caller's, so it cannot type into it.
type pty struct{ master, terminal *os.File }

// openPTY makes one in the run's devpts, with this process as its session leader.
func (s *session) openPTY() (pty, error) {
	const flags = unix.O_RDWR | unix.O_NOCTTY | unix.O_CLOEXEC
	devpts, err := s.devpts()
	if err != nil {
		return pty{}, err
	}
	masterFD, err := unix.Openat(int(devpts.Fd()), "ptmx", flags, 0)
	if err != nil {
		return pty{}, err
	}
	master := os.NewFile(uintptr(masterFD), "master")
	if err := unix.IoctlSetPointerInt(masterFD, unix.TIOCSPTLCK, 0); err != nil {
		return pty{}, err
	}
	fd, _, errno := unix.Syscall(unix.SYS_IOCTL, uintptr(masterFD), unix.TIOCGPTPEER, flags)
	if errno != 0 {
		return pty{}, errno
	}
	return pty{master, os.NewFile(fd, "terminal")}, unix.IoctlSetInt(int(fd), unix.TIOCSCTTY, 0)
}

// configure gives the terminal to a user, with the modes and the size of the caller's.
func (p pty) configure(spec *TerminalSpec, user syscall.Credential) error {
	if err := p.terminal.Chown(int(user.Uid), -1); err != nil {
		return err
	}
	if err := unix.IoctlSetTermios(int(p.terminal.Fd()), unix.TCSETS, &spec.Modes); err != nil {
		return err
	}
	return unix.IoctlSetWinsize(int(p.terminal.Fd()), unix.TIOCSWINSZ, &spec.Size)
}

// setForeground gives the terminal to a process group.
func (p pty) setForeground(group int) error {
	return unix.IoctlSetPointerInt(int(p.terminal.Fd()), unix.TIOCSPGRP, group)
}

// discard leaves every process of the session without a controlling terminal.
func (p pty) discard() error {
	defer p.master.Close()
	defer p.terminal.Close()
	return unix.IoctlSetInt(int(p.terminal.Fd()), unix.TIOCNOTTY, 0)
}

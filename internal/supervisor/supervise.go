package supervisor

import (
	"encoding/gob"
	"errors"
	"fmt"
	"io"
	"math"
	"net"
	"os"
	"os/signal"
	"syscall"
	"time"

	"golang.org/x/sys/unix"

	"github.com/openshell/openshell/internal/peer"
)

const (
	callerTimeout    = time.Minute
	maxHandoverBytes = 64 << 20 // well past what exec takes, and the bundles
)

// supervise returns when the run is over. As it is the first process of its PID
// namespace, the kernel then ends whatever the command left behind.
func supervise() error {
	if os.Getpid() != 1 {
		return errors.New("a supervisor is started only by the agent")
	}
	signal.Notify(make(chan os.Signal, 1)) // the sandbox's signals do nothing
	if err := unix.CloseRange(listenerFD, math.MaxUint32, unix.CLOSE_RANGE_CLOEXEC); err != nil {
		return err
	}
	var spec Spec
	if err := gob.NewDecoder(os.Stdin).Decode(&spec); err != nil {
		return err
	}
	mountErr := arrangeMounts(spec)
	conn, err := acceptCaller(spec.Caller)
	if err != nil {
		return err
	}
	streams, err := receiveFiles(conn)
	if err != nil {
		return err
	}
	limited := &io.LimitedReader{R: conn, N: maxHandoverBytes}
	orders, events := gob.NewDecoder(limited), gob.NewEncoder(conn)
	s := session{entry: entry{Spec: spec}}
	if err := orders.Decode(&s.Handover); err != nil {
		return err
	}
	if err = mountErr; err == nil {
		err = ownFiles(spec.TrustFolder, s.Handover.Command.TrustFiles)
	}
	if s.Handover.Command.TrustFiles = nil; err == nil {
		err = s.start(streams)
	}
	if err != nil {
		return errors.Join(sendFiles(conn), events.Encode(event{Failure: err.Error()}))
	}
	if err := errors.Join(sendFiles(conn, s.master...), conn.SetDeadline(time.Time{})); err != nil {
		return err
	}
	closeAll(s.master)
	go func() {
		for next := (order{}); orders.Decode(&next) == nil; next, limited.N = (order{}), maxHandoverBytes {
			s.obey(next)
		}
		unix.Exit(0) // the caller is gone
	}()
	return s.reap(events)
}

func acceptCaller(uid uint32) (*net.UnixConn, error) {
	file := os.NewFile(listenerFD, "listener")
	defer file.Close()
	listener, err := net.FileListener(file)
	if err != nil {
		return nil, err
	}
	defer listener.Close()
	deadline := time.Now().Add(callerTimeout)
	for err = listener.(*net.UnixListener).SetDeadline(deadline); err == nil; {
		var conn *net.UnixConn
		if conn, err = listener.(*net.UnixListener).AcceptUnix(); err != nil {
			break
		}
		if caller, err := peer.Of(conn); err == nil && caller.UID == uid {
			return conn, conn.SetDeadline(deadline)
		}
		conn.Close()
	}
	return nil, err
}

func closeAll(files []*os.File) {
	for _, file := range files {
		file.Close()
	}
}

// A session is a command that has been handed over.
type session struct {
	entry
	pid      int
	master   []*os.File // one, if there is a terminal
	terminal *os.File
}

func (s *session) start(passed []*os.File) error {
	defer closeAll(passed)
	attributes := &syscall.SysProcAttr{Setpgid: true, UseCgroupFD: true, CgroupFD: cgroupFD}
	var onTerminal [3]bool
	if spec := s.Handover.Terminal; spec != nil {
		master, terminal, err := openTerminal(spec, s.Spec.User)
		if err != nil {
			return fmt.Errorf("open a terminal: %w", err)
		}
		s.master, s.terminal, onTerminal = []*os.File{master}, terminal, spec.Streams
		attributes.Foreground, attributes.Ctty = spec.Foreground, int(terminal.Fd())
	}
	var files []uintptr
	for _, isTerminal := range onTerminal {
		switch {
		case isTerminal:
			files = append(files, s.terminal.Fd())
		case len(passed) == 0:
			return errors.New("a standard stream is missing")
		default:
			files, passed = append(files, passed[0].Fd()), passed[1:]
		}
	}
	reader, writer, err := os.Pipe()
	if err != nil {
		return err
	}
	defer writer.Close()
	// The entrant starts as root, so the caller's environment must not reach its runtime.
	s.pid, err = syscall.ForkExec("/proc/self/exe", []string{entrantName}, &syscall.ProcAttr{Files: append(files, reader.Fd()), Sys: attributes})
	if reader.Close(); err != nil {
		return fmt.Errorf("start the command: %w", err)
	}
	return gob.NewEncoder(writer).Encode(s.entry)
}

// obey ignores failures: they mean that the command has ended or moved on.
func (s *session) obey(o order) {
	if o.Foreground && s.terminal != nil {
		_ = unix.IoctlSetPointerInt(int(s.terminal.Fd()), unix.TIOCSPGRP, s.pid)
	}
	if !o.ToGroup || unix.Kill(-s.pid, o.Signal) != nil {
		_ = unix.Kill(s.pid, o.Signal)
	}
}

// reap collects orphans too, as the first process must.
func (s *session) reap(events *gob.Encoder) error {
	for {
		var status unix.WaitStatus
		pid, err := unix.Wait4(-1, &status, unix.WUNTRACED, nil)
		if err == nil && pid == s.pid {
			if err = events.Encode(event{Status: status}); !status.Stopped() {
				return err
			}
		}
		if err != nil && !errors.Is(err, unix.EINTR) {
			return err
		}
	}
}

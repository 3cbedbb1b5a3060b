package supervisor

import (
	"context"
	"encoding/gob"
	"errors"
	"fmt"
	"io"
	"os"
	"os/exec"
	"path/filepath"
	"syscall"

	"golang.org/x/sys/unix"

	"github.com/openshell/openshell/internal/cgroup"
	"github.com/openshell/openshell/internal/peer"
)

// The descriptors that a supervisor is born with.
const (
	listenerFD = 3 + iota
	cgroupFD
	lifelineFD
	// The fields of the caller's View.
	namespaceFD
	rootFD
	tableFD
)

// The supervisor holds this FIFO open while it lives, which any later agent can see.
func lifelineIn(folder string) string { return filepath.Join(folder, "lifeline") }

// Start starts a supervisor in the cgroup home, for a command in the cgroup run
// that has its caller's view of the files. It keeps its socket in folder. The supervisor
// outlives this process, and ends with the command, with its caller, or when no caller comes.
func Start(spec Spec, caller View, folder string, home, run cgroup.Group) error {
	listener, err := peer.Listen(SocketIn(folder))
	if err != nil {
		return err
	}
	defer listener.Close()
	if err := unix.Mkfifo(lifelineIn(folder), 0o600); err != nil {
		return fmt.Errorf("make a FIFO in %s: %w", folder, err)
	}
	socket, socketErr := listener.File()
	runFile, runErr := run.Open()
	lifeline, lifelineErr := os.OpenFile(lifelineIn(folder), os.O_RDWR, 0)
	homeFile, homeErr := home.Open()
	defer closeAll([]*os.File{socket, runFile, lifeline, homeFile})
	if err := errors.Join(socketErr, runErr, lifelineErr, homeErr); err != nil {
		return err
	}
	cmd := &exec.Cmd{
		Path: "/proc/self/exe", Args: []string{supervisorName}, Env: []string{}, Dir: "/",
		ExtraFiles: []*os.File{socket, runFile, lifeline, caller.Namespace, caller.Root, caller.Table},
		SysProcAttr: &syscall.SysProcAttr{
			Setsid:      true,
			Cloneflags:  unix.CLONE_NEWPID | unix.CLONE_NEWIPC,
			UseCgroupFD: true, CgroupFD: int(homeFile.Fd()),
		},
	}
	input, err := cmd.StdinPipe()
	if err != nil {
		return err
	}
	defer input.Close()
	if err := cmd.Start(); err != nil {
		return fmt.Errorf("start the supervisor: %w", err)
	}
	err = gob.NewEncoder(input).Encode(spec)
	go cmd.Wait() //nolint:errcheck // only reaps: Await tells of the end
	return err
}

// Await returns nil once the supervisor that was started with folder has ended.
func Await(ctx context.Context, folder string) error {
	lifeline, err := os.OpenFile(lifelineIn(folder), os.O_RDONLY|unix.O_NONBLOCK, 0)
	if errors.Is(err, os.ErrNotExist) {
		return nil
	} else if err != nil {
		return err
	}
	defer lifeline.Close()
	defer context.AfterFunc(ctx, func() { lifeline.Close() })()
	_, err = io.Copy(io.Discard, lifeline)
	return err
}

// Alive reports whether the supervisor that was started with folder still runs.
func Alive(folder string) bool {
	fd, err := unix.Open(lifelineIn(folder), unix.O_RDONLY|unix.O_NONBLOCK|unix.O_CLOEXEC, 0)
	if err != nil {
		return false
	}
	defer unix.Close(fd)
	_, err = unix.Read(fd, make([]byte, 1))
	return errors.Is(err, unix.EAGAIN)
}

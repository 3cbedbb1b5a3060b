package supervisor

import (
	"context"
	"encoding/gob"
	"errors"
	"fmt"
	"io"
	"net"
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
	livenessFD
	sharesFD
	// An agent of any later version takes the staging over by this number.
	stagingFD     = 9
	stagingRootFD = 10
)

// livenessFIFO returns the path of a FIFO that the supervisor holds open while it lives.
// An agent of any later version looks for it, so its name must stay.
func livenessFIFO(folder string) string { return filepath.Join(folder, "lifeline") }

// Pending is a supervisor that waits for its spec.
type Pending struct {
	input   *os.File
	encoder *gob.Encoder
	socket  string
}

// Start starts a supervisor in the cgroup own, for a command in the cgroup run. It keeps its
// socket in folder. The program takes a while to start, so call this well before the run.
func Start(staging View, folder string, own, run cgroup.Group) (*Pending, error) {
	socket, err := listenerFile(peer.ListenForOwner(SocketIn(folder)))
	if err != nil {
		return nil, err
	}
	defer socket.Close()
	shares, err := listenerFile(peer.ListenForOwner(sharesSocket(folder)))
	if err != nil {
		return nil, err
	}
	defer shares.Close()
	if err := unix.Mkfifo(livenessFIFO(folder), 0o600); err != nil {
		return nil, fmt.Errorf("make a FIFO in %s: %w", folder, err)
	}
	liveness, err := os.OpenFile(livenessFIFO(folder), os.O_RDWR, 0)
	if err != nil {
		return nil, err
	}
	defer liveness.Close()
	runFile, err := run.Open()
	if err != nil {
		return nil, err
	}
	defer runFile.Close()
	ownFile, err := own.Open()
	if err != nil {
		return nil, err
	}
	defer ownFile.Close()
	pair, err := unix.Socketpair(unix.AF_UNIX, unix.SOCK_STREAM|unix.SOCK_CLOEXEC, 0)
	if err != nil {
		return nil, err
	}
	input, stdin := os.NewFile(uintptr(pair[0]), "the supervisor's input"), os.NewFile(uintptr(pair[1]), "input")
	defer stdin.Close()
	cmd := &exec.Cmd{
		Path: "/proc/self/exe", Args: []string{supervisorName}, Env: []string{}, Dir: "/", Stdin: stdin,
		ExtraFiles: []*os.File{socket, runFile, liveness, shares, nil, nil, staging.Namespace, staging.Root},
		SysProcAttr: &syscall.SysProcAttr{
			Setsid:      true,
			Cloneflags:  unix.CLONE_NEWPID | unix.CLONE_NEWIPC,
			UseCgroupFD: true, CgroupFD: int(ownFile.Fd()),
		},
	}
	if err := cmd.Start(); err != nil {
		input.Close()
		return nil, fmt.Errorf("start the supervisor: %w", err)
	}
	go cmd.Wait() //nolint:errcheck // only reaps: Await tells of the end
	return &Pending{input, gob.NewEncoder(input), SocketIn(folder)}, nil
}

// Prepare gives the supervisor its caller's view of the files, and a spec that has no plan yet.
// Only now may the caller's user connect, or a process could have been waiting there to take the run's place.
func (p *Pending) Prepare(caller View, spec Spec) error {
	if err := os.Chown(p.socket, int(spec.Caller), -1); err != nil {
		return err
	}
	if err := sendFilesOn(p.input, int(caller.Namespace.Fd()), int(caller.Root.Fd()), int(caller.Table.Fd())); err != nil {
		return err
	}
	return p.encoder.Encode(spec)
}

// Begin gives a prepared supervisor its plan. From then on it outlives this
// process, and ends with the command, with its caller, or when no caller comes.
func (p *Pending) Begin(plan Plan) error { return p.encoder.Encode(plan) }

// Close ends the supervisor, unless it has its plan.
func (p *Pending) Close() { p.input.Close() }

func listenerFile(listener *net.UnixListener, err error) (*os.File, error) {
	if err != nil {
		return nil, err
	}
	defer listener.Close()
	return listener.File()
}

// Await returns nil once the supervisor that was started with folder has ended.
func Await(ctx context.Context, folder string) error {
	liveness, err := os.OpenFile(livenessFIFO(folder), os.O_RDONLY|unix.O_NONBLOCK, 0)
	if errors.Is(err, os.ErrNotExist) {
		return nil
	} else if err != nil {
		return err
	}
	defer liveness.Close()
	defer context.AfterFunc(ctx, func() { liveness.Close() })()
	_, err = io.Copy(io.Discard, liveness)
	return err
}

// Alive reports whether the supervisor that was started with folder still runs.
func Alive(folder string) bool {
	fd, err := unix.Open(livenessFIFO(folder), unix.O_RDONLY|unix.O_NONBLOCK|unix.O_CLOEXEC, 0)
	if err != nil {
		return false
	}
	defer unix.Close(fd)
	_, err = unix.Read(fd, make([]byte, 1))
	return errors.Is(err, unix.EAGAIN)
}

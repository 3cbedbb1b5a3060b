package daemon

import (
	"context"
	"errors"
	"fmt"
	"time"

	"golang.org/x/sys/unix"

	"github.com/openshell/openshell/agent"
	"github.com/openshell/openshell/internal/instance"
	agentv1 "github.com/openshell/openshell/proto/openshell/agent/v1"
)

// Purge ends the commands that a daemon has left, and removes its cgroups and pins.
// If there are attached workloads, wantsDetach decides whether they are detached or stay closed.
func Purge(ctx context.Context, inst instance.Instance, wantsDetach func([]*agentv1.Attachment) bool) (*agentv1.ShutdownResponse, error) {
	if err := inst.Create(); err != nil {
		return nil, err
	}
	lock, err := inst.TryLock("agent")
	if errors.Is(err, instance.ErrLocked) {
		return nil, errors.New("the daemon is starting or stopping just now; try again")
	} else if err != nil {
		return nil, err
	}
	defer lock.Close()
	attached, err := agent.Attachments(inst)
	if err != nil {
		return nil, err
	}
	response, detach := &agentv1.ShutdownResponse{Closed: attached}, wantsDetach(attached)
	if detach {
		response.Detached, response.Closed = attached, nil
	}
	runsEnded, err := agent.Purge(ctx, inst, detach)
	response.RunsEnded = uint32(runsEnded)
	return response, err
}

// AwaitExit waits for the process of a daemon that has been told to stop.
func AwaitExit(pid int) error {
	const timeout = 30 * time.Second
	process, err := unix.PidfdOpen(pid, 0)
	if errors.Is(err, unix.ESRCH) {
		return nil
	} else if err != nil {
		return err
	}
	defer unix.Close(process)
	for {
		ready, err := unix.Poll([]unix.PollFd{{Fd: int32(process), Events: unix.POLLIN}}, int(timeout.Milliseconds()))
		if ready == 0 && err == nil {
			return fmt.Errorf("the daemon, pid %d, has ended its runs but has not exited in %s", pid, timeout)
		} else if !errors.Is(err, unix.EINTR) {
			return err
		}
	}
}

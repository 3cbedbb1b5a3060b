package daemon

import (
	"errors"
	"fmt"
	"time"

	"golang.org/x/sys/unix"

	"github.com/openshell/openshell/agent"
	"github.com/openshell/openshell/internal/instance"
)

// Purge ends the runs that a killed daemon has left, and removes its cgroups and pins.
func Purge(inst instance.Instance) (runsEnded int, err error) {
	lock, err := inst.TryLock("agent")
	if errors.Is(err, instance.ErrLocked) {
		return 0, errors.New("the daemon is starting or stopping just now; try again")
	} else if err != nil {
		return 0, err
	}
	defer lock.Close()
	return agent.Purge(inst)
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

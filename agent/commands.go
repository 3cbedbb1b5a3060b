package agent

import (
	"cmp"
	"slices"

	"github.com/prometheus/procfs"
	"google.golang.org/protobuf/proto"

	"github.com/openshell/openshell/agent/internal/sandbox"
	"github.com/openshell/openshell/internal/cgroup"
	"github.com/openshell/openshell/internal/text"
	agentv1 "github.com/openshell/openshell/proto/openshell/agent/v1"
)

// commandsOf lists the running commands that go by a sandbox's policy. Attached workloads are listed elsewhere.
func (a *Agent) commandsOf(s *activeSandbox) (commands []*agentv1.RunningCommand) {
	for _, run := range s.Runs() {
		if run.Attached || isLocked(run) {
			continue
		}
		if command := oldestProcess(a.layout.commands().Child(run.ID)); command != nil {
			commands = append(commands, command)
		}
	}
	slices.SortFunc(commands, func(x, y *agentv1.RunningCommand) int { return cmp.Compare(x.GetPid(), y.GetPid()) })
	return commands
}

func isLocked(run *sandbox.Run) bool {
	var mode agentv1.RunMode
	err := proto.Unmarshal(run.Mode, &mode)
	return err == nil && mode.GetLockedPolicy() != nil
}

// oldestProcess returns nil if the cgroup is empty.
func oldestProcess(group cgroup.Group) *agentv1.RunningCommand {
	var processes []procfs.ProcStat
	for _, pid := range group.Processes() {
		process, err := procfs.NewProc(pid)
		if err != nil {
			continue // it has just ended
		}
		if stat, err := process.Stat(); err == nil {
			processes = append(processes, stat)
		}
	}
	if len(processes) == 0 {
		return nil
	}
	oldest := slices.MinFunc(processes, func(x, y procfs.ProcStat) int {
		return cmp.Or(cmp.Compare(x.Starttime, y.Starttime), cmp.Compare(x.PID, y.PID))
	})
	return &agentv1.RunningCommand{Pid: int32(oldest.PID), Name: text.Printable(oldest.Comm)}
}

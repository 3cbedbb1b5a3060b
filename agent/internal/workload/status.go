package workload

import (
	"cmp"
	"context"
	"fmt"
	"slices"
	"time"

	"github.com/prometheus/procfs"
	"google.golang.org/grpc/codes"
	"google.golang.org/grpc/status"

	"github.com/openshell/openshell/internal/text"
	agentv1 "github.com/openshell/openshell/proto/openshell/agent/v1"
)

// Status describes the workloads. It lists the commands of one sandbox, which is given by its id.
func (m *Manager) Status(commandsOf string) *agentv1.GetAgentStatusResponse {
	response := &agentv1.GetAgentStatusResponse{
		ProxyAddress: m.proxyAddress(), Protections: m.features.protections(),
		Attachments: m.attachments.list(), Warnings: m.attachments.warnings(),
	}
	for _, why := range m.closedRuns.Range {
		response.Warnings = append(response.Warnings, why.(string))
	}
	slices.Sort(response.Warnings)
	for s, runs := range m.env.runs.bySandbox() {
		health := &agentv1.SandboxHealth{Name: s.name, Runs: uint32(len(runs)), PolicyVersion: s.enforcer.Current().Version}
		if err := s.syncer.LoadError(); err != nil {
			health.LoadError = err.Error()
		}
		response.Sandboxes = append(response.Sandboxes, health)
		if s.id == commandsOf {
			response.Commands = m.commandsOf(runs)
		}
	}
	slices.SortFunc(response.Sandboxes, func(x, y *agentv1.SandboxHealth) int { return cmp.Compare(x.GetName(), y.GetName()) })
	return response
}

func (m *Manager) proxyAddress() string { return fmt.Sprintf("127.0.0.1:%d", m.env.capture.ProxyPort) }

// Watch sends a run's notices and its summary to a user who may see them.
func (m *Manager) Watch(ctx context.Context, id string, uid uint32, found func() error, send func(*agentv1.WatchRunResponse) error) error {
	if why, isClosed := m.closedRuns.Load(id); isClosed {
		return status.Error(codes.FailedPrecondition, why.(string))
	}
	r, err := m.runOf(id, uid)
	if err != nil {
		return err
	}
	if err := found(); err != nil {
		return err
	}
	return r.reports.Watch(ctx, send)
}

// commandsOf lists the running commands that go by their sandbox's policy. Attached workloads are listed elsewhere.
func (m *Manager) commandsOf(runs []*run) (commands []*agentv1.RunningCommand) {
	for _, r := range runs {
		if r.setup.GetAttached() || r.isLocked() {
			continue
		}
		if command, _ := oldestProcess(m.env.layout.commands().Child(r.id).Processes()); command != nil {
			commands = append(commands, command)
		}
	}
	slices.SortFunc(commands, func(x, y *agentv1.RunningCommand) int { return cmp.Compare(x.GetPid(), y.GetPid()) })
	return commands
}

// oldestProcess returns nil if none of the processes is left.
func oldestProcess(pids []int) (_ *agentv1.RunningCommand, started time.Time) {
	var processes []procfs.ProcStat
	for _, pid := range pids {
		process, err := procfs.NewProc(pid)
		if err != nil {
			continue // it has just ended
		}
		if stat, err := process.Stat(); err == nil {
			processes = append(processes, stat)
		}
	}
	if len(processes) == 0 {
		return nil, started
	}
	oldest := slices.MinFunc(processes, func(x, y procfs.ProcStat) int {
		return cmp.Or(cmp.Compare(x.Starttime, y.Starttime), cmp.Compare(x.PID, y.PID))
	})
	if seconds, err := oldest.StartTime(); err == nil {
		started = time.UnixMilli(int64(seconds * 1000))
	}
	return &agentv1.RunningCommand{Pid: int32(oldest.PID), Name: text.Printable(oldest.Comm)}, started
}

package workload

import (
	"cmp"
	"context"
	"fmt"
	"slices"

	"github.com/prometheus/procfs"
	"google.golang.org/grpc/codes"
	"google.golang.org/grpc/status"

	"github.com/openshell/openshell/internal/cgroup"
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
	r := m.env.runs.find(id)
	if r == nil || (uid != r.setup.GetCallerUid() && uid != 0) {
		return status.Errorf(codes.NotFound, "you have no run %.40q", id)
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
		if command := oldestProcess(m.env.layout.commands().Child(r.id)); command != nil {
			commands = append(commands, command)
		}
	}
	slices.SortFunc(commands, func(x, y *agentv1.RunningCommand) int { return cmp.Compare(x.GetPid(), y.GetPid()) })
	return commands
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

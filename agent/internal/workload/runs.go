package workload

import (
	"cmp"
	"context"
	"slices"
	"time"

	"google.golang.org/grpc/codes"
	"google.golang.org/grpc/status"

	agentv1 "github.com/openshell/openshell/proto/openshell/agent/v1"
)

func (r *run) isVisibleTo(uid uint32) bool { return uid == 0 || uid == r.setup.GetCallerUid() }

// runOf finds a run that is a user's own, or any for root.
func (m *Manager) runOf(id string, uid uint32) (*run, error) {
	r := m.env.runs.find(id)
	if r == nil || !r.isVisibleTo(uid) {
		return nil, status.Errorf(codes.NotFound, "you have no run %.40q", id)
	}
	return r, nil
}

// Runs describes a user's runs that have a process, oldest first. Root has them all.
func (m *Manager) Runs(uid uint32) (runs []*agentv1.RunStatus) {
	for _, r := range m.env.runs.live() {
		if !r.isVisibleTo(uid) {
			continue
		}
		command, started := oldestProcess(m.processesIn(r))
		if command == nil {
			continue
		}
		holds, _ := r.policy.Holds()
		runs = append(runs, &agentv1.RunStatus{
			Id: r.id, Sandbox: r.sandbox.name, CallerUid: r.setup.GetCallerUid(), Command: command, Mode: r.modeName(),
			Attached: r.setup.GetAttached(), StartedAtMs: max(started.UnixMilli(), 0), Denials: r.reports.Denials(),
			HeldConnections: uint32(len(holds)),
		})
	}
	slices.SortFunc(runs, func(x, y *agentv1.RunStatus) int {
		return cmp.Or(cmp.Compare(x.GetStartedAtMs(), y.GetStartedAtMs()), cmp.Compare(x.GetId(), y.GetId()))
	})
	return runs
}

func (m *Manager) processesIn(r *run) []int {
	if r.setup.GetAttached() {
		return m.attachments.processesOf(r.cgroup)
	}
	return m.env.layout.commands().Child(r.id).Processes()
}

func (r *run) modeName() string {
	switch mode := r.policy.Mode; {
	case r.isLocked():
		return "locked"
	case mode.Learning != nil:
		return "learn"
	case mode.Ask > 0:
		return "ask"
	}
	return "enforce"
}

// WatchHolds sends what a run's attempts wait for, until the run ends. It repeats
// itself while any waits, because only the gateway knows when a proposal changes.
func (m *Manager) WatchHolds(ctx context.Context, id string, uid uint32, send func(*agentv1.WatchHoldsResponse) error) error {
	const shortestPause, longestPause = 50 * time.Millisecond, 500 * time.Millisecond
	r, err := m.runOf(id, uid)
	if err != nil {
		return err
	}
	for {
		holds, changed := r.policy.Holds()
		response, again := &agentv1.WatchHoldsResponse{}, time.Duration(0)
		byProposal := map[string]*agentv1.Denial{}
		for _, hold := range holds {
			again = cmp.Or(again, longestPause)
			switch attempt := r.reports.DescribeHold(hold.Denial); {
			case attempt.GetChunkId() == "":
				again = shortestPause
			case byProposal[attempt.GetChunkId()] != nil:
				byProposal[attempt.GetChunkId()].Count++
			default:
				byProposal[attempt.GetChunkId()] = attempt
				response.Holds = append(response.Holds, attempt)
			}
		}
		if err := send(response); err != nil {
			return err
		}
		var repeat <-chan time.Time
		if again > 0 {
			repeat = time.After(again)
		}
		select {
		case <-changed:
			time.Sleep(shortestPause) // a flood of attempts makes few messages
		case <-repeat:
		case <-r.finished:
			return nil
		case <-ctx.Done():
			return ctx.Err()
		}
	}
}

// AllowForRun puts the rule of a held proposal in force for one run of a user's.
func (m *Manager) AllowForRun(uid uint32, request *agentv1.AllowForRunRequest) error {
	r, err := m.runOf(request.GetRunId(), uid)
	if err != nil {
		return err
	}
	if r.isLocked() {
		return status.Error(codes.FailedPrecondition, "a locked run goes by its policy files alone")
	}
	holds, _ := r.policy.Holds()
	for _, hold := range holds {
		if id := r.reports.DescribeHold(hold.Denial).GetChunkId(); id == "" || id != request.GetChunkId() {
			continue
		}
		if err := r.policy.AllowForRun(request.GetRule(), hold.Denial); err != nil {
			return status.Error(codes.InvalidArgument, err.Error())
		}
		r.env.Logger.Info("allowed for one run", "sandbox", r.sandbox.name, "run", r.id, "proposal", request.GetChunkId(), "uid", uid)
		return nil
	}
	return status.Error(codes.FailedPrecondition, "no connection of the run waits for that proposal any more")
}

package workload

import (
	"context"
	"errors"
	"os"
	"slices"
	"time"

	"google.golang.org/grpc/codes"
	"google.golang.org/grpc/status"

	"github.com/openshell/openshell/agent/internal/proxy"
	"github.com/openshell/openshell/agent/internal/report"
	"github.com/openshell/openshell/internal/supervisor"
	agentv1 "github.com/openshell/openshell/proto/openshell/agent/v1"
)

// summaryKept is how long a caller has to fetch the summary.
const summaryKept = time.Minute

// cleanUpDelay is about as long as a caller takes to exit once it has the summary. On a small machine the rest would slow that.
const cleanUpDelay = 3 * time.Millisecond

// supervise sees a run through its end, in the background. If the agent stops first, the run is left for the next.
func (r *run) supervise() {
	env := r.env
	stopFollowing, stopNesting := r.followFileGrants(), r.followNesting()
	env.work.Go(func() {
		var err error
		if r.setup.GetAttached() {
			<-r.detached.Done()
		} else {
			err = supervisor.Await(env.ctx, env.layout.runFolder(r.id))
		}
		if env.ctx.Err() != nil {
			return
		}
		env.warn("supervisor lost", err)
		env.warn("run not ended", env.layout.endCommand(r.id))
		stopFollowing()
		r.reports.FileWarnings(env.guards.end(r.id))
		r.awaitLastAttempts()
		stopNesting()
		r.endFiles()
		isFlushed := r.summarize()
		time.Sleep(cleanUpDelay)
		env.warn("run not ended", env.layout.endRun(r.id))
		// Until the gateway has them, the denials stay in the kernel for the next agent.
		if !isFlushed && r.sandbox.syncer.Flush(env.ctx) != nil {
			return
		}
		r.remove()
		env.spare.replenish()
		r.awaitDelivery()
		if env.ctx.Err() != nil {
			return
		}
		r.cleanUp()
		id, runs := r.id, env.runs
		time.AfterFunc(summaryKept, func() { runs.forget(id) })
	})
}

// awaitLastAttempts returns once all that a run's ended processes have tried is in its reports.
func (r *run) awaitLastAttempts() {
	env, session := r.env, r.target.Proxy
	ctx, cancel := context.WithTimeout(env.ctx, verdictTimeout)
	defer cancel()
	env.warn("connections not read from the kernel", env.capture.AwaitAccepted(ctx, r.cgroup))
	session.AwaitJudged(ctx)
	env.warn("denials not read from the kernel", env.hooks.Sweep())
	r.direct.Drain()
	session.End(env.ctx)
}

// summarize gives the caller the summary. It returns false if the gateway has not taken the denials in time.
func (r *run) summarize() (isFlushed bool) {
	timeout := flushTimeout
	if r.sandbox.wanted != nil && !r.env.Gateway.Connected() { // its caller knows that the proposals will wait
		timeout /= 20
	}
	ctx, cancel := context.WithTimeout(r.env.ctx, timeout)
	defer cancel()
	ending, syncer := report.Ending{Throttled: r.env.hooks.Throttled(r.cgroup)}, r.sandbox.syncer
	flushErr := syncer.Flush(ctx)
	if flushErr == nil {
		var err error
		ending.Pending, ending.Expired, err = syncer.Undecided(ctx, r.reports.Proposals())
		r.env.warn("proposals not counted", err)
	} else {
		r.reports.NotProposed("the gateway has not answered yet (" + status.Convert(flushErr).Message() + "); the agent keeps trying")
	}
	r.reports.Finish(ending)
	return flushErr == nil
}

// remove takes a run with no processes out of the kernel, and off the disk. Its connections go on.
func (r *run) remove() {
	r.env.runs.markEnded(r)
	r.reports.Remove()
	r.env.warn("run not removed", r.env.hooks.RemoveRun(r.cgroup))
	r.env.warn("run's folder not removed", r.removeFolder())
	close(r.finished)
}

// awaitDelivery returns once the run's connections have ended. The proxy ends its own when
// they make no progress, and the kernel ends direct ones as it would outside.
func (r *run) awaitDelivery() {
	const pollInterval = 50 * time.Millisecond
	if r.isSealed.Load() {
		return
	}
	began := time.Now()
	r.target.Proxy.Wait(r.env.ctx)
	for r.direct.Count() > 0 && r.env.ctx.Err() == nil {
		// A workload that was detached has no hooks any more, which would see its connections close.
		if r.setup.GetAttached() && time.Since(began) > proxy.DeliveryTimeout {
			return
		}
		time.Sleep(pollInterval)
	}
}

// discard undoes openRun, for a run that could not be started.
func (r *run) discard() {
	r.env.guards.end(r.id)
	r.remove()
	r.cleanUp()
	r.env.runs.forget(r.id)
}

// kill ends a run's processes. Those of an attached one stay, and are denied everything until they are detached.
func (r *run) kill() {
	if r.setup.GetAttached() {
		r.isSealed.Store(true)
		r.detach()
	}
	r.env.warn("run not ended", r.env.layout.endRun(r.id))
}

// Shutdown ends every command, and removes the instance from the kernel.
// Unless it is told to detach, attached workloads stay closed until the next agent, and keep the hooks.
func (m *Manager) Shutdown(uid uint32, detach bool) (*agentv1.ShutdownResponse, error) {
	env := m.env
	if len(m.attachments.list()) > 0 && uid != 0 {
		return nil, status.Error(codes.PermissionDenied, "this would cut off or detach attached workloads, which only root may do; use sudo")
	}
	m.refuseStarts()
	detached, detachErr := m.attachments.detachIf(env.ctx, func(*attachment) bool { return detach })
	response := &agentv1.ShutdownResponse{
		Pid: int32(os.Getpid()), RunsEnded: uint32(env.layout.liveRuns()), Detached: detached, Closed: m.attachments.list(),
	}
	runs := slices.DeleteFunc(env.runs.live(), func(r *run) bool { return r.setup.GetAttached() && m.attachments.declares(r.setup) })
	for _, r := range runs {
		r.kill()
	}
	ctx, cancel := context.WithTimeout(env.ctx, verdictTimeout+flushTimeout)
	defer cancel()
	for _, r := range runs {
		select {
		case <-r.finished:
		case <-ctx.Done():
		}
	}
	remove := env.layout.remove
	if len(response.GetClosed()) > 0 {
		remove = env.layout.endCommands
	}
	if err := errors.Join(detachErr, remove()); err != nil {
		return nil, status.Errorf(codes.Internal, "remove the cgroups and pins: %v", err)
	}
	return response, nil
}

package agent

import (
	"context"
	"errors"
	"os"
	"slices"
	"sync"
	"sync/atomic"
	"time"

	"google.golang.org/grpc/status"

	"github.com/openshell/openshell/agent/internal/host"
	"github.com/openshell/openshell/agent/internal/sandbox"
	"github.com/openshell/openshell/bpf"
	"github.com/openshell/openshell/internal/supervisor"
)

const (
	verdictTimeout = 2 * time.Second
	// How long an agent that is told to stop waits for what ended runs have sent last.
	lastDeliveryTimeout = 10 * time.Second
	// How long a caller has to fetch the summary.
	summaryKept = time.Minute
)

type activeRun struct {
	*sandbox.Run
	owner *activeSandbox
	// finished is closed once the run has its summary, and nothing of it is left in the kernel.
	finished chan struct{}
	// end is for an attached run, which has no supervisor.
	end context.CancelFunc

	// sealed means that an attached run has lost its policy, and so its connections.
	sealed atomic.Bool

	saving  sync.Mutex
	saved   uint64 // the record's Changes when it was last written
	removed bool
}

// attend watches a run to its end. It takes over the use of the sandbox.
func (a *Agent) attend(run *sandbox.Run, owner *activeSandbox) {
	lasting, end := context.WithCancel(a.ctx)
	active := &activeRun{Run: run, owner: owner, finished: make(chan struct{}), end: end}
	a.mu.Lock()
	a.runs[run.ID] = active
	a.mu.Unlock()
	a.work.Go(func() {
		defer end()
		var err error
		if run.Attached {
			<-lasting.Done()
		} else {
			err = supervisor.Await(a.ctx, a.layout.runFolder(run.ID))
		}
		if a.ctx.Err() == nil {
			a.warn("supervisor lost", err)
			a.finish(active)
		}
	})
}

func (a *Agent) finish(run *activeRun) {
	defer a.letGo(run.owner)
	a.warn("run not ended", a.layout.endRun(run.ID))
	a.within(verdictTimeout, func(ctx context.Context) { a.warn("denials not read from the kernel", run.AwaitVerdicts(ctx)) })
	run.owner.SweepGrants(host.CurrentStamp())
	run.End()
	var flushErr error
	a.within(flushTimeout, func(ctx context.Context) {
		if flushErr = run.owner.feed.Flush(ctx); flushErr != nil {
			run.NotProposed("the gateway has not answered yet (" + status.Convert(flushErr).Message() + "); the agent keeps trying")
			run.Finish(0, 0)
			return
		}
		pending, expired, err := run.owner.feed.Undecided(ctx, run.Chunks())
		a.warn("proposals not counted", err)
		run.Finish(pending, expired)
	})
	time.AfterFunc(summaryKept, func() {
		a.mu.Lock()
		defer a.mu.Unlock()
		delete(a.runs, run.ID)
	})
	// Until the gateway has them, the denials stay in the kernel for the next agent.
	if flushErr == nil || run.owner.feed.Flush(a.ctx) == nil {
		run.saving.Lock()
		run.removed = true
		a.warn("run not removed", errors.Join(run.Remove(), os.RemoveAll(a.layout.runFolder(run.ID))))
		run.saving.Unlock()
	}
	close(run.finished)
	if run.sealed.Load() {
		a.within(0, run.Hangup)
	} else {
		run.Hangup(a.ctx)
	}
}

// awaitDeliveries gives the connections of ended runs a last chance to deliver what they hold.
func (a *Agent) awaitDeliveries() {
	a.within(lastDeliveryTimeout, a.proxy.AwaitDeliveries)
}

func (a *Agent) within(limit time.Duration, do func(context.Context)) {
	ctx, cancel := context.WithTimeout(a.ctx, limit)
	defer cancel()
	do(ctx)
}

func (a *Agent) findRun(id string) *activeRun {
	a.mu.Lock()
	defer a.mu.Unlock()
	return a.runs[id]
}

func (a *Agent) saveRun(of *sandbox.Run) {
	run := a.findRun(of.ID)
	if run == nil {
		return
	}
	run.saving.Lock()
	defer run.saving.Unlock()
	if record := run.Record(); record.Changes != run.saved && !run.removed {
		run.saved = record.Changes
		a.warn("run not saved", save(a.layout.runFile(run.ID), record))
	}
}

// takeOver resumes the runs that the kernel and the files agree on, and ends any other.
func (a *Agent) takeOver() {
	unclaimed := a.registry.Hooks.Runs()
	resumed := map[*sandbox.Run]*activeSandbox{}
	for _, id := range a.layout.runIDs() {
		record, err := restore[sandbox.Record](a.layout.runFile(id))
		if err == nil && !slices.Contains(unclaimed, record.Cgroup) {
			err = errors.New("the hooks do not know it")
		}
		var run *sandbox.Run
		var owner *activeSandbox
		if err == nil {
			run, owner, err = a.resume(record)
		}
		if err != nil {
			a.config.Logger.Warn("run cannot be taken over, and is ended", "run", id, "error", errors.Join(err, a.layout.endRun(id), os.RemoveAll(a.layout.runFolder(id))))
			continue
		}
		unclaimed = slices.DeleteFunc(unclaimed, func(known bpf.RunID) bool { return known == record.Cgroup })
		resumed[run] = owner
		a.config.Logger.Info("run taken over", "sandbox", owner.Name, "run", id)
	}
	for _, id := range unclaimed {
		a.warn("run not removed", a.registry.Hooks.RemoveRun(id))
	}
	for run, owner := range resumed {
		a.attend(run, owner)
	}
}

func (a *Agent) resume(record sandbox.Record) (*sandbox.Run, *activeSandbox, error) {
	owner, err := a.acquire(record.SandboxID, func() (*sandbox.Sandbox, error) { return a.reopen(record.SandboxID) })
	if err != nil {
		return nil, nil, err
	}
	run, err := owner.Resume(record)
	if err != nil {
		a.letGo(owner)
	}
	return run, owner, err
}

// endRun kills a run's processes, unless it is attached. Those are denied everything until they are detached.
func (a *Agent) endRun(run *sandbox.Run) {
	if active := a.findRun(run.ID); run.Attached && active != nil {
		active.sealed.Store(true)
		active.end()
	}
	a.warn("run not ended", a.layout.endRun(run.ID))
}

// endRuns returns how many were running.
func (a *Agent) endRuns() (ended uint32) {
	runs := a.registry.Runs()
	for _, run := range runs {
		if supervisor.Alive(a.layout.runFolder(run.ID)) {
			ended++
		}
		a.endRun(run)
	}
	a.within(verdictTimeout+flushTimeout, func(ctx context.Context) {
		for _, run := range runs {
			if active := a.findRun(run.ID); active != nil {
				select {
				case <-active.finished:
				case <-ctx.Done():
				}
			}
		}
	})
	return ended
}

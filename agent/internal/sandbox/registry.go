package sandbox

import (
	"context"
	"log/slog"
	"maps"
	"net/netip"
	"slices"
	"sync"
	"time"

	"github.com/openshell/openshell/agent/internal/host"
	"github.com/openshell/openshell/agent/internal/metrics"
	"github.com/openshell/openshell/bpf"
)

// Registry finds the run behind whatever the kernel reports. It is safe for concurrent use.
type Registry struct {
	Hooks   *bpf.Hooks
	Network *host.Network
	Metrics *metrics.Set
	Logger  *slog.Logger
	Journal Journal

	mu   sync.RWMutex
	runs map[bpf.RunID]*Run
	// granted has the passage behind each of the kernel's grants.
	granted map[bpf.GrantID]*Passage
	// accepting is held for reading while a connection is neither the kernel's nor a run's.
	accepting sync.RWMutex
}

// set removes a run if it is given nil.
func (r *Registry) set(id bpf.RunID, run *Run) {
	r.mu.Lock()
	defer r.mu.Unlock()
	if r.runs == nil {
		r.runs = map[bpf.RunID]*Run{}
	}
	if r.runs[id] = run; run == nil {
		delete(r.runs, id)
	}
	r.Metrics.Runs.Set(float64(len(r.runs)))
}

// Runs returns the runs of all sandboxes.
func (r *Registry) Runs() []*Run {
	r.mu.RLock()
	defer r.mu.RUnlock()
	return slices.Collect(maps.Values(r.runs))
}

func (r *Registry) run(id bpf.RunID) *Run {
	r.mu.RLock()
	defer r.mu.RUnlock()
	return r.runs[id]
}

// Asker returns the run that sent a datagram to the resolver, or nil.
func (r *Registry) Asker(client, server netip.AddrPort) *Run {
	if id, ok := r.Hooks.Asker(client, server); ok {
		return r.run(id)
	}
	return nil
}

// MaxConnections is how many connections a sandbox may have open to the agent.
const MaxConnections = 4096

// Caller is the process behind a connection to the agent.
type Caller struct {
	Run     *Run
	attempt bpf.Attempt
	// Judged says that the run's summary need not wait for this connection any longer.
	Judged func()
	// Close gives back its share of the sandbox's limit.
	Close func()
	// Gone reports whether the process has closed the connection. Whoever accepted it sets this.
	Gone func() bool
	// Held is called whenever the connection begins to wait for a person's decision. It may be replaced too.
	Held func()
}

// Accept identifies a connection. It returns nil for a process outside the runs,
// and for a sandbox that is at its limit.
func (r *Registry) Accept(client, server netip.AddrPort) *Caller {
	r.accepting.RLock()
	defer r.accepting.RUnlock()
	attempt, ok := r.Hooks.TakeFlow(client, server)
	if !ok {
		return nil
	}
	return r.Identify(attempt)
}

// Identify is Accept for a connection that the kernel has described already.
func (r *Registry) Identify(attempt bpf.Attempt) *Caller {
	run := r.run(attempt.Run)
	if run == nil {
		return nil
	}
	if run.Sandbox.connections.Add(1) > MaxConnections {
		run.Sandbox.connections.Add(-1)
		run.OverLimit(metrics.ShedConnection)
		return nil
	}
	run.unjudged.Add(1)
	run.connections.Add(1)
	c := &Caller{Run: run, attempt: attempt, Held: func() {}, Judged: sync.OnceFunc(func() { run.unjudged.Add(-1) })}
	c.Close = sync.OnceFunc(func() {
		c.Judged()
		run.connections.Add(-1)
		run.Sandbox.connections.Add(-1)
	})
	return c
}

// Reserve takes one more share of the sandbox's limit, for a further connection to a server. It returns nil at the limit.
func (c *Caller) Reserve() (release func()) {
	s := c.Run.Sandbox
	if s.connections.Add(1) > MaxConnections {
		s.connections.Add(-1)
		c.Run.OverLimit(metrics.ShedConnection)
		return nil
	}
	return sync.OnceFunc(func() { s.connections.Add(-1) })
}

// Destination returns where a captured socket was aimed.
func (c *Caller) Destination() netip.AddrPort { return c.attempt.To }

// Program returns the path of the process's executable.
func (c *Caller) Program() string { return c.attempt.Program }

// AwaitVerdicts returns once every attempt of a run that has ended is counted.
func (run *Run) AwaitVerdicts(ctx context.Context) error {
	r := run.Sandbox.registry
	if err := r.Hooks.FlushSocketEvents(); err != nil {
		return err
	}
	pollUntil(ctx, func() bool {
		if r.Hooks.HasFlows(run.Cgroup) {
			return false
		}
		r.accepting.Lock()
		defer r.accepting.Unlock()
		return run.unjudged.Load() == 0
	})
	return r.Hooks.Sweep()
}

func pollUntil(ctx context.Context, holds func() bool) {
	for pause := 200 * time.Microsecond; !holds() && ctx.Err() == nil; pause = min(2*pause, 50*time.Millisecond) {
		time.Sleep(pause)
	}
}

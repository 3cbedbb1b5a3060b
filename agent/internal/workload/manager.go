// Package workload owns the life of what an agent confines: a command that it has started, or a cgroup
// that it was attached to. For each, it puts together the parts that decide, carry and report.
package workload

import (
	"context"
	"errors"
	"log/slog"
	"sync"
	"time"

	"google.golang.org/grpc/codes"
	"google.golang.org/grpc/status"

	"github.com/openshell/openshell/agent/internal/advisor/selfservice"
	"github.com/openshell/openshell/agent/internal/capture"
	"github.com/openshell/openshell/agent/internal/egress"
	"github.com/openshell/openshell/agent/internal/fastpath"
	"github.com/openshell/openshell/agent/internal/fileview"
	"github.com/openshell/openshell/agent/internal/gatewaysync"
	"github.com/openshell/openshell/agent/internal/privatecopy"
	"github.com/openshell/openshell/agent/internal/proxy"
	"github.com/openshell/openshell/agent/internal/report"
	"github.com/openshell/openshell/agent/internal/secrets"
	"github.com/openshell/openshell/bpf"
	"github.com/openshell/openshell/internal/instance"
)

const (
	// How long the end of a run waits for the verdicts on its last attempts, and then for the gateway.
	verdictTimeout = 2 * time.Second
	flushTimeout   = 5 * time.Second
)

// Config has the parts of an agent that workloads use.
type Config struct {
	Instance   instance.Instance
	Network    *egress.Network
	Reports    *report.Sink
	Gateway    *gatewaysync.Client
	Proxy      *proxy.Proxy
	PolicySite *selfservice.Service
	// Secrets are the daemon's own, which every run has.
	Secrets []secrets.Binding
	// AsksRuntimes lets a container runtime's DNS server be asked for internal names, which it may pass on to the host's.
	AsksRuntimes bool
	// CommandLine returns what a user would type to call this instance with some arguments.
	CommandLine func(args ...string) string
	Logger      *slog.Logger
}

// shared is what all sandboxes and runs of a manager use. It does not change once they exist.
type shared struct {
	Config
	layout  layout
	hooks   *bpf.Hooks
	capture *capture.Server
	direct  *fastpath.Direct
	runs    *registry
	views   *fileview.Views
	guards  *guards
	spare   *spareRun
	// guardsSocketsByLSM means that the hooks must let each granted Unix socket through.
	guardsSocketsByLSM bool
	// ctx ends when the manager is closed, which then waits for work.
	ctx  context.Context
	work sync.WaitGroup
}

func (s *shared) warn(what string, err error) {
	if err != nil {
		s.Logger.Warn(what, "error", err)
	}
}

// Manager holds an instance's cgroups and hooks. Only one may at a time. It is safe for concurrent use.
type Manager struct {
	env         *shared
	stop        context.CancelFunc
	features    features
	sandboxes   sandboxPool
	attachments *attachments
	closedRuns  sync.Map // a run's id to why it could not be taken over

	// starting is held for reading while a run is set up, and guards isStopping.
	starting   sync.RWMutex
	isStopping bool
}

// Open puts the hooks in place, and takes over the workloads that an earlier agent has left.
func Open(c Config) (*Manager, error) {
	layout, err := newLayout(c.Instance)
	if err != nil {
		return nil, err
	}
	guards, err := openGuards(layout, c.Logger)
	if err != nil {
		return nil, err
	}
	hooks, err := layout.openHooks()
	if err != nil {
		guards.close()
		return nil, errors.Join(err, layout.removeIfIdle())
	}
	m := &Manager{env: &shared{Config: c, layout: layout, hooks: hooks, guards: guards, runs: newRegistry(c.Reports.Metrics.Runs)}}
	m.env.spare = &spareRun{env: m.env}
	m.env.ctx, m.stop = context.WithCancel(context.Background())
	m.env.views = fileview.New(privatecopy.Store(c.Instance.PrivateCopies()), m.env.stubOpened, c.Logger)
	if err := m.listen(); err != nil {
		return nil, errors.Join(err, m.Close())
	}
	if err := m.takeOver(); err != nil {
		m.env.capture.Close()
		return nil, errors.Join(err, m.Close())
	}
	m.env.spare.replenish()
	return m, nil
}

func (m *Manager) listen() (err error) {
	env := m.env
	env.capture, err = capture.Listen(env.hooks, env.layout.hierarchy, env.runs.target, env.Logger)
	if err != nil {
		return err
	}
	for _, port := range env.capture.Ports {
		env.Network.ReservePort(port)
	}
	env.direct = &fastpath.Direct{Clearances: env.hooks, Packets: env.capture.Packets(), Logger: env.Logger}
	if env.hooks.NoDirect == nil {
		env.direct.Table = env.hooks
	}
	return nil
}

// beginStart keeps the manager from stopping until done is called.
func (m *Manager) beginStart() (done func(), err error) {
	m.starting.RLock()
	if m.isStopping {
		m.starting.RUnlock()
		return nil, status.Error(codes.Unavailable, "the agent is stopping")
	}
	return m.starting.RUnlock, nil
}

func (m *Manager) refuseStarts() {
	m.sandboxes.stopLingering()
	m.starting.Lock()
	defer m.starting.Unlock()
	m.isStopping = true
	m.env.spare.close()
}

// Sweep brings the reports up to date with the kernel's counters, and frees room in its tables.
func (m *Manager) Sweep() {
	runs := m.env.runs.live()
	if len(runs) == 0 {
		return
	}
	stamp := egress.CurrentStamp()
	for _, r := range runs {
		r.direct.Sweep(stamp)
	}
	err := m.env.hooks.Sweep()
	if m.env.ctx.Err() == nil {
		m.env.warn("denials not read from the kernel", err)
	}
}

// Reconcile does what is due about once a second.
func (m *Manager) Reconcile() {
	m.Sweep()
	m.attachments.reconcile()
	for _, r := range m.env.runs.live() {
		r.refreshShares()
	}
}

// Drain stops serving, and saves what the next agent needs. Direct connections stay open, and all others are reset.
func (m *Manager) Drain() {
	const lastDeliveryTimeout = 10 * time.Second
	env := m.env
	m.refuseStarts()
	delivering, cancel := context.WithTimeout(env.ctx, lastDeliveryTimeout)
	defer cancel()
	for _, r := range env.runs.all() {
		r.target.Proxy.AwaitDelivered(delivering)
	}
	env.capture.Close()
	for _, r := range env.runs.all() {
		r.target.Proxy.Close()
	}
	m.Sweep()
	m.flushAll()
	for _, r := range env.runs.live() {
		r.handOver()
	}
}

func (m *Manager) flushAll() {
	ctx, cancel := context.WithTimeout(m.env.ctx, flushTimeout)
	defer cancel()
	var flushes sync.WaitGroup
	for s := range m.env.runs.bySandbox() {
		flushes.Go(func() {
			if err := s.syncer.Flush(ctx); !errors.Is(err, context.Canceled) { // else its last run has just ended
				m.env.warn("denials not submitted", err)
			}
		})
	}
	flushes.Wait()
}

// Close lets go of everything, after Drain. The workloads that are left stay closed until the next agent.
func (m *Manager) Close() error {
	m.env.spare.close()
	m.stop()
	m.env.work.Wait()
	m.env.guards.close()
	m.env.views.Close()
	if err := m.env.hooks.Close(); err != nil {
		return err
	}
	return m.env.layout.removeIfIdle()
}

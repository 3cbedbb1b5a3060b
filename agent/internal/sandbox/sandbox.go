// Package sandbox holds what the agent knows about the sandboxes that have runs,
// and judges what those runs attempt.
package sandbox

import (
	"hash/fnv"
	"slices"
	"sync"
	"sync/atomic"
	"time"

	"golang.org/x/time/rate"

	"github.com/openshell/openshell/agent/internal/advisor"
	"github.com/openshell/openshell/agent/internal/host"
	"github.com/openshell/openshell/agent/internal/names"
	"github.com/openshell/openshell/agent/internal/trust"
	"github.com/openshell/openshell/bpf"
)

// Sandbox is the state that a sandbox's runs share. It is safe for concurrent use.
type Sandbox struct {
	ID, Name string
	Denials  advisor.Aggregator
	// Authority signs for its inspected endpoints.
	Authority *trust.Authority
	// Urgent gets a value when the gateway should hear of something at once.
	Urgent chan struct{}
	Asking *Asking

	registry    *Registry
	shared      *scope
	connections atomic.Int32
	logRate     *rate.Limiter
	answers     host.Cache

	loading sync.Mutex
	alarm   *time.Timer // for the next end of a timed rule

	mu       sync.Mutex
	names    *names.Table
	scopes   []*scope
	passages map[*Passage]struct{}
	holds    map[advisor.Key]*hold
	direct   direct
}

const logLinesPerSecond, logBurst = 20, 200

// Open returns a sandbox that denies everything, with any names that an earlier agent left in the kernel.
func (r *Registry) Open(id, name string, authority *trust.Authority) (_ *Sandbox, err error) {
	s := &Sandbox{
		ID: id, Name: name, Authority: authority, Urgent: make(chan struct{}, 1), registry: r, logRate: rate.NewLimiter(logLinesPerSecond, logBurst),
		Asking: newAsking(), passages: map[*Passage]struct{}{}, holds: map[advisor.Key]*hold{},
		direct: direct{map[grantKey]*grant{}, map[habit]struct{}{}},
	}
	s.names = names.NewTable(r.Network.Site.StandIns, s.dropName)
	hash := fnv.New64a()
	hash.Write([]byte(id))
	// Odd, where those of locked runs are even.
	if s.shared, err = s.openScope(bpf.SandboxID(hash.Sum64() | 1)); err != nil {
		return nil, err
	}
	saved, err := s.shared.table.Names()
	for standIn, name := range saved {
		s.names.Restore(standIn, name)
	}
	return s, err
}

// Close removes the sandbox from the kernel, after its last run.
func (s *Sandbox) Close() error {
	s.loading.Lock()
	defer s.loading.Unlock()
	s.setAlarm(time.Time{})
	return s.closeScope(s.shared)
}

// Revision returns the policy in force. Its version is zero before the first Load.
func (s *Sandbox) Revision() *Revision { return s.shared.revision.Load() }

// Runs returns the sandbox's runs that have not been removed.
func (s *Sandbox) Runs() []*Run {
	return slices.DeleteFunc(s.registry.Runs(), func(run *Run) bool { return run.Sandbox != s })
}

func (s *Sandbox) urge() {
	select {
	case s.Urgent <- struct{}{}:
	default:
	}
}

func (s *Sandbox) shed(kind string, count uint64) {
	s.registry.Metrics.Shed.WithLabelValues(s.Name, kind).Add(float64(count))
}

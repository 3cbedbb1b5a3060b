// Package sandbox holds what the agent knows about the sandboxes that have runs,
// and judges what those runs attempt.
package sandbox

import (
	"context"
	"errors"
	"fmt"
	"hash/fnv"
	"maps"
	"net/netip"
	"slices"
	"sync"
	"sync/atomic"

	"golang.org/x/time/rate"

	"github.com/openshell/openshell/agent/internal/advisor"
	"github.com/openshell/openshell/agent/internal/names"
	"github.com/openshell/openshell/bpf"
	"github.com/openshell/openshell/policy"
	sandboxv1 "github.com/openshell/openshell/proto/openshell/sandbox/v1"
)

// Sandbox is the state that a sandbox's runs share. It is safe for concurrent use.
type Sandbox struct {
	ID, Name string
	Denials  advisor.Aggregator
	// Urgent gets a value when Denials holds something that was not seen before.
	Urgent chan struct{}

	registry    *Registry
	kernelID    bpf.SandboxID
	table       bpf.Table
	revision    atomic.Pointer[Revision]
	connections atomic.Int32
	logRate     *rate.Limiter

	mu       sync.Mutex
	names    *names.Table
	routes   routes
	passages map[*Passage]struct{}
}

// Revision is a policy that has been loaded. It does not change.
type Revision struct {
	Version uint32
	Policy  *sandboxv1.SandboxPolicy
	Engine  *policy.Engine
	// programs are the distinct paths that the rules give.
	programs []string
}

const logLinesPerSecond, logBurst = 20, 200

// Open returns a sandbox that denies everything, with any names that an earlier agent left in the kernel.
func (r *Registry) Open(id, name string) (*Sandbox, error) {
	hash := fnv.New64a()
	hash.Write([]byte(id))
	s := &Sandbox{
		ID: id, Name: name, Urgent: make(chan struct{}, 1), registry: r, kernelID: bpf.SandboxID(hash.Sum64() | 1),
		logRate: rate.NewLimiter(logLinesPerSecond, logBurst), passages: map[*Passage]struct{}{},
	}
	s.table = r.Hooks.Table(s.kernelID)
	s.names = names.NewTable(r.Network.Site.StandIns, s.dropName)
	s.routes = routes{table: s.table, ports: map[netip.Addr][]uint16{}}
	saved, namesErr := s.table.Names()
	empty, engineErr := policy.NewEngine(&sandboxv1.SandboxPolicy{}, r.Network.Site)
	if err := errors.Join(namesErr, engineErr, s.routes.adopt()); err != nil {
		return nil, err
	}
	for standIn, name := range saved {
		s.names.Restore(standIn, name)
	}
	s.revision.Store(&Revision{Engine: empty})
	return s, nil
}

// Close removes the sandbox from the kernel, after its last run.
func (s *Sandbox) Close() error { return s.table.Clear() }

// Revision returns the policy in force. Its version is zero before the first Load.
func (s *Sandbox) Revision() *Revision { return s.revision.Load() }

// Load puts a policy in force, and cuts the connections that it denies. If it
// fails, the policy before stays.
func (s *Sandbox) Load(ctx context.Context, version uint32, source *sandboxv1.SandboxPolicy) error {
	next, err := s.compile(version, source)
	if err != nil {
		return err
	}
	for _, run := range s.Runs() {
		run.links.Pin(next.programs)
	}
	passages, err := s.swap(ctx, next)
	if err != nil {
		return err
	}
	for _, passage := range passages {
		passage.review(ctx, next.Engine)
	}
	s.registry.Metrics.PolicyVersion.WithLabelValues(s.Name).Set(float64(version))
	return nil
}

func (s *Sandbox) compile(version uint32, source *sandboxv1.SandboxPolicy) (*Revision, error) {
	if source == nil {
		return nil, errors.New("the revision holds no policy")
	}
	normal, _, err := policy.Normalize(source, s.registry.Network.Site)
	if err != nil {
		return nil, err
	}
	programs := map[string]struct{}{}
	for _, rule := range normal.GetNetworkPolicies() {
		for _, binary := range rule.GetBinaries() {
			programs[binary.GetPath()] = struct{}{}
		}
	}
	engine, err := policy.NewEngine(normal, s.registry.Network.Site)
	return &Revision{version, normal, engine, slices.Collect(maps.Keys(programs))}, err
}

// swap returns the connections that were allowed before. A route only sends a
// connection to be judged, so one too many opens nothing.
func (s *Sandbox) swap(ctx context.Context, next *Revision) ([]*Passage, error) {
	s.mu.Lock()
	defer s.mu.Unlock()
	wanted, err := wantedRoutes(ctx, next.Engine, s.names.All())
	if err == nil {
		err = s.routes.addAll(wanted)
	}
	if err != nil {
		return nil, fmt.Errorf("route the policy's destinations: %w", err)
	}
	s.revision.Store(next)
	for addr := range s.routes.ports {
		s.routes.keepOnly(addr, wanted[addr])
	}
	return slices.Collect(maps.Keys(s.passages)), nil
}

// Runs returns the sandbox's runs that have not been removed.
func (s *Sandbox) Runs() []*Run {
	return slices.DeleteFunc(s.registry.Runs(), func(run *Run) bool { return run.Sandbox != s })
}

func (s *Sandbox) shed(kind string, count uint64) {
	s.registry.Metrics.Shed.WithLabelValues(s.Name, kind).Add(float64(count))
}

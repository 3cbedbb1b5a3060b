package sandbox

import (
	"context"
	"crypto/x509"
	"errors"
	"sync"
	"sync/atomic"

	lru "github.com/hashicorp/golang-lru/v2"
	"google.golang.org/protobuf/proto"

	"github.com/openshell/openshell/agent/internal/identity"
	"github.com/openshell/openshell/agent/internal/names"
	"github.com/openshell/openshell/agent/internal/trust"
	"github.com/openshell/openshell/bpf"
	"github.com/openshell/openshell/internal/runmode"
	agentv1 "github.com/openshell/openshell/proto/openshell/agent/v1"
)

// Setup is what is fixed about a run.
type Setup struct {
	ID, SandboxID string
	Cgroup        bpf.RunID
	Caller        uint32
	Viewer        identity.Viewer
	// Mode is a RunMode in wire format.
	Mode []byte
	// RootsFile holds the certificates that the caller trusts beside the system's. It is empty for none.
	RootsFile string
	// Attached means that something else has started its processes, whose resolver goes by Search.
	Attached bool
	Search   names.Search
}

// Record is what the next agent needs to take over a run.
type Record struct {
	Setup
	// Links are the rules' paths, and where they led when the run first saw them.
	Links  map[string]string
	Ledger LedgerState
	// Changes differs between two records of one run, unless they are equal.
	Changes uint64
}

// Run is one command in a sandbox. It is safe for concurrent use.
type Run struct {
	Setup
	Sandbox *Sandbox
	// Roots vouch for the servers of its inspected connections.
	Roots func() (*x509.CertPool, error)

	mode                  runmode.Mode
	scope                 *scope
	ctx                   context.Context
	cancel                context.CancelFunc
	ended                 context.Context
	end                   context.CancelFunc
	links                 identity.Links
	replaceable           *lru.Cache[string, bool]
	unjudged, connections atomic.Int32
	ledger                ledger
	verdicts              verdicts
}

// Start makes a cgroup a run of the sandbox.
func (s *Sandbox) Start(setup Setup, proxyPort uint16) (*Run, error) {
	run, err := s.Resume(Record{Setup: setup})
	if err != nil {
		return nil, err
	}
	how := bpf.Run{Sandbox: s.shared.id, Routes: run.scope.id, ProxyPort: proxyPort, RelayAll: run.mode.Ask > 0 || run.mode.Learning != nil, Attached: setup.Attached}
	if err := s.registry.Hooks.AddRun(setup.Cgroup, how); err != nil {
		return nil, errors.Join(err, run.Remove())
	}
	return run, nil
}

// Resume takes over a run that the kernel already knows.
func (s *Sandbox) Resume(record Record) (_ *Run, err error) {
	const programsRemembered = 1000
	run, mode := &Run{Setup: record.Setup, Sandbox: s, scope: s.shared}, &agentv1.RunMode{}
	if err := proto.Unmarshal(record.Mode, mode); err != nil {
		return nil, err
	}
	if run.mode, err = runmode.Parse(mode, s.registry.Network.Site); err != nil {
		return nil, err
	}
	if locked := mode.GetLockedPolicy(); locked != nil {
		if err := s.lock(run, locked); err != nil {
			return nil, err
		}
	}
	run.Roots = sync.OnceValues(func() (*x509.CertPool, error) { return trust.Roots(record.RootsFile) })
	run.ctx, run.cancel = context.WithCancel(context.Background())
	run.ended, run.end = context.WithCancel(run.ctx)
	run.replaceable, _ = lru.New[string, bool](programsRemembered) // fails only for a size below one
	run.ledger.restore(record.Ledger)
	run.links.Viewer = record.Viewer
	run.links.Restore(record.Links)
	run.links.Pin(run.Revision().programs)
	s.registry.set(run.Cgroup, run)
	return run, nil
}

// Remove forgets a run whose processes have ended.
func (run *Run) Remove() error {
	s := run.Sandbox
	s.registry.set(run.Cgroup, nil)
	err := s.registry.Hooks.RemoveRun(run.Cgroup)
	if run.scope != s.shared {
		err = errors.Join(err, s.closeScope(run.scope))
	}
	return err
}

// Inspects reports whether the run's policy has an inspected endpoint.
func (run *Run) Inspects() bool { return run.Revision().Engine.Inspects() }

// Context ends when the run's connections must.
func (run *Run) Context() context.Context { return run.ctx }

// Record returns the run as it is now.
func (run *Run) Record() Record {
	record := Record{Setup: run.Setup, Links: run.links.Pinned()}
	record.Ledger, record.Changes = run.ledger.snapshot()
	record.Changes += uint64(len(record.Links))
	return record
}

package sandbox

import (
	"errors"
	"fmt"
	"maps"
	"net/netip"
	"slices"
	"sync/atomic"

	"github.com/openshell/openshell/bpf"
	sandboxv1 "github.com/openshell/openshell/proto/openshell/sandbox/v1"
)

// A scope is a policy and its routes in the kernel. A sandbox has one, and so has each of its locked runs.
type scope struct {
	id       bpf.SandboxID
	revision atomic.Pointer[Revision]
	routes   // guarded by Sandbox.mu
}

func (s *Sandbox) openScope(id bpf.SandboxID) (*scope, error) {
	sc := &scope{id: id, routes: routes{table: s.registry.Hooks.Table(id), ports: map[netip.Addr][]uint16{}}}
	empty, err := Revision{}.withPolicy(&sandboxv1.SandboxPolicy{}, nil, s.registry.Network.Site)
	if err = errors.Join(err, sc.adopt()); err != nil {
		return nil, err
	}
	sc.revision.Store(empty)
	s.mu.Lock()
	defer s.mu.Unlock()
	s.scopes = append(s.scopes, sc)
	return sc, nil
}

// lock gives a run a scope of its own.
func (s *Sandbox) lock(run *Run, locked *sandboxv1.SandboxPolicy) error {
	only, err := Revision{}.withPolicy(locked, nil, s.registry.Network.Site)
	if err != nil {
		return err
	}
	if run.scope, err = s.openScope(bpf.SandboxID(run.Cgroup << 1)); err != nil {
		return err
	}
	if err = s.enforce(run.scope, only); err != nil {
		err = errors.Join(err, s.closeScope(run.scope))
	}
	return err
}

func (s *Sandbox) closeScope(sc *scope) error {
	s.mu.Lock()
	s.scopes = slices.DeleteFunc(s.scopes, func(other *scope) bool { return other == sc })
	s.mu.Unlock()
	return sc.table.Clear()
}

func (s *Sandbox) enforce(sc *scope, next *Revision) error {
	for _, run := range s.Runs() {
		if run.scope == sc {
			run.links.Pin(next.programs)
		}
	}
	if err := s.reroute(sc, next); err != nil {
		return fmt.Errorf("route the policy's destinations: %w", err)
	}
	s.review(sc)
	return nil
}

// reroute makes next the scope's revision. A route only sends a connection to be
// judged, so one too many opens nothing.
func (s *Sandbox) reroute(sc *scope, next *Revision) error {
	s.mu.Lock()
	defer s.mu.Unlock()
	wanted, err := wantedRoutes(next.Engine, s.names.All())
	if err == nil {
		err = sc.addAll(wanted)
	}
	if err != nil {
		return err
	}
	close(sc.revision.Swap(next).replaced)
	for addr := range sc.ports {
		sc.keepOnly(addr, wanted[addr])
	}
	return nil
}

// replace is enforce for a revision that needs no new routes.
func (s *Sandbox) replace(sc *scope, next *Revision) {
	close(sc.revision.Swap(next).replaced)
	s.review(sc)
}

// review cuts the connections that a scope no longer allows.
func (s *Sandbox) review(sc *scope) {
	s.reviewGrants(sc)
	s.mu.Lock()
	passages := slices.Collect(maps.Keys(s.passages))
	s.mu.Unlock()
	for _, passage := range passages {
		if passage.caller.Run.scope == sc {
			passage.review(sc.revision.Load())
		}
	}
}

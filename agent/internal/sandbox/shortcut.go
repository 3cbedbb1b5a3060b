package sandbox

import (
	"context"
	"maps"
	"net/netip"
	"slices"
	"strings"
	"time"

	"github.com/openshell/openshell/agent/internal/advisor"
	"github.com/openshell/openshell/agent/internal/host"
	"github.com/openshell/openshell/bpf"
	"github.com/openshell/openshell/policy"
	sandboxv1 "github.com/openshell/openshell/proto/openshell/sandbox/v1"
)

// For each sandbox. Past either, connections take the relay.
const maxGrants, maxUnfit = 1024, 4096

// A habit is one chain of programs connecting to one stand-in and port.
type habit struct {
	run   bpf.RunID
	chain uint64
	to    netip.AddrPort
}

func habitOf(a bpf.Attempt) habit { return habit{a.Run, a.Chain, a.To} }

// A grant is the kernel's copy of the verdict on a passage, for the one address that it reached.
type grant struct {
	id      bpf.GrantID
	passage *Passage
	// shortcutEnds is when the kernel sends no more connections there.
	shortcutEnds time.Time
	// resolver gave the answer that the shortcut goes by.
	resolver host.Stamp
	counted  uint64
}

type grantKey struct {
	habit
	server netip.Addr
}

// direct is what the kernel lets past the agent. It is guarded by Sandbox.mu.
type direct struct {
	grants map[grantKey]*grant
	// unfit holds the habits that the kernel cannot police.
	unfit map[habit]struct{}
}

// MayGoDirect reports whether later connections like this one could do without the relay.
func (p *Passage) MayGoDirect() bool {
	s, v := p.caller.Run.Sandbox, p.verdict
	if p.stage != advisor.Socket || v == nil || v.detour != "" || v.inspection != policy.NotInspected || !time.Now().Before(v.answerEnds) ||
		s.registry.Hooks.NoDirect != nil || v.revision.mayBeTimed(p.Host, p.Port) {
		return false
	}
	if len(v.ips) != 1 { // only the relay can try another address when one is silent
		return false
	}
	s.mu.Lock()
	defer s.mu.Unlock()
	_, isUnfit := s.direct.unfit[habitOf(p.caller.attempt)]
	return !isUnfit && len(s.direct.unfit) < maxUnfit
}

// mayBeTimed keeps a grant with an end on the relay, whose connections end even if the agent has died.
func (r *Revision) mayBeTimed(name string, port uint16) bool {
	return slices.ContainsFunc(r.timed, func(timed *sandboxv1.TimedRule) bool {
		return slices.ContainsFunc(timed.GetRule().GetEndpoints(), func(e *sandboxv1.NetworkEndpoint) bool {
			return slices.Contains(e.GetPorts(), uint32(port)) && (e.GetHost() == name || e.GetHost() == "" || strings.Contains(e.GetHost(), "*"))
		})
	})
}

// KeepRelaying notes that the kernel cannot police this client.
func (p *Passage) KeepRelaying() {
	s := p.caller.Run.Sandbox
	s.mu.Lock()
	defer s.mu.Unlock()
	if len(s.direct.unfit) < maxUnfit {
		s.direct.unfit[habitOf(p.caller.attempt)] = struct{}{}
	}
}

// GoDirect sends later connections like this one straight to the address that it has reached.
func (p *Passage) GoDirect(server netip.Addr) {
	run, s, attempt := p.caller.Run, p.caller.Run.Sandbox, p.caller.attempt
	if server.Is4() != attempt.To.Addr().Is4() || server.IsLoopback() || !slices.Contains(p.ips, server) || !p.MayGoDirect() {
		return
	}
	s.mu.Lock()
	defer s.mu.Unlock()
	if name, _ := s.names.Name(attempt.To.Addr()); name != p.Host || run.scope.revision.Load() != p.verdict.revision || run.ctx.Err() != nil {
		return
	}
	key := grantKey{habitOf(attempt), server}
	g := s.direct.grants[key]
	if g == nil {
		if len(s.direct.grants) >= maxGrants {
			return
		}
		id, err := s.registry.Hooks.AddGrant(attempt, p.Host, server)
		if err != nil {
			return
		}
		g = &grant{id: id, passage: p}
		s.direct.grants[key] = g
		s.registry.setGranted(id, p)
	}
	if g.passage.Host == p.Host && s.registry.Hooks.AddShortcut(attempt, g.id, time.Until(p.verdict.answerEnds)) == nil {
		g.shortcutEnds, g.resolver = p.verdict.answerEnds, p.verdict.resolver
	}
}

// closeShortcuts takes Sandbox.mu as held. It returns the grants that it has chosen.
func (s *Sandbox) closeShortcuts(chosen func(grantKey, *grant) bool) map[grantKey]*grant {
	var grants map[grantKey]*grant
	for key, g := range s.direct.grants {
		if !chosen(key, g) {
			continue
		}
		if grants == nil {
			grants = map[grantKey]*grant{}
		}
		grants[key], g.shortcutEnds = g, time.Time{}
		if err := s.registry.Hooks.RemoveShortcut(g.passage.caller.attempt); err != nil {
			s.registry.Logger.Error("a shortcut could not be removed", "sandbox", s.Name, "error", err)
		}
	}
	return grants
}

// reviewGrants has every new connection judged again, and cuts the direct ones that a scope no longer allows.
func (s *Sandbox) reviewGrants(sc *scope) {
	s.mu.Lock()
	grants := s.closeShortcuts(func(_ grantKey, g *grant) bool { return g.passage.caller.Run.scope == sc })
	s.mu.Unlock()
	maps.DeleteFunc(grants, func(_ grantKey, g *grant) bool {
		decision, refusal, err := g.passage.judge(context.Background(), sc.revision.Load(), nil)
		return err == nil && !refusal.stops() && Opaque.mayPass(decision)
	})
	s.mu.Lock()
	defer s.mu.Unlock()
	s.cut(grants)
}

// cut takes Sandbox.mu as held.
func (s *Sandbox) cut(grants map[grantKey]*grant) {
	var ids []bpf.GrantID
	for key, g := range grants {
		if s.direct.grants[key] != g {
			continue
		}
		delete(s.direct.grants, key)
		s.registry.setGranted(g.id, nil)
		if s.count(g) > 0 {
			g.passage.caller.Run.log("cut", g.passage.key(), advisor.Socket, "reason", "its grant has ended")
		}
		ids = append(ids, g.id)
	}
	if err := s.registry.Hooks.Cut(ids...); err != nil {
		s.registry.Logger.Error("direct connections could not be reset", "sandbox", s.Name, "error", err)
	}
}

// count passes on a grant's new connections, and returns how many are open.
func (s *Sandbox) count(g *grant) (open uint64) {
	opened, open := s.registry.Hooks.Uses(g.id)
	if opened > g.counted {
		s.registry.Metrics.Allowed.WithLabelValues(s.Name).Add(float64(opened - g.counted))
		s.registry.Metrics.Direct.WithLabelValues(s.Name).Add(float64(opened - g.counted))
		g.counted = opened
	}
	return open
}

// SweepGrants brings the metrics up to date, and drops the grants that nothing uses.
// It closes the shortcuts that go by the answers of another resolver than the host's current one.
func (s *Sandbox) SweepGrants(current host.Stamp) {
	const grace = 5 * time.Second // for a connect that is under way
	s.mu.Lock()
	defer s.mu.Unlock()
	now := time.Now()
	s.closeShortcuts(func(_ grantKey, g *grant) bool { return g.resolver != current && g.shortcutEnds.After(now) })
	live := map[habit]bool{}
	for key, g := range s.direct.grants {
		if g.shortcutEnds.IsZero() {
			g.shortcutEnds = now
		}
		live[key.habit] = live[key.habit] || time.Since(g.shortcutEnds) < grace
	}
	s.cut(s.closeShortcuts(func(key grantKey, g *grant) bool { return s.count(g) == 0 && !live[key.habit] }))
}

func (run *Run) hasDirectConnections() bool {
	s := run.Sandbox
	s.mu.Lock()
	defer s.mu.Unlock()
	for key, g := range s.direct.grants {
		if key.run == run.Cgroup && s.count(g) > 0 {
			return true
		}
	}
	return false
}

func (run *Run) dropGrants() {
	s := run.Sandbox
	s.mu.Lock()
	defer s.mu.Unlock()
	s.cut(s.closeShortcuts(func(key grantKey, _ *grant) bool { return key.run == run.Cgroup }))
	maps.DeleteFunc(s.direct.unfit, func(h habit, _ struct{}) bool { return h.run == run.Cgroup })
}

// Granted returns the passage for which the kernel was given a grant, or nil once that has ended.
func (r *Registry) Granted(id bpf.GrantID) *Passage {
	r.mu.RLock()
	defer r.mu.RUnlock()
	return r.granted[id]
}

// setGranted removes a grant if it is given nil.
func (r *Registry) setGranted(id bpf.GrantID, p *Passage) {
	r.mu.Lock()
	defer r.mu.Unlock()
	if r.granted == nil {
		r.granted = map[bpf.GrantID]*Passage{}
	}
	r.granted[id] = p
	if p == nil {
		delete(r.granted, id)
	}
}

package sandbox

import (
	"net/netip"

	"github.com/openshell/openshell/agent/internal/metrics"
	"github.com/openshell/openshell/agent/internal/names"
	"github.com/openshell/openshell/policy"
)

// StandIn implements [names.Zone]. The kernel knows the name's routes by the time it returns.
func (run *Run) StandIn(name string, v6 bool) (netip.Addr, error) {
	s := run.Sandbox
	if run.Search.IsGuess(name) && !run.RuleGives(name) {
		return netip.Addr{}, names.ErrNoSuchName
	}
	if v6 && !s.registry.Network.OnlyIPv6() {
		return netip.Addr{}, nil
	}
	s.mu.Lock()
	defer s.mu.Unlock()
	standIn, isNew := s.names.Assign(name, v6)
	if !isNew {
		return standIn, nil
	}
	if err := s.publish(standIn, name); err != nil {
		s.names.Remove(standIn)
		return netip.Addr{}, err
	}
	return standIn, nil
}

func (s *Sandbox) publish(standIn netip.Addr, name string) error {
	for _, sc := range s.scopes {
		ports, err := portsOf(sc.revision.Load().Engine, name)
		if err != nil {
			return err
		}
		if sc.count+len(ports) > MaxRoutes {
			return errTooManyRoutes
		}
		if err := sc.add(standIn, ports); err != nil {
			return err
		}
	}
	return s.shared.table.SaveName(standIn, name)
}

func (s *Sandbox) dropName(standIn netip.Addr) {
	for _, sc := range s.scopes {
		sc.keepOnly(standIn, nil)
	}
	s.closeShortcuts(func(key grantKey, _ *grant) bool { return key.to.Addr() == standIn })
	_ = s.shared.table.RemoveName(standIn) // the next name at this address overwrites it
	s.shed(metrics.ShedName, 1)
}

// NameOf implements [names.Zone].
func (run *Run) NameOf(standIn netip.Addr) (string, bool) { return run.Sandbox.nameOf(standIn) }

func (s *Sandbox) nameOf(standIn netip.Addr) (string, bool) {
	s.mu.Lock()
	defer s.mu.Unlock()
	return s.names.Name(standIn)
}

// RuleGives implements [names.Zone].
func (run *Run) RuleGives(name string) bool { return run.scope.revision.Load().Engine.Names(name) }

// hostBehind takes an address or a normalised host, and returns the host that is judged.
func (s *Sandbox) hostBehind(given string) string {
	addr, err := netip.ParseAddr(given)
	if err != nil {
		return names.Fold(given)
	}
	if name, ok := s.nameOf(addr); ok {
		return name
	}
	if normal, err := policy.NormalizeHost(given); err == nil {
		return normal
	}
	return given
}

package sandbox

import (
	"net/netip"

	"github.com/openshell/openshell/agent/internal/host"
	"github.com/openshell/openshell/internal/text"
	"github.com/openshell/openshell/policy"
)

// detourFor asks by name, which is what a company's proxy filters by. Where the
// grant rests on an address, it asks for that, lest the proxy find another.
func (s *Sandbox) detourFor(p *Passage, decision policy.Decision) string {
	switch {
	case p.IsLocal() || !s.registry.Network.Detour.Takes(p.Host, p.Port, p.ips):
		return ""
	case len(p.ips) > 0 && (isPinned(decision) || !p.isPublic()):
		return netip.AddrPortFrom(p.ips[0], p.Port).String()
	}
	return text.Endpoint(p.Host, p.Port)
}

// PlainProxy returns the upstream proxy if it is to be sent whole requests, and otherwise nil. Most refuse a tunnel to port 80.
func (p *Passage) PlainProxy() *host.Detour {
	if p.Port != 80 || p.detour == "" || p.detour != text.Endpoint(p.Host, p.Port) {
		return nil
	}
	return p.caller.Run.Sandbox.registry.Network.Detour
}

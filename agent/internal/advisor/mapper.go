// Package advisor turns denials into proposals. It has no state, and reaches nothing but what its caller gives it.
package advisor

import (
	"context"
	"net/netip"
	"slices"

	"github.com/openshell/openshell/internal/access"
	"github.com/openshell/openshell/internal/apiconst"
	"github.com/openshell/openshell/internal/findings"
	"github.com/openshell/openshell/policy"
	sandboxv1 "github.com/openshell/openshell/proto/openshell/sandbox/v1"
	openshellv1 "github.com/openshell/openshell/proto/openshell/v1"
)

// Mapper writes one proposal for each aggregate. The same input always gives the same proposal.
type Mapper struct {
	Site     policy.Network
	Patterns Patterns
	// LookUp returns the addresses of a denied name, or none if it may not or cannot
	// be resolved. inRule says that a rule gives the name exactly.
	LookUp   func(ctx context.Context, name string, inRule bool) []netip.Addr
	Classify func(ips []netip.Addr, port uint16) ([]policy.Address, error)
}

// Propose returns nil if no rule could fix the denials.
func (m Mapper) Propose(ctx context.Context, engine *policy.Engine, s *access.Aggregate) *openshellv1.PolicyChunk {
	allowedIPs, ok := m.allowedIPs(ctx, engine, s)
	if !ok {
		return nil
	}
	// Not under the batch's deadline, which the look-ups may have used up.
	ctx = context.WithoutCancel(ctx)
	denied := policy.Connection{Host: s.Host, Port: s.Port, Program: s.Program, Ancestors: s.Common}
	if len(s.Requests) > 0 { // one path may be enforced while the others are audited
		denied.Request = s.Requests[0].ForReplay()
	}
	present, err := engine.Decide(ctx, denied)
	if err != nil {
		return nil
	}
	endpoint := &sandboxv1.NetworkEndpoint{}
	if len(s.Requests) > 0 {
		endpoint = enforcing(s.Requests, present)
	}
	endpoint.Host, endpoint.Port, endpoint.Ports, endpoint.AllowedIps = s.Host, uint32(s.Port), []uint32{uint32(s.Port)}, allowedIPs
	if len(s.Requests) == 0 { // a new program gets no more than any other has
		if endpoint, _, err = engine.Restrict(ctx, endpoint); err != nil {
			return nil
		}
	}
	rule := &sandboxv1.NetworkPolicyRule{
		Name:      ruleNameFor(s.Key()),
		Endpoints: []*sandboxv1.NetworkEndpoint{endpoint},
		Binaries:  []*sandboxv1.NetworkBinary{{Path: s.Program}},
	}
	proposal := &openshellv1.PolicyChunk{
		RuleName: rule.Name, ProposedRule: rule, Origin: apiconst.FromDenial,
		Host: s.Host, Port: uint32(s.Port), Binary: s.Program,
		Ancestors: s.Ancestors, CommonAncestors: s.Common, DenialStage: string(s.Stage),
		TotalHits: new(s.Count), FirstSeenMs: s.First.UnixMilli(), LastSeenMs: s.Last.UnixMilli(),
		Confidence: policy.Confidence(s.Count, s.Port, s.Stage == access.SSRF),
		Rationale:  rationale(s, endpoint, present),
	}
	findings.Add(proposal, policy.Findings(rule, m.Site)...)
	findings.Add(proposal, denialRisks(s)...)
	findings.Add(proposal, OperationRisks(s.Key().Operation)...)
	return proposal
}

// allowedIPs lists every address as soon as one must be listed, because a list admits no others.
func (m Mapper) allowedIPs(ctx context.Context, engine *policy.Engine, s *access.Aggregate) (list []string, ok bool) {
	if s.Program == "" || s.Host == policy.PolicySite || access.WhyNotProposable(s.Program) != "" {
		return nil, false
	}
	if _, err := netip.ParseAddr(s.Host); err == nil || s.Host == policy.Localhost || s.Host == policy.InferenceSite {
		return nil, true
	}
	ips, needed := s.Addresses, len(s.Addresses) > 0
	if !needed {
		ips = m.LookUp(ctx, s.Host, engine.Names(s.Host))
	}
	addresses, err := m.Classify(slices.SortedFunc(slices.Values(ips), netip.Addr.Compare), s.Port)
	for _, address := range addresses {
		if address.Class == policy.Never {
			return nil, false
		}
		needed = needed || address.Class == policy.Private
		list = append(list, address.IP.String())
	}
	if !needed || err != nil {
		return nil, true
	}
	return list, true
}

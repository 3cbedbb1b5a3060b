package sandbox

import (
	"context"
	"fmt"
	"net/netip"
	"slices"
	"time"

	"github.com/openshell/openshell/agent/internal/advisor"
	"github.com/openshell/openshell/agent/internal/host"
	"github.com/openshell/openshell/bpf"
	"github.com/openshell/openshell/internal/runmode"
	"github.com/openshell/openshell/policy"
	sandboxv1 "github.com/openshell/openshell/proto/openshell/sandbox/v1"
)

// Admit judges a connection to an address or a normalised host, and in a run that
// asks, waits for a decision. A denial is recorded, and is a [*Refusal]. Any other
// error means that the host is out of reach.
func (c *Caller) Admit(ctx context.Context, given string, port uint16, stage advisor.Stage) (_ *Passage, err error) {
	defer c.Judged()
	run, s := c.Run, c.Run.Sandbox
	p := &Passage{Host: s.hostBehind(given), Port: port, caller: c, stage: stage}
	// The hook lets these pass, so a client that sends them to the proxy must get the same.
	if own := s.ownListeners(p.Host, port); stage != advisor.Socket && len(own) > 0 {
		p.ips, p.isOwn = own, true
		return p, nil
	}
	if p.isOwn = p.Host == PolicySite && port == policySitePort; p.isOwn {
		return p, nil
	}
	asked := question{chain: c.attempt.Chain, host: p.Host, port: port}
	if v := run.verdicts.get(asked, run.Revision()); v != nil && p.open(v) {
		p.verdict = v
		run.log("allowed", p.key(), stage, "rule", v.rule)
		return p, nil
	}
	if p.addresses, err = s.literalAddresses(p.Host, port); err != nil {
		return nil, err
	}
	p.ips = ipsOf(p.addresses)
	wait := waiter{caller: c, deadline: time.Now().Add(run.mode.Ask)}
	defer wait.leave()
	for {
		revision := run.Revision()
		decision, refusal, err := p.judge(ctx, revision, nil)
		switch {
		case err != nil:
			return nil, err
		case refusal.stops():
			if !wait.forChange(ctx, refusal, revision) {
				s.answers.Forget(p.Host)
				run.record(refusal)
				return nil, refusal
			}
		case len(p.addresses) == 0 && !p.IsLocal() && !p.unresolved: // only now may a query leave
			if p.destination, err = s.resolve(ctx, p.Host, port); err != nil {
				p.Unreachable(err)
				return nil, err
			}
		case p.unresolved && isPinned(decision):
			err := fmt.Errorf("%s does not resolve, so its allowed_ips cannot be checked", p.Host)
			p.Unreachable(err)
			return nil, err
		default:
			p.detour = s.detourFor(p, decision)
			v := newVerdict(revision, decision, p.destination)
			if !p.open(v) {
				continue
			}
			if refusal != nil {
				run.record(refusal)
				return p, nil
			}
			p.verdict = v
			run.verdicts.add(asked, v)
			run.log("allowed", p.key(), stage, "rule", decision.Rule)
			return p, nil
		}
	}
}

// Revision returns the policy in force for the run.
func (run *Run) Revision() *Revision {
	if run.scope.revision.Load().isOverdue() {
		run.Sandbox.dropEndedRules()
	}
	return run.scope.revision.Load()
}

// judge decides a passage, or with a request that request. The refusal is nil if a rule allows it.
func (p *Passage) judge(ctx context.Context, revision *Revision, request *policy.Request) (policy.Decision, *Refusal, error) {
	run := p.caller.Run
	to := policy.Connection{Host: p.Host, Port: p.Port, Addresses: p.addresses, Learning: run.mode.Learning, Request: request}
	decision, err := run.decide(ctx, revision.Engine, p.caller.attempt, to)
	if p.IsLocal() {
		decision = byExactName(decision, p.Host)
	}
	if err != nil || (decision.Allows() && decision.Audit == "") {
		return decision, nil, err
	}
	r := run.newRefusal(p.caller.attempt, to, p.stage, decision, revision)
	// A rule for a request must not lift the allowed_ips of the rule beside it.
	if !p.isPublic() || isPinned(decision) || decision.Reason == policy.AddressRefused {
		r.Addresses = slices.SortedFunc(slices.Values(ipsOf(p.addresses)), netip.Addr.Compare)
	}
	switch mayLearn := to.Learning != nil && r.Proposed && r.Outcome == runmode.Denied && !p.IsLocal(); {
	case mayLearn && decision.Learnable:
		r.Outcome = runmode.Learned
	case mayLearn:
		r.Reason += "; it is private, so learning it takes --learn-private"
	}
	return decision, r, nil
}

func isPinned(decision policy.Decision) bool {
	return slices.ContainsFunc(decision.Granting, func(e *sandboxv1.NetworkEndpoint) bool { return len(e.GetAllowedIps()) > 0 })
}

func (s *Sandbox) ownListeners(name string, port uint16) []netip.Addr {
	var candidates []netip.Addr
	if addr, _ := netip.ParseAddr(name); name == policy.Localhost || addr.IsUnspecified() {
		candidates = host.Loopback()
	} else if addr.IsLoopback() {
		candidates = []netip.Addr{addr}
	}
	return slices.DeleteFunc(candidates, func(ip netip.Addr) bool { return !s.shared.table.OwnsListener(netip.AddrPortFrom(ip, port)) })
}

// literalAddresses returns nothing for a host that must be looked up.
func (s *Sandbox) literalAddresses(name string, port uint16) ([]policy.Address, error) {
	if name == policy.Localhost {
		return s.registry.Network.Classify(host.Loopback(), port)
	}
	if addr, err := netip.ParseAddr(name); err == nil {
		return s.registry.Network.Classify([]netip.Addr{addr}, port)
	}
	return nil, nil
}

func (s *Sandbox) resolve(ctx context.Context, name string, port uint16) (destination, error) {
	answer, err := s.answers.Resolve(ctx, name)
	if (err != nil || len(answer.IPs) == 0) && s.registry.Network.Detour.Takes(name, port, nil) && host.IsPublic(name, s.registry.Network.InternalDomains) {
		return destination{unresolved: true}, ctx.Err()
	} else if err != nil || len(answer.IPs) == 0 {
		// The resolver's own text would tell the sandbox the host's name servers.
		return destination{}, fmt.Errorf("%s does not resolve", name)
	}
	addresses, err := s.registry.Network.Classify(answer.IPs, port)
	return destination{addresses: addresses, ips: answer.IPs, answerEnds: answer.Until, resolver: answer.Stamp}, err
}

func ipsOf(addresses []policy.Address) []netip.Addr {
	ips := make([]netip.Addr, len(addresses))
	for i, address := range addresses {
		ips[i] = address.IP
	}
	return ips
}

// decide asks the engine, for a process as the kernel named it and the links and scripts that stand for it.
func (run *Run) decide(ctx context.Context, engine *policy.Engine, by bpf.Attempt, to policy.Connection) (policy.Decision, error) {
	if run.Sandbox.registry.Network.IsForbidden(to.Host, to.Port) {
		return policy.Decision{Reason: policy.Forbidden}, nil
	}
	to.Program, to.Ancestors = by.Program, by.Ancestors
	if len(by.Scripts) > 0 {
		to.Ancestors = slices.Concat(by.Ancestors, run.links.WithTargets(by.Scripts))
	}
	to.Links = run.links.Leading(engine.Programs(to.Host, to.Port), append([]string{to.Program}, to.Ancestors...))
	return engine.Decide(context.WithoutCancel(ctx), to) // an attempt is judged, and counted, also if its client has left
}

// CoversByLink reports whether the sandbox's policy allows a program only because a rule names a link to it.
func (run *Run) CoversByLink(ctx context.Context, c policy.Connection) bool {
	engine := run.Sandbox.Revision().Engine
	if c.Links = run.links.Leading(engine.Programs(c.Host, c.Port), append([]string{c.Program}, c.Ancestors...)); len(c.Links) == 0 {
		return false
	}
	decision, _ := engine.Decide(ctx, c) // an error denies
	return decision.Allows() && decision.Inspection == policy.NotInspected
}

// HasLinks reports whether a path in the policy is a symbolic link.
func (run *Run) HasLinks() bool {
	for path, target := range run.links.Pinned() {
		if path != target {
			return true
		}
	}
	return false
}

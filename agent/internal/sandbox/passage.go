package sandbox

import (
	"context"
	"net"
	"net/netip"
	"slices"
	"sync"
	"time"

	"github.com/openshell/openshell/agent/internal/advisor"
	"github.com/openshell/openshell/agent/internal/host"
	"github.com/openshell/openshell/policy"
)

// Passage is a connection that the policy allows, for as long as it does.
type Passage struct {
	Host string
	Port uint16
	// Inspection and SkipsTLS are what the policy wanted when the connection was made.
	Inspection policy.Inspection
	SkipsTLS   bool

	caller *Caller
	stage  advisor.Stage
	destination
	// verdict is nil unless a rule allowed it.
	verdict *verdict
	isOwn   bool // a listener of the sandbox itself

	mu        sync.Mutex
	isCut     bool
	onCut     []func()
	content   Content
	exchanges map[*Exchange]struct{}
	unsent    func() int
	// diallingSince is zero unless a dial is under way.
	diallingSince time.Time
}

func (p *Passage) key() advisor.Key {
	return advisor.Key{Host: p.Host, Port: p.Port, Program: p.caller.attempt.Program}
}

// open fails if the revision that allowed a passage has been replaced meanwhile.
func (p *Passage) open(v *verdict) bool {
	s := p.caller.Run.Sandbox
	s.mu.Lock()
	defer s.mu.Unlock()
	if p.caller.Run.scope.revision.Load() != v.revision {
		return false
	}
	p.destination, p.Inspection, p.SkipsTLS = v.destination, v.inspection, v.skipsTLS
	if v.inspection == policy.NotInspected && p.stage != advisor.Forward {
		p.content = Opaque
	}
	s.passages[p] = struct{}{}
	s.registry.Metrics.Allowed.WithLabelValues(s.Name).Inc()
	return true
}

// Close is called when the connection has ended.
func (p *Passage) Close() {
	s := p.caller.Run.Sandbox
	s.mu.Lock()
	delete(s.passages, p)
	s.mu.Unlock()
	p.mu.Lock()
	defer p.mu.Unlock()
	p.onCut = nil
}

// ByName reports whether the client must stick to Host, because others may share its addresses.
func (p *Passage) ByName() bool {
	_, err := netip.ParseAddr(p.Host)
	return err != nil && p.Host != policy.Localhost
}

// Dial connects to one of the addresses that were judged.
func (p *Passage) Dial(ctx context.Context) (*net.TCPConn, error) {
	if p.detour != "" {
		return p.caller.Run.Sandbox.registry.Network.Detour.Tunnel(ctx, p.detour)
	}
	ips := p.ips
	if is4 := p.caller.attempt.To.Addr().Is4(); p.stage == advisor.Socket && len(ips) > 1 && ips[0].Is4() != is4 {
		// The kernel can send a socket only to an address of its own family.
		if at := slices.IndexFunc(ips, func(ip netip.Addr) bool { return ip.Is4() == is4 }); at > 0 {
			ips = slices.Concat(ips[at:at+1], ips[:at], ips[at+1:])
		}
	}
	conn, err := host.Dial(ctx, ips, p.Port)
	if err != nil && ctx.Err() == nil {
		p.caller.Run.Sandbox.answers.Forget(p.Host)
		p.caller.Run.verdicts.clear()
	}
	return conn, err
}

// Renew judges one more connection to the same host, for where its name leads now.
func (p *Passage) Renew(ctx context.Context) (*Passage, error) {
	return p.caller.Admit(ctx, p.Host, p.Port, p.stage)
}

// LeadsAs reports whether two passages are for the same host, port and addresses.
func (p *Passage) LeadsAs(other *Passage) bool {
	return p.Host == other.Host && p.Port == other.Port && p.isOwn == other.isOwn && p.detour == other.detour && slices.Equal(p.ips, other.ips)
}

// OnCut has end called when a new policy denies the connection, or at once if one already has.
func (p *Passage) OnCut(end func()) {
	p.mu.Lock()
	defer p.mu.Unlock()
	if p.onCut = append(p.onCut, end); p.isCut {
		end()
	}
}

func (p *Passage) review(revision *Revision) {
	p.mu.Lock()
	defer p.mu.Unlock()
	if decision, refusal, err := p.judge(context.Background(), revision, nil); err == nil && !refusal.stops() && p.content.mayPass(decision) {
		for exchange := range p.exchanges {
			exchange.review(revision)
		}
		return
	}
	p.isCut = true
	for _, end := range p.onCut {
		end()
	}
	p.caller.Run.log("cut", p.key(), p.stage, "reason", "the policy changed")
}

package enforce

import (
	"context"
	"fmt"
	"net/netip"
	"slices"

	"github.com/openshell/openshell/agent/internal/egress"
	"github.com/openshell/openshell/internal/access"
	"github.com/openshell/openshell/internal/text"
	"github.com/openshell/openshell/policy"
	sandboxv1 "github.com/openshell/openshell/proto/openshell/sandbox/v1"
)

// Authorize judges a connection, and in a run that asks, waits for a reviewer. A refusal has been reported,
// and is an [*access.Error]. Any other error means that the host is allowed, but out of reach.
func (r *Run) Authorize(ctx context.Context, subject access.Subject, what access.Access, client access.Client) (access.Permit, error) {
	host := r.HostBehind(what.Host)
	own := r.ownListeners(host, what)
	key := cacheKey{chain: subject.Chain, host: host, port: what.Port}
	if cached := r.cache.get(key, r.Snapshot()); cached != nil && len(own) == 0 {
		if conn := r.open(*cached, what.Stage); conn != nil {
			r.Reporter.Allowed(cached.query.subject, conn.query.access(), cached.decision.Rule)
			return conn, nil
		}
	}
	q, err := r.newQuery(subject, host, what)
	if err != nil {
		return nil, err
	}
	q.OwnListener = len(own) > 0
	v := verdict{query: q, to: access.Destination{Host: host, Port: what.Port, IPs: own, IsOwnListener: q.OwnListener}}
	if !q.OwnListener {
		v.to.IPs = ipsOf(q.Addresses)
	}
	if r.Installs != nil && !r.Snapshot().Engine.Names(host) {
		r.Installs.NoteNow(subject, host)
	}
	wait := r.newWait(client)
	defer wait.end()
	for isResolved := len(v.to.IPs) > 0 || v.to.IsLocalSite(); ; {
		if v.snapshot, err = r.enforcer.unexpired(ctx); err != nil {
			return nil, err
		}
		r.followLinks(&v.query, v.snapshot)
		var denial *access.Denial
		if v.decision, denial, err = r.judge(v.snapshot, v.query); err != nil {
			return nil, err
		}
		switch {
		case denial.Blocks() && wait.forChange(ctx, denial, v.snapshot):
		case denial.Blocks():
			r.Resolver.Forget(host)
			r.Reporter.Report(*denial)
			return nil, &access.Error{Denial: *denial}
		case !isResolved: // only now may a query leave the host
			if err := r.resolve(ctx, &v); err != nil {
				return nil, r.unreachable(v.query, err)
			}
			isResolved = true
		case len(v.to.IPs) == 0 && !v.to.IsLocalSite() && isPinned(v.decision):
			return nil, r.unreachable(v.query, fmt.Errorf("%s does not resolve, so its allowed_ips cannot be checked", host))
		default:
			if conn := r.allow(key, v, denial); conn != nil {
				return conn, nil
			}
		}
	}
}

// allow opens a connection, and reports it. learned is nil if a rule allows it. It returns nil if the verdict is out of date.
func (r *Run) allow(key cacheKey, v verdict, learned *access.Denial) *Conn {
	v.to.ViaProxy, v.to.Inspection, v.to.SkipsTLS = r.proxyTarget(v), v.decision.Inspection, v.decision.SkipsTLS
	r.bindSecrets(&v)
	conn := r.open(v, v.query.stage)
	switch {
	case conn == nil:
	case learned != nil:
		r.Reporter.Allowed(v.query.subject, v.query.access(), "")
		r.Reporter.Report(*learned)
	case v.decision.Rule != "": // its own listeners and policy.local need none
		v.query.subject.GrantedBy = r.grantedBy(v.snapshot, v.query, v.decision.Rule)
		r.cache.add(key, v)
		r.Reporter.Allowed(v.query.subject, v.query.access(), v.decision.Rule)
	}
	return conn
}

// ownListeners returns the addresses at which a host and port are the sandbox's own. The hook
// lets connections to those pass, so a client that sends them to the proxy must get the same.
func (r *Run) ownListeners(host string, what access.Access) []netip.Addr {
	var candidates []netip.Addr
	addr, _ := netip.ParseAddr(host)
	switch named := egress.LoopbackOf(host); {
	case len(named) > 0 && host != policy.Localhost:
		candidates = slices.Clone(named)
	case what.Stage == access.Socket:
	case host == policy.Localhost, addr.IsUnspecified():
		candidates = egress.Loopback()
	case addr.IsLoopback():
		candidates = []netip.Addr{addr}
	}
	return slices.DeleteFunc(candidates, func(ip netip.Addr) bool { return !r.OwnsListener(netip.AddrPortFrom(ip, what.Port)) })
}

// LoopbackOf returns the loopback addresses that the hosts file gives a name, unless a rule may be about that name.
// A client that is given them reaches the sandbox's own servers, which the hook would refuse at a synthetic address.
func (r *Run) LoopbackOf(name string) []netip.Addr {
	addresses := egress.LoopbackOf(name)
	if len(addresses) == 0 {
		return nil
	}
	if ports, err := r.Snapshot().Engine.PortRanges(context.Background(), name); err != nil || len(ports) > 0 {
		return nil
	}
	return addresses
}

// resolve adds where a verdict's host leads. It adds nothing if only the upstream proxy can look the name up.
func (r *Run) resolve(ctx context.Context, v *verdict) error {
	host, port := v.to.Host, v.to.Port
	answer, err := r.Resolver.Resolve(ctx, host)
	if err != nil || len(answer.IPs) == 0 {
		if r.Network.Proxy.Takes(host, port, nil) && egress.IsPublic(host, r.Network.InternalDomains) {
			return ctx.Err()
		}
		// The resolver's own text would tell the sandbox the host's name servers.
		return fmt.Errorf("%s does not resolve", host)
	}
	v.to.IPs, v.to.AnswerEnds, v.to.Resolver = answer.IPs, answer.Until, answer.Stamp
	v.query.Addresses, err = r.Network.Classify(answer.IPs, port)
	return err
}

func (r *Run) unreachable(q query, cause error) error {
	r.Reporter.Report(access.Denial{Subject: q.subject, Access: q.access(), Count: 1, Outcome: access.Unreachable, Reason: cause.Error()})
	return cause
}

// proxyTarget returns what the upstream proxy is asked for: the name, which is what such a proxy
// filters by. Where the verdict rests on an address it is that, or the proxy might find another.
func (r *Run) proxyTarget(v verdict) string {
	to := v.to
	switch {
	case to.IsLocalSite() || to.IsOwnListener || !r.Network.Proxy.Takes(to.Host, to.Port, to.IPs):
		return ""
	case len(to.IPs) > 0 && (isPinned(v.decision) || !arePublic(v.query.Addresses)):
		return netip.AddrPortFrom(to.IPs[0], to.Port).String()
	}
	return text.Endpoint(to.Host, to.Port)
}

// AuthorizeDirect returns a permit for connections to one address of a host that pass by the agent.
// It returns nil unless a lasting rule allows those unread. It reports nothing, and never waits for a reviewer.
func (r *Run) AuthorizeDirect(subject access.Subject, host string, server netip.AddrPort) *Conn {
	q, err := r.newQuery(subject, host, access.Access{Port: server.Port(), Stage: access.Socket})
	if err != nil {
		return nil
	}
	v := verdict{snapshot: r.Snapshot(), query: q, to: access.Destination{Host: host, Port: server.Port(), IPs: []netip.Addr{server.Addr()}}}
	if v.query.Addresses, err = r.Network.Classify(v.to.IPs, v.to.Port); err != nil {
		return nil
	}
	r.followLinks(&v.query, v.snapshot)
	decision, denial, err := r.judge(v.snapshot, v.query)
	if err != nil || denial != nil || decision.Inspection != policy.NotInspected || r.IsTimed(host, v.to.Port) || len(r.secretsAt(q)) > 0 {
		return nil
	}
	return r.open(v, access.Socket)
}

// IsTimed reports whether a timed rule may be what allows a host and port.
// Its connections must stay with the agent, to end even if that dies.
func (r *Run) IsTimed(host string, port uint16) bool { return r.Snapshot().mayBeTimed(host, port) }

func isPinned(decision policy.Decision) bool {
	return slices.ContainsFunc(decision.Granting, func(e *sandboxv1.NetworkEndpoint) bool { return len(e.GetAllowedIps()) > 0 })
}

func arePublic(addresses []policy.Address) bool {
	return !slices.ContainsFunc(addresses, func(a policy.Address) bool { return a.Class != policy.Public })
}

func ipsOf(addresses []policy.Address) []netip.Addr {
	var ips []netip.Addr
	for _, address := range addresses {
		ips = append(ips, address.IP)
	}
	return ips
}

// Package fastpath keeps copies of a policy's answers in the kernel, so that the hooks need not ask the agent.
//
// Routes let the hooks refuse by themselves what no rule could allow. The direct path lets them
// send allowed connections straight to their server. Both only follow the policy in force, and
// both may always fall back to asking the agent, so a full table never fails a connection or a revoke.
package fastpath

import (
	"context"
	"maps"
	"net/netip"
	"slices"
	"sync"
	"time"

	"github.com/openshell/openshell/agent/internal/egress"
	"github.com/openshell/openshell/agent/internal/enforce"
	"github.com/openshell/openshell/policy"
)

// MaxRoutes is one policy's share of the kernel's table, in pairs of address and port.
const MaxRoutes = 16384

// maxRoutedRange is the widest range of ports that gets routes. For a wider one, the hooks ask the agent.
const maxRoutedRange = 256

// RouteTable is one policy's part of the kernel's table. The unspecified IPv6 address stands for every address.
type RouteTable interface {
	AddRoute(netip.AddrPort) error
	RemoveRoute(netip.AddrPort) error
	// SetFallback has every destination count as routed, or no longer. It works also when the table is full.
	SetFallback(on bool) error
}

// Routes keeps a table equal to the destinations that some rule could match. A route only sends
// a connection to the agent to be judged, so one too many opens nothing. It is safe for concurrent use.
type Routes struct {
	table   RouteTable
	onError func(error)

	// mu is held over the calls of table, and never over the engine.
	mu     sync.Mutex
	engine *policy.Engine
	// names has the name behind each synthetic address.
	names map[netip.Addr]string
	// ports has what is in the table. Each list is sorted.
	ports map[netip.Addr][]uint16
	count int
	// missing has the addresses that lack routes, because there was no room.
	missing map[netip.Addr]bool
	// isLate means that the table has not caught up with engine in time.
	isLate, fallsBack bool
}

// NewRoutes takes the routes that an earlier agent has left in the table, if any.
// It changes nothing before its first Follow.
func NewRoutes(table RouteTable, present []netip.AddrPort, onError func(error)) *Routes {
	r := &Routes{
		table: table, onError: onError,
		names: map[netip.Addr]string{}, ports: map[netip.Addr][]uint16{}, missing: map[netip.Addr]bool{},
	}
	slices.SortFunc(present, netip.AddrPort.Compare)
	for _, to := range slices.Compact(present) {
		r.ports[to.Addr()] = append(r.ports[to.Addr()], to.Port())
		r.count++
	}
	r.check(table.SetFallback(false))
	return r
}

// Follow brings the table up to date. If that takes long, it goes on in the background, and the hooks ask the agent meanwhile.
func (r *Routes) Follow(snapshot *enforce.Snapshot) {
	const timeout = 100 * time.Millisecond
	engine := snapshot.Engine
	r.mu.Lock()
	isSame := r.engine == engine
	r.engine = engine
	r.mu.Unlock()
	if isSame {
		return
	}
	done := make(chan struct{})
	go func() {
		r.rebuild(engine)
		r.mu.Lock()
		defer r.mu.Unlock()
		close(done)
		if r.engine == engine {
			r.isLate = false
			r.updateFallback()
		}
	}()
	select {
	case <-done:
	case <-time.After(timeout):
	}
	r.mu.Lock()
	defer r.mu.Unlock()
	select {
	case <-done:
	default:
		r.isLate = true
		r.updateFallback()
	}
}

// rebuild stops early when a later engine has taken the place of this one.
func (r *Routes) rebuild(engine *policy.Engine) {
	hosts := hostsInRules(engine)
	r.mu.Lock()
	names := maps.Clone(r.names)
	for _, addr := range slices.Concat(slices.Collect(maps.Keys(r.ports)), slices.Collect(maps.Keys(r.missing))) {
		if r.engine == engine && hosts[addr] == "" && names[addr] == "" {
			r.setPorts(addr, nil)
		}
	}
	r.mu.Unlock()
	for addr, host := range hosts {
		if !r.route(engine, addr, host, false) {
			return
		}
	}
	for synthetic, name := range names {
		if !r.route(engine, synthetic, name, true) {
			return
		}
	}
}

// hostsInRules returns the addresses that rules can match without a look-up, each with the host that is judged for it.
func hostsInRules(engine *policy.Engine) map[netip.Addr]string {
	// Only a rule without a host can match the unspecified address.
	hosts := map[netip.Addr]string{netip.IPv6Unspecified(): netip.IPv4Unspecified().String()}
	for _, addr := range egress.Loopback() {
		hosts[addr] = policy.Localhost
	}
	for _, host := range engine.Hosts() {
		if addr, err := netip.ParseAddr(host); err == nil {
			hosts[addr] = host
		}
	}
	return hosts
}

// route gives an address the ports that an engine has for its host. It returns false if the engine has been replaced.
func (r *Routes) route(engine *policy.Engine, addr netip.Addr, host string, isSynthetic bool) bool {
	ranges, err := engine.PortRanges(context.Background(), host)
	narrow := slices.DeleteFunc(slices.Clone(ranges), func(r policy.PortRange) bool { return r.Len() > maxRoutedRange })
	ports := policy.ExpandPorts(narrow)
	r.mu.Lock()
	defer r.mu.Unlock()
	if r.engine != engine {
		return false
	}
	if isSynthetic && r.names[addr] != host {
		return true
	}
	r.setPorts(addr, ports)
	if err != nil || len(narrow) < len(ranges) {
		r.missing[addr] = true
	}
	r.updateFallback()
	return true
}

// AddName returns once a connection to a new synthetic address reaches the agent, if any rule could allow it.
func (r *Routes) AddName(synthetic netip.Addr, name string) {
	for isRouted := false; !isRouted; {
		r.mu.Lock()
		r.names[synthetic] = name
		engine := r.engine
		r.mu.Unlock()
		isRouted = engine == nil || r.route(engine, synthetic, name, true)
	}
}

// RemoveName undoes AddName.
func (r *Routes) RemoveName(synthetic netip.Addr) {
	r.mu.Lock()
	defer r.mu.Unlock()
	delete(r.names, synthetic)
	r.setPorts(synthetic, nil)
	r.updateFallback()
}

// Close empties the table.
func (r *Routes) Close() {
	r.mu.Lock()
	defer r.mu.Unlock()
	r.engine, r.isLate = nil, false
	for addr := range r.ports {
		r.setPorts(addr, nil)
	}
	clear(r.missing)
	r.updateFallback()
}

// setPorts takes sorted ports. A route that cannot be removed stays on the list, to be tried again.
func (r *Routes) setPorts(addr netip.Addr, wanted []uint16) {
	have := slices.DeleteFunc(r.ports[addr], func(port uint16) bool {
		_, isWanted := slices.BinarySearch(wanted, port)
		return !isWanted && r.table.RemoveRoute(netip.AddrPortFrom(addr, port)) == nil
	})
	others := r.count - len(r.ports[addr])
	delete(r.missing, addr)
	for _, port := range wanted {
		at, isPresent := slices.BinarySearch(have, port)
		if isPresent {
			continue
		}
		if others+len(have) >= MaxRoutes || r.table.AddRoute(netip.AddrPortFrom(addr, port)) != nil {
			r.missing[addr] = true
			break
		}
		have = slices.Insert(have, at, port)
	}
	r.ports[addr], r.count = have, others+len(have)
	if len(have) == 0 {
		delete(r.ports, addr)
	}
}

func (r *Routes) updateFallback() {
	wanted := r.isLate || len(r.missing) > 0
	if wanted != r.fallsBack && r.check(r.table.SetFallback(wanted)) {
		r.fallsBack = wanted
	}
}

func (r *Routes) check(err error) bool {
	if err != nil {
		r.onError(err)
	}
	return err == nil
}

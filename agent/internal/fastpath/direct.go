package fastpath

import (
	"context"
	"log/slog"
	"net/netip"
	"sync"
	"syscall"
	"time"

	"github.com/openshell/openshell/agent/internal/enforce"
	"github.com/openshell/openshell/agent/internal/rawtcp"
	"github.com/openshell/openshell/agent/internal/state"
	"github.com/openshell/openshell/bpf"
	"github.com/openshell/openshell/internal/access"
	"github.com/openshell/openshell/policy"
)

// A run's share. Past either, its connections take the relay.
const maxPermits, maxRelayOnly = 1024, 4096

// DirectTable is the kernel's side of the direct path. See [bpf.Hooks].
type DirectTable interface {
	AddPermit(key bpf.ShortcutKey, name string, server netip.Addr) (bpf.PermitID, error)
	AddShortcut(key bpf.ShortcutKey, permit bpf.PermitID, life time.Duration) error
	RemoveShortcut(key bpf.ShortcutKey) error
	Uses(bpf.PermitID) (opened, open uint64)
	Revoke(...bpf.PermitID) error
	CanJudge(name string, packets [][]byte) bool
}

// Direct is the direct path of an agent. It is safe for concurrent use, as are its runs.
type Direct struct {
	// Table is nil on a kernel that has no direct path.
	Table DirectTable
	// Clearances and Packets serve the connections that the hooks refer to the agent.
	Clearances ClearanceTable
	Packets    interface{ Send(rawtcp.Packet) }
	Logger     *slog.Logger

	// permits has each *permit by its id, and referrals each *referral by its flow.
	permits, referrals sync.Map
}

// Reporter hears of a run's direct connections.
type Reporter interface {
	AllowedDirect(count uint64)
	Report(access.Denial)
}

// RunSetup is what the direct path needs to know of a run.
type RunSetup struct {
	ID       bpf.RunID
	Policy   *enforce.Run
	Reporter Reporter
	// Reserve takes a share of the sandbox's limit of connections. It returns nil at the limit.
	Reserve func() (release func())
}

// Run holds one run's permits and shortcuts.
type Run struct {
	RunSetup
	direct *Direct

	// mu is held over the calls of the table, and never over the engine.
	mu      sync.Mutex
	permits map[permitKey]*permit
	// relayOnly has the keys whose first bytes the kernel cannot judge.
	relayOnly map[bpf.ShortcutKey]bool
	isClosed  bool
}

type permitKey struct {
	bpf.ShortcutKey
	server netip.Addr
}

// A permit is the kernel's copy of a verdict, for one address. It outlasts its shortcut while it has connections.
type permit struct {
	permitKey
	id      bpf.PermitID
	run     *Run
	subject access.Subject
	conn    *enforce.Conn
	// stopWatching keeps a revoke of conn from reaching the kernel.
	stopWatching func() bool

	// The rest is guarded by Run.mu.

	// shortcutEnds is when the kernel sends no more connections there. resolver gave the answer that the shortcut goes by.
	shortcutEnds time.Time
	resolver     uint64
	// counted is how many of its connections have been reported.
	counted uint64
}

func (p *permit) access() access.Access {
	return access.Access{Host: p.conn.Destination().Host, Port: p.To.Port(), Stage: access.Socket}
}

// AddRun returns a run's part of the direct path. It must follow the run's policy and its sandbox's names.
func (d *Direct) AddRun(setup RunSetup) *Run {
	return &Run{RunSetup: setup, direct: d, permits: map[permitKey]*permit{}, relayOnly: map[bpf.ShortcutKey]bool{}}
}

func (d *Direct) findPermit(id bpf.PermitID) *permit {
	found, _ := d.permits.Load(id)
	p, _ := found.(*permit)
	return p
}

// Failed reports a direct connect that the server has refused. cause is zero if its program gave up.
func (d *Direct) Failed(id bpf.PermitID, cause syscall.Errno) {
	if p := d.findPermit(id); p != nil && cause != 0 {
		p.run.Reporter.Report(access.Denial{Subject: p.subject, Access: p.access(), Count: 1, Outcome: access.Unreachable, Reason: cause.Error()})
	}
}

func (r *Run) keyOf(subject access.Subject, synthetic netip.AddrPort) bpf.ShortcutKey {
	return bpf.ShortcutKey{Run: r.ID, Chain: subject.Chain, To: synthetic}
}

// MayGoDirect reports whether later connections like a relayed one could do without the relay.
func (r *Run) MayGoDirect(subject access.Subject, synthetic netip.AddrPort, to access.Destination) bool {
	switch {
	case r.direct.Table == nil, to.ViaProxy != "", to.Inspection != policy.NotInspected, !time.Now().Before(to.AnswerEnds):
		return false
	case len(to.IPs) != 1: // only the relay can try another address when one is silent
		return false
	case to.IPs[0].Is4() != synthetic.Addr().Is4(), to.IPs[0].IsLoopback():
		return false
	}
	r.mu.Lock()
	defer r.mu.Unlock()
	return !r.relayOnly[r.keyOf(subject, synthetic)] && len(r.relayOnly) < maxRelayOnly
}

// Offer takes the first bytes of a relayed connection for which MayGoDirect holds, each packet by itself.
// If the kernel could have judged them, later connections like that one go straight to the server.
func (r *Run) Offer(subject access.Subject, synthetic netip.AddrPort, to access.Destination, packets [][]byte) {
	key := permitKey{r.keyOf(subject, synthetic), to.IPs[0]}
	if !r.direct.Table.CanJudge(to.Host, packets) {
		r.keepOnRelay(key.ShortcutKey)
		return
	}
	r.mu.Lock()
	p := r.permits[key]
	r.mu.Unlock()
	if p == nil {
		p = r.addPermit(key, subject, to.Host, 0)
	}
	r.mu.Lock()
	defer r.mu.Unlock()
	// A change after these checks comes to Follow or RemoveName, which wait for the lock.
	isLive := p != nil && !r.isClosed && r.permits[key] == p && p.conn.Destination().Host == to.Host && !r.relayOnly[key.ShortcutKey]
	if !isLive || r.Policy.IsTimed(to.Host, to.Port) || r.Policy.HostBehind(synthetic.Addr().String()) != to.Host {
		return
	}
	if r.direct.Table.AddShortcut(key.ShortcutKey, p.id, time.Until(to.AnswerEnds)) == nil {
		p.shortcutEnds, p.resolver = to.AnswerEnds, to.Resolver
	}
}

// addPermit returns nil if the policy does not allow it, or if there is no room. id is zero unless the kernel has it already.
func (r *Run) addPermit(key permitKey, subject access.Subject, host string, id bpf.PermitID) *permit {
	conn := r.Policy.AuthorizeDirect(subject, host, netip.AddrPortFrom(key.server, key.To.Port()))
	if conn == nil {
		return nil
	}
	r.mu.Lock()
	defer r.mu.Unlock()
	if r.isClosed || r.permits[key] != nil || len(r.permits) >= maxPermits {
		conn.Close()
		return r.permits[key]
	}
	if id == 0 {
		var err error
		if id, err = r.direct.Table.AddPermit(key.ShortcutKey, host, key.server); err != nil {
			conn.Close()
			return nil
		}
	}
	p := &permit{permitKey: key, id: id, run: r, subject: subject, conn: conn, shortcutEnds: time.Now()}
	p.stopWatching = context.AfterFunc(conn.Context(), func() { r.revokeIf(func(other *permit) bool { return other == p }) })
	r.permits[key] = p
	r.direct.permits.Store(id, p)
	return p
}

func (r *Run) keepOnRelay(key bpf.ShortcutKey) {
	r.mu.Lock()
	defer r.mu.Unlock()
	if len(r.relayOnly) < maxRelayOnly {
		r.relayOnly[key] = true
	}
}

// Follow ends every shortcut, so that each new connection is judged by the new policy.
func (r *Run) Follow(*enforce.Snapshot) { r.endShortcuts(func(*permit) bool { return true }) }

// AddName does nothing: a shortcut needs a connection first.
func (*Run) AddName(netip.Addr, string) {}

// RemoveName ends the shortcuts from a synthetic address, which another name may get next.
func (r *Run) RemoveName(synthetic netip.Addr) {
	r.endShortcuts(func(p *permit) bool { return p.To.Addr() == synthetic })
}

func (r *Run) endShortcuts(isChosen func(*permit) bool) {
	r.mu.Lock()
	defer r.mu.Unlock()
	for _, p := range r.permits {
		if isChosen(p) {
			r.endShortcut(p)
		}
	}
}

func (r *Run) endShortcut(p *permit) {
	now := time.Now()
	if !p.shortcutEnds.After(now) {
		return
	}
	p.shortcutEnds = now
	if err := r.direct.Table.RemoveShortcut(p.ShortcutKey); err != nil {
		r.direct.Logger.Error("a shortcut could not be removed", "error", err)
	}
}

// revokeIf removes some permits from the kernel, which resets their connections.
func (r *Run) revokeIf(isChosen func(*permit) bool) {
	r.mu.Lock()
	var revoked []*permit
	var ids []bpf.PermitID
	var uncounted uint64
	for key, p := range r.permits {
		if isChosen(p) {
			delete(r.permits, key)
			_ = r.direct.Table.RemoveShortcut(p.ShortcutKey) // without its permit, it leads nowhere
			opened, _ := r.direct.Table.Uses(p.id)
			revoked, ids, uncounted = append(revoked, p), append(ids, p.id), uncounted+max(opened, p.counted)-p.counted
		}
	}
	r.mu.Unlock()
	if len(revoked) == 0 {
		return
	}
	if err := r.direct.Table.Revoke(ids...); err != nil {
		r.direct.Logger.Error("direct connections could not be reset", "error", err)
	}
	for _, p := range revoked {
		r.direct.permits.Delete(p.id)
		p.stopWatching()
		p.conn.Close()
	}
	r.Reporter.AllowedDirect(uncounted)
}

// Count brings the metrics up to date, and returns how many direct connections are open.
func (r *Run) Count() (open uint64) {
	var uncounted uint64
	r.mu.Lock()
	for _, p := range r.permits {
		opened, stillOpen := r.direct.Table.Uses(p.id)
		opened = max(opened, p.counted)
		open, uncounted, p.counted = open+stillOpen, uncounted+opened-p.counted, opened
	}
	r.mu.Unlock()
	if uncounted > 0 {
		r.Reporter.AllowedDirect(uncounted)
	}
	return open
}

// Sweep ends the shortcuts that go by the answers of another resolver than the host's current one.
// It drops the permits that nothing uses, and brings the metrics up to date.
func (r *Run) Sweep(resolver uint64) {
	const grace = 5 * time.Second // for a connect that is under way
	r.endShortcuts(func(p *permit) bool { return p.resolver != resolver })
	r.Count()
	isInUse := map[bpf.ShortcutKey]bool{}
	r.mu.Lock()
	for _, p := range r.permits {
		isInUse[p.ShortcutKey] = isInUse[p.ShortcutKey] || time.Since(p.shortcutEnds) < grace
	}
	r.mu.Unlock()
	r.revokeIf(func(p *permit) bool {
		_, open := r.direct.Table.Uses(p.id)
		return open == 0 && !isInUse[p.ShortcutKey] && time.Since(p.shortcutEnds) >= grace
	})
}

// Drain lets no more connections go direct. Those that are open go on.
func (r *Run) Drain() {
	r.mu.Lock()
	r.isClosed = true
	r.mu.Unlock()
	r.endShortcuts(func(*permit) bool { return true })
	r.Count()
}

// Close resets the run's direct connections.
func (r *Run) Close() {
	r.Drain()
	r.revokeIf(func(*permit) bool { return true })
}

// HandOver leaves the open connections to the next agent, and returns what that needs to judge them.
func (r *Run) HandOver() []*state.DirectPermit {
	r.Drain()
	r.mu.Lock()
	defer r.mu.Unlock()
	var saved []*state.DirectPermit
	for _, p := range r.permits {
		saved = append(saved, &state.DirectPermit{
			Id: uint64(p.id), Host: p.conn.Destination().Host, Synthetic: p.To.String(), Server: p.server.String(), Counted: p.counted,
			Chain: p.Chain, Program: []byte(p.subject.Program), Ancestors: state.Bytes(p.subject.Ancestors), Scripts: state.Bytes(p.subject.Scripts),
		})
	}
	return saved
}

// TakeOver judges what an earlier agent has handed over, and returns the permits that stay.
func (r *Run) TakeOver(saved []*state.DirectPermit) (kept []bpf.PermitID) {
	for _, s := range saved {
		subject := access.Subject{
			Chain: s.GetChain(), Program: string(s.GetProgram()),
			Ancestors: state.Strings(s.GetAncestors()), Scripts: state.Strings(s.GetScripts()),
		}
		synthetic, syntheticErr := netip.ParseAddrPort(s.GetSynthetic())
		server, serverErr := netip.ParseAddr(s.GetServer())
		if syntheticErr != nil || serverErr != nil || r.direct.Table == nil {
			continue
		}
		if _, open := r.direct.Table.Uses(bpf.PermitID(s.GetId())); open == 0 {
			continue
		}
		if p := r.addPermit(permitKey{r.keyOf(subject, synthetic), server}, subject, s.GetHost(), bpf.PermitID(s.GetId())); p != nil {
			r.mu.Lock()
			p.counted = s.GetCounted()
			r.mu.Unlock()
			kept = append(kept, p.id)
		}
	}
	return kept
}

package enforce_test

import (
	"fmt"
	"log/slog"
	"maps"
	"net/netip"
	"slices"
	"strings"
	"testing"
	"testing/synctest"
	"time"

	"pgregory.net/rapid"

	"github.com/openshell/openshell/agent/internal/dns"
	"github.com/openshell/openshell/agent/internal/fastpath"
	"github.com/openshell/openshell/bpf"
	"github.com/openshell/openshell/internal/access"
	"github.com/openshell/openshell/internal/runmode"
	sandboxv1 "github.com/openshell/openshell/proto/openshell/sandbox/v1"
)

// A grant is what one rule allows, or one attempt. Only a rule's host may be a wildcard.
type grant struct {
	host    string
	port    uint16
	program string
}

func (g grant) covers(attempt grant) bool {
	isHost := g.host == attempt.host || (g.host == "*.cdn.example.com" && strings.HasSuffix(attempt.host, ".cdn.example.com"))
	return isHost && g.port == attempt.port && g.program == attempt.program
}

func grantsOn(hosts ...string) (all []grant) {
	for _, host := range hosts {
		all = append(all, grant{host, 443, curl}, grant{host, 443, git}, grant{host, 5432, curl})
	}
	return all
}

var (
	everyGrant   = grantsOn("a.example.com", "x.cdn.example.com", "*.cdn.example.com")
	everyAttempt = grantsOn("a.example.com", "x.cdn.example.com", "y.cdn.example.com")
)

// grants has the end of each, which is zero if it lasts.
type grants map[grant]time.Time

func (all grants) allow(attempt grant) bool {
	for g, end := range all {
		if g.covers(attempt) && (end.IsZero() || time.Now().Before(end)) {
			return true
		}
	}
	return false
}

// A connection is open through the agent if it has a permit, and otherwise in the kernel.
type connection struct {
	attempt grant
	permit  access.Permit
	direct  bpf.PermitID
}

// A model is one run with all that follows its policy, beside a plain account of what it may do.
type model struct {
	*fixture
	kernel *fakeKernel
	zone   *dns.Zone
	direct *fastpath.Run
	// stored is the gateway's latest revision, and loaded the last that could be loaded.
	stored, loaded grants
	open           []connection
	otherNames     int
	// seen counts the cases that the test is about.
	seen map[string]int
}

func newModel(t *rapid.T, seen map[string]int) *model {
	m := &model{kernel: newFakeKernel(), stored: grants{}, seen: seen}
	m.zone = dns.NewZone(site.StandIns, nil, func() { seen["an evicted name"]++ })
	m.fixture = newFixture(runmode.Mode{}, m.zone.HostBehind)
	routes := fastpath.NewRoutes(m.kernel, nil, func(err error) { t.Error(err) })
	direct := &fastpath.Direct{Table: m.kernel, Logger: slog.New(slog.DiscardHandler)}
	m.direct = direct.AddRun(fastpath.RunSetup{ID: 1, Policy: m.run, Reporter: m.fixture})
	m.zone.AddWatcher(routes)
	m.zone.AddWatcher(m.direct)
	m.AddFollower(routes)
	m.AddFollower(m.direct)
	t.Cleanup(func() {
		m.Close()
		m.direct.Close()
		routes.Close()
		if len(m.kernel.routes)+len(m.kernel.permits)+len(m.kernel.shortcuts) > 0 || m.kernel.fallsBack {
			t.Errorf("the kernel is left with %+v", m.kernel)
		}
	})
	return m
}

func (m *model) allows(attempt grant) bool { return m.loaded.allow(attempt) && m.stored.allow(attempt) }

// push sends the stored grants as a revision.
func (m *model) push(t *rapid.T, lasting ...*sandboxv1.NetworkPolicyRule) {
	canLoad := len(lasting) == 0
	var timed []*sandboxv1.TimedRule
	for _, g := range everyGrant {
		end, isStored := m.stored[g]
		if !isStored {
			continue
		}
		rule := allow(fmt.Sprintf("host: '%s', port: %d", g.host, g.port), g.program)
		if end.IsZero() {
			lasting = append(lasting, rule)
		} else if time.Now().Before(end) {
			timed = append(timed, until(end, rule))
		}
	}
	if err := m.load(lasting, timed...); (err == nil) != canLoad {
		t.Fatalf("the load gave %v", err)
	}
	if canLoad {
		m.loaded = maps.Clone(m.stored)
	}
}

func (m *model) approve(t *rapid.T) {
	var end time.Time
	if seconds := rapid.SampledFrom([]int{0, 0, 2, 90}).Draw(t, "seconds"); seconds > 0 {
		end = time.Now().Add(time.Duration(seconds) * time.Second)
	}
	m.stored[rapid.SampledFrom(everyGrant).Draw(t, "grant")] = end
	m.push(t)
}

func (m *model) revoke(t *rapid.T) {
	stored := slices.DeleteFunc(slices.Clone(everyGrant), func(g grant) bool {
		_, isStored := m.stored[g]
		return !isStored
	})
	if len(stored) == 0 {
		t.Skip("nothing is approved")
	}
	delete(m.stored, rapid.SampledFrom(stored).Draw(t, "grant"))
	if rapid.Bool().Draw(t, "cannot load") {
		m.push(t, unloadable())
	} else {
		m.push(t)
	}
}

// attempt looks a name up and connects, as a program would. It reports whether that has worked.
func (m *model) attempt(t *rapid.T, attempt grant) bool {
	subject, to := subjectOf(attempt.program), netip.AddrPortFrom(m.zone.Assign(attempt.host, false), attempt.port)
	direct, isRouted := m.kernel.connect(bpf.ShortcutKey{Run: 1, Chain: subject.Chain, To: to})
	if direct != 0 {
		if name := m.kernel.nameOf(direct); name != attempt.host {
			t.Fatalf("%v leads to %s", attempt, name)
		}
		m.open = append(m.open, connection{attempt: attempt, direct: direct})
		return true
	}
	if !isRouted {
		return false
	}
	permit, err := m.connect(attempt.program, to.Addr().String(), attempt.port)
	if err != nil {
		return false
	}
	m.open = append(m.open, connection{attempt: attempt, permit: permit})
	if m.direct.MayGoDirect(subject, to, permit.Destination()) {
		m.direct.Offer(subject, to, permit.Destination(), [][]byte{{0xff}})
	}
	if m.kernel.isFull {
		m.seen["a connection with full tables"]++
	}
	return true
}

func (m *model) attemptEach(t *rapid.T) {
	for _, attempt := range slices.Repeat(everyAttempt, rapid.IntRange(1, 2).Draw(t, "rounds")) {
		if m.attempt(t, attempt) != m.allows(attempt) {
			t.Fatalf("%v: want allowed to be %v", attempt, m.allows(attempt))
		}
	}
}

func (m *model) lookUpOthers(t *rapid.T) {
	for range rapid.SampledFrom([]int{1, 2, 3, 140}).Draw(t, "names") {
		m.otherNames++
		m.zone.Assign(fmt.Sprintf("n%d.cdn.example.com", m.otherNames), false)
	}
}

func (m *model) wait(t *rapid.T) {
	time.Sleep(rapid.SampledFrom([]time.Duration{time.Second, 6 * time.Second, 90 * time.Second}).Draw(t, "time"))
	synctest.Wait()
	m.direct.Sweep(0)
}

func (m *model) toggleFull(*rapid.T) {
	_ = m.kernel.change(func() { m.kernel.isFull = !m.kernel.isFull })
}

// check fails unless exactly the connections that the policy allows are open.
func (m *model) check(t *rapid.T) {
	m.open = slices.DeleteFunc(m.open, func(c connection) bool {
		kind, isOpen := "a revoked direct connection", m.kernel.nameOf(c.direct) != ""
		if c.permit != nil {
			kind, isOpen = "a revoked relayed connection", !isRevoked(c.permit)
		}
		if isOpen != m.allows(c.attempt) {
			t.Fatalf("%+v: want open to be %v", c, !isOpen)
		}
		if !isOpen {
			m.seen[fmt.Sprint(kind, ", tables full: ", m.kernel.isFull)]++
		}
		return !isOpen
	})
	synctest.Wait()
}

func TestWhatIsLiveIsWhatThePolicyAllows(t *testing.T) {
	seen := map[string]int{}
	rapid.Check(t, func(t *rapid.T) {
		rapid.SyncTest(t, func(t *rapid.T) {
			m := newModel(t, seen)
			t.Repeat(map[string]func(*rapid.T){
				"approve": m.approve, "revoke": m.revoke, "connect": m.attemptEach, "look up": m.lookUpOthers,
				"wait": m.wait, "fill or free the tables": m.toggleFull, "": m.check,
			})
		})
	})
	const cases = 6
	if len(seen) != cases {
		t.Errorf("of %d cases, only these came up: %v", cases, seen)
	}
}

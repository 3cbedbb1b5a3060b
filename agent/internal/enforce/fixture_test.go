package enforce_test

import (
	"context"
	"errors"
	"flag"
	"fmt"
	"log/slog"
	"net/netip"
	"slices"
	"strings"
	"sync"
	"testing"
	"time"

	"github.com/openshell/openshell/agent/internal/egress"
	"github.com/openshell/openshell/agent/internal/enforce"
	"github.com/openshell/openshell/internal/access"
	"github.com/openshell/openshell/internal/l7"
	"github.com/openshell/openshell/internal/leaktest"
	"github.com/openshell/openshell/internal/runmode"
	"github.com/openshell/openshell/policy"
	sandboxv1 "github.com/openshell/openshell/proto/openshell/sandbox/v1"
)

func TestMain(m *testing.M) {
	for name, value := range map[string]string{"rapid.seed": "1", "rapid.checks": "20"} {
		if err := flag.Set(name, value); err != nil {
			panic(err)
		}
	}
	leaktest.Main(m)
}

const curl, git = "/usr/bin/curl", "/usr/bin/git"

var (
	site = policy.Network{StandIns: netip.MustParsePrefix("198.18.0.0/24")}
	// Nothing is ever sent to these.
	publicIP, privateIP = netip.MustParseAddr("93.184.216.34"), netip.MustParseAddr("10.0.0.7")
)

// A fixture is an enforcer with one run. It plays the run's reporter, resolver, files and client.
type fixture struct {
	*enforce.Enforcer
	run     *enforce.Run
	version uint32

	mu       sync.Mutex
	reported []access.Denial
	lookUps  []string
	holds    int
	isGone   bool
}

// newFixture takes nil for hostBehind if no address stands for a name.
func newFixture(mode runmode.Mode, hostBehind func(string) string) *fixture {
	enforcer, err := enforce.New(site, slog.New(slog.DiscardHandler))
	if err != nil {
		panic(err)
	}
	if hostBehind == nil {
		hostBehind = func(given string) string { return given }
	}
	f := &fixture{Enforcer: enforcer}
	f.run = enforcer.AddRun(enforce.Setup{
		Mode: mode, Network: &egress.Network{Site: site}, Resolver: f, Links: noLinks{}, Reporter: f,
		HostBehind: hostBehind, OwnsListener: func(at netip.AddrPort) bool { return at.Port() == 3000 },
	})
	return f
}

func (*fixture) Allowed(access.Subject, access.Access, string) {}
func (*fixture) AllowedDirect(uint64)                          {}
func (*fixture) Revoked(access.Subject, access.Access)         {}
func (*fixture) Forget(string)                                 {}
func (*fixture) BeginWait()                                    {}

func (f *fixture) locked(change func()) {
	f.mu.Lock()
	defer f.mu.Unlock()
	change()
}

func (f *fixture) IsGone() (isGone bool) {
	f.locked(func() { isGone = f.isGone })
	return isGone
}

func (f *fixture) Report(d access.Denial) { f.locked(func() { f.reported = append(f.reported, d) }) }

func (f *fixture) Hold(access.Denial) (release func()) {
	f.locked(func() { f.holds++ })
	return func() { f.locked(func() { f.holds-- }) }
}

func (f *fixture) Resolve(_ context.Context, name string) (egress.Answer, error) {
	f.locked(func() { f.lookUps = append(f.lookUps, name) })
	answer := egress.Answer{IPs: []netip.Addr{publicIP}, Until: time.Now().Add(time.Minute)}
	switch {
	case strings.HasPrefix(name, "gone."):
		return egress.Answer{}, errors.New("10.0.0.53 says no")
	case strings.HasPrefix(name, "private."):
		answer.IPs = []netip.Addr{privateIP}
	}
	return answer, nil
}

type noLinks struct{}

func (noLinks) Pin([]string)                          {}
func (noLinks) Leading(_, _ []string) []string        { return nil }
func (noLinks) Aliases([]string) []string             { return nil }
func (noLinks) WithTargets(scripts []string) []string { return scripts }

// allow returns a rule. endpoint is YAML's flow form, without the braces.
func allow(endpoint, program string) *sandboxv1.NetworkPolicyRule {
	text := fmt.Sprintf("version: 1\nnetwork_policies: {r: {endpoints: [{%s}], binaries: [{path: %s}]}}", endpoint, program)
	parsed, _, err := policy.Parse("test.yaml", []byte(text), site)
	if err != nil {
		panic(err)
	}
	return parsed.GetNetworkPolicies()["r"]
}

func until(end time.Time, rule *sandboxv1.NetworkPolicyRule) *sandboxv1.TimedRule {
	return &sandboxv1.TimedRule{Rule: rule, ExpiresAtMs: end.UnixMilli()}
}

// unloadable is a rule that another version's gateway might send.
func unloadable() *sandboxv1.NetworkPolicyRule {
	rule := allow("host: a.example.com, port: 1", "/bin/other")
	rule.Endpoints[0].Host = "not a host"
	return rule
}

// load gives the enforcer a revision as a gateway would send it.
func (f *fixture) load(lasting []*sandboxv1.NetworkPolicyRule, timed ...*sandboxv1.TimedRule) error {
	policyOf := func(rules []*sandboxv1.NetworkPolicyRule) *sandboxv1.SandboxPolicy {
		p := &sandboxv1.SandboxPolicy{Version: 1, NetworkPolicies: map[string]*sandboxv1.NetworkPolicyRule{}}
		for i, rule := range rules {
			p.NetworkPolicies[fmt.Sprint("rule", i)] = rule
		}
		return p
	}
	all := slices.Clone(lasting)
	for _, t := range timed {
		all = append(all, t.GetRule())
	}
	f.version++
	return f.Load(&sandboxv1.GetSandboxConfigResponse{
		Version: f.version, Policy: policyOf(all), LastingPolicy: policyOf(lasting), TimedRules: timed,
	})
}

func (f *fixture) setRules(rules ...*sandboxv1.NetworkPolicyRule) {
	if err := f.load(rules); err != nil {
		panic(err)
	}
}

func subjectOf(program string) access.Subject {
	return access.Subject{Chain: uint64(len(program)), Program: program}
}

// connect closes a permit that is revoked, as the proxy does.
func (f *fixture) connect(program, host string, port uint16) (access.Permit, error) {
	what := access.Access{Host: host, Port: port, Stage: access.Connect}
	permit, err := f.run.Authorize(context.Background(), subjectOf(program), what, f)
	if err == nil {
		context.AfterFunc(permit.Context(), permit.Close)
	}
	return permit, err
}

func (f *fixture) request(conn access.Permit, method, target string) (*access.RequestPermit, error) {
	message := l7.Request{Method: method, Target: target, Header: func(func(string, string) bool) {}}
	permit, err := conn.AuthorizeRequest(context.Background(), message, f)
	if err == nil {
		context.AfterFunc(permit.Context, permit.Close)
	}
	return permit, err
}

func isRevoked(permit access.Permit) bool { return permit.Context().Err() != nil }

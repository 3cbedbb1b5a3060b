package enforce_test

import (
	"errors"
	"fmt"
	"net/netip"
	"slices"
	"strings"
	"sync"
	"testing"
	"testing/synctest"
	"time"

	"github.com/openshell/openshell/internal/access"
	"github.com/openshell/openshell/internal/runmode"
	"github.com/openshell/openshell/policy"
	sandboxv1 "github.com/openshell/openshell/proto/openshell/sandbox/v1"
)

const (
	plainA    = "host: a.example.com, port: 443"
	readOnlyA = plainA + ", protocol: rest, enforcement: enforce, access: read-only"
)

// withFixture runs a test on a clock of its own.
func withFixture(t *testing.T, mode runmode.Mode, test func(*testing.T, *fixture)) {
	synctest.Test(t, func(t *testing.T) {
		f := newFixture(mode, nil)
		defer f.Close()
		test(t, f)
	})
}

func mustConnect(t *testing.T, f *fixture, host string) access.Permit {
	t.Helper()
	permit, err := f.connect(curl, host, 443)
	if err != nil {
		t.Fatal(err)
	}
	return permit
}

func TestEachRefusalIsReportedOnceWithItsCause(t *testing.T) {
	withFixture(t, runmode.Mode{}, func(t *testing.T, f *fixture) {
		f.setRules(allow("host: '*.example.com', port: 443", curl))
		for _, row := range []struct {
			program, host string
			cause         policy.Reason
			stage         access.Stage
			proposable    bool
		}{
			{curl, "other.example.org", policy.NoRule, access.Connect, true},
			{git, "a.example.com", policy.ProgramNotListed, access.Connect, true},
			{"/tmp/*", "a.example.com", policy.ProgramNotListed, access.Connect, false},
			{curl, "private.example.com", policy.AddressRefused, access.SSRF, true},
			{curl, "198.18.0.9", policy.Forbidden, access.SSRF, false},
		} {
			f.reported = nil
			_, err := f.connect(row.program, row.host, 443)
			d, isDenied := errors.AsType[*access.Error](err)
			if !isDenied || len(f.reported) != 1 || d.Cause != row.cause || d.Stage != row.stage || d.Proposable != row.proposable {
				t.Errorf("%v: got %v, and the reports %+v", row, err, f.reported)
			}
		}
		if !slices.Equal(f.lookUps, []string{"private.example.com"}) {
			t.Errorf("only an allowed name may be looked up, but got %q", f.lookUps)
		}
	})
}

func TestBeforeAnyPolicyOnlyTheSandboxsOwnListenersAreAllowed(t *testing.T) {
	withFixture(t, runmode.Mode{}, func(t *testing.T, f *fixture) {
		own, err := f.connect(curl, policy.Localhost, 3000)
		if err != nil || !own.Destination().IsOwnListener {
			t.Errorf("its own listener: %v", err)
		}
		for _, host := range []string{policy.Localhost, "a.example.com", publicIP.String()} {
			if _, err := f.connect(curl, host, 443); err == nil {
				t.Errorf("%s is allowed", host)
			}
		}
	})
}

func TestANameThatDoesNotResolveIsNoDenial(t *testing.T) {
	withFixture(t, runmode.Mode{}, func(t *testing.T, f *fixture) {
		f.setRules(allow("host: gone.example.com, port: 443", curl))
		_, err := f.connect(curl, "gone.example.com", 443)
		if fmt.Sprint(err) != "gone.example.com does not resolve" || f.reported[0].Outcome != access.Unreachable {
			t.Errorf("got %v, and the reports %+v", err, f.reported)
		}
	})
}

func TestAVerdictIsCachedForASecondAndForOneProgram(t *testing.T) {
	withFixture(t, runmode.Mode{}, func(t *testing.T, f *fixture) {
		f.setRules(allow(plainA, curl))
		mustConnect(t, f, "a.example.com")
		mustConnect(t, f, "a.example.com")
		_, otherErr := f.connect(git, "a.example.com", 443)
		within := len(f.lookUps)
		time.Sleep(time.Second)
		mustConnect(t, f, "a.example.com")
		if within != 1 || len(f.lookUps) != 2 || otherErr == nil {
			t.Errorf("%d look-ups, then %d; another program got %v", within, len(f.lookUps), otherErr)
		}
	})
}

func TestRequestsAreJudgedWholeAndRevokedOneByOne(t *testing.T) {
	withFixture(t, runmode.Mode{}, func(t *testing.T, f *fixture) {
		rest := plainA + ", protocol: rest, enforcement: enforce, rules: "
		f.setRules(allow(rest+"[{allow: {method: GET, path: /a, query: {q: one}}}, {allow: {method: PUT, path: /a}}]", curl))
		conn := mustConnect(t, f, "a.example.com")
		get, getErr := f.request(conn, "GET", "/a?q=one")
		put, putErr := f.request(conn, "PUT", "/a")
		if getErr != nil || putErr != nil {
			t.Fatal(getErr, putErr)
		}
		for _, target := range []string{"/a?q=two", "/b?q=one", "/../a?q=one"} {
			if _, err := f.request(conn, "GET", target); err == nil {
				t.Errorf("GET %s has taken the verdict of another request", target)
			}
		}
		f.setRules(allow(readOnlyA, curl))
		if get.Context.Err() != nil || put.Context.Err() == nil || isRevoked(conn) {
			t.Errorf("GET: %v, PUT: %v, the connection: %v", get.Context.Err(), put.Context.Err(), conn.Context().Err())
		}
	})
}

func TestNewRequestRulesRevokeATunnelThatIsNotRead(t *testing.T) {
	withFixture(t, runmode.Mode{}, func(t *testing.T, f *fixture) {
		f.setRules(allow(plainA, curl))
		tunnel := mustConnect(t, f, "a.example.com")
		f.setRules(allow(readOnlyA, curl))
		if !isRevoked(tunnel) {
			t.Error("the tunnel goes on")
		}
		if mustConnect(t, f, "a.example.com").PassUnread(access.Opaque) {
			t.Error("an enforced endpoint passes bytes unread")
		}
	})
}

func TestATimedRuleEndsOnTimeWithNoGateway(t *testing.T) {
	withFixture(t, runmode.Mode{}, func(t *testing.T, f *fixture) {
		if err := f.load(nil, until(time.Now().Add(time.Hour), allow(plainA, curl))); err != nil {
			t.Fatal(err)
		}
		permit := mustConnect(t, f, "a.example.com")
		if f.run.AuthorizeDirect(subjectOf(curl), "a.example.com", netip.AddrPortFrom(publicIP, 443)) != nil {
			t.Error("it may go direct, and so would outlast a dead agent")
		}
		time.Sleep(time.Hour - time.Millisecond)
		mustConnect(t, f, "a.example.com")
		time.Sleep(time.Millisecond)
		_, err := f.connect(curl, "a.example.com", 443)
		synctest.Wait()
		if err == nil || !isRevoked(permit) {
			t.Errorf("a new connection got %v, and the open one %v", err, permit.Context().Err())
		}
	})
}

func TestARevisionThatCannotLoadStillTakesAway(t *testing.T) {
	withFixture(t, runmode.Mode{}, func(t *testing.T, f *fixture) {
		a, b, c := allow(plainA, curl), allow("host: b.example.com, port: 443", curl), allow("host: c.example.com, port: 443", curl)
		f.setRules(a, b)
		kept, revoked := mustConnect(t, f, "a.example.com"), mustConnect(t, f, "b.example.com")
		loadErr := f.load([]*sandboxv1.NetworkPolicyRule{a, c, unloadable()})
		_, addedErr := f.connect(curl, "c.example.com", 443)
		if loadErr == nil || addedErr == nil || isRevoked(kept) || !isRevoked(revoked) || f.Current().Version != 1 {
			t.Errorf("load: %v, added: %v, kept: %v, revoked: %v", loadErr, addedErr, kept.Context().Err(), revoked.Context().Err())
		}
		f.setRules(b)
		mustConnect(t, f, "b.example.com")
	})
}

func TestAHoldEndsAsTheReviewerOrTheClientDecides(t *testing.T) {
	rejection := &sandboxv1.GetSandboxConfigResponse{
		RefusalsVersion: 1, Refusals: []*sandboxv1.Refusal{{Host: "a.example.com", Port: 443, Binary: curl}},
	}
	for name, row := range map[string]struct {
		act     func(*fixture)
		outcome access.Outcome // empty if it is allowed
		after   time.Duration
	}{
		"approved":             {func(f *fixture) { f.setRules(allow(plainA, curl)) }, "", 0},
		"rejected":             {func(f *fixture) { f.LoadRejections(rejection) }, access.Rejected, 0},
		"the client leaves":    {func(f *fixture) { f.locked(func() { f.isGone = true }) }, access.Denied, 100 * time.Millisecond},
		"something else comes": {func(f *fixture) { f.setRules(allow(plainA, git)) }, access.Denied, time.Minute},
	} {
		t.Run(name, func(t *testing.T) {
			withFixture(t, runmode.Mode{Ask: time.Minute}, func(t *testing.T, f *fixture) {
				began, done := time.Now(), make(chan error)
				go func() {
					_, err := f.connect(curl, "a.example.com", 443)
					done <- err
				}()
				synctest.Wait()
				if f.holds != 1 || len(f.lookUps) > 0 {
					t.Fatalf("%d holds, and the look-ups %q", f.holds, f.lookUps)
				}
				row.act(f)
				var outcome access.Outcome
				if refusal, ok := errors.AsType[*access.Error](<-done); ok {
					outcome = refusal.Outcome
				}
				if outcome != row.outcome || time.Since(began) != row.after || f.holds != 0 {
					t.Errorf("%q after %v, with %d holds left", outcome, time.Since(began), f.holds)
				}
			})
		})
	}
}

func TestLearningOpensPublicHostsOnly(t *testing.T) {
	withFixture(t, runmode.Mode{Learning: &policy.Learning{}}, func(t *testing.T, f *fixture) {
		mustConnect(t, f, "a.example.com")
		_, err := f.connect(curl, "private.example.com", 443)
		if f.reported[0].Outcome != access.Learned || !strings.Contains(fmt.Sprint(err), "--learn-private") {
			t.Errorf("a private host got %v, and the reports are %+v", err, f.reported)
		}
	})
}

func TestNoPermitSlipsPastARevoke(t *testing.T) {
	withFixture(t, runmode.Mode{}, func(t *testing.T, f *fixture) {
		for range 50 {
			f.setRules(allow(plainA, curl))
			permits := make([]access.Permit, 8)
			var attempts sync.WaitGroup
			for i := range permits {
				attempts.Go(func() { permits[i], _ = f.connect(curl, "a.example.com", 443) })
			}
			f.setRules()
			attempts.Wait()
			if slices.ContainsFunc(permits, func(p access.Permit) bool { return p != nil && !isRevoked(p) }) {
				t.Fatal("a connection is open under a policy that denies it")
			}
		}
	})
}

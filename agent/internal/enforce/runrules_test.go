package enforce_test

import (
	"context"
	"testing"
	"testing/synctest"
	"time"

	"github.com/openshell/openshell/internal/access"
	"github.com/openshell/openshell/internal/runmode"
	sandboxv1 "github.com/openshell/openshell/proto/openshell/sandbox/v1"
)

// allowHeld starts an attempt, and answers its hold with a rule for the run.
func (f *fixture) allowHeld(t *testing.T, rule *sandboxv1.NetworkPolicyRule, attempt func()) {
	t.Helper()
	go attempt()
	synctest.Wait()
	holds, _ := f.run.Holds()
	if len(holds) != 1 {
		t.Fatalf("%d attempts are held", len(holds))
	}
	if err := f.run.AllowForRun(rule, holds[0].Denial); err != nil {
		t.Fatal(err)
	}
	synctest.Wait()
}

func TestARunsOwnRuleLastsUntilItIsRejected(t *testing.T) {
	withFixture(t, runmode.Mode{Ask: time.Minute}, func(t *testing.T, f *fixture) {
		var conn access.Permit
		f.allowHeld(t, allow(plainA, curl), func() { conn, _ = f.connect(curl, "a.example.com", 443) })
		f.setRules(allow("host: b.example.com, port: 443", git))
		if conn == nil || isRevoked(conn) {
			t.Fatal("the connection is not open")
		}
		if _, err := f.connect(git, "a.example.com", 443); err == nil {
			t.Error("another program has the access")
		}
		other := f.AddRun(f.run.Setup)
		what := access.Access{Host: "a.example.com", Port: 443, Stage: access.Connect}
		if _, err := other.Authorize(context.Background(), subjectOf(curl), what, f); err == nil {
			t.Error("another run has the access")
		}
		f.LoadRejections(&sandboxv1.GetSandboxConfigResponse{Refusals: []*sandboxv1.Refusal{{Host: "a.example.com", Port: 443, Binary: curl}}})
		f.LoadRejections(&sandboxv1.GetSandboxConfigResponse{})
		if _, err := f.connect(curl, "a.example.com", 443); err == nil || !isRevoked(conn) {
			t.Error("the access has outlasted a rejection")
		}
	})
}

func TestARunsOwnRuleOpensNoPrivateAddressThatItDoesNotName(t *testing.T) {
	withFixture(t, runmode.Mode{Ask: time.Minute}, func(t *testing.T, f *fixture) {
		const endpoint = "host: private.example.com, port: 443"
		var conn access.Permit
		f.allowHeld(t, allow(endpoint, curl), func() { conn, _ = f.connect(curl, "private.example.com", 443) })
		if holds, _ := f.run.Holds(); len(holds) != 1 || holds[0].Stage != access.SSRF {
			t.Fatalf("it is held as %v", holds)
		}
		f.allowHeld(t, allow(endpoint+", allowed_ips: [10.0.0.7]", curl), func() {})
		if conn == nil {
			t.Error("the second rule has not opened it")
		}
	})
}

func TestARunsOwnRuleAllowsOneRequest(t *testing.T) {
	withFixture(t, runmode.Mode{Ask: time.Minute}, func(t *testing.T, f *fixture) {
		const endpoint = plainA + ", protocol: rest, enforcement: enforce, rules: "
		f.setRules(allow(endpoint+"[{allow: {method: GET, path: /a}}]", curl))
		conn, err := f.connect(curl, "a.example.com", 443)
		if err != nil {
			t.Fatal(err)
		}
		var permit *access.RequestPermit
		f.allowHeld(t, allow(endpoint+"[{allow: {method: POST, path: /b}}]", curl), func() { permit, _ = f.request(conn, "POST", "/b") })
		if _, err := f.request(conn, "POST", "/c"); permit == nil || err == nil {
			t.Errorf("the request has the permit %v, and another the error %v", permit, err)
		}
	})
}

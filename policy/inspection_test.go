package policy

import (
	"testing"

	sandboxv1 "github.com/openshell/openshell/proto/openshell/sandbox/v1"
)

func requestTo(method, path string) Connection {
	return Connection{Host: "a.test", Port: 443, Program: curl, Request: &Request{Method: method, Path: path}}
}

func TestLimitsAreEnforcedUnlessTheEndpointSaysAudit(t *testing.T) {
	const onlyGet = "rules: [{allow: {method: get, path: /v1/*}}]"
	for _, c := range []struct {
		keys        string
		inspection  Inspection
		get, delete bool
	}{
		{"access: read-only", Enforced, true, false},
		{"access: read-only, protocol: rest", Enforced, true, false},
		{"access: read-only, enforcement: enforce", Enforced, true, false},
		{"access: Read-Write", Enforced, true, false},
		{onlyGet, Enforced, true, false},
		{onlyGet + ", protocol: rest", Enforced, true, false},
		{"access: full, deny_rules: [{method: delete}]", Enforced, true, false},
		{"access: full, deny_rules: [{method: delete}], protocol: rest", Enforced, true, false},
		{"access: none", Enforced, false, false},
		{"access: readonly", Enforced, false, false},
		{"access: full, path: /v2/**", Enforced, false, false},
		{"access: full, path: /v1/**", Enforced, true, true},
		{"path: /v2/**", Enforced, false, false},
		{"rules: [{allow: {method: '*', path: /**, operation_type: query}}]", Enforced, false, false},
		{"access: full, protocol: rest", Enforced, true, true},

		{"access: read-only, enforcement: audit", Audited, true, true},
		{"access: read-only, enforcement: audit, protocol: rest", Audited, true, true},
		{"protocol: rest", Audited, true, true},

		{"", NotInspected, true, true},
		{"access: full", NotInspected, true, true},
		{"access: full, enforcement: enforce, tls: skip", NotInspected, true, true},
		{"access: full, path: /**", NotInspected, true, true},
	} {
		t.Run(c.keys, func(t *testing.T) {
			written := mustParse(t, withEndpoint("host: a.test, port: 443, "+c.keys))
			combined, err := Combine(mustParse(t, withRules(1)), written)
			if err != nil {
				t.Fatal(err)
			}
			for way, p := range map[string]*sandboxv1.SandboxPolicy{
				"parsed":   written,
				"exported": mustParse(t, mustEncode(t, written)),
				"combined": combined,
				"approved": Merge(nil, []*sandboxv1.NetworkPolicyRule{written.GetNetworkPolicies()["r"]}),
			} {
				engine := mustEngine(t, p)
				get, remove := decide(t, engine, requestTo("GET", "/v1/a")), decide(t, engine, requestTo("DELETE", "/v1/a"))
				if get.Allows() != c.get || remove.Allows() != c.delete || remove.Inspection != c.inspection {
					t.Errorf("%s: GET is %s, and DELETE is %s under %q", way, get.Reason, remove.Reason, remove.Inspection)
				}
				if engine.Inspects() != (c.inspection != NotInspected) {
					t.Errorf("%s: Inspects is %t", way, engine.Inspects())
				}
			}
		})
	}
}

// A gateway names a stored policy by its hash, and hands it to NewEngine as it was stored.
func TestAStoredPolicyIsEnforcedAndKeepsItsHash(t *testing.T) {
	stored := &sandboxv1.SandboxPolicy{Version: 1, NetworkPolicies: map[string]*sandboxv1.NetworkPolicyRule{"r": {
		Name:      "r",
		Endpoints: []*sandboxv1.NetworkEndpoint{{Host: "a.test", Port: 443, Ports: []uint32{443}, Access: "read-only"}},
		Binaries:  []*sandboxv1.NetworkBinary{{Path: curl}},
	}}}
	if d := decide(t, mustEngine(t, stored), requestTo("DELETE", "/")); d.Reason != RequestNotListed {
		t.Errorf("DELETE is %s", d.Reason)
	}
	parsed, problems, err := Parse("p.yaml", []byte(withEndpoint("host: a.test, port: 443, access: read-only")), Network{})
	if err != nil || len(problems) > 0 || Hash(parsed) != Hash(stored) {
		t.Errorf("the same file now gives %s, with %q", EncodeJSON(parsed), []Problem(problems))
	}
}

package policy

import (
	"context"
	"flag"
	"fmt"
	"maps"
	"os"
	"slices"
	"strings"
	"testing"

	"google.golang.org/protobuf/proto"
	"pgregory.net/rapid"

	sandboxv1 "github.com/openshell/openshell/proto/openshell/sandbox/v1"
)

// The properties run on a fixed seed, unless -rapid.seed gives another.
func TestMain(m *testing.M) {
	if err := flag.Set("rapid.seed", "1"); err != nil {
		panic(err)
	}
	os.Exit(m.Run())
}

type grant struct {
	program, host string
	port          uint16
}

// The first two hosts get the same rule name.
var allGrants = func() (grants []grant) {
	for _, program := range []string{curl, python} {
		for _, host := range []string{"a-b.example.com", "a.b.example.com", "c.example.com"} {
			grants = append(grants, grant{program, host, 80}, grant{program, host, 443})
		}
	}
	return grants
}()

func (g grant) rule() *sandboxv1.NetworkPolicyRule {
	return &sandboxv1.NetworkPolicyRule{
		Name:      fmt.Sprintf("allow_%s_%d", strings.NewReplacer(".", "_", "-", "_").Replace(g.host), g.port),
		Endpoints: []*sandboxv1.NetworkEndpoint{{Host: g.host, Port: uint32(g.port), Ports: []uint32{uint32(g.port)}}},
		Binaries:  []*sandboxv1.NetworkBinary{{Path: g.program}},
	}
}

func mergeGrants(base *sandboxv1.SandboxPolicy, grants []grant) *sandboxv1.SandboxPolicy {
	var rules []*sandboxv1.NetworkPolicyRule
	for _, g := range grants {
		rules = append(rules, g.rule())
	}
	return Merge(base, rules)
}

func drawGrants(t *rapid.T, label string) []grant {
	return rapid.SliceOfNDistinct(rapid.SampledFrom(allGrants), 0, 6, rapid.ID).Draw(t, label)
}

// drawBase makes rules under the names that approvals use, some with a second endpoint.
func drawBase(t *rapid.T) *sandboxv1.SandboxPolicy {
	base := &sandboxv1.SandboxPolicy{Version: 1, NetworkPolicies: map[string]*sandboxv1.NetworkPolicyRule{}}
	for _, g := range drawGrants(t, "base") {
		rule := g.rule()
		if rapid.Bool().Draw(t, "second endpoint") {
			rule.Endpoints = append(rule.Endpoints, rapid.SampledFrom(allGrants).Draw(t, "endpoint").rule().GetEndpoints()...)
		}
		base.NetworkPolicies[rule.GetName()] = rule
	}
	return base
}

func allowedBy(t fataler, p *sandboxv1.SandboxPolicy) map[grant]bool {
	engine, allowed := mustEngine(t, p), map[grant]bool{}
	for _, g := range allGrants {
		decision, err := engine.Decide(context.Background(), dial(g.program, g.host, g.port))
		if err != nil {
			t.Fatalf("Decide: %v", err)
		}
		if decision.Allows() {
			allowed[g] = true
		}
	}
	return allowed
}

func TestTheOrderOfApprovalsNeverMatters(t *testing.T) {
	rapid.Check(t, func(t *rapid.T) {
		base, grants := drawBase(t), drawGrants(t, "approved")
		first := mustEncode(t, mergeGrants(base, grants))
		second := mustEncode(t, mergeGrants(base, rapid.Permutation(grants).Draw(t, "order")))
		if first != second {
			t.Fatalf("one order gives\n%s\nand another\n%s", first, second)
		}
	})
}

// Merged policies share memory with the base, so a merge that wrote to it would outlast a revoke.
func TestApproveThenRevokeRestoresTheHash(t *testing.T) {
	rapid.Check(t, func(t *rapid.T) {
		base, grants := drawBase(t), drawGrants(t, "approved")
		baseHash, before := Hash(base), mergeGrants(base, grants)
		want := Hash(before)
		extra := rapid.SampledFrom(allGrants).Draw(t, "extra")
		if with := mergeGrants(base, append(slices.Clone(grants), extra)); Hash(with) == want && !allowedBy(t, before)[extra] {
			t.Fatalf("approving %v does not change the hash", extra)
		}
		if Hash(mergeGrants(base, grants)) != want || Hash(before) != want || Hash(mergeGrants(base, nil)) != baseHash {
			t.Fatalf("revoking %v does not restore the hash", extra)
		}
	})
}

func TestAnApprovalGrantsOnlyItsOwnTriple(t *testing.T) {
	rapid.Check(t, func(t *rapid.T) {
		base, grants := drawBase(t), drawGrants(t, "approved")
		want := allowedBy(t, base)
		for _, g := range grants {
			want[g] = true
		}
		merged := mergeGrants(base, grants)
		if got := allowedBy(t, merged); !maps.Equal(got, want) {
			t.Fatalf("allowed %v, want %v", got, want)
		}
		if exported := mustEncode(t, merged); Hash(mustParse(t, exported)) != Hash(merged) {
			t.Fatalf("an export changes the hash:\n%s", exported)
		}
	})
}

func TestCombinedFilesAllowWhatEitherDoes(t *testing.T) {
	rapid.Check(t, func(t *rapid.T) {
		first, second := drawBase(t), drawBase(t)
		want := allowedBy(t, first)
		maps.Copy(want, allowedBy(t, second))
		combined, err := Combine(first, second)
		if got := allowedBy(t, combined); err != nil || !maps.Equal(got, want) {
			t.Fatalf("allowed %v, %v; want %v", got, err, want)
		}
	})
}

func TestProgramsShareARuleAndCollidingNamesDoNot(t *testing.T) {
	rules := mergeGrants(nil, []grant{{python, "c.example.com", 443}, {curl, "c.example.com", 443}}).GetNetworkPolicies()
	if len(rules) != 1 || len(rules["allow_c_example_com_443"].GetBinaries()) != 2 {
		t.Errorf("two programs on one endpoint: %v", rules)
	}
	rules = mergeGrants(nil, []grant{{curl, "a-b.example.com", 443}, {python, "a.b.example.com", 443}}).GetNetworkPolicies()
	keys := slices.Sorted(maps.Keys(rules))
	if len(keys) != 2 || keys[0] != "allow_a_b_example_com_443" || !strings.HasPrefix(keys[1], keys[0]+"_") {
		t.Errorf("two hosts with one name: %q", keys)
	}
}

func TestHash(t *testing.T) {
	one := mustParse(t, `network_policies:
  a: {endpoints: [{host: a.b, ports: [1, 2]}, {host: c.d, port: 1}], binaries: [{path: /x}, {path: /y}]}
  b: {}`)
	reordered := mustParse(t, `network_policies:
  b: {}
  a: {binaries: [{path: /y}, {path: /x}, {path: /y}], endpoints: [{port: 1, host: c.d}, {host: a.b, ports: [2, 1]}]}`)
	if Hash(one) != Hash(reordered) {
		t.Error("equal policies in different orders have two hashes")
	}
	document := everyKey(t)
	for from, to := range map[string]string{
		"6432": "6433", "10.20.0.0/24": "10.20.0.0/16", "/usr/bin/node": "/usr/bin/deno", "enforcement: enforce": "enforcement: audit",
		"max_body_bytes: 2048": "max_body_bytes: 2049", "- b\n        - a": "- a\n        - b",
	} {
		if Hash(mustParse(t, strings.Replace(document, from, to, 1))) == Hash(mustParse(t, document)) {
			t.Errorf("changing %q keeps the hash", from)
		}
	}
}

func TestCombineOtherSections(t *testing.T) {
	first := mustParse(t, "{filesystem_policy: {read_only: [/usr]}, landlock: {compatibility: hard_requirement}, process: {run_as_user: 7}}")
	second := mustParse(t, "{filesystem_policy: {read_only: [/usr, /etc]}, landlock: {compatibility: best_effort}}")
	want := mustParse(t, "{filesystem_policy: {read_only: [/usr, /etc]}, landlock: {compatibility: hard_requirement}, process: {run_as_user: 7}}")
	if got, err := Combine(first, second); err != nil || !proto.Equal(got, want) {
		t.Errorf("got %v, %v", got, err)
	}
	if _, err := Combine(first, mustParse(t, "process: {run_as_user: 8}")); err == nil {
		t.Error("two users are combined")
	}
	middleware := "network_middlewares: {m: {middleware: x, endpoints: {include: [%s]}}}"
	if _, err := Combine(mustParse(t, fmt.Sprintf(middleware, "a.b")), mustParse(t, fmt.Sprintf(middleware, "c.d"))); err == nil {
		t.Error("two middlewares with one key are combined")
	}
}

package amend

import (
	"flag"
	"os"
	"slices"
	"testing"

	"pgregory.net/rapid"

	"github.com/openshell/openshell/policy"
	sandboxv1 "github.com/openshell/openshell/proto/openshell/sandbox/v1"
)

// The properties run on a fixed seed, unless -rapid.seed gives another.
func TestMain(m *testing.M) {
	if err := flag.Set("rapid.seed", "1"); err != nil {
		panic(err)
	}
	os.Exit(m.Run())
}

func TestAnUpdateChangesOnlyThePairsThatItNames(t *testing.T) {
	endpoints, programs := []string{"a.test:1", "a.test:2", "b.test:1"}, []string{"/a", "/b", "/c"}
	allowed := func(t *rapid.T, p *sandboxv1.SandboxPolicy, endpoint, program string) bool {
		host, port, _ := policy.SplitHostPort(endpoint)
		engine, err := policy.NewEngine(p, policy.Network{})
		if err != nil {
			t.Fatal(err)
		}
		decision, _ := engine.Decide(t.Context(), policy.Connection{Host: host, Port: port, Program: program})
		return decision.Allows()
	}
	rapid.Check(t, func(t *rapid.T) {
		base, _, err := policy.Parse("p.yaml", []byte("network_policies: {one: {endpoints: [{host: a.test, ports: [1, 2]}], binaries: [{path: /a}]}}"), policy.Network{})
		for range 4 {
			r := Request{
				AddEndpoints:    rapid.SliceOfN(rapid.SampledFrom(endpoints), 1, 2).Draw(t, "add"),
				Binaries:        rapid.SliceOfN(rapid.SampledFrom(programs), 1, 2).Draw(t, "programs"),
				RemoveEndpoints: rapid.SliceOfN(rapid.SampledFrom(endpoints), 0, 1).Draw(t, "remove"),
				RuleName:        rapid.SampledFrom([]string{"", "one", "two"}).Draw(t, "name"),
			}
			amendment, parseErr := r.Parse(policy.Network{})
			if err != nil || parseErr != nil {
				t.Fatal(err, parseErr)
			}
			next, _, refusal := amendment.Apply(base)
			if refusal != nil && r.RuleName == "" && len(r.RemoveEndpoints) == 0 {
				t.Fatal(refusal)
			} else if refusal != nil {
				continue
			}
			for _, endpoint := range endpoints {
				for _, program := range programs {
					kept := allowed(t, base, endpoint, program) && !slices.Contains(r.RemoveEndpoints, endpoint)
					if want := kept || slices.Contains(r.AddEndpoints, endpoint) && slices.Contains(r.Binaries, program); allowed(t, next, endpoint, program) != want {
						t.Fatalf("%s for %s: want %t in %s", endpoint, program, want, policy.EncodeJSON(next))
					}
				}
			}
			base = next
		}
	})
}

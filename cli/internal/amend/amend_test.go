package amend

import (
	"flag"
	"os"
	"slices"
	"strings"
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

func TestAnUpdateEnforcesItsLimits(t *testing.T) {
	add := func(spec string) Request {
		return Request{AddEndpoints: []string{"a.test:443" + spec}, Binaries: []string{"/a"}}
	}
	for name, c := range map[string]struct {
		updates []Request
		deletes bool
		warning string
	}{
		"access alone":        {updates: []Request{add(":read-only")}},
		"no enforcement":      {updates: []Request{add(":read-only:rest")}},
		"no protocol":         {updates: []Request{add(":read-only::enforce")}},
		"on a plain endpoint": {updates: []Request{add(""), add(":read-only")}},
		"one more request":    {updates: []Request{add(":read-only"), {AddAllows: []string{"a.test:443:POST:/a"}}}},
		"a deny rule":         {updates: []Request{add(":full"), {AddDenies: []string{"a.test:443:DELETE:/**"}}}},
		"audit comes later":   {[]Request{add(":read-only"), add(":::audit")}, false, "keeps its enforcement, enforce"},
		"audit came before":   {[]Request{add("::rest:audit"), add(":read-only")}, true, "keeps its enforcement, audit"},
		"audit":               {updates: []Request{add(":read-only::audit")}, deletes: true},
		"full":                {updates: []Request{add(":full")}, deletes: true},
	} {
		t.Run(name, func(t *testing.T) {
			p := &sandboxv1.SandboxPolicy{}
			var warnings []string
			for _, update := range c.updates {
				amendment, err := update.Parse(policy.Network{})
				if err != nil {
					t.Fatal(err)
				}
				if p, warnings, err = amendment.Apply(p); err != nil {
					t.Fatal(err)
				}
			}
			if said := strings.Join(warnings, "\n"); !strings.Contains(said, c.warning) || (c.warning == "") != (said == "") {
				t.Errorf("the warnings are %q", said)
			}
			engine, err := policy.NewEngine(p, policy.Network{})
			if err != nil {
				t.Fatal(err)
			}
			for method, want := range map[string]bool{"GET": true, "DELETE": c.deletes} {
				request := &policy.Request{Method: method, Path: "/a"}
				d, err := engine.Decide(t.Context(), policy.Connection{Host: "a.test", Port: 443, Program: "/a", Request: request})
				if err != nil || d.Allows() != want {
					t.Errorf("%s is %s (%v) under %s", method, d.Reason, err, policy.EncodeJSON(p))
				}
			}
		})
	}
}

package cli

import (
	"flag"
	"fmt"
	"net/netip"
	"os"
	"strings"
	"testing"

	"pgregory.net/rapid"

	"github.com/openshell/openshell/policy"
	controlv1 "github.com/openshell/openshell/proto/openshell/control/v1"
	openshellv1 "github.com/openshell/openshell/proto/openshell/v1"
)

// The properties run on a fixed seed, unless -rapid.seed gives another.
func TestMain(m *testing.M) {
	if err := flag.Set("rapid.seed", "1"); err != nil {
		panic(err)
	}
	os.Exit(m.Run())
}

// Whatever the base, the approvals and the proposals, a sandbox and one that is made from its export agree.
func TestAnExportGivesTheSameVerdicts(t *testing.T) {
	p, sandboxes := newGateway(t), 0
	hosts, programs := []string{"a-b.test", "a.b.test", "x.a.b.test", "localhost", "10.0.0.7"}, []string{curlPath, "/opt/a: b #c", "/opt/é/null"}
	rapid.Check(t, func(t *rapid.T) {
		sandboxes++
		name, copied := fmt.Sprint("from", sandboxes), fmt.Sprint("to", sandboxes)
		p.open(name, "/"+name)
		p.open(copied, "/"+copied)
		base := allowing(rapid.SampledFrom([]string{"a.b.test", "'*.b.test'", "'**.b.test', allowed_ips: [10.0.0.0/24]"}).Draw(t, "base"), "/opt/**")
		base = strings.Replace(base, "web", rapid.SampledFrom([]string{"web", "allow_a_b_test_443"}).Draw(t, "key"), 1)
		p.run("policy set "+name+" --policy", p.file("base.yaml", base)).exits(0)
		for range rapid.IntRange(0, 8).Draw(t, "chunks") {
			proposal := proposal(rapid.SampledFrom(hosts).Draw(t, "host"), rapid.SampledFrom(programs).Draw(t, "program"))
			proposal.RuleName = strings.ReplaceAll(proposal.RuleName, "-", "_")
			if strings.HasSuffix(proposal.Host, "test") {
				proposal.ProposedRule.Endpoints[0].AllowedIps = rapid.SliceOfN(rapid.SampledFrom([]string{"10.0.0.7", "10.9.0.1"}), 0, 1).Draw(t, "addresses")
			}
			submitted, err := p.rpc.SubmitPolicyAnalysis(t.Context(), &openshellv1.SubmitPolicyAnalysisRequest{Name: name, ProposedChunks: []*openshellv1.PolicyChunk{proposal}})
			p.ok(err)
			if verdict := controlv1.Verdict(rapid.Int32Range(0, 2).Draw(t, "verdict")); verdict != 0 && len(submitted.GetAcceptedChunkIds()) > 0 {
				_, err = p.rpc.DecideChunks(t.Context(), &controlv1.DecideChunksRequest{Name: name, Verdict: verdict, Chunks: listOf(submitted.GetAcceptedChunkIds(), byID)})
				p.ok(err)
			}
		}
		withPending := rapid.Bool().Draw(t, "with pending")
		exported := p.run(fmt.Sprintf("policy export %s --include-pending=%t -o %s", name, withPending, rapid.SampledFrom([]string{"table", "json"}).Draw(t, "format")))
		if withPending {
			p.run("rule approve-all " + name).exits(0)
		}
		p.run("policy set "+copied+" --policy", p.file("export", exported.stdout)).exits(0)
		original, loaded := p.engine(name), p.engine(copied)
		for _, host := range hosts {
			for _, program := range programs {
				for _, c := range connections(host, program) {
					want, _ := original.Decide(t.Context(), c)
					if got, err := loaded.Decide(t.Context(), c); err != nil || got.Allows() != want.Allows() {
						t.Fatalf("%+v: %s, and from the export %s (%v)\n%s", c, want.Reason, got.Reason, err, exported.stdout)
					}
				}
			}
		}
	})
}

func (p *gatewayShell) engine(name string) *policy.Engine {
	p.Helper()
	latest, err := target{p.rpc, name}.revision(p.Context(), 0)
	p.ok(err)
	engine, err := policy.NewEngine(latest.GetRevision().GetPolicy(), policy.Network{})
	p.ok(err)
	return engine
}

func connections(host, program string) (all []policy.Connection) {
	for ip, class := range map[string]policy.Class{"203.0.113.1": policy.Public, "10.0.0.7": policy.Private, "10.9.0.1": policy.Private} {
		all = append(all, policy.Connection{Host: host, Port: 443, Program: program, Addresses: []policy.Address{{IP: netip.MustParseAddr(ip), Class: class}}})
	}
	return all
}

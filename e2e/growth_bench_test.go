package e2e

import (
	"fmt"
	"testing"
	"time"

	"github.com/openshell/openshell/internal/client"
	"github.com/openshell/openshell/policy"
	openshellv1 "github.com/openshell/openshell/proto/openshell/v1"
)

func seconds(work func()) float64 {
	start := time.Now()
	work()
	return time.Since(start).Seconds()
}

func manyRules(prefix string, count int) string {
	rules := make([]string, count)
	for i := range rules {
		rules[i] = allow(fmt.Sprintf("host: %s%d.example.com, port: 443", prefix, i), curl)
	}
	return policyText(rules...)
}

// BenchmarkGrowth reports how many times longer a command takes with 10,000 rules or proposals than with 1,000, while a command runs.
func BenchmarkGrowth(b *testing.B) {
	l := newBareLab(b).up()
	outside.answerFor(300)
	gateway := must(client.NewGateway(l.home + "/run/gateway.sock"))
	defer gateway.Close()
	times := map[string]map[int][]float64{"load": {}, "list": {}, "approve-all": {}}
	for range 9 {
		for _, count := range []int{1000, 10_000} {
			p, file := l.probe(), l.file("many.yaml", manyRules("h", count))
			measure := func(what string, args ...string) {
				times[what][count] = append(times[what][count], seconds(func() { l.call(append(args, l.name)...).succeeds() }))
			}
			measure("load", "policy", "set", "--policy", file)
			l.setRules()
			proposed, _, err := policy.Parse("p.yaml", []byte(manyRules("h", count)), policy.Network{})
			check(err)
			batch := &openshellv1.SubmitPolicyAnalysisRequest{Name: l.name}
			for name, rule := range proposed.GetNetworkPolicies() {
				batch.ProposedChunks = append(batch.ProposedChunks, &openshellv1.PolicyChunk{RuleName: name, ProposedRule: rule})
			}
			must(gateway.SubmitPolicyAnalysis(b.Context(), batch))
			measure("list", "rule", "get")
			measure("approve-all", "rule", "approve-all")
			p.end()
			l.call("sandbox", "delete", l.name).succeeds()
		}
	}
	for what, by := range times {
		b.Logf("%s: %.2f s and %.2f s", what, median(by[1000]), median(by[10_000]))
		b.ReportMetric(median(by[10_000])/median(by[1000]), what+"-ratio")
	}
	b.ReportMetric(0, "ns/op")
}

func BenchmarkUncachedDecision(b *testing.B) {
	const batch = 2000
	times, engines := map[int][]float64{}, map[int]*policy.Engine{}
	for _, count := range []int{10, 10_000} {
		parsed, _, err := policy.Parse("p.yaml", []byte(manyRules("h", count)), policy.Network{})
		check(err)
		engines[count] = must(policy.NewEngine(parsed, policy.Network{}))
	}
	for range interleavedRounds {
		for count, engine := range engines {
			times[count] = append(times[count], seconds(func() {
				for i := range batch {
					must(engine.Decide(b.Context(), policy.Connection{Host: fmt.Sprintf("h%d.example.com", i*7%count), Port: 443, Program: curl}))
				}
			}))
		}
	}
	b.ReportMetric(median(times[10])/batch*1e6, "µs-at-10")
	b.ReportMetric(median(times[10_000])/median(times[10]), "10000/10")
	b.ReportMetric(0, "ns/op")
}

package e2e

import (
	"fmt"
	"regexp"
	"strconv"
	"testing"
	"time"

	openshellv1 "github.com/openshell/openshell/proto/openshell/v1"
)

const (
	fleetAgents, fleetSandboxes = 1000, 100
	loadRounds, loadSeconds     = 5, 5

	// The yardstick has a table of its own, with the same columns, indexes and rows.
	yardstickTable  = `CREATE TABLE yardstick (LIKE draft_policy_chunks INCLUDING ALL) WITH (fillfactor = 80)`
	yardstickUpsert = `\set box random(1, 100)
\set chunk random(1, 10)
INSERT INTO yardstick VALUES (gen_random_uuid(), 'box' || :box::int, 1, 'pending', 'denial', '', 'the rule', 'Let curl connect.', '', 0.65,
  'h' || :chunk::int || '.example.com', 443, '/usr/bin/curl', '', '', 'connect', 1, 1, 1, 1, 0, '', FALSE, 1, FALSE, 0, FALSE, TRUE, '', '', '', 0,
  '', FALSE, 'network', 'h' || :chunk::int || '.example.com 443 /usr/bin/curl')
  ON CONFLICT (sandbox_id, kind, access_key) WHERE origin = 'denial' AND supersedes_chunk_id = ''
  DO UPDATE SET hit_count = yardstick.hit_count + 1, last_seen_ms = GREATEST(yardstick.last_seen_ms, excluded.last_seen_ms);
`
)

// Half of each sandbox's agents are on each gateway.
func newLoadedSwarm(b *testing.B) *swarm {
	b.ReportMetric(0, "ns/op")
	return newFleet(b).newSwarm(fleetAgents, fleetSandboxes, func(drone int) string { return gatewayURL(drone / fleetSandboxes % 2) })
}

func BenchmarkFleetSubmissions(b *testing.B) {
	s := newLoadedSwarm(b)
	s.exec(s.postgres.Programs+"/psql", "-c", yardstickTable, s.postgres.URL).succeeds()
	var ours, theirs []float64
	for range loadRounds {
		report := s.exec(s.postgres.Programs+"/pgbench", "--no-vacuum", "--protocol=prepared", "--client=32", "--jobs=2", fmt.Sprint("--time=", loadSeconds),
			"--file", s.file("upsert.sql", yardstickUpsert), s.postgres.URL).succeeds().stdout
		theirs = append(theirs, must(strconv.ParseFloat(regexp.MustCompile(`tps = ([\d.]+)`).FindStringSubmatch(report)[1], 64)))
		before, start, stop := s.sent(), time.Now(), s.flood()
		time.Sleep(loadSeconds * time.Second)
		stop()
		ours = append(ours, float64(s.sent()-before)/time.Since(start).Seconds())
	}
	b.ReportMetric(median(ours), "submissions/s")
	b.ReportMetric(median(theirs), "pgbench/s")
	b.ReportMetric(median(ours)/median(theirs), "ours/pgbench")
}

// BenchmarkFleetApproval is from the call to one gateway until the last of the sandbox's agents on the other has compiled the policy.
func BenchmarkFleetApproval(b *testing.B) {
	s := newLoadedSwarm(b)
	stop, before, began := s.flood(), s.sent(), time.Now()
	var times []time.Duration
	for round := range timedRounds {
		sandbox := round % fleetSandboxes
		request := &openshellv1.ApproveDraftChunkRequest{Name: s.drones[sandbox].sandbox, ChunkId: s.proposalsOf(sandbox)[round/fleetSandboxes].GetId()}
		start := time.Now()
		version, slowest := must(s.admin.ApproveDraftChunk(b.Context(), request)).GetPolicyVersion(), time.Duration(0)
		for i := sandbox + fleetSandboxes; i < fleetAgents; i += 2 * fleetSandboxes {
			loaded := s.drones[i].loaded.Load()
			s.expect(loaded.version == version, "the approval returned before agent %d had it", i)
			slowest = max(slowest, loaded.at.Sub(start))
		}
		times = append(times, slowest)
	}
	stop()
	b.ReportMetric(float64(s.sent()-before)/time.Since(began).Seconds(), "submissions/s")
	reportSpread(b, times)
}

// BenchmarkFleetGrowth connects an agent for each sandbox, and submits, lists, approves and pushes its proposals.
func BenchmarkFleetGrowth(b *testing.B) {
	var seconds, kib [2]float64
	for i, sandboxes := range []int{100, 1000} {
		b.Run(fmt.Sprint(sandboxes), func(b *testing.B) {
			f := newFleet(b)
			start := time.Now()
			s := f.newSwarm(sandboxes, sandboxes, func(drone int) string { return gatewayURL(drone % 2) })
			atOnce(sandboxes, func(sandbox int) {
				s.proposalsOf(sandbox)
				must(s.admin.ApproveAllDraftChunks(b.Context(), &openshellv1.ApproveAllDraftChunksRequest{Name: s.drones[sandbox].sandbox}))
			})
			s.awaitAgreement()
			seconds[i], kib[i] = time.Since(start).Seconds(), 0
			for _, gateway := range f.gateways {
				kib[i] += kibOf(fmt.Sprintf("/proc/%d/status", gateway.Process.Pid), "VmHWM")
			}
			b.ReportMetric(0, "ns/op")
			b.ReportMetric(seconds[i], "s")
			b.ReportMetric(kib[i]/1024, "gateways-MiB")
			if i > 0 {
				b.ReportMetric(seconds[i]/seconds[0], "time/small")
				b.ReportMetric(kib[i]/kib[0], "memory/small")
			}
		})
	}
}

func BenchmarkFleetFaults(b *testing.B) {
	hits, approvals := surviveFaults(b, fleetAgents, fleetSandboxes)
	b.ReportMetric(0, "ns/op")
	b.ReportMetric(float64(hits), "hits-kept")
	b.ReportMetric(float64(approvals), "approvals-kept")
}

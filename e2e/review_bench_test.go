package e2e

import (
	"slices"
	"strconv"
	"testing"
	"time"

	"github.com/openshell/openshell/internal/client"
	openshellv1 "github.com/openshell/openshell/proto/openshell/v1"
)

const timedRounds = 200

func reportSpread(b *testing.B, times []time.Duration) {
	slices.Sort(times)
	for label, at := range map[string]int{"median-ms": len(times) / 2, "p95-ms": len(times) * 95 / 100, "max-ms": len(times) - 1} {
		b.ReportMetric(times[at].Seconds()*1000, label)
	}
	b.ReportMetric(0, "ns/op")
}

// BenchmarkRevokeToReset is from the call to the gateway until a blocked read in the sandbox fails.
func BenchmarkRevokeToReset(b *testing.B) {
	b.Run("relayed", func(b *testing.B) { revokeToReset(b, 0) })
	b.Run("direct", func(b *testing.B) { revokeToReset(b, 300) })
}

func revokeToReset(b *testing.B, ttl uint32) {
	l := newLab(b)
	outside.answerFor(ttl)
	p := l.probe()
	p.gets("tcp('a.example.com')", "EPERM")
	id := l.proposal().ID
	gateway := must(client.NewGateway(l.home + "/run/gateway.sock"))
	defer gateway.Close()
	var times []time.Duration
	for range timedRounds {
		must(gateway.ApproveDraftChunk(b.Context(), &openshellv1.ApproveDraftChunkRequest{Name: l.name, ChunkId: id}))
		if ttl > 0 {
			p.prime(echoOnce)
		}
		p.gets("ping(c := tcp('a.example.com'))", "x")
		p.start("outcome(c.recv, 1) in ('ECONNRESET', 'ECONNABORTED') and time.time_ns()")
		start := time.Now()
		must(gateway.RejectDraftChunk(b.Context(), &openshellv1.RejectDraftChunkRequest{Name: l.name, ChunkId: id}))
		times = append(times, time.Unix(0, must(strconv.ParseInt(p.answer(), 10, 64))).Sub(start))
	}
	reportSpread(b, times)
}

// BenchmarkDenialToProposal is from a refused connect until the gateway lists its proposal.
func BenchmarkDenialToProposal(b *testing.B) {
	l := newLab(b)
	p := l.probe()
	gateway := must(client.NewGateway(l.home + "/run/gateway.sock"))
	defer gateway.Close()
	var times []time.Duration
	for range timedRounds {
		start := time.Now()
		p.gets("tcp('h"+strconv.Itoa(len(times))+".com')", "EPERM")
		l.eventually("the chunk", func() bool {
			return len(must(gateway.GetDraftPolicy(b.Context(), &openshellv1.GetDraftPolicyRequest{Name: l.name})).GetChunks()) > len(times)
		})
		times = append(times, time.Since(start))
	}
	reportSpread(b, times)
}

func BenchmarkRunTrue(b *testing.B) {
	l := newLab(b)
	var times []time.Duration
	for range timedRounds {
		start := time.Now()
		l.run("true").succeeds()
		times = append(times, time.Since(start))
	}
	reportSpread(b, times)
}

// BenchmarkApproveToEffect is from the call to the gateway until a connection from the sandbox has its echo.
func BenchmarkApproveToEffect(b *testing.B) {
	l := newLab(b)
	p := l.probe()
	p.gets("tcp('a.example.com')", "EPERM")
	id := l.proposal().ID
	gateway := must(client.NewGateway(l.home + "/run/gateway.sock"))
	defer gateway.Close()
	var times []time.Duration
	for range timedRounds {
		start := time.Now()
		must(gateway.ApproveDraftChunk(b.Context(), &openshellv1.ApproveDraftChunkRequest{Name: l.name, ChunkId: id}))
		p.gets("ping(tcp('a.example.com'))", "x")
		times = append(times, time.Since(start))
		must(gateway.RejectDraftChunk(b.Context(), &openshellv1.RejectDraftChunkRequest{Name: l.name, ChunkId: id}))
	}
	reportSpread(b, times)
}

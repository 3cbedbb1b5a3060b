package gateway

import (
	"fmt"
	"strings"
	"testing"

	"google.golang.org/grpc/codes"

	"github.com/openshell/openshell/internal/pgtest"
	"github.com/openshell/openshell/policy"
	controlv1 "github.com/openshell/openshell/proto/openshell/control/v1"
	openshellv1 "github.com/openshell/openshell/proto/openshell/v1"
)

const pendingLimit = 10_000

func manyDenials(prefix string, count int) []*chunk {
	proposals := make([]*chunk, count)
	for i := range proposals {
		proposals[i] = denial(fmt.Sprint(prefix, i, ".example"), curl, under(bash))
	}
	return proposals
}

func pendingChunksAreLimited(t *testing.T, b *bench) {
	id := b.propose(denial("first.example", curl))
	// Copies made in SQL, because so many submissions are slow under the race detector.
	execute(t, b.server.config.Database, fmt.Sprintf(`
		WITH RECURSIVE copies (n) AS (SELECT 1 UNION ALL SELECT n + 1 FROM copies WHERE n < %d)
		INSERT INTO draft_policy_chunks SELECT 'copy' || n, sandbox_id, 0, status, origin, '', proposed_rule, '', '', 0,
			'copy', n, "binary", ancestors, ancestors, '', 1, 0, 0, 0, 0, '', FALSE, 0, FALSE, 0, FALSE, TRUE, '', '', '', 0, '', FALSE,
			kind, 'copy' || n, '', '', '', FALSE, ''
		FROM draft_policy_chunks, copies`, pendingLimit-2))

	outcomes := b.submit(denial("last.example", curl), denial("over.example", curl), denial("first.example", curl)).GetOutcomes()
	equal(t, "the last that fits", outcomes[0].GetStatus(), "pending")
	contains(t, "refusal", outcomes[1].GetRefusal(), "limit of 10,000 pending proposals")
	equal(t, "hits on a chunk that exists", b.chunk(id).GetTotalHits(), 2)
	b.reject(id)
	equal(t, "once there is room", b.chunk(b.propose(denial("over.example", curl))).GetStatus(), "pending")
}

func TestPolicyLimits(t *testing.T) {
	t.Parallel()
	b := start(t, Config{Database: sqliteFile(t)})
	rules := map[string]*rule{}
	for i := range policy.MaxRules {
		rules[fmt.Sprint(i)] = &rule{}
	}
	id := b.propose(denial("example.com", curl))
	b.setBase(rules)
	before := b.state()
	fails(t, errorOf(b.decide(controlv1.Verdict_VERDICT_APPROVE, id)), codes.FailedPrecondition, "limit of 10,000")
	set := func(rules map[string]*rule) error {
		return errorOf(b.UpdateConfig(b.ctx, &openshellv1.UpdateConfigRequest{Name: b.name, Policy: policyOf(rules)}))
	}
	fails(t, set(map[string]*rule{"r": {Name: strings.Repeat("a", policy.MaxBytes)}}), codes.InvalidArgument, "limit of 4 MiB")
	rules["over"] = &rule{}
	fails(t, set(rules), codes.InvalidArgument, "limit of 10,000")
	if b.state() != before {
		t.Error("a refusal changed the sandbox")
	}

	b = b.in("approved")
	b.grant(denial("example.com", curl))
	delete(rules, "over")
	fails(t, set(rules), codes.FailedPrecondition, "with its approvals")
}

// BenchmarkFullSandbox times the calls on a sandbox that is at its limits.
func BenchmarkFullSandbox(b *testing.B) {
	b.Run("SQLite", func(b *testing.B) { benchmarkFullSandbox(b, sqliteFile(b)) })
	b.Run("Postgres", func(b *testing.B) { benchmarkFullSandbox(b, pgtest.Start(b)) })
}

func benchmarkFullSandbox(b *testing.B, database string) {
	first, second := manyDenials("a", pendingLimit), manyDenials("b", pendingLimit)
	gateway := start(b, Config{Database: database})
	timed := func(unit string, call func()) {
		before := b.Elapsed()
		call()
		b.ReportMetric(float64((b.Elapsed() - before).Milliseconds()), unit+"-ms")
	}
	for b.Loop() {
		box := gateway.in(fmt.Sprint("full", databases.Add(1)))
		var ids []string
		timed("submit", func() { ids = box.submit(first...).GetAcceptedChunkIds() })
		timed("list", func() { box.chunks("") })
		named := each(ids, func(id string) *approval { return &approval{ChunkId: id} })
		timed("approve-all", func() { must(box.approveAll(true, named...))(b) })
		timed("check", func() {
			box.reportChecked(ids...)
		})
		timed("submit-beside-rules", func() { box.submit(second...) })
		timed("revoke-one", func() { box.reject(ids[0]) })
		timed("approve-one", func() { box.approve(ids[0]) })
		timed("submit-one", func() { box.propose(second[0]) })
		timed("old-revision", func() { box.revision(2) })
	}
}

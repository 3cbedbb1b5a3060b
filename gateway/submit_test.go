package gateway

import (
	"fmt"
	"math"
	"slices"
	"strings"
	"testing"

	"google.golang.org/grpc/codes"

	controlv1 "github.com/openshell/openshell/proto/openshell/control/v1"
	sandboxv1 "github.com/openshell/openshell/proto/openshell/sandbox/v1"
	openshellv1 "github.com/openshell/openshell/proto/openshell/v1"
)

func seen(first, last int64) func(*chunk) {
	return func(c *chunk) { c.FirstSeenMs, c.LastSeenMs = first, last }
}

func repeatsAddUp(t *testing.T, b *bench) {
	id := b.propose(denial("example.com", curl, seen(2000, 3000), under(bash, "/usr/bin/make")))
	equal(t, "confidence at 1 hit", b.chunk(id).GetConfidence(), 0.65)
	again := denial("Example.COM.", "/usr//bin/curl", hits(9), seen(1000, 1<<40), under("/usr/bin/env", bash))
	equal(t, "chunk for another spelling", b.propose(again), id)
	b.propose(denial("example.com", curl, hits(0), seen(1, 1<<41), under(bash)))

	got := b.chunk(id)
	equal(t, "hits", got.GetTotalHits(), 10)
	equal(t, "confidence at 10 hits", got.GetConfidence(), 0.85)
	equal(t, "times", []int64{got.GetFirstSeenMs(), got.GetLastSeenMs()}, []int64{1000, 1 << 40})
	equal(t, "ancestors", got.GetAncestors(), []string{bash, "/usr/bin/make"})
	equal(t, "common ancestors", got.GetCommonAncestors(), []string{bash})
	equal(t, "history", b.events(), "proposed")

	other := b.propose(denial("example.com", python))
	equal(t, "chunks, newest first", b.ids(""), []string{other, id})
}

func countsAreExactAndNeverWrap(t *testing.T, b *bench) {
	id := b.propose(denial("example.com", curl, hits(1<<53)))
	b.propose(denial("example.com", curl))
	equal(t, "total", b.chunk(id).GetTotalHits(), 1<<53+1)
	equal(t, "32-bit count", b.chunk(id).GetHitCount(), math.MaxInt32)
	b.propose(denial("example.com", curl, hits(math.MaxInt64)))
	equal(t, "total at the top", b.chunk(id).GetTotalHits(), math.MaxInt64)
}

func upstreamProposalsTakeTheirKeyFromTheRule(t *testing.T, b *bench) {
	sent := &chunk{RuleName: "db", ProposedRule: allow("DB.example", 5432, curl), HitCount: 500, Confidence: 1, Status: "approved", SupersedesChunkId: "x"}
	got := b.chunk(b.propose(sent))
	equal(t, "key", fmt.Sprint(got.GetHost(), ":", got.GetPort(), got.GetBinary()), "db.example:5432"+curl)
	equal(t, "hits", got.GetHitCount(), 500)
	equal(t, "what a sender cannot choose", fmt.Sprint(got.GetStatus(), got.GetConfidence(), got.GetSupersedesChunkId()), "pending0.85")
	contains(t, "notes", got.GetSecurityNotes(), "database")
	sent.HitCount = 0
	equal(t, "hits after a proposal without a count", b.chunk(b.propose(sent)).GetHitCount(), 501)
}

func loopbackSpellingsAreOneChunk(t *testing.T, b *bench) {
	id := b.propose(denial("127.0.0.1", curl, at("127.0.0.1")))
	for _, host := range []string{"localhost", "::1", "host.openshell.internal"} {
		equal(t, host, b.propose(denial(host, curl)), id)
	}
	equal(t, "endpoint", endpointOf(b.chunk(id)), &sandboxv1.NetworkEndpoint{Host: "localhost", Port: 443, Ports: []uint32{443}})
}

func notesFollowParsedAddresses(t *testing.T, b *bench) {
	for host, private := range map[string]bool{"172.32.0.1": false, "10.example.com": false, "100.64.0.1": true, "fd00::1": true} {
		equal(t, host+" has a note", b.chunk(b.propose(denial(host, curl))).GetSecurityNotes() != "", private)
	}
}

func pendingChunksGatherReasons(t *testing.T, b *bench) {
	noted := func(rationale, notes string) func(*chunk) {
		return func(c *chunk) { c.Rationale, c.SecurityNotes = rationale, notes }
	}
	id := b.propose(denial("db.lan", curl, noted("First.", "One thing.")))
	before := b.chunk(id).GetReviewToken()
	b.propose(denial("db.lan", curl, at("10.0.0.2"), noted("Second.", "Another. One thing. allowed_ips opens a private, internal address.")))
	b.propose(denial("db.lan", curl, at("10.0.0.1"), getting("/b"), noted("Third.", "")))
	b.propose(denial("db.lan", curl, getting("/b", "/a"), noted("Fourth.", "")))
	b.propose(denial("db.lan", curl, noted("Nothing new.", "")))

	got := b.chunk(id)
	equal(t, "addresses", endpointOf(got).GetAllowedIps(), []string{"10.0.0.1", "10.0.0.2"})
	equal(t, "requests", pathsOf(got), []string{"/a", "/b"})
	equal(t, "rationale", got.GetRationale(), "Fourth.")
	equal(t, "notes", got.GetSecurityNotes(), "allowed_ips opens a private, internal address. One thing. Another.")
	equal(t, "stage", got.GetDenialStage(), "ssrf")
	equal(t, "confidence", got.GetConfidence(), 0.55)
	_, err := b.ApproveDraftChunk(b.ctx, &openshellv1.ApproveDraftChunkRequest{Name: b.name, ChunkId: id, ReviewToken: before})
	fails(t, err, codes.FailedPrecondition, "not the one that was reviewed")
}

func pathsOf(c *chunk) []string {
	return each(endpointOf(c).GetRules(), func(r *sandboxv1.L7Rule) string { return r.GetAllow().GetPath() })
}

func lateFlushesChangeOnlyCounters(t *testing.T, b *bench) {
	approved, rejected := b.grant(denial("a.example", curl, seen(1, 1))), b.propose(denial("b.example", curl, seen(1, 1)))
	b.reject(rejected)
	for id, host := range map[string]string{approved: "a.example", rejected: "b.example"} {
		want := b.chunk(id)
		late := denial(host, curl, hits(2), seen(5, 6), func(c *chunk) { c.Rationale, c.SecurityNotes, c.DenialStage = "New.", "New.", "l7" })
		equal(t, "outcome", b.submit(late).GetOutcomes()[0], &openshellv1.ChunkOutcome{ChunkId: id, Status: want.GetStatus()})
		want.HitCount, want.TotalHits, want.LastSeenMs, want.Confidence = 3, new(int64(3)), 6, 0.75
		equal(t, "chunk", b.chunk(id), want)
	}
	equal(t, "history", b.events(), "proposed approved proposed rejected")
}

func batchesCountOnce(t *testing.T, b *bench) {
	send := func(sender string, number uint64) (*openshellv1.SubmitPolicyAnalysisResponse, error) {
		return b.SubmitPolicyAnalysis(b.ctx, &submitted{
			Name: b.name, SenderId: sender, BatchNumber: number, ProposedChunks: []*chunk{denial("example.com", curl), {}},
		})
	}
	first := must(send("one", 1))(t)
	equal(t, "repeat", must(send("one", 1))(t), first)
	must(send("one", 2))(t)
	must(send("two", 1))(t)
	fails(t, errorOf(send("one", 1)), codes.FailedPrecondition, "batch 1 comes after batch 2")
	equal(t, "hits", b.chunks("")[0].GetTotalHits(), 3)
}

func batchesDoNotReachANamesake(t *testing.T, b *bench) {
	must(b.DeleteSandbox(b.ctx, &controlv1.DeleteSandboxRequest{Name: b.name}))(t)
	namesake := b.in(b.name)
	_, err := b.SubmitPolicyAnalysis(b.ctx, &submitted{Name: b.name, SandboxId: b.id, ProposedChunks: []*chunk{denial("example.com", curl)}})
	fails(t, err, codes.NotFound, "is gone")
	equal(t, "chunks", len(namesake.chunks("")), 0)
}

func badProposalsAreRefusedOneByOne(t *testing.T, b *bench) {
	changed := func(change func(*chunk)) *chunk { return denial("example.com", curl, change) }
	cases := []struct {
		proposal *chunk
		refusal  string
	}{
		{&chunk{}, "no rule name"},
		{&chunk{RuleName: "r"}, "no rule"},
		{changed(func(c *chunk) { c.RuleName = "_provider_x" }), "reserved"},
		{changed(func(c *chunk) { c.RuleName = "a\x1b[2J" }), "printable"},
		{changed(func(c *chunk) { c.RuleName = strings.Repeat("r", 401) }), "400 bytes"},
		{changed(func(c *chunk) { c.ProposedRule = allow("example.com", 443) }), "one program"},
		{changed(func(c *chunk) { c.ProposedRule = allow("example.com", 443, curl, python) }), "one program"},
		{changed(func(c *chunk) { c.ProposedRule.Endpoints = append(c.ProposedRule.Endpoints, endpointOf(c)) }), "one endpoint"},
		{changed(func(c *chunk) { endpointOf(c).Ports = []uint32{443, 22} }), "one port"},
		{changed(func(c *chunk) { endpointOf(c).Ports = []uint32{22} }), "one port"},
		{changed(func(c *chunk) { endpointOf(c).Port = 65536 + 443 }), "65535"},
		{changed(func(c *chunk) { endpointOf(c).Host = "other.example" }), "another host"},
		{changed(func(c *chunk) { c.Port = 80 }), "another host, port"},
		{changed(func(c *chunk) { c.Binary = python }), "port or program"},
		{changed(func(c *chunk) { c.Origin = "trusted" }), "unknown origin"},
		{changed(func(c *chunk) { c.Rationale = "a\x00" }), "NUL"},
		{changed(func(c *chunk) { c.SecurityNotes = "a\x00" }), "NUL"},
		{changed(func(c *chunk) { c.DenialStage = "a\x00" }), "NUL"},
		{changed(func(c *chunk) { endpointOf(c).ProtoReflect().SetUnknown([]byte{0xf8, 0x07, 1}) }), "does not know"},
		{changed(under("/a\x00/b")), "NUL"},
		{changed(hits(-1)), "negative"},
		{changed(seen(-1, 1)), "negative"},
		{changed(at("10.0.0.0/8")), "not a pattern or a range"},
		{changed(at("224.0.0.1")), "never be allowed"},
		{changed(getting(slices.Repeat([]string{strings.Repeat("/a", 500)}, 20)...)), "16 KiB"},
		{denial("224.0.0.1", curl), "never be allowed"},
		{denial("*.example.com", curl), "not a pattern"},
		{denial("*.example.com", curl, origin("suggested")), "not a pattern"},
		{denial("", curl, at("10.0.0.1")), "exact host"},
		{denial("example.com", "/usr/bin/*"), "not a pattern"},
		{denial("example.com", "curl"), "not an absolute path"},
		{denial("example.com", "/a\x00"), "NUL"},
		{denial("example.com", "/"+strings.Repeat("a", 2048)), "2048 bytes"},
		{changed(func(c *chunk) { endpointOf(c).Host = "a\x00.example" }), "host"},
	}
	batch := []*chunk{denial("good.example", curl)}
	for _, c := range cases {
		batch = append(batch, c.proposal)
	}
	response := b.submit(batch...)
	for i, c := range cases {
		contains(t, fmt.Sprint("case ", i), response.GetOutcomes()[i+1].GetRefusal(), c.refusal)
	}
	equal(t, "counts", []int{int(response.GetAcceptedChunks()), int(response.GetRejectedChunks()), len(response.GetRejectionReasons())}, []int{1, len(cases), len(cases)})
	equal(t, "stored", b.ids(""), response.GetAcceptedChunkIds())
}

func hostileTextStaysText(t *testing.T, b *bench) {
	var noise strings.Builder // so that Postgres cannot compress the key to fit its index
	for i := 0; noise.Len() < 2048; i++ {
		fmt.Fprintf(&noise, "%x", uint64(i+1)*0x9e3779b97f4a7c15)
	}
	program := ("/tmp/'); DROP TABLE history; --\n\x1b[2J" + noise.String())[:2048]
	host := strings.Repeat(noise.String()[:61]+".", 4) + "test"
	deep := slices.Repeat([]string{"/" + strings.Repeat("d", 3999)}, 100)
	id := b.grant(denial(host, program, under(deep...), func(c *chunk) {
		c.Rationale, c.SecurityNotes = strings.Repeat("é", 9000), strings.Repeat("é", 9000)
	}))
	got := b.chunk(id)
	equal(t, "program", got.GetBinary(), program)
	equal(t, "ancestors that fit", got.GetAncestors(), deep[:2])
	equal(t, "prose is bounded", max(len(got.GetRationale()), len(got.GetSecurityNotes())) <= 4096, true)
	contains(t, "history", b.history()[1].GetDescription(), `DROP TABLE history; --\n\x1b[2J`)
}

func aFullRuleStopsGrowing(t *testing.T, b *bench) {
	var id string
	for i := range 6 {
		id = b.propose(denial("example.com", curl, getting(fmt.Sprint("/", i, strings.Repeat("a", 4000)))))
	}
	equal(t, "requests", len(pathsOf(b.chunk(id))), 4)
	equal(t, "hits", b.chunk(id).GetTotalHits(), 6)
	b.approve(id)
	rest := "/5" + strings.Repeat("a", 4000)
	equal(t, "follow-up", pathsOf(b.chunk(b.propose(denial("example.com", curl, getting(rest))))), []string{rest})
}

func otherOriginsStandAlone(t *testing.T, b *bench) {
	denied := b.propose(denial("example.com", curl))
	before := b.chunk(denied)
	authored := must(b.SubmitPolicyAnalysis(b.ctx, &submitted{
		Name: b.name, AnalysisMode: "agent_authored", ProposedChunks: []*chunk{denial("example.com", curl, at("10.0.0.1"), origin("denial"))},
	}))(t).GetAcceptedChunkIds()[0]
	equal(t, "origin", b.chunk(authored).GetOrigin(), "program")
	equal(t, "the denial's chunk", b.chunk(denied), before)
	offer := b.propose(denial("*.example.com", "/usr/bin/*", origin("offer")))
	equal(t, "a repeated offer", b.propose(denial("*.example.com", "/usr/bin/*", origin("offer"))), offer)

	all := must(b.approveAll(true))(t)
	equal(t, "approved by approve-all", all.GetApprovedChunkIds(), []string{denied})
	equal(t, "approved when named to approve-all", must(b.approveAll(true, &approval{ChunkId: offer}))(t).GetChunksApproved(), 0)
	b.approve(offer, authored)
	equal(t, "approved by id", len(b.ids("approved")), 3)
}

func proposalsAreKeyedByKind(t *testing.T, b *bench) {
	ofKind := func(kind string) *chunk { return denial("example.com", curl, func(c *chunk) { c.Kind = kind }) }
	outcomes := b.submit(ofKind(""), ofKind("device"), ofKind("network")).GetOutcomes()
	contains(t, "the refusal", outcomes[1].GetRefusal(), `unknown kind "device"`)
	equal(t, "kinds", each(b.chunks(""), (*chunk).GetKind), []string{"network"})
	equal(t, "hits", b.chunk(outcomes[0].GetChunkId()).GetTotalHits(), 2)

	execute(t, b.server.config.Database, `UPDATE draft_policy_chunks SET kind = 'other'`)
	equal(t, "an equal key of another kind is apart", b.submit(ofKind("")).GetOutcomes()[0].GetIsNew(), true)
}

package gateway

import (
	"testing"

	"google.golang.org/grpc/codes"

	controlv1 "github.com/openshell/openshell/proto/openshell/control/v1"
)

func (b *bench) addPreset(verdict controlv1.Verdict, everywhere bool) *controlv1.AddChunksResponse {
	b.t.Helper()
	host := func(name string) *chunk {
		return &chunk{RuleName: name, ProposedRule: allow(name, 443, "/opt/agent/*/agent", "~/.local/bin/agent")}
	}
	return must(b.AddChunks(b.ctx, &controlv1.AddChunksRequest{
		Name: b.name, Verdict: verdict, Everywhere: everywhere, Preset: &controlv1.Offer{Name: "agent", Digest: "1"},
		Chunks:         []*chunk{host("api.example"), {Kind: "file", Access: "write", Path: "/home/a/login"}, nestedDenial()},
		OptionalChunks: []*chunk{host("telemetry.example")},
	}))(b.t)
}

func (b *bench) offers() []*controlv1.Offer {
	b.t.Helper()
	_, response := b.opened(&opening{Name: b.name})
	return response.GetOffers()
}

func aPresetIsOneDecision(t *testing.T, b *bench) {
	added := b.addPreset(controlv1.Verdict_VERDICT_UNSPECIFIED, false).GetChunks()
	b.addPreset(controlv1.Verdict_VERDICT_UNSPECIFIED, false)
	equal(t, "pending and rejected", []int{len(b.ids("pending")), len(b.ids("rejected"))}, []int{3, 1})
	equal(t, "the offer is pending", b.offers()[0].GetPending(), true)
	equal(t, "approve-all", must(b.approveAll(true))(t).GetChunksApproved(), 0)
	equal(t, "the quiet rule", b.config().GetRefusals()[0].GetRule(), added[3].GetProposedRule())

	request := &controlv1.DecideChunksRequest{Name: b.name, Group: added[0].GetGroupId(), Verdict: controlv1.Verdict_VERDICT_REJECT}
	must(b.DecideChunks(b.ctx, request))(t)
	equal(t, "the offer is pending", b.offers()[0].GetPending(), false)
	request.Verdict, request.Everywhere = controlv1.Verdict_VERDICT_APPROVE, true
	must(b.DecideChunks(b.ctx, request))(t)
	next := b.in("next")
	equal(t, "hosts", next.hosts(), []string{"api.example"})
	equal(t, "the rest", []any{next.config().GetPolicy().GetNested(), len(next.config().GetFileGrants())}, []any{true, 1})
	next.approve(added[3].GetId()[:8])
	equal(t, "an optional one", [][]string{next.hosts(), b.hosts()}, [][]string{{"api.example", "telemetry.example"}, {"api.example"}})
}

func aPresetEverywhereNeedsNoSecondDecision(t *testing.T, b *bench) {
	group := b.addPreset(controlv1.Verdict_VERDICT_APPROVE, true).GetChunks()[0].GetGroupId()
	next := b.in("next")
	equal(t, "the offer", next.offers()[0], &controlv1.Offer{Name: "agent", Digest: "1", Everywhere: true})
	equal(t, "approved and rejected", []int{len(next.ids("approved")), len(next.config().GetRefusals())}, []int{3, 1})
	must(b.DecideChunks(b.ctx, &controlv1.DecideChunksRequest{Name: next.name, Group: group, Verdict: controlv1.Verdict_VERDICT_REJECT}))(t)
	equal(t, "after a revoke", []int{len(b.ids("approved")), len(b.in("last").offers())}, []int{0, 0})

	b.addPreset(controlv1.Verdict_VERDICT_REJECT, true)
	refused := b.in("refused")
	equal(t, "rejected everywhere", []int{len(refused.ids("rejected")), len(refused.offers())}, []int{4, 1})
}

func aTypedHostGetsAFollowUp(t *testing.T, b *bench) {
	request := &controlv1.AddChunksRequest{
		Name: b.name, Verdict: controlv1.Verdict_VERDICT_APPROVE, Chunks: []*chunk{{RuleName: "db", ProposedRule: allow("db.example", 443, "/**")}},
	}
	id := must(b.AddChunks(b.ctx, request))(t).GetChunks()[0].GetId()
	equal(t, "a repeat changes nothing", must(b.AddChunks(b.ctx, request))(t).GetRollout().GetChanged(), false)
	equal(t, "it is to be looked up", b.config().GetUncheckedGrants()[0].GetChunkId(), id)
	followUp := b.propose(denial("db.example", "/**", origin("offer"), at("10.0.0.1")))
	equal(t, "its parent", b.chunk(followUp).GetSupersedesChunkId(), id)

	request.Chunks[0].ProposedRule = allow("bad host", 443, curl)
	fails(t, errorOf(b.AddChunks(b.ctx, request)), codes.InvalidArgument, "proposal 1")
}

func answersAreRemembered(t *testing.T, b *bench) {
	digests := func(request *opening) []string {
		_, response := b.opened(request)
		return each(response.GetOffers(), (*controlv1.Offer).GetDigest)
	}
	answer := func(digest string) *controlv1.Offer { return &controlv1.Offer{Name: "file", Digest: digest} }
	digests(&opening{Name: b.name, Answered: answer("1"), Policy: policyOf(nil)})
	equal(t, "a no", digests(&opening{Name: b.name, Answered: answer("2")}), []string{"1", "2"})
	equal(t, "a yes", digests(&opening{Name: b.name, Answered: answer("3"), Policy: policyOf(nil)}), []string{"3"})
	equal(t, "in another sandbox", digests(&opening{Name: "other"}), []string{})
}

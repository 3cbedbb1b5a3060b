package gateway

import (
	"fmt"
	"maps"
	"os"
	"slices"
	"strings"
	"testing"

	"google.golang.org/grpc/codes"

	"github.com/openshell/openshell/internal/peer"
	"github.com/openshell/openshell/policy"
	controlv1 "github.com/openshell/openshell/proto/openshell/control/v1"
	openshellv1 "github.com/openshell/openshell/proto/openshell/v1"
)

// allows asks the policy that an agent would be sent.
func (b *bench) allows(host, program string) bool {
	b.t.Helper()
	engine := must(policy.NewEngine(b.config().GetPolicy(), policy.Network{}))(b.t)
	return must(engine.Decide(b.ctx, policy.Connection{Host: host, Port: 443, Program: program}))(b.t).Allows()
}

func statusesToggle(t *testing.T, b *bench) {
	empty := b.config()
	id := b.propose(denial("example.com", curl))
	equal(t, "allowed while pending", b.allows("example.com", curl), false)

	request := &openshellv1.ApproveDraftChunkRequest{Name: b.name, ChunkId: id, ReviewToken: b.chunk(id).GetReviewToken()}
	approved := must(b.ApproveDraftChunk(b.ctx, request))(t)
	equal(t, "version", approved.GetPolicyVersion(), 2)
	equal(t, "hash", approved.GetPolicyHash(), policy.Hash(b.config().GetPolicy()))
	equal(t, "allowed once approved", b.allows("example.com", curl), true)
	before := b.state()
	equal(t, "approving twice revises", must(b.ApproveDraftChunk(b.ctx, request))(t).GetRollout().GetChanged(), false)
	equal(t, "state after approving twice", b.state(), before)

	revoked := must(b.RejectDraftChunk(b.ctx, &openshellv1.RejectDraftChunkRequest{Name: b.name, ChunkId: id, Reason: "too\nwide"}))(t)
	equal(t, "rollout", revoked.GetRollout(), &openshellv1.Rollout{Version: 3, PolicyHash: empty.GetPolicyHash(), Changed: true})
	equal(t, "allowed once revoked", b.allows("example.com", curl), false)
	equal(t, "reason", b.chunk(id).GetRejectionReason(), "too\nwide")
	before = b.state()
	b.reject(id)
	equal(t, "state after rejecting twice", b.state(), before)

	equal(t, "hash after approving again", b.approve(id).GetRollout().GetPolicyHash(), approved.GetPolicyHash())
	equal(t, "reason after approving again", b.chunk(id).GetRejectionReason(), "")
	equal(t, "history", b.events(), "proposed approved revoked approved")
	entry := b.history()[2]
	equal(t, "entry", []string{entry.GetChunkId(), entry.GetActor(), entry.GetDescription()},
		[]string{id, peer.Peer{UID: uint32(os.Getuid())}.Name(), `example.com:443 for /usr/bin/curl: too\nwide`})
}

func approvalsGrantOnlyTheirOwnAccess(t *testing.T, b *bench) {
	both := allow("a.example", 443, curl)
	both.Endpoints = append(both.Endpoints, allow("b.example", 443).Endpoints...)
	b.setBase(map[string]*rule{"allow_a_example_443": both})
	id := b.grant(denial("a.example", python))
	equal(t, "python to A", b.allows("a.example", python), true)
	equal(t, "python to B", b.allows("b.example", python), false)
	b.reject(id)
	equal(t, "what a person wrote, after the revoke", b.allows("a.example", curl), true)
}

func programsShareARule(t *testing.T, b *bench) {
	const name = "allow_example_com_443"
	first, second := b.grant(denial("example.com", curl)), b.propose(denial("example.com", python))
	b.grant(denial("unrelated.example", curl))
	for range 2 { // pending, and then approved
		shown := must(b.GetChunk(b.ctx, &controlv1.GetChunkRequest{Name: b.name, ChunkId: second}))(t)
		equal(t, "rules shown", slices.Collect(maps.Keys(shown.GetRulesWith())), []string{name})
		equal(t, "programs", []int{len(shown.GetRulesWithout()[name].GetBinaries()), len(shown.GetRulesWith()[name].GetBinaries())}, []int{1, 2})
		b.approve(second)
	}
	b.reject(first)
	equal(t, "verdicts", []bool{b.allows("example.com", curl), b.allows("example.com", python)}, []bool{false, true})
	b.reject(second)
	equal(t, "rules left", len(b.config().GetPolicy().GetNetworkPolicies()), 1)
}

func chunksBelongToOneSandbox(t *testing.T, b *bench) {
	id, other := b.propose(denial("example.com", curl)), b.in("other")
	fails(t, errorOf(other.decide(controlv1.Verdict_VERDICT_APPROVE, id)), codes.NotFound, `"other" has no proposal`)
	fails(t, errorOf(other.decide(controlv1.Verdict_VERDICT_REJECT, id)), codes.NotFound, `"other" has no proposal`)
	must(b.ReportChecks(b.ctx, &controlv1.ReportChecksRequest{SandboxId: other.id, CoveredChunkIds: []string{id}}))(t)
	other.grant(denial("example.com", curl))
	equal(t, "still pending", b.ids("pending"), []string{id})
	equal(t, "hits", b.chunk(id).GetTotalHits(), 1)
}

func prefixesMustBeUnique(t *testing.T, b *bench) {
	byDigit := map[string][]string{}
	for i := range 17 { // one more than there are first digits
		id := b.propose(denial(fmt.Sprint("h", i, ".example"), curl))
		byDigit[id[:1]] = append(byDigit[id[:1]], id)
	}
	for digit, ids := range byDigit {
		if len(ids) > 1 {
			fails(t, errorOf(b.decide(controlv1.Verdict_VERDICT_APPROVE, digit)), codes.InvalidArgument, slices.Min(ids))
		}
		equal(t, "by prefix", b.chunk(strings.ToUpper(ids[0][:13])).GetId(), ids[0])
		for _, pattern := range []string{digit + "%", "_" + ids[0][1:], ids[0] + "0"} {
			fails(t, errorOf(b.decide(controlv1.Verdict_VERDICT_APPROVE, pattern)), codes.NotFound, "no proposal")
		}
	}
	equal(t, "approved", len(b.ids("approved")), 0)
}

func decisionsAreAllOrNothing(t *testing.T, b *bench) {
	first, second := b.propose(denial("a.example", curl)), b.propose(denial("b.example", curl))
	before := b.state()
	fails(t, errorOf(b.decide(controlv1.Verdict_VERDICT_APPROVE, first, "missing")), codes.NotFound, "missing")
	equal(t, "state", b.state(), before)
	decided := b.approve(first, second, first[:8])
	equal(t, "previous statuses", each(decided.GetDecided(), (*controlv1.Decided).GetPreviousStatus), []string{"pending", "pending"})
	equal(t, "one revision", decided.GetRollout().GetVersion(), 2)
}

func approveAllSkipsWhatItShould(t *testing.T, b *bench) {
	fails(t, errorOf(b.approveAll(true)), codes.FailedPrecondition, "no pending proposals")
	plain, flagged := b.propose(denial("a.example", curl)), b.propose(denial("db.lan", curl, at("10.0.0.1")))
	stale, rejected := b.propose(denial("b.example", curl)), b.propose(denial("c.example", curl))
	b.reject(rejected)
	fails(t, errorOf(b.approveAll(true, &approval{ChunkId: plain}, &approval{ChunkId: rejected})), codes.FailedPrecondition, "is rejected")

	named := must(b.approveAll(false, &approval{ChunkId: plain}, &approval{ChunkId: flagged}, &approval{ChunkId: stale, ReviewToken: "old"}))(t)
	equal(t, "approved", named.GetApprovedChunkIds(), []string{plain})
	equal(t, "skipped", named.GetChunksSkipped(), 2)
	equal(t, "approved without the flag", must(b.approveAll(false))(t).GetApprovedChunkIds(), []string{stale})
	equal(t, "version when all are skipped", must(b.approveAll(false))(t).GetPolicyVersion(), 0)
	equal(t, "approved with the flag", must(b.approveAll(true))(t).GetApprovedChunkIds(), []string{flagged})
	equal(t, "rejected", b.ids("rejected"), []string{rejected})
}

func rejectionSaysWhatStillAllows(t *testing.T, b *bench) {
	covered, alone := b.grant(denial("api.example.com", curl)), b.grant(denial("other.example", curl))
	b.setBase(map[string]*rule{"wide": allow("*.example.com", 443, curl)})
	equal(t, "rules", each(b.reject(covered, alone).GetDecided(), (*controlv1.Decided).GetStillAllowedBy), []string{"wide", ""})
}

func clearKeepsDecisions(t *testing.T, b *bench) {
	approved, rejected := b.grant(denial("a.example", curl)), b.propose(denial("b.example", curl))
	b.reject(rejected)
	pending := b.propose(denial("c.example", curl))
	equal(t, "cleared", must(b.ClearDraftChunks(b.ctx, &openshellv1.ClearDraftChunksRequest{Name: b.name}))(t).GetChunksCleared(), 1)
	equal(t, "left", b.ids(""), []string{rejected, approved})
	equal(t, "history", b.events(), "proposed approved proposed rejected proposed cleared")
	equal(t, "a cleared chunk comes back as a new one", b.propose(denial("c.example", curl)) != pending, true)
}

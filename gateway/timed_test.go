package gateway

import (
	"maps"
	"slices"
	"testing"
	"time"

	"google.golang.org/grpc/codes"

	"github.com/openshell/openshell/internal/kerneltest"
	controlv1 "github.com/openshell/openshell/proto/openshell/control/v1"
)

func (b *bench) tryApproveFor(duration time.Duration, id string) (*controlv1.DecideChunksResponse, error) {
	return b.DecideChunks(b.ctx, &controlv1.DecideChunksRequest{
		Name: b.name, Verdict: controlv1.Verdict_VERDICT_APPROVE, Chunks: []*approval{{ChunkId: id}}, DurationMs: duration.Milliseconds(),
	})
}

func (b *bench) approveFor(duration time.Duration, id string) {
	b.t.Helper()
	must(b.tryApproveFor(duration, id))(b.t)
}

func (b *bench) awaitExpiry(id string) {
	b.t.Helper()
	kerneltest.Eventually(b.t, "the approval's end", func() bool { return b.chunk(id).GetExpired() })
}

func timedApprovalsEndWithoutBeingRefused(t *testing.T, b *bench) {
	id := b.propose(denial("a.test", curl))
	b.approveFor(time.Millisecond, id)
	b.awaitExpiry(id)
	equal(t, "status", b.chunk(id).GetStatus()+" "+b.chunk(id).GetRejectionReason(), "rejected expired")
	equal(t, "rules and refusals", len(b.config().GetPolicy().GetNetworkPolicies())+len(b.config().GetRefusals()), 0)
	b.reject(id)
	equal(t, "refusals once it is rejected", len(b.config().GetRefusals()), 1)
	b.approve(id)
	equal(t, "refusals once it is approved", len(b.config().GetRefusals()), 0)
	equal(t, "history", b.events(), "proposed approved expired rejected approved")
	for _, duration := range []time.Duration{-time.Second, 9000 * time.Hour} {
		fails(t, errorOf(b.tryApproveFor(duration, id)), codes.InvalidArgument, "366 days")
	}
}

func aRevisionCarriesItsEnds(t *testing.T, b *bench) {
	b.grant(denial("lasting.test", curl))
	id := b.propose(denial("timed.test", curl))
	b.approveFor(time.Hour, id)
	config := b.config()
	equal(t, "lasting", slices.Collect(maps.Keys(config.GetLastingPolicy().GetNetworkPolicies())), []string{"allow_lasting_test_443"})
	equal(t, "end", config.GetTimedRules()[0].GetExpiresAtMs(), b.chunk(id).GetExpiresAtMs())

	// Neither of these changes the merged policy, but agents must hear of both.
	b.setBase(config.GetPolicy().GetNetworkPolicies())
	equal(t, "lasting under a base that has it", len(b.config().GetLastingPolicy().GetNetworkPolicies()), 2)
	b.approve(id)
	equal(t, "once it is for good", []uint32{b.config().GetVersion(), uint32(len(b.config().GetTimedRules()))}, []uint32{config.GetVersion() + 2, 0})
	equal(t, "the old revision", len(b.revision(config.GetVersion()).GetLastingPolicy().GetNetworkPolicies()), 1)
}

func followUpsEndWithTheirParent(t *testing.T, b *bench) {
	parent := b.propose(denial("db.test", curl))
	b.approveFor(time.Hour, parent)
	followUp := b.grant(denial("db.test", curl, at("10.0.0.1")))
	equal(t, "end", b.chunk(followUp).GetExpiresAtMs(), b.chunk(parent).GetExpiresAtMs())
	b.approve(parent)
	equal(t, "end once the parent lasts", b.chunk(followUp).GetExpiresAtMs(), 0)
	must(b.decide(controlv1.Verdict_VERDICT_INSPECT, parent))(t)
	filter := b.propose(denial("db.test", curl, getting("/a")))
	fails(t, errorOf(b.tryApproveFor(time.Hour, filter)), codes.FailedPrecondition, "would widen")
	b.approveFor(time.Millisecond, parent)
	b.awaitExpiry(followUp)
	equal(t, "rules", len(b.config().GetPolicy().GetNetworkPolicies()), 0)
}

func rollbackRestoresBaseAndApprovals(t *testing.T, b *bench) {
	rollback := func(version uint32) (*controlv1.RollbackPolicyResponse, error) {
		return b.RollbackPolicy(b.ctx, &controlv1.RollbackPolicyRequest{Name: b.name, Version: version})
	}
	b.setBase(map[string]*rule{"old": allow("old.test", 443, curl)})
	kept := b.grant(denial("kept.test", curl))
	then := b.config()
	b.reject(kept)
	later := b.grant(denial("later.test", curl))
	b.setBase(nil)
	covered := b.propose(denial("old.test", curl))
	latest := b.config()

	response := must(rollback(then.GetVersion()))(t)
	equal(t, "hash", response.GetRollout().GetPolicyHash(), then.GetPolicyHash())
	equal(t, "version", response.GetRollout().GetVersion(), latest.GetVersion()+1)
	equal(t, "chunks", [][]string{b.ids("approved"), b.ids("rejected")}, [][]string{{kept}, {later}})
	equal(t, "what the old base covers", slices.Contains(b.ids(""), covered), false)
	equal(t, "forward again", must(rollback(latest.GetVersion()))(t).GetRollout().GetPolicyHash(), latest.GetPolicyHash())

	b.approveFor(time.Millisecond, kept)
	b.awaitExpiry(kept)
	response = must(rollback(b.config().GetVersion() - 1))(t)
	equal(t, "an approval that has run out", []uint32{response.GetExpired(), uint32(len(response.GetDecided()))}, []uint32{1, 0})
	fails(t, errorOf(rollback(99)), codes.NotFound, "no policy version 99")
}

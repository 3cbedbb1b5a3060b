package gateway

import (
	"testing"

	"google.golang.org/grpc/codes"

	controlv1 "github.com/openshell/openshell/proto/openshell/control/v1"
	sandboxv1 "github.com/openshell/openshell/proto/openshell/sandbox/v1"
)

func inspectionLeavesPastRevisionsAlone(t *testing.T, b *bench) {
	inspect := func(id string) (*controlv1.DecideChunksResponse, error) {
		return b.decide(controlv1.Verdict_VERDICT_INSPECT, id, id)
	}
	pending, plain := b.propose(denial("a.test", curl)), b.grant(denial("b.test", curl))
	before := b.revision(2).GetRevision().GetPolicy().String()
	must(inspect(pending))(t)
	equal(t, "a pending chunk", []string{b.chunk(pending).GetStatus(), endpointOf(b.chunk(pending)).GetEnforcement()}, []string{"approved", "audit"})
	equal(t, "twice", must(inspect(pending))(t).GetRollout().GetChanged(), false)

	decided := must(inspect(plain))(t).GetDecided()
	audit := decided[0].GetChunk()
	equal(t, "follow-ups", len(decided), 1)
	equal(t, "an approved chunk", []string{audit.GetSupersedesChunkId(), audit.GetStatus(), endpointOf(audit).GetEnforcement()}, []string{plain, "approved", "audit"})
	equal(t, "revision 2", b.revision(2).GetRevision().GetPolicy().String(), before)

	narrow := b.propose(denial("b.test", curl, getting("/a")))
	fails(t, errorOf(inspect(narrow)), codes.FailedPrecondition, "inspected already")
	b.approve(narrow)
	b.reject(narrow)
	equal(t, "approved, once the filter is revoked", b.ids("approved"), []string{pending})
}

func requestsAreCoveredOnlyWhereTheyWouldPass(t *testing.T, b *bench) {
	setBase := func(enforcement, path string) {
		api := allow("a.test", 443, curl)
		e := api.GetEndpoints()[0]
		e.Protocol, e.Enforcement, e.Rules = "rest", enforcement, []*sandboxv1.L7Rule{{Allow: &sandboxv1.L7Allow{Method: "GET", Path: path}}}
		b.setBase(map[string]*rule{"api": api})
	}
	setBase("enforce", "/other")
	id := b.propose(denial("a.test", curl, getting("/v1/issues/*", "/v1/user")))
	for _, base := range [][2]string{{"enforce", "/v1/issues/42"}, {"enforce", "/v1/*"}, {"audit", "/other"}} {
		setBase(base[0], base[1])
		equal(t, "pending under "+base[1], b.ids("pending"), []string{id})
	}
	setBase("enforce", "/v1/**")
	equal(t, "pending", len(b.ids("pending")), 0)
}

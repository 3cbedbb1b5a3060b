package gateway

import (
	"testing"

	controlv1 "github.com/openshell/openshell/proto/openshell/control/v1"
)

func db(addresses ...string) *chunk { return denial("db.lan", curl, at(addresses...)) }

func aMovedNameOpensAFollowUp(t *testing.T, b *bench) {
	parent := b.grant(db("10.0.0.1"))
	followUp := b.propose(db("10.0.0.2"))
	equal(t, "parent", b.chunk(followUp).GetSupersedesChunkId(), parent)
	equal(t, "addresses", endpointOf(b.chunk(followUp)).GetAllowedIps(), []string{"10.0.0.1", "10.0.0.2"})
	equal(t, "one pending follow-up", b.propose(db("10.0.0.3")), followUp)
	equal(t, "gathered", endpointOf(b.chunk(followUp)).GetAllowedIps(), []string{"10.0.0.1", "10.0.0.2", "10.0.0.3"})
	equal(t, "the old address's hits", b.propose(db("10.0.0.1")), parent)
	equal(t, "the parent's rule", endpointOf(b.chunk(parent)).GetAllowedIps(), []string{"10.0.0.1"})

	b.approve(followUp)
	equal(t, "approved", b.ids("approved"), []string{followUp, parent})
	equal(t, "a late flush", b.propose(db("10.0.0.2")), followUp)
	equal(t, "hits", []int64{b.chunk(parent).GetTotalHits(), b.chunk(followUp).GetTotalHits()}, []int64{2, 3})
	equal(t, "the next follow-up's parent", b.chunk(b.propose(db("10.0.0.4"))).GetSupersedesChunkId(), parent)
}

func aRejectedReasonIsNotRaisedAgain(t *testing.T, b *bench) {
	b.grant(db("10.0.0.1"))
	refused := b.propose(db("10.0.0.2"))
	b.reject(refused)
	equal(t, "the same reason", b.propose(db("10.0.0.1", "10.0.0.2")), refused)
	equal(t, "pending", len(b.ids("pending")), 0)
	next := b.propose(db("10.0.0.2", "10.0.0.3"))
	equal(t, "addresses beside a new reason", endpointOf(b.chunk(next)).GetAllowedIps(), []string{"10.0.0.1", "10.0.0.3"})
}

func aRejectedChunkHasFollowUpsOnlyWhereTheNameIsAllowed(t *testing.T, b *bench) {
	parent := b.propose(db("10.0.0.1"))
	b.reject(parent)
	equal(t, "while the name is denied", b.propose(db("10.0.0.2")), parent)
	b.setBase(map[string]*rule{"db": allow("db.lan", 443, curl)})
	equal(t, "the rejected address", b.propose(db("10.0.0.1")), parent)
	followUp := b.chunk(b.propose(db("10.0.0.2")))
	equal(t, "parent", followUp.GetSupersedesChunkId(), parent)
	equal(t, "addresses", endpointOf(followUp).GetAllowedIps(), []string{"10.0.0.2"})
}

func aReasonThatTheBaseCoversOpensNothing(t *testing.T, b *bench) {
	parent := b.grant(db("10.0.0.1"))
	b.propose(db("10.0.0.2"))
	b.setBase(map[string]*rule{"db": db("10.0.0.0/24").GetProposedRule()})
	equal(t, "hits go to", b.propose(db("10.0.0.3")), parent)
	equal(t, "chunks", b.ids(""), []string{parent})
}

func revokingAChunkRevokesItsFollowUps(t *testing.T, b *bench) {
	empty := b.config().GetPolicyHash()
	parent, approved, pending := b.grant(db("10.0.0.1")), b.grant(db("10.0.0.2")), b.propose(db("10.0.0.3"))
	shown := must(b.GetChunk(b.ctx, &controlv1.GetChunkRequest{Name: b.name, ChunkId: parent}))(t)
	equal(t, "rules that depend on the parent", []int{len(shown.GetRulesWithout()), len(shown.GetRulesWith())}, []int{0, 2})

	revoked := b.reject(parent, approved)
	equal(t, "decided", each(revoked.GetDecided(), func(d *controlv1.Decided) string { return d.GetChunk().GetId() }), []string{parent, pending, approved})
	equal(t, "hash", revoked.GetRollout().GetPolicyHash(), empty)
	equal(t, "rejected", len(b.ids("rejected")), 3)

	b.approve(parent)
	equal(t, "approved after the parent is again", b.ids("approved"), []string{parent})
	equal(t, "a reason that nobody refused", b.chunk(b.propose(db("10.0.0.3"))).GetStatus(), "pending")
}

func revokingAFollowUpNeverWidensAccess(t *testing.T, b *bench) {
	parent, address := b.grant(db("10.0.0.1")), b.grant(db("10.0.0.2"))
	b.reject(address)
	equal(t, "approved after revoking an address", b.ids("approved"), []string{parent})

	b = b.in("audited")
	b.grant(denial("example.com", curl, func(c *chunk) { endpointOf(c).Protocol, endpointOf(c).Enforcement = "rest", "audit" }))
	first, second := b.grant(denial("example.com", curl, getting("/a"))), b.grant(denial("example.com", curl, getting("/b")))
	b.reject(first)
	equal(t, "approved while one follow-up still enforces", len(b.ids("approved")), 2)
	b.reject(second)
	equal(t, "approved once none does", len(b.ids("approved")), 0)
}

func aFollowUpKeepsItsParentsRequestRules(t *testing.T, b *bench) {
	b.grant(denial("example.com", curl, getting("/a")))
	followUp := b.chunk(b.propose(denial("example.com", curl, at("10.0.0.1"))))
	equal(t, "enforcement", endpointOf(followUp).GetEnforcement(), "enforce")
	equal(t, "requests", pathsOf(followUp), []string{"/a"})
}

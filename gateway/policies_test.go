package gateway

import (
	"testing"

	"google.golang.org/grpc/codes"

	"github.com/openshell/openshell/policy"
	controlv1 "github.com/openshell/openshell/proto/openshell/control/v1"
	sandboxv1 "github.com/openshell/openshell/proto/openshell/sandbox/v1"
	openshellv1 "github.com/openshell/openshell/proto/openshell/v1"
)

func equalPoliciesMakeNoRevision(t *testing.T, b *bench) {
	first := b.setBase(map[string]*rule{"r": allow("example.com", 443, curl, python)})
	before := b.state()
	second := b.setBase(map[string]*rule{"r": allow("EXAMPLE.com", 443, python, curl)})
	equal(t, "rollout", second.GetRollout(), &openshellv1.Rollout{Version: 2, PolicyHash: first.GetPolicyHash()})
	equal(t, "state", b.state(), before)

	one, two := b.in("one"), b.in("two")
	proposals := []*chunk{denial("a-b.example", curl), denial("a.b.example", curl), denial("a-b.example", python)}
	for i := range proposals {
		one.grant(proposals[i])
		two.grant(proposals[len(proposals)-1-i])
	}
	equal(t, "hash after approvals in another order", one.config().GetPolicyHash(), two.config().GetPolicyHash())
}

func anExportAsBaseOutlivesARevoke(t *testing.T, b *bench) {
	id := b.grant(denial("example.com", curl))
	set := b.setBase(b.config().GetPolicy().GetNetworkPolicies())
	equal(t, "revised by the export", set.GetRollout().GetChanged(), false)
	equal(t, "approvals kept", set.GetApprovalsKept(), 1)
	equal(t, "rules in the base", len(b.revision(0).GetBasePolicy().GetNetworkPolicies()), 1)
	equal(t, "revised by the revoke", b.reject(id).GetRollout().GetChanged(), false)
	equal(t, "allowed", b.allows("example.com", curl), true)
	b.setBase(nil)
	equal(t, "allowed without the base", b.allows("example.com", curl), false)
	equal(t, "the old revision's hash", policy.Hash(b.revision(2).GetRevision().GetPolicy()), set.GetPolicyHash())
}

func revisionsKeepTheirPolicies(t *testing.T, b *bench) {
	first, second := b.propose(denial("a.example", curl)), b.propose(denial("b.example", curl))
	active := []*sandboxv1.SandboxPolicy{b.config().GetPolicy()}
	for _, change := range []func(){
		func() { b.approve(first) },
		func() { b.setBase(map[string]*rule{"r": allow("c.example", 443, curl)}) },
		func() { b.approve(second) },
		func() { b.reject(first) },
		func() { b.approve(first) },
	} {
		change()
		active = append(active, b.config().GetPolicy())
	}
	for i, want := range active {
		got := b.revision(uint32(i + 1)).GetRevision()
		equal(t, "policy", got.GetPolicy(), want)
		equal(t, "hash", got.GetPolicyHash(), policy.Hash(want))
	}
	page := must(b.ListSandboxPolicies(b.ctx, &openshellv1.ListSandboxPoliciesRequest{Name: b.name, Limit: 2, Offset: 1}))(t)
	equal(t, "page", each(page.GetRevisions(), (*openshellv1.SandboxPolicyRevision).GetVersion), []uint32{5, 4})
	known := must(b.GetSandboxConfig(b.ctx, &sandboxv1.GetSandboxConfigRequest{SandboxId: b.id, KnownVersion: 6}))(t)
	equal(t, "policy for a known version", known.GetPolicy(), nil)
}

func reportsSetARevisionsStatus(t *testing.T, b *bench) {
	state := func(version uint32) string { return b.revision(version).GetRevision().GetStatus().String() }
	equal(t, "before a report", state(1), "POLICY_STATUS_PENDING")
	b.acknowledge("agent", 1, "")
	equal(t, "loaded", state(1), "POLICY_STATUS_LOADED")
	b.grant(denial("example.com", curl))
	b.acknowledge("agent", 2, "bad\x00rule")
	equal(t, "statuses", []string{state(1), state(2)}, []string{"POLICY_STATUS_SUPERSEDED", "POLICY_STATUS_FAILED"})
	equal(t, "error", b.revision(0).GetRevision().GetLoadError(), `bad\x00rule`)
	equal(t, "active version", b.revision(0).GetActiveVersion(), 1)
}

func staleResourceVersionsAbort(t *testing.T, b *bench) {
	read := must(b.GetSandbox(b.ctx, &openshellv1.GetSandboxRequest{Name: b.name}))(t).GetSandbox().GetMetadata().GetResourceVersion()
	b.propose(denial("example.com", python))
	request := &openshellv1.UpdateConfigRequest{Name: b.name, Policy: policyOf(map[string]*rule{"r": allow("example.com", 443, curl)}), ExpectedResourceVersion: read}
	must(b.UpdateConfig(b.ctx, request))(t)
	fails(t, errorOf(b.UpdateConfig(b.ctx, request)), codes.Aborted, "has changed")
}

func aNewBaseDropsWhatItCovers(t *testing.T, b *bench) {
	b.propose(denial("api.example.com", curl))
	b.propose(denial("db.lan", curl, at("10.0.0.1")))
	kept := []string{
		b.propose(denial("db.lan", python, at("10.0.1.1"))),
		b.propose(denial("private.example.com", curl, at("10.0.0.1"))),
		b.propose(denial("rest.example.com", curl, getting("/a/**"))),
		b.propose(denial("other.example", curl)),
	}
	db := allow("db.lan", 443, curl, python)
	db.Endpoints[0].AllowedIps = []string{"10.0.0.0/24"}
	b.setBase(map[string]*rule{"wide": allow("*.example.com", 443, "/usr/bin/*"), "db": db})
	equal(t, "pending", b.ids("pending"), []string{kept[3], kept[2], kept[1], kept[0]})
	contains(t, "history", b.events(), "policy_set covered covered")
	contains(t, "line", b.history()[7].GetDescription(), `rule "wide" allows it`)

	response := b.submit(denial("new.example.com", curl))
	equal(t, "a covered proposal", response, &openshellv1.SubmitPolicyAnalysisResponse{AcceptedChunks: 1, Outcomes: []*openshellv1.ChunkOutcome{{}}})

	b.setBase(map[string]*rule{"rest": denial("rest.example.com", curl, getting("/a/**", "/b")).GetProposedRule()})
	equal(t, "pending once a rule spells out the request", b.ids("pending"), []string{kept[3], kept[1], kept[0]})
}

func anAncestorsGrantCoversOnlyWhatAlwaysRanUnderIt(t *testing.T, b *bench) {
	b.propose(denial("example.com", curl, under(bash)))
	sometimes := b.propose(denial("example.com", python, under(bash)))
	b.propose(denial("example.com", python, under("/usr/bin/make")))
	b.grant(denial("example.com", bash))
	equal(t, "pending", b.ids("pending"), []string{sometimes})
}

func agentsReportWhatLinksCover(t *testing.T, b *bench) {
	pending, approved := b.propose(denial("a.example", curl)), b.grant(denial("b.example", curl))
	for range 2 {
		must(b.ReportChecks(b.ctx, &controlv1.ReportChecksRequest{SandboxId: b.id, CoveredChunkIds: []string{pending, approved}}))(t)
	}
	equal(t, "chunks", b.ids(""), []string{approved})
	equal(t, "history", b.events(), "proposed proposed approved covered")
}

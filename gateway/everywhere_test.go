package gateway

import (
	"context"
	"slices"
	"testing"

	"google.golang.org/grpc/codes"

	"github.com/openshell/openshell/gateway/internal/review"
	controlv1 "github.com/openshell/openshell/proto/openshell/control/v1"
	sandboxv1 "github.com/openshell/openshell/proto/openshell/sandbox/v1"
)

type opening = controlv1.OpenSandboxRequest

// opened returns the bench for the sandbox that a request opens.
func (b *bench) opened(request *opening) (*bench, *controlv1.OpenSandboxResponse) {
	b.t.Helper()
	response := must(b.OpenSandbox(b.ctx, request))(b.t)
	other := *b
	other.name, other.id = response.GetSandbox().GetMetadata().GetName(), response.GetSandbox().GetMetadata().GetId()
	return &other, response
}

// ofUser opens a sandbox for any user, which the local socket lets only root do.
func (b *bench) ofUser(name, user string) *bench {
	b.t.Helper()
	request := review.OpenRequest{Name: name, User: user, Permit: func(string) error { return nil }}
	other := *b
	other.name, other.id = name, must(b.server.reviews.Open(b.ctx, "test", request))(b.t).Sandbox.ID
	return &other
}

func (b *bench) approveEverywhere(id string, durationMs int64) (*controlv1.DecideChunksResponse, error) {
	return b.DecideChunks(b.ctx, &controlv1.DecideChunksRequest{
		Name: b.name, Verdict: controlv1.Verdict_VERDICT_APPROVE, Chunks: []*approval{{ChunkId: id}}, Everywhere: true, DurationMs: durationMs,
	})
}

func (b *bench) grantEverywhere(proposal *chunk) string {
	b.t.Helper()
	id := b.propose(proposal)
	must(b.approveEverywhere(id, 0))(b.t)
	return id
}

// hosts returns those of the active policy, sorted.
func (b *bench) hosts() (hosts []string) {
	b.t.Helper()
	for _, r := range b.config().GetPolicy().GetNetworkPolicies() {
		hosts = append(hosts, r.GetEndpoints()[0].GetHost())
	}
	slices.Sort(hosts)
	return hosts
}

func nestedDenial() *chunk {
	return &chunk{Kind: "capability", Capability: "nested", Binary: "/usr/bin/bwrap"}
}

func aCapabilityIsProposedAndApproved(t *testing.T, b *bench) {
	id := b.propose(nestedDenial())
	equal(t, "a repeat", b.propose(nestedDenial()), id)
	contains(t, "its finding", b.chunk(id).GetSecurityNotes(), "more of the kernel")
	equal(t, "approve-all skips it", must(b.approveAll(true))(t).GetChunksSkipped(), 1)
	b.approve(id)
	equal(t, "approved", b.config().GetPolicy().GetNested(), true)
	b.reject(id)
	equal(t, "revoked", b.config().GetPolicy().GetNested(), false)
	equal(t, "the refusal", b.config().GetRefusals()[0].GetCapability(), "nested")

	flagged, _ := b.opened(&opening{Name: "flagged", Nested: true})
	equal(t, "by the flag", []any{flagged.config().GetPolicy().GetNested(), flagged.chunks("approved")[0].GetOrigin()}, []any{true, "flag"})
	contains(t, "another name", b.submit(&chunk{Kind: "capability", Capability: "root"}).GetOutcomes()[0].GetRefusal(), "unknown capability")
}

func aTimedCapabilityHasItsEnd(t *testing.T, b *bench) {
	id := b.propose(nestedDenial())
	must(b.approveEverywhere(id, 3_600_000))(t)
	config := b.in("later").config()
	equal(t, "for good", []bool{config.GetLastingPolicy() != nil, config.GetLastingPolicy().GetNested()}, []bool{true, false})
	equal(t, "its end", config.GetNestedUntilMs(), b.chunk(id).GetExpiresAtMs())
}

func anApprovalHoldsInAllOfAUsersSandboxes(t *testing.T, b *bench) {
	earlier, foreign := b.in("earlier"), b.ofUser("foreign", "somebody else")
	earlier.propose(denial("api.example", curl))
	id := b.grantEverywhere(denial("api.example", curl))
	later := b.in("later")
	for _, each := range []*bench{b, earlier, later} {
		equal(t, each.name, each.hosts(), []string{"api.example"})
		equal(t, "it is listed under the same short id", each.chunk(id[:8]).GetEverywhere(), true)
		equal(t, "pending", len(each.ids("pending")), 0)
	}
	equal(t, "the history", earlier.events(), "proposed approved covered")
	equal(t, "another user's", foreign.hosts(), nil)

	must(b.DeleteSandbox(b.ctx, &controlv1.DeleteSandboxRequest{Name: b.name}))(t)
	equal(t, "it outlives its sandbox", b.in("last").hosts(), []string{"api.example"})
	later.reject(id[:8])
	for _, each := range []*bench{earlier, later, b.in("last"), b.in("new")} {
		equal(t, "after the revoke, "+each.name, each.hosts(), nil)
	}
	nobodys := b.ofUser("nobodys", "")
	fails(t, errorOf(nobodys.approveEverywhere(nobodys.propose(denial("a.example", curl)), 0)), codes.FailedPrecondition, "no user")
}

func aRevokeEverywhereWaitsForEveryAgent(t *testing.T, b *bench) {
	other := b.in("other")
	id := b.grantEverywhere(denial("api.example", curl))
	ctx, cancel := context.WithCancel(b.ctx)
	defer cancel()
	stream := must(b.WatchPolicy(ctx, &controlv1.WatchPolicyRequest{SandboxId: other.id, AgentId: "agent"}))(t)
	must(stream.Recv())(t)
	answered := make(chan *controlv1.DecideChunksResponse)
	go func() {
		response, _ := b.decide(controlv1.Verdict_VERDICT_REJECT, id)
		answered <- response
	}()
	pushed := must(stream.Recv())(t).GetConfig()
	equal(t, "the rules that are pushed", len(pushed.GetPolicy().GetNetworkPolicies()), 0)
	other.acknowledge("agent", pushed.GetVersion(), "it is broken")
	equal(t, "the answer has that agent's", (<-answered).GetRollout().GetFailedAgents(), []string{"agent"})
}

func aRevokeElsewhereIsNoRefusal(t *testing.T, b *bench) {
	other := b.in("other")
	id := b.grantEverywhere(denial("api.example", curl))
	other.reject(id[:8])
	equal(t, "refusals", []int{len(b.config().GetRefusals()), len(other.config().GetRefusals())}, []int{0, 1})
	again := b.propose(denial("api.example", curl))
	equal(t, "the next denial", b.ids("pending"), []string{again})
	b.approve(again)
	equal(t, "an approval here", [][]string{b.hosts(), other.hosts()}, [][]string{{"api.example"}, nil})

	must(other.approveEverywhere(id[:8], 0))(t)
	equal(t, "what still allows it", b.reject(again).GetDecided()[0].GetStillAllowedIn(), "everywhere")
}

func approvalsEverywhereEndTogether(t *testing.T, b *bench) {
	other, id := b.in("other"), b.propose(denial("api.example", curl))
	must(b.approveEverywhere(id, 3_600_000))(t)
	equal(t, "the copy's end", other.chunk(id[:8]).GetExpiresAtMs(), b.chunk(id).GetExpiresAtMs())
	fails(t, errorOf(other.decide(controlv1.Verdict_VERDICT_APPROVE, id[:8])), codes.FailedPrecondition, "approved everywhere")
	must(other.approveEverywhere(id[:8], 0))(t)
	equal(t, "for good", b.chunk(id).GetExpiresAtMs(), 0)
}

func rollbackLeavesApprovalsEverywhere(t *testing.T, b *bench) {
	rollBack := func(version uint32) {
		must(b.RollbackPolicy(b.ctx, &controlv1.RollbackPolicyRequest{Name: b.name, Version: version}))(t)
	}
	id := b.grantEverywhere(denial("api.example", curl))
	b.grant(denial("local.example", curl))
	rollBack(1)
	equal(t, "back to the start", b.hosts(), []string{"api.example"})
	b.reject(id)
	rollBack(3)
	equal(t, "back to before the revoke", b.hosts(), []string{"local.example"})
}

func aNewUserBringsTheirOwnApprovals(t *testing.T, b *bench) {
	b.grantEverywhere(denial("api.example", curl))
	b.in("shared")
	equal(t, "for another user", b.ofUser("shared", "somebody else").hosts(), nil)
	equal(t, "for the first again", b.in("shared").hosts(), []string{"api.example"})
}

func remoteUsersAreToldApart(t *testing.T, b *bench) {
	from := func(caller *bench, name, machine string) *bench {
		opened, _ := caller.opened(&opening{Name: name, Place: &controlv1.Place{OwnerUid: 1000, Machine: machine}})
		opened.Gateway = b.Gateway
		return opened
	}
	admin, other := b.holding(b.token("one", "admin")), b.holding(b.token("two", "admin"))
	agent := b.holding(b.token("runner", "agent", "ci-*"))
	first := from(admin, "first", "laptop")
	first.Gateway = admin.Gateway
	first.grantEverywhere(denial("api.example", curl))
	equal(t, "the same user", from(admin, "ci-1", "laptop").hosts(), []string{"api.example"})
	equal(t, "another machine", from(admin, "second", "desktop").hosts(), nil)
	equal(t, "another credential", from(other, "third", "laptop").hosts(), nil)
	equal(t, "an agent", from(agent, "ci-1", "laptop").hosts(), nil)
	equal(t, "a local user", b.hosts(), nil)
}

func aHideWinsOverAShareEverywhere(t *testing.T, b *bench) {
	hide := &fileRules{Hide: []string{"/srv/key"}}
	before, after := b.in("before"), b.in("after")
	before.give(hide)
	b.grantEverywhere(fileDenial("file", "read", "/srv/key"))
	after.give(hide)
	b.grantEverywhere(denial("api.example", curl))
	equal(t, "hidden before", before.config().GetPolicy().GetFiles(), hide)
	equal(t, "hidden after", after.config().GetPolicy().GetFiles(), hide)
	equal(t, "elsewhere", b.in("new").config().GetPolicy().GetFiles(), &fileRules{Read: []string{"/srv/key"}})
}

func aCopyStaysWithinItsBase(t *testing.T, b *bench) {
	strict, readOnly := b.in("strict"), allow("api.example", 443, python)
	readOnly.Endpoints[0].Protocol, readOnly.Endpoints[0].Enforcement, readOnly.Endpoints[0].Access = "rest", "enforce", "read-only"
	strict.setBase(map[string]*rule{"api": readOnly})
	id := b.grantEverywhere(denial("api.example", curl))
	equal(t, "enforcement", endpointOf(strict.chunk(id[:8])).GetEnforcement(), "enforce")
	equal(t, "where it was approved", endpointOf(b.chunk(id)).GetEnforcement(), "")
}

func layerOf(file string, hosts ...string) *controlv1.UserLayer {
	rules := map[string]*rule{}
	for _, host := range hosts {
		rules[host] = allow(host, 443, curl)
	}
	return &controlv1.UserLayer{File: file, Policy: &sandboxv1.SandboxPolicy{NetworkPolicies: rules}}
}

func theUsersLayerIsLive(t *testing.T, b *bench) {
	id := b.grant(denial("a.example", curl))
	b.opened(&opening{Name: b.name, UserLayer: layerOf("/mine", "a.example", "b.example")})
	equal(t, "what still allows it", b.reject(id).GetDecided()[0].GetStillAllowedIn(), "user")
	base := policyOf(map[string]*rule{"base": allow("base.example", 443, curl)})
	other, _ := b.opened(&opening{Name: "other", Policy: base, UserLayer: layerOf("/mine", "a.example", "b.example")})
	apart, _ := b.opened(&opening{Name: "apart", UserLayer: layerOf("/another", "b.example")})
	equal(t, "with a base", other.hosts(), []string{"a.example", "b.example", "base.example"})
	equal(t, "the base stays apart", len(other.revision(0).GetBasePolicy().GetNetworkPolicies()), 1)
	equal(t, "an opening without a layer", b.in("other").hosts(), other.hosts())

	b.opened(&opening{Name: b.name, UserLayer: layerOf("/mine", "a.example")})
	equal(t, "a rule is removed", [][]string{b.hosts(), other.hosts(), apart.hosts()}, [][]string{{"a.example"}, {"a.example", "base.example"}, {"b.example"}})
	must(b.RollbackPolicy(b.ctx, &controlv1.RollbackPolicyRequest{Name: other.name, Version: 1}))(t)
	equal(t, "after a rollback", other.hosts(), []string{"a.example", "base.example"})
	equal(t, "an old revision", len(other.revision(1).GetRevision().GetPolicy().GetNetworkPolicies()), 3)
	b.opened(&opening{Name: b.name, UserLayer: &controlv1.UserLayer{File: "/mine"}})
	equal(t, "the file is removed", [][]string{b.hosts(), other.hosts()}, [][]string{nil, {"base.example"}})
}

func aCopiedDefaultPolicyBecomesTheLayer(t *testing.T, b *bench) {
	old, _ := b.opened(&opening{Name: "old", DefaultPolicy: layerOf("", "a.example").GetPolicy()})
	b.opened(&opening{Name: "old", UserLayer: layerOf("/mine", "a.example")})
	equal(t, "at first", old.hosts(), []string{"a.example"})
	b.opened(&opening{Name: "old", UserLayer: layerOf("/mine")})
	equal(t, "after the rule is removed", old.hosts(), nil)
}

func worktreesShareTheirRepositorysSandbox(t *testing.T, b *bench) {
	nameFor := func(directory, repository string) string {
		place := &controlv1.Place{Directory: directory, Repository: repository}
		opened, _ := b.opened(&opening{Place: place})
		equal(t, "it is found", must(b.FindSandbox(b.ctx, &controlv1.FindSandboxRequest{Place: place}))(t).GetName(), opened.name)
		return opened.name
	}
	equal(t, "under an earlier release", nameFor("/src/old", ""), "old")
	equal(t, "a worktree comes first", nameFor("/src/fix", "/src/app"), "app")
	equal(t, "the main folder", nameFor("/src/app", ""), "app")
	equal(t, "a worktree with its own", nameFor("/src/old", "/src/app"), "old")
}

package gateway

import (
	"context"
	"testing"
	"time"

	"google.golang.org/grpc"
	"google.golang.org/grpc/codes"

	controlv1 "github.com/openshell/openshell/proto/openshell/control/v1"
	sandboxv1 "github.com/openshell/openshell/proto/openshell/sandbox/v1"
	openshellv1 "github.com/openshell/openshell/proto/openshell/v1"
)

// patient and impatient take the clock out of a test: waits never end, or end at once.
func patient(g *Gateway) {
	g.rolloutWait, g.lookUpWait = time.Hour, time.Hour
	g.resyncInterval = time.Hour
}
func impatient(g *Gateway) { g.rolloutWait, g.lookUpWait = 0, 0 }

// watchPolicy returns a stream whose first message has been read.
func (b *bench) watchPolicy(ctx context.Context, agent string) grpc.ServerStreamingClient[controlv1.WatchPolicyResponse] {
	b.t.Helper()
	stream := must(b.WatchPolicy(ctx, &controlv1.WatchPolicyRequest{SandboxId: b.id, AgentId: agent}))(b.t)
	equal(b.t, "first message", must(stream.Recv())(b.t).GetConfig(), b.config())
	return stream
}

// watchChanges is like watchPolicy.
func (b *bench) watchChanges(name, agent string) grpc.ServerStreamingClient[controlv1.WatchChangesResponse] {
	b.t.Helper()
	stream := must(b.WatchChanges(b.ctx, &controlv1.WatchChangesRequest{Name: name, AgentId: agent}))(b.t)
	must(stream.Recv())(b.t)
	return stream
}

func (b *bench) reportChecked(ids ...string) {
	b.t.Helper()
	must(b.ReportChecks(b.ctx, &controlv1.ReportChecksRequest{SandboxId: b.id, CheckedChunkIds: ids}))(b.t)
}

func (b *bench) acknowledge(agent string, version uint32, loadError string) {
	b.t.Helper()
	report := &openshellv1.ReportPolicyStatusRequest{SandboxId: b.id, AgentId: agent, Version: version, LoadError: loadError}
	report.Status = openshellv1.PolicyStatus_POLICY_STATUS_LOADED
	if loadError != "" {
		report.Status = openshellv1.PolicyStatus_POLICY_STATUS_FAILED
	}
	must(b.ReportPolicyStatus(b.ctx, report))(b.t)
}

// later starts a call, and returns a function that waits for its response.
func later[T any](t *testing.T, call func() (T, error)) func() T {
	done := make(chan func(testing.TB) T, 1)
	go func() { done <- must(call()) }()
	return func() T {
		t.Helper()
		return (<-done)(t)
	}
}

func (b *bench) approveLater(t *testing.T, id string) func() *controlv1.DecideChunksResponse {
	return later(t, func() (*controlv1.DecideChunksResponse, error) {
		return b.decide(controlv1.Verdict_VERDICT_APPROVE, id)
	})
}

func approvalWaitsForEveryAgent(t *testing.T, b *bench) {
	leaving, leave := context.WithCancel(b.ctx)
	defer leave()
	stream := b.watchPolicy(b.ctx, "loads")
	b.watchPolicy(b.ctx, "fails")
	b.watchPolicy(leaving, "leaves")
	b.watchPolicy(b.ctx, "")
	b.in("other").watchPolicy(b.ctx, "elsewhere")
	approved := b.approveLater(t, b.propose(denial("example.com", curl)))

	pushed := must(stream.Recv())(t).GetConfig()
	equal(t, "pushed", pushed, b.config())
	b.acknowledge("loads", 2, "")
	b.acknowledge("loads", 1, "a late report")
	b.acknowledge("fails", 1, "")
	leave()
	b.acknowledge("fails", 2, "out of memory")
	equal(t, "rollout", approved().GetRollout(), &openshellv1.Rollout{Version: 2, PolicyHash: pushed.GetPolicyHash(), Changed: true, LoadError: "out of memory",
		LoadedAgents: []string{"loads"}, FailedAgents: []string{"fails"},
	})
}

func TestSilentAgentsAreNamed(t *testing.T) {
	b := start(t, Config{Database: sqliteFile(t)}, impatient)
	b.watchPolicy(b.ctx, "silent")
	b.watchPolicy(b.ctx, "slow")
	id := b.propose(denial("example.com", curl))
	equal(t, "after a change", b.approve(id).GetRollout().GetSilentAgents(), []string{"silent", "slow"})
	b.acknowledge("slow", 2, "")
	equal(t, "after a repeat", b.approve(id).GetRollout().GetSilentAgents(), []string{"silent"})
	equal(t, "after an unchanged base", b.setBase(nil).GetRollout().GetSilentAgents(), []string{"silent"})

	b.watchChanges("", "silent")
	followUp := b.propose(denial("example.com", curl, at("10.0.0.1")))
	awaited := must(b.AwaitFollowUps(b.ctx, &controlv1.AwaitFollowUpsRequest{Name: b.name, ChunkIds: []string{id}}))(t)
	equal(t, "follow-ups when no report comes", each(awaited.GetFollowUps(), (*chunk).GetId), []string{followUp})
}

func TestStoppingEndsStreamsAndWaits(t *testing.T) {
	b := start(t, Config{Database: sqliteFile(t)}, patient)
	policies, changes := b.watchPolicy(b.ctx, "agent"), b.watchChanges("", "agent")
	approved := b.approveLater(t, b.propose(denial("localhost", curl)))
	must(policies.Recv())(t)
	b.stop()
	fails(t, errorOf(policies.Recv()), codes.Unavailable, "stopping")
	fails(t, errorOf(changes.Recv()), codes.Unavailable, "stopping")
	equal(t, "silent agents", approved().GetRollout().GetSilentAgents(), []string{"agent"})
}

func anApprovedNameIsLookedUp(t *testing.T, b *bench) {
	idle := b.watchChanges("", "agent")
	b.grant(denial("localhost", curl))
	b.grant(denial("10.0.0.1", curl))
	id := b.grant(denial("db.example", curl, under(bash)))
	equal(t, "sandboxes", must(idle.Recv())(t).GetUncheckedSandboxIds(), []string{b.id})
	unchecked := b.config().GetUncheckedGrants()
	equal(t, "unchecked grants", len(unchecked), 1)
	equal(t, "grant", unchecked[0], &sandboxv1.Grant{ChunkId: id, Host: "db.example", Port: 443, Binary: curl, Ancestors: []string{bash}})

	awaited := later(t, func() (*controlv1.AwaitFollowUpsResponse, error) {
		return b.AwaitFollowUps(b.ctx, &controlv1.AwaitFollowUpsRequest{Name: b.name, ChunkIds: []string{id}})
	})
	b.propose(denial("unrelated.example", curl))
	followUp := b.propose(denial("db.example", curl, at("10.0.0.2"), hits(0)))
	b.reportChecked(id)
	equal(t, "follow-ups", each(awaited().GetFollowUps(), (*chunk).GetId), []string{followUp})
	equal(t, "the follow-up's hits", b.chunk(followUp).GetTotalHits(), 0)
	equal(t, "unchecked after the report", len(b.config().GetUncheckedGrants()), 0)
}

func followUpsWaitForEveryName(t *testing.T, b *bench) {
	b.watchChanges("", "agent")
	ids := []string{b.grant(denial("a.example", curl)), b.grant(denial("b.example", curl)), b.grant(denial("c.example", curl))}
	b.reportChecked(ids[0])
	awaited := later(t, func() (*controlv1.AwaitFollowUpsResponse, error) {
		return b.AwaitFollowUps(b.ctx, &controlv1.AwaitFollowUpsRequest{Name: b.name, ChunkIds: ids})
	})
	b.reportChecked(ids[2])
	first := b.propose(denial("a.example", curl, at("10.0.0.1")))
	last := b.propose(denial("b.example", curl, at("10.0.0.2")))
	b.reportChecked(ids[1])
	equal(t, "follow-ups", each(awaited().GetFollowUps(), (*chunk).GetId), []string{last, first})
	unknown := &controlv1.AwaitFollowUpsRequest{Name: b.name, ChunkIds: append(ids, "nothing")}
	fails(t, errorOf(b.AwaitFollowUps(b.ctx, unknown)), codes.NotFound, "no proposal")
}

func nobodyWaitsForAnAbsentAgent(t *testing.T, b *bench) {
	id := b.grant(denial("example.com", curl))
	awaited := must(b.AwaitFollowUps(b.ctx, &controlv1.AwaitFollowUpsRequest{Name: b.name, ChunkIds: []string{id}}))(t)
	equal(t, "follow-ups", len(awaited.GetFollowUps()), 0)
	b.reject(id)
	equal(t, "unchecked after a revoke", len(b.config().GetUncheckedGrants()), 0)
}

func aStreamSendsEachPolicyOnce(t *testing.T, b *bench) {
	id := b.propose(denial("example.com", curl))
	b.reject(id)
	b.setBase(map[string]*rule{"allow_example_com_443": allow("example.com", 443, curl)})
	stream := b.watchPolicy(b.ctx, "")
	b.approve(id)
	config := must(stream.Recv())(t).GetConfig()
	equal(t, "policy", config.GetPolicy(), nil)
	equal(t, "version and grants", []int{int(config.GetVersion()), len(config.GetUncheckedGrants())}, []int{2, 1})
}

func watchersHearOfEveryChange(t *testing.T, b *bench) {
	one, all, policies := b.watchChanges(b.name, ""), b.watchChanges("", ""), b.watchPolicy(b.ctx, "agent")
	for _, change := range []func(){
		func() { b.propose(denial("example.com", curl)) },
		func() { b.propose(denial("example.com", curl)) },
		func() { b.acknowledge("agent", 1, "") },
		func() { b.reject(b.ids("")...) },
	} {
		change()
		must(one.Recv())(t)
		must(all.Recv())(t)
	}
	equal(t, "refusals pushed", len(must(policies.Recv())(t).GetConfig().GetRefusals()), 1)
	must(b.DeleteSandbox(b.ctx, &controlv1.DeleteSandboxRequest{Name: b.name}))(t)
	must(all.Recv())(t)
	fails(t, errorOf(one.Recv()), codes.NotFound, "no sandbox")
	fails(t, errorOf(policies.Recv()), codes.NotFound, "no sandbox")
}

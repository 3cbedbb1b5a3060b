package gateway

import (
	"fmt"
	"sync"
	"testing"
	"time"

	"google.golang.org/grpc/codes"

	"github.com/openshell/openshell/gateway/internal/review"
	"github.com/openshell/openshell/gateway/internal/watch"
	"github.com/openshell/openshell/internal/pgtest"
	"github.com/openshell/openshell/policy"
	controlv1 "github.com/openshell/openshell/proto/openshell/control/v1"
	openshellv1 "github.com/openshell/openshell/proto/openshell/v1"
)

func TestGatewaysWakeEachOther(t *testing.T) {
	t.Parallel()
	config := Config{Database: pgtest.Start(t)}
	here, there := start(t, config, patient), start(t, config, patient)
	stream := there.watchPolicy(there.ctx, "far")
	for version := uint32(2); version <= 4; version++ {
		approved := here.approveLater(t, there.propose(denial(fmt.Sprint("h", version, ".example"), curl)))
		for must(stream.Recv())(t).GetConfig().GetVersion() < version {
			continue
		}
		there.acknowledge("far", version, "")
		equal(t, "loaded", approved().GetRollout().GetLoadedAgents(), []string{"far"})
		if version == 3 {
			execute(t, config.Database, `SELECT pg_terminate_backend(pid) FROM pg_stat_activity WHERE query LIKE 'LISTEN%'`)
		}
	}
}

func TestWhatNoNoticeTellsIsFoundAnyway(t *testing.T) {
	t.Parallel()
	b := start(t, Config{Database: pgtest.Start(t)}, func(g *Gateway) { g.resyncInterval = 10 * time.Millisecond })
	policies, changes := b.watchPolicy(b.ctx, "agent"), b.holding(b.token("alice", "viewer")).watchChanges("", "")
	silent := review.New(b.server.store, policy.Network{}, &watch.Hub{}, b.server.logger)
	_, _, err := silent.SetBase(b.ctx, review.Named(b.name), "", policyOf(map[string]*rule{"r": allow("example.com", 443, curl)}), 0)
	equal(t, "setting the base", err, nil)
	equal(t, "the version", must(policies.Recv())(t).GetConfig().GetVersion(), 2)
	must(changes.Recv())(t)
	execute(t, b.server.config.Database, fmt.Sprint(`UPDATE tokens SET revoked_at_ms = `, time.Now().UnixMilli()))
	fails(t, endOf(changes), codes.Unauthenticated, "revoked")
	equal(t, "deleting", silent.Delete(b.ctx, review.Named(b.name)), nil)
	fails(t, endOf(policies), codes.NotFound, "no sandbox")
}

func batchesInOneGroupAddUp(t *testing.T, b *bench) {
	const senders, batches = 30, 3
	boxes := []*bench{b, b.in("second")}
	var all sync.WaitGroup
	for sender := range 2 * senders * len(boxes) { // each twice, as when a call is repeated while it is under way
		all.Go(func() {
			box, id := boxes[sender%2], sender/2%senders
			for number := range uint64(batches) {
				_, _ = b.SubmitPolicyAnalysis(b.ctx, &submitted{Name: box.name, SenderId: fmt.Sprint(id), BatchNumber: number + 1, ProposedChunks: []*chunk{
					denial("a.example", curl), denial("db.example", curl, at(fmt.Sprint("10.0.0.", id))), {}, denial("a.example", curl),
				}}) // the slower of the two may be refused as stale
			}
		})
	}
	fails(t, errorOf(b.SubmitPolicyAnalysis(b.ctx, &submitted{Name: "missing"})), codes.NotFound, "missing")
	all.Wait()
	for _, box := range boxes {
		equal(t, "hits", each(box.chunks(""), (*chunk).GetTotalHits), []int64{senders * batches, 2 * senders * batches})
		equal(t, "addresses", len(endpointOf(box.chunks("")[0]).GetAllowedIps()), senders)
	}
}

func oldRevisionsArePruned(t *testing.T, b *bench) {
	b.stop()
	b = start(t, Config{Database: b.server.config.Database, KeepRevisions: 2})
	first := b.grant(denial("a.example", curl))
	b.grant(denial("b.example", curl))
	b.setBase(map[string]*rule{"r": allow("base.example", 443, curl)})
	fourth := b.config().GetPolicyHash()
	b.reject(first)
	kept := must(b.ListSandboxPolicies(b.ctx, &openshellv1.ListSandboxPoliciesRequest{Name: b.name}))(t).GetRevisions()
	equal(t, "revisions", each(kept, (*openshellv1.SandboxPolicyRevision).GetVersion), []uint32{5, 4})
	equal(t, "the history", b.events(), "proposed approved proposed approved policy_set revoked")
	fails(t, errorOf(b.RollbackPolicy(b.ctx, &controlv1.RollbackPolicyRequest{Name: b.name, Version: 3})), codes.NotFound, "pruned")
	equal(t, "a rollback", must(b.RollbackPolicy(b.ctx, &controlv1.RollbackPolicyRequest{Name: b.name, Version: 4}))(t).GetRollout().GetPolicyHash(), fourth)
}

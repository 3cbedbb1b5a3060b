package e2e

import (
	"context"
	"fmt"
	"math/rand/v2"
	"sync"
	"sync/atomic"
	"testing"
	"time"

	"golang.org/x/sync/errgroup"
	"google.golang.org/grpc"

	"github.com/openshell/openshell/internal/client"
	"github.com/openshell/openshell/internal/pki"
	"github.com/openshell/openshell/internal/text"
	"github.com/openshell/openshell/policy"
	controlv1 "github.com/openshell/openshell/proto/openshell/control/v1"
	sandboxv1 "github.com/openshell/openshell/proto/openshell/sandbox/v1"
	openshellv1 "github.com/openshell/openshell/proto/openshell/v1"
)

const proposalsPerSandbox = 10

// A drone makes an agent's calls, on a connection of its own, but runs nothing.
type drone struct {
	*client.Gateway
	id, sandbox, sandboxID string
	batches                atomic.Uint64
	loaded                 atomic.Pointer[loadedPolicy]
}

type loadedPolicy struct {
	hash    string
	version uint32
	at      time.Time
}

// A swarm's drone i runs sandbox i modulo their number.
type swarm struct {
	*fleet
	admin     *client.Gateway
	drones    []*drone
	sandboxes int
}

func (f *fleet) connect(endpoints, token string) *client.Gateway {
	gateway := must(client.NewRemoteGateway(client.Remote{Endpoints: endpoints, Token: token, TLS: must(pki.Files{Authority: f.directory + "/ca/ca.crt"}.Config())}))
	f.Cleanup(func() { gateway.Close() })
	return gateway
}

func atOnce(count int, work func(int)) {
	var group errgroup.Group
	group.SetLimit(50)
	for i := range count {
		group.Go(func() error { work(i); return nil })
	}
	check(group.Wait())
}

// newSwarm returns once each drone has its policy, and each sandbox its proposals.
func (f *fleet) newSwarm(drones, sandboxes int, endpointsOf func(drone int) string) *swarm {
	s := &swarm{f, f.connect(endpointsOf(0), f.token("admin", "--role", "admin")), make([]*drone, drones), sandboxes}
	ctx := f.Context()
	atOnce(drones, func(i int) {
		d := &drone{id: fmt.Sprint("host", i, "-1"), sandbox: fmt.Sprint("box", i%sandboxes)}
		token := must(s.admin.CreateToken(ctx, &controlv1.CreateTokenRequest{TokenName: d.id, Role: "agent", Sandboxes: []string{d.sandbox}}))
		d.Gateway = f.connect(endpointsOf(i), token.GetSecret())
		d.sandboxID = must(d.OpenSandbox(ctx, &controlv1.OpenSandboxRequest{Name: d.sandbox})).GetSandbox().GetMetadata().GetId()
		s.drones[i] = d
		go d.watch(ctx)
		for proposal := 0; i < sandboxes && proposal < proposalsPerSandbox; proposal++ {
			d.submit(ctx, proposal)
		}
	})
	s.awaitAgreement()
	return s
}

func (d *drone) watch(ctx context.Context) {
	for retry := (client.Backoff{}); ctx.Err() == nil; retry.Wait(ctx) {
		stream, err := d.WatchPolicy(ctx, &controlv1.WatchPolicyRequest{SandboxId: d.sandboxID, AgentId: d.id}, grpc.WaitForReady(true))
		for err == nil {
			var push *controlv1.WatchPolicyResponse
			if push, err = stream.Recv(); push.GetConfig().GetPolicy() != nil {
				retry.Reset()
				err = d.load(ctx, push.GetConfig())
			}
		}
	}
}

func (d *drone) load(ctx context.Context, config *sandboxv1.GetSandboxConfigResponse) error {
	must(policy.NewEngine(config.GetPolicy(), policy.Network{}))
	d.loaded.Store(&loadedPolicy{policy.Hash(config.GetPolicy()), config.GetVersion(), time.Now()})
	_, err := d.ReportPolicyStatus(ctx, &openshellv1.ReportPolicyStatusRequest{
		SandboxId: d.sandboxID, AgentId: d.id, Version: config.GetVersion(), Status: openshellv1.PolicyStatus_POLICY_STATUS_LOADED,
	})
	return err
}

// submit delivers one hit, however many tries that takes.
func (d *drone) submit(ctx context.Context, proposal int) {
	host := fmt.Sprint("h", proposal, ".example.com")
	name := text.RuleName(host, 443)
	request := &openshellv1.SubmitPolicyAnalysisRequest{Name: d.sandbox, SandboxId: d.sandboxID, SenderId: d.id, BatchNumber: d.batches.Add(1), ProposedChunks: []*openshellv1.PolicyChunk{{
		RuleName: name, Host: host, Port: 443, Binary: "/usr/bin/curl", DenialStage: "connect", TotalHits: new(int64(1)), Rationale: "Let curl connect to " + host + ":443 (HTTPS).",
		ProposedRule: &sandboxv1.NetworkPolicyRule{Endpoints: []*sandboxv1.NetworkEndpoint{{Host: host, Port: 443}}, Binaries: []*sandboxv1.NetworkBinary{{Path: "/usr/bin/curl"}}},
	}}}
	for retry := (client.Backoff{}); ctx.Err() == nil; retry.Wait(ctx) {
		if _, err := d.SubmitPolicyAnalysis(ctx, request); err == nil {
			return
		}
	}
}

// flood has every drone submit without a pause, until stop is called.
func (s *swarm) flood() (stop func()) {
	var stopped atomic.Bool
	var all sync.WaitGroup
	for i, d := range s.drones {
		all.Go(func() {
			for choices := rand.New(rand.NewPCG(uint64(i), 1)); !stopped.Load() && s.Context().Err() == nil; {
				d.submit(s.Context(), choices.IntN(proposalsPerSandbox))
			}
		})
	}
	return func() {
		stopped.Store(true)
		all.Wait()
	}
}

func (s *swarm) sent() (batches uint64) {
	for _, d := range s.drones {
		batches += d.batches.Load()
	}
	return batches
}

func (s *swarm) proposalsOf(sandbox int) []*openshellv1.PolicyChunk {
	return must(s.admin.GetDraftPolicy(s.Context(), &openshellv1.GetDraftPolicyRequest{Name: s.drones[sandbox].sandbox})).GetChunks()
}

func (s *swarm) awaitAgreement() {
	for sandbox := range s.sandboxes {
		hash := must(s.admin.GetSandboxConfig(s.Context(), &sandboxv1.GetSandboxConfigRequest{SandboxId: s.drones[sandbox].sandboxID})).GetPolicyHash()
		for i := sandbox; i < len(s.drones); i += s.sandboxes {
			s.eventually("every agent to have the right hash", func() bool { return s.drones[i].loaded.Load() != nil && s.drones[i].loaded.Load().hash == hash })
		}
	}
}

// surviveFaults kills a gateway, and later crashes Postgres, each while submissions and approvals are under way.
func surviveFaults(t testing.TB, drones, sandboxes int) (hits uint64, approvals int) {
	s := newFleet(t).newSwarm(drones, sandboxes, func(int) string { return bothGateways })
	var waiting []*openshellv1.ApproveDraftChunkRequest
	for i := range min(sandboxes, 9) {
		for _, proposal := range s.proposalsOf(i) {
			waiting = append(waiting, &openshellv1.ApproveDraftChunkRequest{Name: s.drones[i].sandbox, ChunkId: proposal.GetId()})
		}
	}
	stop, acknowledged := s.flood(), make(chan string)
	go func() {
		defer close(acknowledged)
		for _, request := range waiting {
			for retry := (client.Backoff{}); t.Context().Err() == nil; retry.Wait(t.Context()) {
				if _, err := s.admin.ApproveDraftChunk(t.Context(), request); err == nil {
					break
				}
			}
			acknowledged <- request.GetChunkId()
		}
	}()
	approved := map[string]bool{}
	for id := range acknowledged {
		switch approved[id] = true; len(approved) {
		case len(waiting) / 3:
			kill(s.gateways[0])
		case 2 * len(waiting) / 3:
			s.postgres.Crash()
		}
	}
	stop()
	s.eventually("every pooled connection to be new", func() bool {
		_, err := s.admin.ListSandboxes(t.Context(), &openshellv1.ListSandboxesRequest{})
		return err == nil
	})
	s.awaitAgreement()
	for sandbox := range sandboxes {
		for _, proposal := range s.proposalsOf(sandbox) {
			hits += uint64(proposal.GetTotalHits())
			s.expect(approved[proposal.GetId()] == (proposal.GetStatus() == "approved"), "chunk %s is %s", proposal.GetId(), proposal.GetStatus())
		}
	}
	s.expect(hits == s.sent(), "%d hits were sent, and %d are stored", s.sent(), hits)
	return hits, len(approved)
}

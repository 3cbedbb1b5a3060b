package gatewaysync

import (
	"context"
	"fmt"
	"log/slog"
	"net/netip"
	"slices"
	"strings"
	"sync"
	"sync/atomic"
	"testing"
	"testing/synctest"
	"time"

	"google.golang.org/grpc"
	"google.golang.org/grpc/codes"
	"google.golang.org/grpc/status"
	"google.golang.org/protobuf/proto"

	"github.com/openshell/openshell/agent/internal/advisor"
	"github.com/openshell/openshell/agent/internal/advisor/llm"
	"github.com/openshell/openshell/agent/internal/egress"
	"github.com/openshell/openshell/agent/internal/enforce"
	"github.com/openshell/openshell/agent/internal/report"
	"github.com/openshell/openshell/internal/access"
	"github.com/openshell/openshell/internal/client"
	"github.com/openshell/openshell/internal/leaktest"
	"github.com/openshell/openshell/policy"
	controlv1 "github.com/openshell/openshell/proto/openshell/control/v1"
	sandboxv1 "github.com/openshell/openshell/proto/openshell/sandbox/v1"
	openshellv1 "github.com/openshell/openshell/proto/openshell/v1"
)

func TestMain(m *testing.M) { leaktest.Main(m) }

const (
	pollInterval, flushInterval = time.Minute, 10 * time.Second
	// The gateway fails on any batch with a proposal for this host.
	poison = "poison.test"
)

var (
	errAway    = status.Error(codes.Unavailable, "away")
	errDeleted = status.Error(codes.NotFound, "no such sandbox")
)

type config = sandboxv1.GetSandboxConfigResponse

// revision returns one whose hash is the one host that it allows.
func revision(version uint32, host string) *config {
	rule := &sandboxv1.NetworkPolicyRule{
		Name:      "rule",
		Endpoints: []*sandboxv1.NetworkEndpoint{{Host: host, Port: 443}},
		Binaries:  []*sandboxv1.NetworkBinary{{Path: "/usr/bin/curl"}},
	}
	rules := map[string]*sandboxv1.NetworkPolicyRule{"rule": rule}
	return &config{Version: version, PolicyHash: host, Policy: &sandboxv1.SandboxPolicy{Version: 1, NetworkPolicies: rules}}
}

// A gateway has one sandbox. It is also that sandbox's runs, so that what both hear is in one order.
type gateway struct {
	openshellv1.OpenShellClient
	controlv1.ControlServiceClient
	// pushes takes nil to end the stream.
	pushes  chan *config
	commits atomic.Int32

	mu     sync.Mutex
	latest *config
	// err fails every call, unless it is nil.
	err     error
	heard   []string
	batches []uint64
}

func (g *gateway) set(latest *config, err error) {
	g.mu.Lock()
	defer g.mu.Unlock()
	g.latest, g.err = latest, err
}

func (g *gateway) get() (*config, error) {
	g.mu.Lock()
	defer g.mu.Unlock()
	return proto.CloneOf(g.latest), g.err
}

func (g *gateway) fail(err error) {
	latest, _ := g.get()
	g.set(latest, err)
}

func (g *gateway) push(latest *config) {
	g.set(latest, nil)
	g.pushes <- latest
}

func (g *gateway) hear(event string) {
	g.mu.Lock()
	defer g.mu.Unlock()
	g.heard = append(g.heard, event)
}

// call hears of an event, unless calls fail.
func (g *gateway) call(event string) error {
	_, err := g.get()
	if err == nil {
		g.hear(event)
	}
	return err
}

func (g *gateway) PolicyChanged()                          { g.hear("changed") }
func (g *gateway) SandboxDeleted()                         { g.hear("deleted") }
func (g *gateway) Checkpoint() func()                      { return func() { g.commits.Add(1) } }
func (g *gateway) LinkCheck() func(policy.Connection) bool { return nil }

func (g *gateway) GetSandboxConfig(_ context.Context, r *sandboxv1.GetSandboxConfigRequest, _ ...grpc.CallOption) (*config, error) {
	latest, err := g.get()
	if err != nil {
		return nil, err
	}
	if r.GetKnownVersion() == latest.GetVersion() {
		latest.Policy = nil
	}
	return latest, nil
}

type policyStream struct {
	grpc.ClientStream
	ctx    context.Context
	first  *config
	pushes <-chan *config
}

func (s *policyStream) Recv() (*controlv1.WatchPolicyResponse, error) {
	next := s.first
	s.first = nil
	if next == nil {
		select {
		case next = <-s.pushes:
		case <-s.ctx.Done():
		}
	}
	if next == nil {
		return nil, errAway
	}
	return &controlv1.WatchPolicyResponse{Config: next}, nil
}

func (g *gateway) WatchPolicy(
	ctx context.Context, _ *controlv1.WatchPolicyRequest, _ ...grpc.CallOption,
) (grpc.ServerStreamingClient[controlv1.WatchPolicyResponse], error) {
	latest, err := g.get()
	return &policyStream{ctx: ctx, first: latest, pushes: g.pushes}, err
}

func (g *gateway) ReportPolicyStatus(
	_ context.Context, r *openshellv1.ReportPolicyStatusRequest, _ ...grpc.CallOption,
) (*openshellv1.ReportPolicyStatusResponse, error) {
	name := strings.TrimPrefix(r.GetStatus().String(), "POLICY_STATUS_")
	why, _, _ := strings.Cut(r.GetLoadError(), ":")
	return nil, g.call(strings.TrimSpace(fmt.Sprintf("%s %d/%d %s", name, r.GetVersion(), r.GetRefusalsVersion(), why)))
}

// SubmitPolicyAnalysis gives each proposal its host as its id.
func (g *gateway) SubmitPolicyAnalysis(
	_ context.Context, r *openshellv1.SubmitPolicyAnalysisRequest, _ ...grpc.CallOption,
) (*openshellv1.SubmitPolicyAnalysisResponse, error) {
	g.mu.Lock()
	defer g.mu.Unlock()
	g.batches = append(g.batches, r.GetBatchNumber())
	if g.err != nil {
		return nil, g.err
	}
	response := &openshellv1.SubmitPolicyAnalysisResponse{}
	var stored []string
	for _, proposal := range r.GetProposedChunks() {
		if proposal.GetHost() == poison {
			return nil, status.Error(codes.Internal, "it cannot be stored")
		}
		response.Outcomes = append(response.Outcomes, &openshellv1.ChunkOutcome{ChunkId: proposal.GetHost(), Status: "pending"})
		stored = append(stored, fmt.Sprint(proposal.GetTotalHits(), " at ", proposal.GetHost()))
	}
	g.heard = append(g.heard, stored...)
	return response, nil
}

func (g *gateway) GetDraftPolicy(
	context.Context, *openshellv1.GetDraftPolicyRequest, ...grpc.CallOption,
) (*openshellv1.GetDraftPolicyResponse, error) {
	return &openshellv1.GetDraftPolicyResponse{}, nil
}

func (g *gateway) ReportHolds(
	_ context.Context, r *controlv1.ReportHoldsRequest, _ ...grpc.CallOption,
) (*controlv1.ReportHoldsResponse, error) {
	var holds []string
	for _, hold := range r.GetHolds() {
		holds = append(holds, fmt.Sprintf("%s for %d ms", hold.GetChunkId(), hold.GetLeaseMs()))
	}
	return nil, g.call(fmt.Sprint("holds ", holds))
}

func (g *gateway) LeaveSandbox(
	ctx context.Context, _ *controlv1.LeaveSandboxRequest, _ ...grpc.CallOption,
) (*controlv1.LeaveSandboxResponse, error) {
	if ctx.Err() != nil {
		return nil, ctx.Err()
	}
	return nil, g.call("left")
}

// A fixture is the syncer of a sandbox with one run. It needs a bubble.
type fixture struct {
	*Syncer
	t       *testing.T
	gateway *gateway
	run     *report.Run
	// stop is nil until start.
	stop func()
}

func newFixture(t *testing.T) *fixture {
	logger := slog.New(slog.DiscardHandler)
	enforcer, err := enforce.New(policy.Network{}, logger)
	if err != nil {
		t.Fatal(err)
	}
	g := &gateway{pushes: make(chan *config), latest: revision(1, "one.test")}
	noLookUp := func(context.Context, string, bool) []netip.Addr { return nil }
	c := &Client{
		Gateway: &client.Gateway{OpenShellClient: g, ControlServiceClient: g},
		AgentID: "agent", FlushInterval: flushInterval, PollInterval: pollInterval,
		Mapper: advisor.Mapper{Classify: new(egress.Network).Classify, LookUp: noLookUp},
		Model:  &llm.Queue{}, Metrics: report.NewMetrics(nil), Logger: logger,
	}
	sink := &report.Sink{Metrics: c.Metrics, Logger: logger}
	reports := sink.NewSandbox("id", "box")
	run := reports.AddRun(report.RunSetup{
		ID: "run", Expects: func(string, uint16) bool { return false }, CanReplace: func(string) bool { return false },
	})
	return &fixture{Syncer: c.NewSyncer(enforcer, reports, g), t: t, gateway: g, run: run}
}

func (f *fixture) start() {
	ctx, cancel := context.WithCancel(f.t.Context())
	var running sync.WaitGroup
	running.Go(func() { f.Run(ctx) })
	f.stop = func() {
		cancel()
		running.Wait()
	}
	f.t.Cleanup(f.stop)
}

// withSyncer runs a test in a bubble, once the first revision is in force.
func withSyncer(t *testing.T, test func(*testing.T, *fixture)) {
	synctest.Test(t, func(t *testing.T) {
		f := newFixture(t)
		f.start()
		f.wantHeard("changed", "LOADED 1/0")
		test(t, f)
	})
}

// take returns the events and the batches' numbers since its last call.
func (f *fixture) take() (heard []string, batches []uint64) {
	synctest.Wait()
	g := f.gateway
	g.mu.Lock()
	defer g.mu.Unlock()
	heard, batches = g.heard, g.batches
	g.heard, g.batches = nil, nil
	return heard, batches
}

func (f *fixture) wantHeard(want ...string) (batches []uint64) {
	f.t.Helper()
	heard, batches := f.take()
	if !slices.Equal(heard, want) {
		f.t.Errorf("heard %q, want %q", heard, want)
	}
	return batches
}

func (f *fixture) wantInForce(version uint32, host string) {
	f.t.Helper()
	synctest.Wait()
	if got := f.enforcer.Current(); got.Version != version || !got.Engine.Names(host) {
		f.t.Errorf("version %d for %s is in force, want %d for %s", got.Version, got.Hash, version, host)
	}
}

func denial(host string) access.Denial {
	return access.Denial{
		Subject: access.Subject{Program: "/usr/bin/curl"}, Access: access.Access{Host: host, Port: 443, Stage: access.Connect},
		Count: 1, Outcome: access.Denied, Cause: policy.NoRule, Proposable: true,
	}
}

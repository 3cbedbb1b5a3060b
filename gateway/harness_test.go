package gateway

import (
	"context"
	"database/sql"
	"fmt"
	"net/url"
	"path/filepath"
	"reflect"
	"strings"
	"sync"
	"sync/atomic"
	"testing"

	"github.com/prometheus/client_golang/prometheus"
	"google.golang.org/grpc/codes"
	"google.golang.org/grpc/status"
	"google.golang.org/protobuf/proto"

	"github.com/openshell/openshell/internal/client"
	"github.com/openshell/openshell/internal/peer"
	controlv1 "github.com/openshell/openshell/proto/openshell/control/v1"
	sandboxv1 "github.com/openshell/openshell/proto/openshell/sandbox/v1"
	openshellv1 "github.com/openshell/openshell/proto/openshell/v1"
)

const (
	curl   = "/usr/bin/curl"
	python = "/usr/bin/python3"
	bash   = "/usr/bin/bash"
)

type (
	chunk     = openshellv1.PolicyChunk
	approval  = openshellv1.DraftChunkApproval
	rule      = sandboxv1.NetworkPolicyRule
	submitted = openshellv1.SubmitPolicyAnalysisRequest
)

// A bench is a gateway on a database of its own, a client, and the sandbox that the helpers act on.
type bench struct {
	*client.Gateway
	t      testing.TB
	ctx    context.Context
	server *Gateway
	socket string
	// address is on loopback, without TLS.
	address  string
	registry *prometheus.Registry
	stop     func()
	name, id string
}

func sqliteFile(t testing.TB) string { return filepath.Join(t.TempDir(), "gateway.db") }

var databases atomic.Int64

// freshDatabase makes an empty database on a Postgres server.
func freshDatabase(t testing.TB, server string) string {
	name := fmt.Sprintf("test_%d", databases.Add(1))
	execute(t, server, "CREATE DATABASE "+name)
	address := must(url.Parse(server))(t)
	address.Path = "/" + name
	return address.String()
}

func execute(t testing.TB, database, statement string) {
	t.Helper()
	driver := "sqlite"
	if strings.HasPrefix(database, "postgres://") {
		driver = "pgx"
	}
	db := must(sql.Open(driver, database))(t)
	defer db.Close()
	must(db.ExecContext(t.Context(), statement))(t)
}

// start serves a database, with the sandbox "box" open. Each of tune runs before serving starts.
func start(t testing.TB, config Config, tune ...func(*Gateway)) *bench {
	t.Helper()
	b := &bench{t: t, ctx: t.Context(), socket: filepath.Join(t.TempDir(), "socket"), registry: prometheus.NewPedanticRegistry()}
	config.Metrics = b.registry
	b.server = must(Open(b.ctx, config))(t)
	for _, change := range tune {
		change(b.server)
	}
	listener := must(peer.Listen(b.socket))(t)
	remote := must(Listen("127.0.0.1:0", nil))(t)
	b.address = remote.Addr().String()
	serving, cancel := context.WithCancel(context.Background())
	served := make(chan error)
	go func() { served <- b.server.Serve(serving, listener, remote) }()
	b.Gateway = must(client.NewGateway(b.socket))(t)
	b.stop = sync.OnceFunc(func() {
		cancel()
		if err := <-served; err != nil {
			t.Errorf("Serve: %v", err)
		}
		if err := b.server.Close(); err != nil {
			t.Errorf("Close: %v", err)
		}
	})
	t.Cleanup(func() {
		b.Close()
		b.stop()
	})
	return b.in("box")
}

// in returns the bench for another sandbox, which it opens.
func (b *bench) in(name string) *bench {
	b.t.Helper()
	other := *b
	other.name = name
	other.id = must(b.OpenSandbox(b.ctx, &controlv1.OpenSandboxRequest{Name: name}))(b.t).GetSandbox().GetMetadata().GetId()
	return &other
}

func must[T any](value T, err error) func(testing.TB) T {
	return func(t testing.TB) T {
		t.Helper()
		if err != nil {
			t.Fatal(err)
		}
		return value
	}
}

func errorOf[T any](_ T, err error) error { return err }

func equal[T any](t testing.TB, what string, got, want T) {
	t.Helper()
	same := reflect.DeepEqual(got, want)
	if message, ok := any(got).(proto.Message); ok {
		same = proto.Equal(message, any(want).(proto.Message))
	}
	if !same {
		t.Errorf("%s:\n got %v\nwant %v", what, got, want)
	}
}

func contains(t testing.TB, what, got, part string) {
	t.Helper()
	if !strings.Contains(got, part) {
		t.Errorf("%s: %q lacks %q", what, got, part)
	}
}

func fails(t testing.TB, err error, code codes.Code, part string) {
	t.Helper()
	if status.Code(err) != code || !strings.Contains(status.Convert(err).Message(), part) {
		t.Errorf("got %v; want %v with %q", err, code, part)
	}
}

func allow(host string, port uint32, programs ...string) *rule {
	r := &rule{Endpoints: []*sandboxv1.NetworkEndpoint{{Host: host, Port: port}}}
	for _, path := range programs {
		r.Binaries = append(r.Binaries, &sandboxv1.NetworkBinary{Path: path})
	}
	return r
}

func policyOf(rules map[string]*rule) *sandboxv1.SandboxPolicy {
	return &sandboxv1.SandboxPolicy{NetworkPolicies: rules}
}

// denial returns a proposal with one hit on port 443, as the agent would send it.
func denial(host, program string, changes ...func(*chunk)) *chunk {
	c := &chunk{
		RuleName: "allow_" + strings.NewReplacer(".", "_", "-", "_").Replace(host) + "_443", ProposedRule: allow(host, 443, program),
		Host: host, Port: 443, Binary: program, DenialStage: "connect", TotalHits: new(int64(1)), Rationale: "It was denied.",
	}
	for _, change := range changes {
		change(c)
	}
	return c
}

func endpointOf(c *chunk) *sandboxv1.NetworkEndpoint { return c.GetProposedRule().GetEndpoints()[0] }

func hits(n int64) func(*chunk)       { return func(c *chunk) { c.TotalHits = &n } }
func origin(name string) func(*chunk) { return func(c *chunk) { c.Origin = name } }

func at(addresses ...string) func(*chunk) {
	return func(c *chunk) { endpointOf(c).AllowedIps, c.DenialStage = addresses, "ssrf" }
}

func under(ancestors ...string) func(*chunk) {
	return func(c *chunk) { c.Ancestors, c.CommonAncestors = ancestors, ancestors }
}

func getting(paths ...string) func(*chunk) {
	return func(c *chunk) {
		e := endpointOf(c)
		e.Protocol, e.Enforcement, c.DenialStage = "rest", "enforce", "l7"
		for _, path := range paths {
			e.Rules = append(e.Rules, &sandboxv1.L7Rule{Allow: &sandboxv1.L7Allow{Method: "GET", Path: path}})
		}
	}
}

func (b *bench) submit(proposals ...*chunk) *openshellv1.SubmitPolicyAnalysisResponse {
	b.t.Helper()
	return must(b.SubmitPolicyAnalysis(b.ctx, &submitted{Name: b.name, ProposedChunks: proposals}))(b.t)
}

// propose returns the id of the chunk that took a proposal, which must not be refused.
func (b *bench) propose(proposal *chunk) string {
	b.t.Helper()
	outcome := b.submit(proposal).GetOutcomes()[0]
	if outcome.GetRefusal() != "" {
		b.t.Fatalf("refused: %s", outcome.GetRefusal())
	}
	return outcome.GetChunkId()
}

func (b *bench) decide(verdict controlv1.Verdict, ids ...string) (*controlv1.DecideChunksResponse, error) {
	named := each(ids, func(id string) *approval { return &approval{ChunkId: id} })
	return b.DecideChunks(b.ctx, &controlv1.DecideChunksRequest{Name: b.name, Verdict: verdict, Chunks: named})
}

func (b *bench) approve(ids ...string) *controlv1.DecideChunksResponse {
	b.t.Helper()
	return must(b.decide(controlv1.Verdict_VERDICT_APPROVE, ids...))(b.t)
}

func (b *bench) reject(ids ...string) *controlv1.DecideChunksResponse {
	b.t.Helper()
	return must(b.decide(controlv1.Verdict_VERDICT_REJECT, ids...))(b.t)
}

// grant proposes and approves.
func (b *bench) grant(proposal *chunk) string {
	b.t.Helper()
	id := b.propose(proposal)
	b.approve(id)
	return id
}

func (b *bench) approveAll(includeFlagged bool, named ...*approval) (*openshellv1.ApproveAllDraftChunksResponse, error) {
	return b.ApproveAllDraftChunks(b.ctx, &openshellv1.ApproveAllDraftChunksRequest{Name: b.name, IncludeSecurityFlagged: includeFlagged, Approvals: named})
}

func (b *bench) setBase(rules map[string]*rule) *openshellv1.UpdateConfigResponse {
	b.t.Helper()
	return must(b.UpdateConfig(b.ctx, &openshellv1.UpdateConfigRequest{Name: b.name, Policy: policyOf(rules)}))(b.t)
}

func (b *bench) chunks(filter string) []*chunk {
	b.t.Helper()
	return must(b.GetDraftPolicy(b.ctx, &openshellv1.GetDraftPolicyRequest{Name: b.name, StatusFilter: filter}))(b.t).GetChunks()
}

func (b *bench) ids(filter string) []string {
	b.t.Helper()
	return each(b.chunks(filter), (*chunk).GetId)
}

func (b *bench) chunk(id string) *chunk {
	b.t.Helper()
	return must(b.GetChunk(b.ctx, &controlv1.GetChunkRequest{Name: b.name, ChunkId: id}))(b.t).GetChunk()
}

func (b *bench) config() *sandboxv1.GetSandboxConfigResponse {
	b.t.Helper()
	return must(b.GetSandboxConfig(b.ctx, &sandboxv1.GetSandboxConfigRequest{SandboxId: b.id}))(b.t)
}

func (b *bench) revision(version uint32) *openshellv1.GetSandboxPolicyStatusResponse {
	b.t.Helper()
	return must(b.GetSandboxPolicyStatus(b.ctx, &openshellv1.GetSandboxPolicyStatusRequest{Name: b.name, Version: version}))(b.t)
}

func (b *bench) history() []*openshellv1.DraftHistoryEntry {
	b.t.Helper()
	return must(b.GetDraftHistory(b.ctx, &openshellv1.GetDraftHistoryRequest{Name: b.name}))(b.t).GetEntries()
}

// events returns the history's types, joined by spaces.
func (b *bench) events() string {
	b.t.Helper()
	return strings.Join(each(b.history(), (*openshellv1.DraftHistoryEntry).GetEventType), " ")
}

// state returns all that can be read about the sandbox.
func (b *bench) state() string {
	b.t.Helper()
	sandboxes := must(b.ListSandboxes(b.ctx, &openshellv1.ListSandboxesRequest{}))(b.t)
	return fmt.Sprint(sandboxes, b.chunks(""), b.config(), b.revision(0), b.history())
}

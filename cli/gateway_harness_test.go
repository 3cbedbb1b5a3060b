package cli

import (
	"context"
	"fmt"
	"os"
	"strings"
	"sync"
	"testing"

	"github.com/openshell/openshell/gateway"
	"github.com/openshell/openshell/internal/client"
	"github.com/openshell/openshell/internal/instance"
	"github.com/openshell/openshell/internal/peer"
	controlv1 "github.com/openshell/openshell/proto/openshell/control/v1"
	sandboxv1 "github.com/openshell/openshell/proto/openshell/sandbox/v1"
	openshellv1 "github.com/openshell/openshell/proto/openshell/v1"
)

// A gatewayShell is a shell with a real gateway, in the directory of the sandbox "app".
type gatewayShell struct {
	*shell
	rpc *client.Gateway
	id  string
}

func newProject(t *testing.T) *gatewayShell {
	t.Helper()
	p := newGateway(t)
	p.id = p.open("app", p.directory)
	return p
}

func newGateway(t *testing.T) *gatewayShell {
	t.Helper()
	s := newShell(t)
	inst, err := instance.At(s.home)
	s.ok(err)
	s.ok(inst.Create())
	server, err := gateway.Open(t.Context(), gateway.Config{Database: inst.Database()})
	s.ok(err)
	listener, err := peer.Listen(inst.GatewaySocket())
	s.ok(err)
	served := make(chan error, 1)
	go func() { served <- server.Serve(t.Context(), listener) }()
	rpc, err := client.NewGateway(inst.GatewaySocket())
	s.ok(err)
	t.Cleanup(func() {
		rpc.Close()
		s.ok(<-served)
		s.ok(server.Close())
	})
	return &gatewayShell{shell: s, rpc: rpc}
}

func (p *gatewayShell) open(name, directory string) (id string) {
	p.Helper()
	place := &controlv1.Place{Directory: directory, OwnerUid: uint32(os.Getuid())}
	opened, err := p.rpc.OpenSandbox(p.Context(), &controlv1.OpenSandboxRequest{Name: name, Place: place})
	p.ok(err)
	return opened.GetSandbox().GetMetadata().GetId()
}

func proposal(host, program string, addresses ...string) *openshellv1.PolicyChunk {
	name := fmt.Sprintf("allow_%s_443", strings.ReplaceAll(host, ".", "_"))
	return &openshellv1.PolicyChunk{
		RuleName: name, Host: host, Port: 443, Binary: program, HitCount: 1, DenialStage: "connect", Rationale: "It was denied.",
		ProposedRule: &sandboxv1.NetworkPolicyRule{
			Name:      name,
			Endpoints: []*sandboxv1.NetworkEndpoint{{Host: host, Port: 443, AllowedIps: addresses}},
			Binaries:  []*sandboxv1.NetworkBinary{{Path: program}},
		},
	}
}

func (p *gatewayShell) submit(proposal *openshellv1.PolicyChunk) (id string) {
	p.Helper()
	request := &openshellv1.SubmitPolicyAnalysisRequest{Name: "app", ProposedChunks: []*openshellv1.PolicyChunk{proposal}}
	response, err := p.rpc.SubmitPolicyAnalysis(p.Context(), request)
	if err != nil || len(response.GetAcceptedChunkIds()) != 1 {
		p.Fatalf("submit: %v, %v", response, err)
	}
	return response.GetAcceptedChunkIds()[0]
}

// deny proposes that curl reach a host, and returns the proposal's id.
func (p *gatewayShell) deny(host string, addresses ...string) string {
	p.Helper()
	return p.submit(proposal(host, curlPath, addresses...))
}

func (p *gatewayShell) proposals() []proposalJSON {
	p.Helper()
	return decoded[struct{ Chunks []proposalJSON }](p.run("rule get app -o json")).Chunks
}

func (p *gatewayShell) expectStatus(want string, ids ...string) {
	p.Helper()
	statuses := map[string]string{}
	for _, proposal := range p.proposals() {
		statuses[proposal.ID] = proposal.Status
	}
	for _, id := range ids {
		if statuses[id] != want {
			p.Errorf("chunk %s is %q, want %q", id, statuses[id], want)
		}
	}
}

// startAgent plays an agent on whose host every approved name leads to 10.0.0.7.
// With a loadError, it fails to load every revision but the first.
func (p *gatewayShell) startAgent(loadError string) {
	p.Helper()
	ctx := p.Context()
	stream, err := p.rpc.WatchPolicy(ctx, &controlv1.WatchPolicyRequest{SandboxId: p.id, AgentId: "test"})
	p.ok(err)
	step := func(loadError string) error {
		update, err := stream.Recv()
		if err != nil {
			return err
		}
		return p.actAsAgent(ctx, update.GetConfig(), loadError)
	}
	p.ok(step(""))
	var running sync.WaitGroup
	running.Go(func() {
		for ctx.Err() == nil {
			if err := step(loadError); err != nil && ctx.Err() == nil {
				p.Errorf("agent: %v", err)
				return
			}
		}
	})
	p.Cleanup(running.Wait)
}

func (p *gatewayShell) actAsAgent(ctx context.Context, config *sandboxv1.GetSandboxConfigResponse, loadError string) error {
	report := &openshellv1.ReportPolicyStatusRequest{SandboxId: p.id, AgentId: "test", Version: config.GetVersion(), LoadError: loadError}
	report.Status = openshellv1.PolicyStatus_POLICY_STATUS_LOADED
	if loadError != "" {
		report.Status = openshellv1.PolicyStatus_POLICY_STATUS_FAILED
	}
	if _, err := p.rpc.ReportPolicyStatus(ctx, report); err != nil {
		return err
	}
	for _, grant := range config.GetUncheckedGrants() {
		proposal := proposal(grant.GetHost(), grant.GetBinary(), "10.0.0.7")
		proposal.DenialStage = "ssrf"
		request := &openshellv1.SubmitPolicyAnalysisRequest{Name: "app", ProposedChunks: []*openshellv1.PolicyChunk{proposal}}
		if _, err := p.rpc.SubmitPolicyAnalysis(ctx, request); err != nil {
			return err
		}
		if _, err := p.rpc.ReportChecks(ctx, &controlv1.ReportChecksRequest{SandboxId: p.id, CheckedChunkIds: []string{grant.GetChunkId()}}); err != nil {
			return err
		}
	}
	return nil
}

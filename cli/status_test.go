package cli

import (
	"context"
	"slices"
	"strings"
	"sync/atomic"
	"testing"

	"google.golang.org/grpc"
	"google.golang.org/grpc/codes"
	"google.golang.org/grpc/status"

	"github.com/openshell/openshell/internal/client"
	"github.com/openshell/openshell/internal/instance"
	"github.com/openshell/openshell/internal/peer"
	agentv1 "github.com/openshell/openshell/proto/openshell/agent/v1"
)

const closedRunWarning = "the command \x1b[2Jmake has no network; start it again"

// An agentWithClosedRun is an agent that could not take over a run.
type agentWithClosedRun struct {
	agentv1.UnimplementedAgentServiceServer
	socket  string
	watches atomic.Int32
}

func (*agentWithClosedRun) GetAgentStatus(context.Context, *agentv1.GetAgentStatusRequest) (*agentv1.GetAgentStatusResponse, error) {
	return &agentv1.GetAgentStatusResponse{Pid: 1, GatewayConnected: true, Warnings: []string{closedRunWarning}}, nil
}

func (a *agentWithClosedRun) WatchRun(*agentv1.WatchRunRequest, grpc.ServerStreamingServer[agentv1.WatchRunResponse]) error {
	a.watches.Add(1)
	return status.Error(codes.FailedPrecondition, closedRunWarning)
}

func (p *gatewayShell) serveAgentWithClosedRun() *agentWithClosedRun {
	p.Helper()
	inst, err := instance.At(p.home)
	p.ok(err)
	agent := &agentWithClosedRun{socket: inst.AgentSocket()}
	listener, err := peer.Listen(agent.socket)
	p.ok(err)
	server := grpc.NewServer()
	agentv1.RegisterAgentServiceServer(server, agent)
	go func() { _ = server.Serve(listener) }()
	p.Cleanup(server.Stop)
	return agent
}

func TestStatusAndDoctorShowTheAgentsWarnings(t *testing.T) {
	p := newGateway(t)
	p.run("status -o json").exits(0).prints(`"warnings": []`)
	p.serveAgentWithClosedRun()
	p.run("status").exits(0).prints("Warning:", "has no network; start it again")
	p.run("doctor").says("warning:", "has no network; start it again")
	shown := decoded[statusJSON](p.run("status -o json").exits(0))
	if !slices.Equal(shown.Warnings, []string{closedRunWarning}) {
		t.Errorf("the warnings are %q", shown.Warnings)
	}
}

func TestARunThatWasNotTakenOverSaysSoOnce(t *testing.T) {
	p := newGateway(t)
	agent := p.serveAgentWithClosedRun()
	daemon, err := client.NewAgent(agent.socket)
	p.ok(err)
	defer daemon.Close()
	r := &runner{app: &app{stderr: p.capture()}, quiet: true}

	watch := r.watch(t.Context(), daemon, "app", "run")
	defer watch.stop()
	notice := <-watch.notices
	if !strings.HasSuffix(notice, "has no network; start it again") || strings.Contains(notice, "\x1b") {
		t.Errorf("the notice is %q", notice)
	}
	if summary := r.summarize(watch, "app"); summary != nil {
		t.Errorf("there is a summary: %v", summary)
	}
	if more := p.captured(r.stderr); more != "" {
		t.Errorf("at its end it also says %q", more)
	}
	if n := agent.watches.Load(); n != 1 {
		t.Errorf("it asked the agent %d times", n)
	}
}

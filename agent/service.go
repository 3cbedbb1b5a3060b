package agent

import (
	"cmp"
	"context"
	"fmt"
	"os"
	"slices"

	"google.golang.org/grpc"
	"google.golang.org/grpc/codes"
	"google.golang.org/grpc/status"

	"github.com/openshell/openshell/internal/door"
	"github.com/openshell/openshell/internal/version"
	agentv1 "github.com/openshell/openshell/proto/openshell/agent/v1"
)

// GetAgentStatus implements the service.
func (a *Agent) GetAgentStatus(_ context.Context, request *agentv1.GetAgentStatusRequest) (*agentv1.GetAgentStatusResponse, error) {
	response := &agentv1.GetAgentStatusResponse{
		Pid: int32(os.Getpid()), Version: version.String(), Settings: a.config.Settings, GatewayConnected: a.link.Connected(),
		ProxyAddress: fmt.Sprintf("127.0.0.1:%d", a.proxy.Port), Protections: a.boundary.protections(), Attachments: a.attachments(),
		AgentId: a.link.AgentID,
	}
	for _, s := range a.activeSandboxes() {
		health := &agentv1.SandboxHealth{Name: s.Name, Runs: uint32(len(s.Runs())), PolicyVersion: s.Revision().Version}
		if err := s.feed.LoadError(); err != nil {
			health.LoadError = err.Error()
		}
		response.Sandboxes = append(response.Sandboxes, health)
		if s.ID == request.GetCommandsOf() {
			response.Commands = a.commandsOf(s)
		}
	}
	slices.SortFunc(response.Sandboxes, func(x, y *agentv1.SandboxHealth) int { return cmp.Compare(x.GetName(), y.GetName()) })
	return response, nil
}

// WatchRun implements the service.
func (a *Agent) WatchRun(request *agentv1.WatchRunRequest, stream grpc.ServerStreamingServer[agentv1.WatchRunResponse]) error {
	caller, err := door.Caller(stream.Context())
	if err != nil {
		return err
	}
	run := a.findRun(request.GetRunId())
	if run == nil || (caller.UID != run.Caller && caller.UID != 0) {
		return status.Errorf(codes.NotFound, "you have no run %.40q", request.GetRunId())
	}
	if err := stream.SendHeader(nil); err != nil {
		return err
	}
	return run.Watch(stream.Context(), stream.Send)
}

// WatchDenials implements the service.
func (a *Agent) WatchDenials(request *agentv1.WatchDenialsRequest, stream grpc.ServerStreamingServer[agentv1.WatchDenialsResponse]) error {
	a.CountDenials()
	return a.registry.Journal.Watch(stream.Context(), request.GetSandboxId(), request.GetFollow(), stream.Send)
}

// Shutdown implements the service. The process ends soon after it returns.
func (a *Agent) Shutdown(ctx context.Context, _ *agentv1.ShutdownRequest) (*agentv1.ShutdownResponse, error) {
	caller, err := door.Caller(ctx)
	if err != nil {
		return nil, err
	}
	if len(a.attachments()) > 0 && caller.UID != 0 {
		return nil, status.Error(codes.PermissionDenied, "this would detach workloads, which only root may do; use sudo")
	}
	a.config.Logger.Info("shutting down", "actor", caller.Name())
	a.refuseRuns()
	detached, err := a.detachAll(func(attachment) bool { return true })
	a.warn("cgroup not detached", err)
	ended := a.endRuns()
	defer a.shutdown()
	if err := a.layout.remove(); err != nil {
		return nil, status.Errorf(codes.Internal, "remove the cgroups and pins: %v", err)
	}
	return &agentv1.ShutdownResponse{Pid: int32(os.Getpid()), RunsEnded: ended, Detached: detached}, nil
}

package agent

import (
	"context"
	"os"

	"google.golang.org/grpc"
	"google.golang.org/grpc/codes"
	"google.golang.org/grpc/status"

	"github.com/openshell/openshell/agent/internal/dns"
	"github.com/openshell/openshell/agent/internal/egress"
	"github.com/openshell/openshell/internal/cgroup"
	"github.com/openshell/openshell/internal/localauth"
	"github.com/openshell/openshell/internal/peer"
	"github.com/openshell/openshell/internal/version"
	agentv1 "github.com/openshell/openshell/proto/openshell/agent/v1"
)

// GetAgentStatus describes the agent and its workloads.
func (a *Agent) GetAgentStatus(ctx context.Context, request *agentv1.GetAgentStatusRequest) (*agentv1.GetAgentStatusResponse, error) {
	response := a.workloads.Status(request.GetCommandsOf())
	if request.TryHome != nil {
		caller, err := localauth.Caller(ctx)
		if err != nil {
			return nil, err
		}
		response.Protections = append(response.Protections, a.workloads.TryFiles(caller, string(request.GetTryHome()))...)
	}
	response.Pid, response.Version, response.Settings = int32(os.Getpid()), version.String(), a.config.Settings
	response.AgentId, response.GatewayConnected = a.gateway.AgentID, a.gateway.Connected()
	return response, nil
}

// DescribeDestination says what this host would tell the policy engine of a destination. It sends no query.
func (a *Agent) DescribeDestination(_ context.Context, request *agentv1.DescribeDestinationRequest) (*agentv1.DescribeDestinationResponse, error) {
	host, port := dns.Fold(request.GetHost()), uint16(request.GetPort())
	addresses, err := a.network.Classify(egress.Literal(host), port)
	if err != nil {
		return nil, err
	}
	response := &agentv1.DescribeDestinationResponse{Host: host, Reserved: a.network.IsReserved(host, port), Classes: map[string]string{}}
	for _, address := range addresses {
		response.Classes[address.IP.String()] = string(address.Class)
	}
	return response, nil
}

// StartRun starts a command in a sandbox, as its caller.
func (a *Agent) StartRun(ctx context.Context, request *agentv1.StartRunRequest) (*agentv1.StartRunResponse, error) {
	caller, err := localauth.Caller(ctx)
	if err != nil {
		return nil, err
	}
	response, err := a.workloads.Start(ctx, caller, request)
	if err != nil {
		return nil, err
	}
	response.Settings = a.config.Settings
	return response, nil
}

// WatchRun sends a run's notices, and at its end the summary.
func (a *Agent) WatchRun(request *agentv1.WatchRunRequest, stream grpc.ServerStreamingServer[agentv1.WatchRunResponse]) error {
	caller, err := localauth.Caller(stream.Context())
	if err != nil {
		return err
	}
	found := func() error { return stream.SendHeader(nil) }
	return a.workloads.Watch(stream.Context(), request.GetRunId(), caller.UID, found, stream.Send)
}

// WatchDenials sends a sandbox's recent denials.
func (a *Agent) WatchDenials(request *agentv1.WatchDenialsRequest, stream grpc.ServerStreamingServer[agentv1.WatchDenialsResponse]) error {
	a.workloads.Sweep()
	return a.reports.Recent.Watch(stream.Context(), request.GetSandboxId(), request.GetFollow(), stream.Send)
}

// AttachCgroup confines a service or containers.
func (a *Agent) AttachCgroup(ctx context.Context, request *agentv1.AttachCgroupRequest) (*agentv1.AttachCgroupResponse, error) {
	caller, err := rootCaller(ctx)
	if err != nil {
		return nil, err
	}
	return a.workloads.Attach(ctx, caller.PID, request)
}

// DetachCgroups undoes AttachCgroup.
func (a *Agent) DetachCgroups(ctx context.Context, request *agentv1.DetachCgroupsRequest) (*agentv1.DetachCgroupsResponse, error) {
	if _, err := rootCaller(ctx); err != nil {
		return nil, err
	}
	detached, err := a.workloads.Detach(ctx, request.GetSandbox(), cgroup.Group(request.GetCgroup()))
	return &agentv1.DetachCgroupsResponse{Detached: detached}, err
}

func rootCaller(ctx context.Context) (peer.Peer, error) {
	caller, err := localauth.Caller(ctx)
	if err == nil && caller.UID != 0 {
		err = status.Error(codes.PermissionDenied, "only root can attach and detach; use sudo")
	}
	return caller, err
}

// Shutdown ends every command, and detaches the workloads or leaves them closed. The process ends soon after it returns.
func (a *Agent) Shutdown(ctx context.Context, request *agentv1.ShutdownRequest) (*agentv1.ShutdownResponse, error) {
	caller, err := localauth.Caller(ctx)
	if err != nil {
		return nil, err
	}
	response, err := a.workloads.Shutdown(caller.UID, request.GetDetach())
	if status.Code(err) != codes.PermissionDenied {
		a.config.Logger.Info("shutting down", "actor", caller.Name())
		a.shutdown()
	}
	return response, err
}

package agent

import (
	"context"

	"google.golang.org/grpc"

	"github.com/openshell/openshell/agent/internal/workload"
	"github.com/openshell/openshell/internal/localauth"
	agentv1 "github.com/openshell/openshell/proto/openshell/agent/v1"
)

// runService serves the calls about running commands, each for its caller.
type runService struct {
	agentv1.UnimplementedRunServiceServer
	workloads *workload.Manager
}

func (s runService) ListRuns(ctx context.Context, _ *agentv1.ListRunsRequest) (*agentv1.ListRunsResponse, error) {
	caller, err := localauth.Caller(ctx)
	if err != nil {
		return nil, err
	}
	return &agentv1.ListRunsResponse{Runs: s.workloads.Runs(caller.UID)}, nil
}

func (s runService) WatchHolds(request *agentv1.WatchHoldsRequest, stream grpc.ServerStreamingServer[agentv1.WatchHoldsResponse]) error {
	caller, err := localauth.Caller(stream.Context())
	if err != nil {
		return err
	}
	return s.workloads.WatchHolds(stream.Context(), request.GetRunId(), caller.UID, stream.Send)
}

func (s runService) AllowForRun(ctx context.Context, request *agentv1.AllowForRunRequest) (*agentv1.AllowForRunResponse, error) {
	caller, err := localauth.Caller(ctx)
	if err != nil {
		return nil, err
	}
	return &agentv1.AllowForRunResponse{}, s.workloads.AllowForRun(caller.UID, request)
}

func (s runService) WatchSecrets(request *agentv1.WatchSecretsRequest, stream grpc.ServerStreamingServer[agentv1.WatchSecretsResponse]) error {
	caller, err := localauth.Caller(stream.Context())
	if err != nil {
		return err
	}
	return s.workloads.WatchSecrets(stream.Context(), request.GetRunId(), caller.UID, stream.Send)
}

func (s runService) GiveSecret(ctx context.Context, request *agentv1.GiveSecretRequest) (*agentv1.GiveSecretResponse, error) {
	caller, err := localauth.Caller(ctx)
	if err != nil {
		return nil, err
	}
	return &agentv1.GiveSecretResponse{}, s.workloads.GiveSecret(caller.UID, request)
}

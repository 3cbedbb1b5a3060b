package gateway

import (
	"context"
	"os"

	"github.com/openshell/openshell/gateway/internal/auth"
	"github.com/openshell/openshell/internal/version"
	controlv1 "github.com/openshell/openshell/proto/openshell/control/v1"
	openshellv1 "github.com/openshell/openshell/proto/openshell/v1"
)

func (s *service) Health(_ context.Context, _ *openshellv1.HealthRequest) (*openshellv1.HealthResponse, error) {
	response := &openshellv1.HealthResponse{
		Status: openshellv1.ServiceStatus_SERVICE_STATUS_HEALTHY, Version: version.String(),
	}
	if s.health.check(0) != nil {
		response.Status = openshellv1.ServiceStatus_SERVICE_STATUS_UNHEALTHY
	}
	return response, nil
}

func (s *service) GetGatewayStatus(
	ctx context.Context, _ *controlv1.GetGatewayStatusRequest,
) (*controlv1.GetGatewayStatusResponse, error) {
	return &controlv1.GetGatewayStatusResponse{
		Pid: int32(os.Getpid()), Version: version.String(), Settings: s.config.Settings, DatabaseError: s.databaseError(),
		Caller: actorOf(ctx), Role: string(auth.CallerOf(ctx).Role),
	}, nil
}

func (s *service) databaseError() string {
	if err := s.health.check(0); err != nil {
		return err.Error()
	}
	return ""
}

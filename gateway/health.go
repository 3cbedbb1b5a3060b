package gateway

import (
	"context"
	"slices"
	"sync"
	"time"

	"google.golang.org/grpc"
	"google.golang.org/grpc/codes"
	"google.golang.org/grpc/health/grpc_health_v1"
	"google.golang.org/grpc/status"

	"github.com/openshell/openshell/gateway/internal/store"
	controlv1 "github.com/openshell/openshell/proto/openshell/control/v1"
	openshellv1 "github.com/openshell/openshell/proto/openshell/v1"
)

// How old a result the standard health service gives. Its Check needs no credential, and a whole fleet watches it.
const healthMaxAge = time.Second

// A databaseHealth checks the database when it is asked to, so that an idle gateway writes nothing.
// All reports of health come from it. Callers that ask at the same time share one check.
type databaseHealth struct {
	store     *store.Store
	gatewayID string

	mu      sync.Mutex
	checked time.Time
	err     error
}

// check returns why the database would not take a change, or nil. The result is at most maxAge old.
func (h *databaseHealth) check(maxAge time.Duration) error {
	oldest := time.Now().Add(-maxAge)
	h.mu.Lock()
	defer h.mu.Unlock()
	if h.checked.Before(oldest) {
		h.err = h.store.Check(context.Background(), h.gatewayID)
		h.checked = time.Now()
	}
	return h.err
}

// A healthService is the standard grpc.health.v1 service. All of the gateway's services have one state.
type healthService struct {
	grpc_health_v1.UnsafeHealthServer
	*service
}

// The empty name stands for the whole server.
var healthNames = []string{
	"", openshellv1.OpenShell_ServiceDesc.ServiceName, controlv1.ControlService_ServiceDesc.ServiceName,
}

type healthResponse = grpc_health_v1.HealthCheckResponse

func (h healthService) stateOf(name string) *healthResponse {
	switch {
	case !slices.Contains(healthNames, name):
		return &healthResponse{Status: grpc_health_v1.HealthCheckResponse_SERVICE_UNKNOWN}
	case h.isStopping(), h.health.check(healthMaxAge) != nil:
		return &healthResponse{Status: grpc_health_v1.HealthCheckResponse_NOT_SERVING}
	}
	return &healthResponse{Status: grpc_health_v1.HealthCheckResponse_SERVING}
}

func (h healthService) Check(_ context.Context, request *grpc_health_v1.HealthCheckRequest) (*healthResponse, error) {
	if !slices.Contains(healthNames, request.GetService()) {
		return nil, status.Error(codes.NotFound, "unknown service")
	}
	return h.stateOf(request.GetService()), nil
}

func (h healthService) List(
	context.Context, *grpc_health_v1.HealthListRequest,
) (*grpc_health_v1.HealthListResponse, error) {
	state, states := h.stateOf(""), map[string]*healthResponse{}
	for _, name := range healthNames {
		states[name] = state
	}
	return &grpc_health_v1.HealthListResponse{Statuses: states}, nil
}

func (h healthService) Watch(
	request *grpc_health_v1.HealthCheckRequest, stream grpc.ServerStreamingServer[healthResponse],
) error {
	var sent *healthResponse
	for ticks := time.Tick(healthMaxAge); ; {
		wasStopping := h.isStopping()
		state := h.stateOf(request.GetService())
		if state.GetStatus() != sent.GetStatus() {
			if err := stream.Send(state); err != nil {
				return err
			}
			sent = state
		}
		if wasStopping {
			return errStopping
		}
		select {
		case <-ticks:
		case <-h.stopping:
		case <-stream.Context().Done():
			return stream.Context().Err()
		}
	}
}

package gateway

import (
	"context"

	"google.golang.org/grpc/codes"
	"google.golang.org/grpc/status"

	controlv1 "github.com/openshell/openshell/proto/openshell/control/v1"
)

func (s *service) AddChunks(context.Context, *controlv1.AddChunksRequest) (*controlv1.AddChunksResponse, error) {
	return nil, status.Error(codes.Unimplemented, "ready-made proposals are not stored yet")
}

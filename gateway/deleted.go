package gateway

import (
	"context"

	"github.com/google/uuid"
	"google.golang.org/grpc/codes"
	"google.golang.org/grpc/status"

	"github.com/openshell/openshell/gateway/internal/store"
	"github.com/openshell/openshell/internal/apiconst"
	controlv1 "github.com/openshell/openshell/proto/openshell/control/v1"
)

func (s *service) FindDeletedSandboxes(
	ctx context.Context, request *controlv1.FindDeletedSandboxesRequest,
) (*controlv1.FindDeletedSandboxesResponse, error) {
	if len(request.GetSandboxIds()) > apiconst.MaxDeletionQueries {
		return nil, status.Errorf(codes.InvalidArgument, "a call may ask about at most %d sandboxes", apiconst.MaxDeletionQueries)
	}
	response := &controlv1.FindDeletedSandboxesResponse{}
	err := s.store.View(ctx, func(tx store.Tx) error {
		for _, id := range request.GetSandboxIds() {
			if uuid.Validate(id) != nil {
				continue
			}
			wasDeleted, err := tx.WasDeleted(id)
			if err != nil {
				return err
			}
			if wasDeleted {
				response.SandboxIds = append(response.SandboxIds, id)
			}
		}
		return nil
	})
	return response, err
}

package gateway

import (
	"context"

	controlv1 "github.com/openshell/openshell/proto/openshell/control/v1"
)

func (s *service) AddChunks(ctx context.Context, request *controlv1.AddChunksRequest) (*controlv1.AddChunksResponse, error) {
	terms, err := termsOf(ctx, request.GetDurationMs(), request.GetEverywhere())
	if err != nil {
		return nil, err
	}
	added, err := s.reviews.Add(ctx, actorOf(ctx), request, terms)
	if err != nil {
		return nil, err
	}
	s.announce(actorOf(ctx), added.Decisions)
	return &controlv1.AddChunksResponse{
		Chunks: each(added.Proposals, proposalMessage), Decided: each(added.Decided, decidedMessage),
		Rollout: s.awaitAllRollouts(ctx, added.Decisions),
	}, nil
}

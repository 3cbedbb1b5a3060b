package gateway

import (
	"context"
	"slices"

	"google.golang.org/grpc"
	"google.golang.org/grpc/codes"
	"google.golang.org/grpc/status"

	"github.com/openshell/openshell/gateway/internal/review"
	"github.com/openshell/openshell/gateway/internal/store"
	"github.com/openshell/openshell/gateway/internal/watch"
	controlv1 "github.com/openshell/openshell/proto/openshell/control/v1"
	sandboxv1 "github.com/openshell/openshell/proto/openshell/sandbox/v1"
)

var errStopping = status.Error(codes.Unavailable, "the gateway is stopping")

func (s *service) WatchPolicy(
	request *controlv1.WatchPolicyRequest, stream grpc.ServerStreamingServer[controlv1.WatchPolicyResponse],
) error {
	if err := review.CheckAgentID(request.GetAgentId()); err != nil {
		return err
	}
	ctx := stream.Context()
	id, err := s.idOf(ctx, review.WithID(request.GetSandboxId()))
	if err != nil {
		return err
	}
	unregister, err := s.registerAgent(ctx, id, request.GetAgentId())
	if err != nil {
		return err
	}
	defer unregister()
	s.metrics.watchers.Inc()
	defer s.metrics.watchers.Dec()
	var unchecked []string
	next := &sandboxv1.GetSandboxConfigRequest{SandboxId: id}
	interest := watch.Interest{
		SandboxID: id, Topics: watch.Policy | watch.Refusals | watch.Unchecked, AgentID: request.GetAgentId(),
	}
	return s.follow(ctx, interest, func() (bool, error) {
		config, err := s.GetSandboxConfig(ctx, next)
		if err != nil {
			return false, err
		}
		before := unchecked
		unchecked = each(config.GetUncheckedGrants(), (*sandboxv1.Grant).GetChunkId)
		if config.GetVersion() == next.KnownVersion && config.GetRefusalsVersion() == next.KnownRefusalsVersion &&
			slices.Equal(before, unchecked) {
			return false, nil
		}
		next.KnownVersion, next.KnownRefusalsVersion = config.GetVersion(), config.GetRefusalsVersion()
		return false, stream.Send(&controlv1.WatchPolicyResponse{Config: config})
	})
}

func (s *service) WatchChanges(
	request *controlv1.WatchChangesRequest, stream grpc.ServerStreamingServer[controlv1.WatchChangesResponse],
) (err error) {
	if err := review.CheckAgentID(request.GetAgentId()); err != nil {
		return err
	}
	ctx := stream.Context()
	interest := watch.Interest{Topics: watch.Records, AgentID: request.GetAgentId()}
	if interest.AgentID != "" {
		interest.Topics = watch.Unchecked
	}
	if request.GetName() != "" {
		if interest.SandboxID, err = s.idOf(ctx, review.Named(request.GetName())); err != nil {
			return err
		}
	}
	return s.follow(ctx, interest, func() (bool, error) {
		ids, err := s.uncheckedSandboxIDs(ctx, interest.SandboxID)
		if err != nil {
			return false, err
		}
		return false, stream.Send(&controlv1.WatchChangesResponse{UncheckedSandboxIds: ids})
	})
}

// uncheckedSandboxIDs returns the sandboxes that have unchecked grants. Given an id, it looks at
// that one alone, since the caller may have no business with the others.
func (s *service) uncheckedSandboxIDs(ctx context.Context, only string) (ids []string, err error) {
	if only == "" {
		err = s.store.View(ctx, func(tx store.Tx) (err error) {
			ids, err = tx.UncheckedSandboxIDs()
			return err
		})
		return ids, err
	}
	err = s.reviews.View(ctx, review.WithID(only), func(tx store.Tx, _ store.Sandbox) error {
		unchecked, err := tx.UncheckedProposals(only)
		if len(unchecked) > 0 {
			ids = []string{only}
		}
		return err
	})
	return ids, err
}

func (s *service) idOf(ctx context.Context, ref review.Ref) (id string, err error) {
	err = s.reviews.View(ctx, ref, func(_ store.Tx, sandbox store.Sandbox) error {
		id = sandbox.ID
		return nil
	})
	return id, err
}

// follow calls look at once and after each change, until it is done or fails. It
// starts to listen first, so that no change falls in between.
func (s *service) follow(ctx context.Context, interest watch.Interest, look func() (done bool, err error)) error {
	changed, stop := s.hub.Watch(interest)
	defer stop()
	for {
		if done, err := look(); done || err != nil {
			return err
		}
		select {
		case <-changed:
		case <-ctx.Done():
			return ctx.Err()
		case <-s.stopping:
			return errStopping
		}
	}
}

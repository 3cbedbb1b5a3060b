package gateway

import (
	"cmp"
	"context"
	"errors"
	"slices"
	"time"

	"github.com/openshell/openshell/gateway/internal/review"
	"github.com/openshell/openshell/gateway/internal/store"
	"github.com/openshell/openshell/gateway/internal/watch"
	controlv1 "github.com/openshell/openshell/proto/openshell/control/v1"
	openshellv1 "github.com/openshell/openshell/proto/openshell/v1"
)

func rolloutMessage(result review.Result) *openshellv1.Rollout {
	return &openshellv1.Rollout{Version: result.Sandbox.PolicyVersion, PolicyHash: result.Sandbox.PolicyHash, Changed: result.Revised}
}

// awaitRollout waits for the agents that watch a sandbox to report on its latest
// revision. The change is made by then, so whatever goes wrong only leaves agents silent.
func (s *service) awaitRollout(ctx context.Context, result review.Result) *openshellv1.Rollout {
	id, rollout := result.Sandbox.ID, rolloutMessage(result)
	agents := result.Agents
	if len(agents) == 0 {
		return rollout
	}
	start := time.Now()
	waiting, cancel := context.WithTimeout(ctx, s.rolloutWait)
	defer cancel()
	rollout.SilentAgents = slices.Clone(agents)
	err := s.follow(waiting, watch.Interest{SandboxID: id, Topics: watch.Agents}, func() (bool, error) {
		watching := s.hub.AgentsWatching(id, watch.Policy)
		answered := map[string]bool{}
		err := s.store.View(ctx, func(tx store.Tx) error {
			acks, err := tx.Acknowledgements(id, rollout.Version)
			for _, ack := range acks {
				if answered[ack.AgentID] = ack.RefusalsVersion >= result.Sandbox.RefusalsVersion; slices.Contains(agents, ack.AgentID) {
					rollout.LoadError = cmp.Or(rollout.LoadError, ack.LoadError)
				}
			}
			return err
		})
		if s.isStopping() { // streams end then, but their agents have not left
			watching = agents
		}
		rollout.SilentAgents = slices.DeleteFunc(rollout.SilentAgents, func(agent string) bool {
			return answered[agent] || !slices.Contains(watching, agent)
		})
		return len(rollout.SilentAgents) == 0, err
	})
	if err != nil {
		s.logger.Warn("policy not acknowledged", "sandbox", result.Sandbox.Name, "version", rollout.Version, "agents", rollout.SilentAgents, "error", err)
	}
	if result.Revised {
		s.metrics.push.Observe(time.Since(start).Seconds())
	}
	return rollout
}

func (s *service) isStopping() bool {
	select {
	case <-s.stopping:
		return true
	default:
		return false
	}
}

func (s *service) AwaitFollowUps(ctx context.Context, request *controlv1.AwaitFollowUpsRequest) (*controlv1.AwaitFollowUpsResponse, error) {
	id, err := s.idOf(ctx, review.Named(request.GetName()))
	if err != nil {
		return nil, err
	}
	waiting, cancel := context.WithTimeout(ctx, s.lookUpWait)
	defer cancel()
	response := &controlv1.AwaitFollowUpsResponse{}
	err = s.follow(waiting, watch.Interest{SandboxID: id, Topics: watch.Agents}, func() (bool, error) {
		followUps, unchecked, err := s.desk.FollowUps(ctx, review.WithID(id), request.GetChunkIds())
		response.FollowUps = each(followUps, chunkMessage)
		return !unchecked || len(s.hub.AgentsWatching(id, watch.Unchecked)) == 0, err
	})
	if errors.Is(err, context.DeadlineExceeded) && ctx.Err() == nil {
		// An agent may have submitted some follow-ups without reporting yet.
		followUps, _, err := s.desk.FollowUps(ctx, review.WithID(id), request.GetChunkIds())
		return &controlv1.AwaitFollowUpsResponse{FollowUps: each(followUps, chunkMessage)}, err
	}
	return response, err
}

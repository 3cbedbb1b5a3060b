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
	return &openshellv1.Rollout{
		Version: result.Sandbox.PolicyVersion, PolicyHash: result.Sandbox.PolicyHash, Changed: result.Revised,
	}
}

// awaitRollout waits for the agents that watch a sandbox, on any gateway, to report on its latest
// revision. The change is made by then, so whatever goes wrong only leaves agents silent.
func (s *service) awaitRollout(ctx context.Context, result review.Result) *openshellv1.Rollout {
	id, rollout, start := result.Sandbox.ID, rolloutMessage(result), time.Now()
	waiting, cancel := context.WithTimeout(ctx, s.rolloutWait)
	defer cancel()
	rollout.SilentAgents = result.Agents
	err := s.follow(waiting, watch.Interest{SandboxID: id, Topics: watch.Agents}, func() (bool, error) {
		here := s.hub.AgentsWatching(id, watch.Policy)
		if s.isStopping() { // streams end then, but their agents have not left
			here = result.Agents
		}
		err := s.store.View(ctx, func(tx store.Tx) error {
			connected, absent, err := watchersOf(tx, id)
			if err != nil {
				return err
			}
			acks, err := tx.Acknowledgements(id, rollout.Version)
			if err != nil {
				return err
			}
			acks = slices.DeleteFunc(acks, func(ack store.Acknowledgement) bool {
				return ack.RefusalsVersion < result.Sandbox.RefusalsVersion
			})
			sortAgents(rollout, slices.Concat(here, connected), absent, result.Agents, acks)
			return nil
		})
		return len(rollout.SilentAgents) == 0, err
	})
	if err != nil {
		s.logger.Warn("policy not acknowledged", "sandbox", result.Sandbox.Name, "version", rollout.Version,
			"agents", len(rollout.SilentAgents), "error", err)
	}
	if result.Revised && len(rollout.SilentAgents)+len(rollout.LoadedAgents)+len(rollout.FailedAgents) > 0 {
		s.metrics.push.Observe(time.Since(start).Seconds())
	}
	return rollout
}

// sortAgents lists each agent in a rollout as loaded, failed, silent or absent.
// One that has left without an answer is in no list.
func sortAgents(rollout *openshellv1.Rollout, connected, absent, atFirst []string, acks []store.Acknowledgement) {
	answers := map[string]store.Acknowledgement{}
	for _, ack := range acks {
		answers[ack.AgentID] = ack
	}
	slices.Sort(connected)
	rollout.LoadedAgents, rollout.FailedAgents, rollout.SilentAgents, rollout.AbsentAgents = nil, nil, nil, nil
	for _, agent := range slices.Compact(slices.Sorted(slices.Values(slices.Concat(connected, absent, atFirst)))) {
		_, isConnected := slices.BinarySearch(connected, agent)
		_, isAbsent := slices.BinarySearch(absent, agent)
		ack, answered := answers[agent]
		switch {
		case answered && ack.LoadError == "":
			rollout.LoadedAgents = append(rollout.LoadedAgents, agent)
		case answered:
			rollout.FailedAgents = append(rollout.FailedAgents, agent)
			rollout.LoadError = cmp.Or(rollout.LoadError, ack.LoadError)
		case isConnected:
			rollout.SilentAgents = append(rollout.SilentAgents, agent)
		case isAbsent:
			rollout.AbsentAgents = append(rollout.AbsentAgents, agent)
		}
	}
}

func (s *service) isStopping() bool {
	select {
	case <-s.stopping:
		return true
	default:
		return false
	}
}

func (s *service) AwaitFollowUps(
	ctx context.Context, request *controlv1.AwaitFollowUpsRequest,
) (*controlv1.AwaitFollowUpsResponse, error) {
	id, err := s.idOf(ctx, review.Named(request.GetName()))
	if err != nil {
		return nil, err
	}
	waiting, cancel := context.WithTimeout(ctx, s.lookUpWait)
	defer cancel()
	// Agents report in batches, so reading every proposal after each would be quadratic.
	rest := request.GetChunkIds()
	err = s.follow(waiting, watch.Interest{SandboxID: id, Topics: watch.Agents}, func() (_ bool, err error) {
		rest, err = s.reviews.SkipChecked(ctx, review.WithID(id), rest)
		if err != nil || len(rest) == 0 {
			return true, err
		}
		agents := s.hub.AgentsWatching(id, watch.Unchecked)
		if len(agents) == 0 {
			err = s.store.View(ctx, func(tx store.Tx) (err error) {
				agents, _, err = watchersOf(tx, id)
				return err
			})
		}
		return len(agents) == 0, err
	})
	// When the wait is over, an agent may have submitted some follow-ups without reporting yet.
	if err != nil && (!errors.Is(err, context.DeadlineExceeded) || ctx.Err() != nil) {
		return nil, err
	}
	followUps, err := s.reviews.FollowUps(ctx, review.WithID(id), request.GetChunkIds())
	return &controlv1.AwaitFollowUpsResponse{FollowUps: each(followUps, proposalMessage)}, err
}

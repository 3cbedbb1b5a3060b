package gateway

import (
	"cmp"
	"context"
	"fmt"
	"slices"
	"time"

	"github.com/openshell/openshell/gateway/internal/auth"
	"github.com/openshell/openshell/gateway/internal/review"
	"github.com/openshell/openshell/internal/pki"
	controlv1 "github.com/openshell/openshell/proto/openshell/control/v1"
	openshellv1 "github.com/openshell/openshell/proto/openshell/v1"
)

// userKey names the user whose layer and decisions a sandbox takes when a caller opens it, or is empty for nobody.
// A remote caller's uid means something only with its credential and its machine. An agent's credential
// names nobody, or a host could take a person's approvals into its sandboxes.
func userKey(caller auth.Caller, place *controlv1.Place) string {
	uid := projectFor(caller.UID, place).OwnerUID
	switch {
	case !caller.IsRemote():
		return fmt.Sprintf("uid %d", uid)
	case caller.Role != pki.Admin || place.GetMachine() == "":
		return ""
	}
	return fmt.Sprintf("uid %d on %q by %s", uid, place.GetMachine(), caller.Actor())
}

// awaitAllRollouts is like awaitRollout, and also waits for the user's other sandboxes that the decisions have changed.
// Agents load those side by side, so all share one deadline. An agent that is late in any of them is named.
func (s *service) awaitAllRollouts(ctx context.Context, decisions review.Decisions) *openshellv1.Rollout {
	rollout := s.awaitRollout(ctx, decisions.Result)
	ctx, cancel := context.WithTimeout(ctx, s.rolloutWait)
	defer cancel()
	union := func(a, b []string) []string { return slices.Compact(slices.Sorted(slices.Values(slices.Concat(a, b)))) }
	for _, other := range decisions.Elsewhere {
		there := s.awaitRollout(ctx, other.Result)
		rollout.SilentAgents = union(rollout.SilentAgents, there.SilentAgents)
		rollout.AbsentAgents = union(rollout.AbsentAgents, there.AbsentAgents)
		if other.Revised {
			rollout.FailedAgents = union(rollout.FailedAgents, there.FailedAgents)
			rollout.LoadError = cmp.Or(rollout.LoadError, there.LoadError)
		}
	}
	return rollout
}

// finishSpreading brings up to date the sandboxes that a gateway had not reached with a user's decision when it stopped.
func (s *service) finishSpreading(ctx context.Context) {
	const pause = time.Minute // it may have been another gateway on the same database
	for {
		done, err := s.reviews.CatchUpAll(ctx, expiryActor)
		if err != nil && ctx.Err() == nil {
			s.logger.Warn("decisions for all of a user's sandboxes not spread", "error", err)
		}
		s.announce(expiryActor, review.Decisions{Elsewhere: done})
		select {
		case <-time.After(pause):
		case <-ctx.Done():
			return
		}
	}
}

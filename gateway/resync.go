package gateway

import (
	"context"
	"errors"
	"time"

	"github.com/openshell/openshell/gateway/internal/store"
	"github.com/openshell/openshell/gateway/internal/watch"
)

const (
	resyncTimeout = 10 * time.Second
	// resyncGap is the least time between rounds. When a fleet leaves at once, its departures gather in it.
	resyncGap = 20 * time.Millisecond
	// roundsPerRefresh is how often watchers are woken for the changes that no counter shows.
	roundsPerRefresh = 5
	cleanupInterval  = 10 * time.Minute
	absenceKept      = time.Hour
	agentsKept       = 7 * 24 * time.Hour
)

// resyncState is what one round of resync leaves for the next.
type resyncState struct {
	round    int
	counters map[string]int64 // by sandbox id
	cleaned  time.Time
}

// resync polls the database until ctx ends, since a notification from another gateway can be lost.
// Each round also renews this gateway's lease, and now and then one deletes old records of agents.
func (s *service) resync(ctx context.Context) {
	var state resyncState
	failing := false
	ticks := time.Tick(s.resyncInterval)
	for {
		select {
		case <-ticks:
		case <-s.resyncNow:
		case <-ctx.Done():
			return
		}
		err := s.resyncOnce(ctx, &state)
		if err != nil && !failing && ctx.Err() == nil {
			s.logger.Warn("the database fails", "error", err)
			s.hub.Wake("", watch.Records) // so that a reviewer's screen finds out too
		} else if err == nil && failing {
			s.logger.Info("the database works again")
		}
		failing = err != nil
		time.Sleep(resyncGap)
	}
}

func (s *service) resyncOnce(ctx context.Context, state *resyncState) error {
	ctx, cancel := context.WithTimeout(ctx, resyncTimeout)
	defer cancel()
	state.round++
	// Each of these runs although another fails: a database that takes no writes must not hide a revoke.
	tokensErr := s.authorizer.DropRevoked(ctx)
	leaseErr := s.renewLease(ctx)
	wakeErr := s.wakeChanged(ctx, state)
	if err := errors.Join(tokensErr, leaseErr, wakeErr); err != nil {
		return err
	}
	if time.Since(state.cleaned) <= cleanupInterval {
		return nil
	}
	state.cleaned = time.Now()
	return s.store.Update(ctx, func(tx store.Tx) error {
		if err := tx.ForgetWatchers(state.cleaned.Add(-absenceKept).UnixMilli()); err != nil {
			return err
		}
		return tx.ForgetAgents(state.cleaned.Add(-agentsKept).UnixMilli())
	})
}

// wakeChanged wakes the watchers of the sandboxes that another gateway may have changed since the last round.
func (s *service) wakeChanged(ctx context.Context, state *resyncState) error {
	if !s.store.IsShared() {
		return nil
	}
	return s.store.View(ctx, func(tx store.Tx) error {
		watched := s.hub.Sandboxes()
		counters, err := tx.ChangeCounters(watched)
		if err != nil {
			return err
		}
		for _, id := range watched {
			if counter, exists := counters[id]; !exists || counter != state.counters[id] {
				s.hub.Wake(id, watch.Policy|watch.Refusals)
			}
		}
		state.counters = counters
		s.hub.Wake("", watch.Agents)
		if state.round%roundsPerRefresh != 0 {
			return nil
		}
		s.hub.Wake("", watch.Records)
		unchecked, err := tx.UncheckedSandboxIDs()
		for _, id := range unchecked {
			s.hub.Wake(id, watch.Unchecked)
		}
		return err
	})
}

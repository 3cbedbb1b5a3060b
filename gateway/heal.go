package gateway

import (
	"context"
	"errors"
	"time"

	"github.com/openshell/openshell/gateway/internal/store"
	"github.com/openshell/openshell/gateway/internal/watch"
)

const (
	healTimeout = 10 * time.Second
	// When a fleet leaves at once, its departures gather in this time.
	healRest = 20 * time.Millisecond
	// How many rounds pass before watchers are woken that the stamps say nothing about.
	roundsPerRefresh = 5
	tidyPause        = 10 * time.Minute
	absenceKept      = time.Hour
	agentsKept       = 7 * 24 * time.Hour
)

// heal finds what notices should have told, gives signs of life, and forgets what is old.
func (s *service) heal(ctx context.Context) {
	var stamps map[string]int64
	var tidied time.Time
	for round, failing, ticks := 1, false, time.Tick(s.healPause); ; round++ {
		select {
		case <-ticks:
		case <-s.healNow:
		case <-ctx.Done():
			return
		}
		step, cancel := context.WithTimeout(ctx, healTimeout)
		err := errors.Join(s.gate.DropRevoked(step), s.renewPresence(step))
		if s.store.IsShared() {
			err = errors.Join(err, s.wakeChanged(step, &stamps, round%roundsPerRefresh == 0))
		}
		if err == nil && time.Since(tidied) > tidyPause {
			tidied = time.Now()
			err = s.store.Update(step, func(tx store.Tx) error {
				return errors.Join(tx.ForgetWatchers(tidied.Add(-absenceKept).UnixMilli()), tx.ForgetAgents(tidied.Add(-agentsKept).UnixMilli()))
			})
		}
		cancel()
		if err != nil && !failing && ctx.Err() == nil {
			s.logger.Warn("the database fails", "error", err)
			s.hub.Wake("", watch.Records) // so that a reviewer's screen finds out too
		} else if err == nil && failing {
			s.logger.Info("the database works again")
		}
		failing = err != nil
		time.Sleep(healRest)
	}
}

func (s *service) wakeChanged(ctx context.Context, last *map[string]int64, refresh bool) error {
	return s.store.View(ctx, func(tx store.Tx) error {
		watched := s.hub.Sandboxes()
		stamps, err := tx.Stamps(watched)
		if err != nil {
			return err
		}
		for _, id := range watched {
			if stamp, exists := stamps[id]; !exists || stamp != (*last)[id] {
				s.hub.Wake(id, watch.Policy|watch.Refusals)
			}
		}
		s.hub.Wake("", watch.Agents)
		if *last = stamps; !refresh {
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

package gateway

import (
	"context"
	"time"

	"github.com/openshell/openshell/gateway/internal/watch"
)

const (
	expiryActor = "gateway"
	// Timers do not count the time that a machine sleeps, and another gateway may share the database.
	expiryRecheck = time.Second
)

// expire ends timed approvals until ctx ends. Agents end them by their own clocks.
func (s *service) expire(ctx context.Context) {
	approved, stop := s.hub.Watch(watch.Interest{Topics: watch.Timed})
	defer stop()
	for failing := false; ; {
		decisions, nextMs, err := s.reviews.ExpireNext(ctx, expiryActor)
		if err != nil && !failing && ctx.Err() == nil {
			s.logger.Warn("timed approvals not ended", "error", err)
		}
		s.announce(expiryActor, decisions)
		wait := expiryRecheck
		failing = err != nil
		if nextMs > 0 && !failing {
			wait = min(wait, time.Until(time.UnixMilli(nextMs)))
		}
		select {
		case <-approved:
		case <-time.After(wait):
		case <-ctx.Done():
			return
		}
	}
}

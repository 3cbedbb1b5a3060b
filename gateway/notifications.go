package gateway

import (
	"context"
	"fmt"
	"strconv"
	"strings"
	"sync"
	"time"

	"github.com/openshell/openshell/gateway/internal/store"
	"github.com/openshell/openshell/gateway/internal/watch"
)

const (
	// recordsPause spaces out the notifications of changes that only a person's screen waits for, such as hits.
	recordsPause   = 100 * time.Millisecond
	publishTimeout = 2 * time.Second
	relistenPause  = 500 * time.Millisecond
)

// An outbox gathers this gateway's changes for the others.
// A notification is the gateway's id, and then SANDBOX:TOPICS for each.
type outbox struct {
	mu             sync.Mutex
	changes        map[string]watch.Topics
	filled, urgent chan struct{}
}

func newOutbox() *outbox {
	return &outbox{changes: map[string]watch.Topics{}, filled: make(chan struct{}, 1), urgent: make(chan struct{}, 1)}
}

func (o *outbox) add(sandboxID string, topics watch.Topics) {
	o.mu.Lock()
	o.changes[sandboxID] |= topics
	o.mu.Unlock()
	signal(o.filled)
	if topics != watch.Records {
		signal(o.urgent)
	}
}

func signal(c chan struct{}) {
	select {
	case c <- struct{}{}:
	default:
	}
}

func (o *outbox) take(gatewayID string) (notifications []string) {
	o.mu.Lock()
	changes := o.changes
	o.changes = map[string]watch.Topics{}
	o.mu.Unlock()
	const longestEntry = 50
	var notification []byte
	for id, topics := range changes {
		notification = fmt.Appendf(notification, " %s:%d", id, topics)
		if len(gatewayID)+len(notification)+longestEntry > store.MaxNotificationBytes {
			notifications, notification = append(notifications, gatewayID+string(notification)), nil
		}
	}
	return append(notifications, gatewayID+string(notification))
}

// publish sends this gateway's changes to the others, until ctx ends.
func (s *service) publish(ctx context.Context, out *outbox) {
	for {
		select {
		case <-out.filled:
		case <-ctx.Done():
			return
		}
		sending, cancel := context.WithTimeout(ctx, publishTimeout)
		_ = s.store.Publish(sending, out.take(s.id)) // after a failure, the others find the changes by polling
		cancel()
		select {
		case <-out.urgent:
		case <-time.After(recordsPause):
		case <-ctx.Done():
		}
	}
}

// listen wakes watchers for the changes of other gateways, until ctx ends.
func (s *service) listen(ctx context.Context) {
	for listening := true; ctx.Err() == nil; {
		began := func() {
			if !listening {
				s.logger.Info("listening for other gateways again")
			}
			listening = true
			signal(s.resyncNow)
		}
		err := s.store.Listen(ctx, began, s.onNotification)
		if listening && ctx.Err() == nil {
			s.logger.Warn("not listening for other gateways; changes are polled meanwhile", "error", err)
			listening = false
		}
		select {
		case <-time.After(relistenPause):
		case <-ctx.Done():
		}
	}
}

func (s *service) onNotification(notification string) {
	sender, changes, _ := strings.Cut(notification, " ")
	for change := range strings.FieldsSeq(changes) {
		id, number, _ := strings.Cut(change, ":")
		if topics, err := strconv.ParseUint(number, 10, 8); err == nil && sender != s.id {
			s.hub.Wake(id, watch.Topics(topics))
		}
	}
}

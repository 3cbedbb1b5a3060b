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
	// Hits come by the thousand, and only a person's screen waits for them.
	recordsPause   = 100 * time.Millisecond
	publishTimeout = 2 * time.Second
	relistenPause  = 500 * time.Millisecond
)

// An outbox gathers this gateway's changes for the others. A notice is the gateway's id, and then SANDBOX:TOPICS for each.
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
	if signal(o.filled); topics != watch.Records {
		signal(o.urgent)
	}
}

func signal(c chan struct{}) {
	select {
	case c <- struct{}{}:
	default:
	}
}

func (o *outbox) take(gatewayID string) (notices []string) {
	o.mu.Lock()
	changes := o.changes
	o.changes = map[string]watch.Topics{}
	o.mu.Unlock()
	const longestEntry = 50
	var notice []byte
	for id, topics := range changes {
		if notice = fmt.Appendf(notice, " %s:%d", id, topics); len(gatewayID)+len(notice)+longestEntry > store.MaxNoticeBytes {
			notices, notice = append(notices, gatewayID+string(notice)), nil
		}
	}
	return append(notices, gatewayID+string(notice))
}

func (s *service) publish(ctx context.Context, out *outbox) {
	for {
		select {
		case <-out.filled:
		case <-ctx.Done():
			return
		}
		sending, cancel := context.WithTimeout(ctx, publishTimeout)
		_ = s.store.Publish(sending, out.take(s.id)) // the others heal
		cancel()
		select {
		case <-out.urgent:
		case <-time.After(recordsPause):
		case <-ctx.Done():
		}
	}
}

func (s *service) listen(ctx context.Context) {
	for listening := true; ctx.Err() == nil; {
		began := func() {
			if !listening {
				s.logger.Info("listening for other gateways again")
			}
			listening = true
			signal(s.healNow)
		}
		if err := s.store.Listen(ctx, began, s.hear); listening && ctx.Err() == nil {
			s.logger.Warn("not listening for other gateways; changes are polled meanwhile", "error", err)
			listening = false
		}
		select {
		case <-time.After(relistenPause):
		case <-ctx.Done():
		}
	}
}

func (s *service) hear(notice string) {
	sender, changes, _ := strings.Cut(notice, " ")
	for change := range strings.FieldsSeq(changes) {
		id, number, _ := strings.Cut(change, ":")
		if topics, err := strconv.ParseUint(number, 10, 8); err == nil && sender != s.id {
			s.hub.Wake(id, watch.Topics(topics))
		}
	}
}

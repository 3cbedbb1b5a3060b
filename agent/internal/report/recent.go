package report

import (
	"context"
	"sync"
	"time"

	"github.com/hashicorp/golang-lru/v2/simplelru"

	agentv1 "github.com/openshell/openshell/proto/openshell/agent/v1"
)

const (
	recentDenials   = 1000
	recentSandboxes = 64
	// Under a flood, a follower takes what has gathered in this time.
	followPause = 20 * time.Millisecond
)

// Recent keeps the latest denials of the sandboxes that were last denied, also
// after their runs. The zero value is ready, and safe for concurrent use.
type Recent struct {
	mu      sync.Mutex
	rings   *simplelru.LRU[string, *ring]
	changed chan struct{} // nil while nobody waits
}

// A ring holds one sandbox's latest denials, of a total that it has had.
type ring struct {
	denials [recentDenials]*agentv1.Denial
	total   uint64
}

func (r *Recent) add(sandboxID string, d *agentv1.Denial) {
	r.mu.Lock()
	defer r.mu.Unlock()
	if r.rings == nil {
		r.rings, _ = simplelru.NewLRU[string, *ring](recentSandboxes, nil) // fails only for a size below one
	}
	p, ok := r.rings.Get(sandboxID)
	if !ok {
		p = &ring{}
		r.rings.Add(sandboxID, p)
	}
	p.denials[p.total%recentDenials] = d
	p.total++
	if r.changed != nil {
		close(r.changed)
		r.changed = nil
	}
}

// A cursor is how far a reader has come.
type cursor struct {
	ring *ring
	next uint64
}

func (r *Recent) read(sandboxID string, at *cursor) (news *agentv1.WatchDenialsResponse, changed <-chan struct{}) {
	r.mu.Lock()
	defer r.mu.Unlock()
	news = &agentv1.WatchDenialsResponse{}
	if r.changed == nil {
		r.changed = make(chan struct{})
	}
	if r.rings == nil || !r.rings.Contains(sandboxID) {
		return news, r.changed
	}
	if p, _ := r.rings.Peek(sandboxID); p != at.ring {
		*at = cursor{ring: p}
	}
	if waiting := at.ring.total - at.next; waiting > recentDenials {
		news.Missed = waiting - recentDenials
	}
	for at.next += news.Missed; at.next < at.ring.total; at.next++ {
		news.Denials = append(news.Denials, at.ring.denials[at.next%recentDenials])
	}
	return news, r.changed
}

// Watch sends what is kept, and with follow, each later denial until ctx ends.
func (r *Recent) Watch(ctx context.Context, sandboxID string, follow bool, send func(*agentv1.WatchDenialsResponse) error) error {
	for at, first := (cursor{}), true; ; first = false {
		news, changed := r.read(sandboxID, &at)
		if first || len(news.Denials) > 0 {
			if err := send(news); err != nil || !follow {
				return err
			}
		}
		select {
		case <-changed:
			time.Sleep(followPause)
		case <-ctx.Done():
			return ctx.Err()
		}
	}
}

package sandbox

import (
	"context"
	"sync"
	"time"

	"github.com/hashicorp/golang-lru/v2/simplelru"

	agentv1 "github.com/openshell/openshell/proto/openshell/agent/v1"
)

const (
	journalLength    = 1000
	journalSandboxes = 64
	// Under a flood, a follower takes what has gathered in this time.
	followPause = 20 * time.Millisecond
)

// Journal keeps the latest denials of the sandboxes that were last denied, also
// after their runs. The zero value is ready, and safe for concurrent use.
type Journal struct {
	mu      sync.Mutex
	pages   *simplelru.LRU[string, *page]
	changed chan struct{} // nil while nobody waits
}

type page struct {
	ring  [journalLength]*agentv1.Denial
	total uint64
}

func (j *Journal) add(sandboxID string, d *agentv1.Denial) {
	j.mu.Lock()
	defer j.mu.Unlock()
	if j.pages == nil {
		j.pages, _ = simplelru.NewLRU[string, *page](journalSandboxes, nil) // fails only for a size below one
	}
	p, ok := j.pages.Get(sandboxID)
	if !ok {
		p = &page{}
		j.pages.Add(sandboxID, p)
	}
	p.ring[p.total%journalLength] = d
	if p.total++; j.changed != nil {
		close(j.changed)
		j.changed = nil
	}
}

// A cursor is how far a reader has come.
type cursor struct {
	page *page
	next uint64
}

func (j *Journal) read(sandboxID string, at *cursor) (news *agentv1.WatchDenialsResponse, changed <-chan struct{}) {
	j.mu.Lock()
	defer j.mu.Unlock()
	if news = (&agentv1.WatchDenialsResponse{}); j.changed == nil {
		j.changed = make(chan struct{})
	}
	if j.pages == nil || !j.pages.Contains(sandboxID) {
		return news, j.changed
	}
	if p, _ := j.pages.Peek(sandboxID); p != at.page {
		*at = cursor{page: p}
	}
	if waiting := at.page.total - at.next; waiting > journalLength {
		news.Missed = waiting - journalLength
	}
	for at.next += news.Missed; at.next < at.page.total; at.next++ {
		news.Denials = append(news.Denials, at.page.ring[at.next%journalLength])
	}
	return news, j.changed
}

// Watch sends what is kept, and with follow, each later denial until ctx ends.
func (j *Journal) Watch(ctx context.Context, sandboxID string, follow bool, send func(*agentv1.WatchDenialsResponse) error) error {
	for at, first := (cursor{}), true; ; first = false {
		news, changed := j.read(sandboxID, &at)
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

package enforce

import (
	"context"
	"maps"
	"slices"
	"sync"
	"time"

	"github.com/openshell/openshell/internal/access"
)

// A wait holds one attempt of a run with --ask, while a reviewer decides.
type wait struct {
	reporter Reporter
	holds    *holds
	client   access.Client
	deadline time.Time
	// release is nil unless it is held, for a denial with this stage and key.
	release func()
	stage   access.Stage
	key     access.Key
}

func (r *Run) newWait(client access.Client) *wait {
	return &wait{reporter: r.Reporter, holds: &r.holds, client: client, deadline: time.Now().Add(r.Mode.Ask)}
}

// forChange waits until a snapshot is replaced. It returns false if the attempt is not to be held,
// or no longer. It marks a denial whose proposal a hold has counted.
func (w *wait) forChange(ctx context.Context, denial *access.Denial, snapshot *Snapshot) bool {
	const checkInterval = 100 * time.Millisecond
	denial.WasHeld = w.release != nil && w.stage == denial.Stage && w.key == denial.Key()
	if !denial.Proposable || denial.Outcome != access.Denied || !time.Now().Before(w.deadline) {
		return false
	}
	if !denial.WasHeld {
		w.end()
		w.release, w.stage, w.key = w.reporter.Hold(*denial), denial.Stage, denial.Key()
		denial.WasHeld = w.release != nil
	}
	if w.release == nil {
		return false
	}
	w.holds.set(w, Hold{*denial, w.deadline})
	w.client.BeginWait()
	timeout, checks := time.After(time.Until(w.deadline)), time.Tick(checkInterval)
	for {
		select {
		case <-snapshot.replaced:
			return true
		case <-checks:
			if w.client.IsGone() {
				return false
			}
		case <-timeout:
			return false
		case <-ctx.Done():
			return false
		}
	}
}

func (w *wait) end() {
	if w.release != nil {
		w.holds.remove(w)
		w.release()
		w.release = nil
	}
}

// Hold is an attempt that waits for a reviewer.
type Hold struct {
	access.Denial
	Until time.Time
}

// holds are a run's attempts that wait. The zero value is ready, and safe for concurrent use.
type holds struct {
	mu      sync.Mutex
	waiting map[*wait]Hold
	// changed is nil, or is closed at the next change.
	changed chan struct{}
}

func (h *holds) set(w *wait, hold Hold) {
	h.mu.Lock()
	defer h.mu.Unlock()
	if h.waiting == nil {
		h.waiting = map[*wait]Hold{}
	}
	h.waiting[w] = hold
	h.announceChange()
}

func (h *holds) remove(w *wait) {
	h.mu.Lock()
	defer h.mu.Unlock()
	delete(h.waiting, w)
	h.announceChange()
}

func (h *holds) announceChange() {
	if h.changed != nil {
		close(h.changed)
		h.changed = nil
	}
}

// Holds returns the run's attempts that wait, oldest first, and a channel that is closed when they change.
func (r *Run) Holds() (_ []Hold, changed <-chan struct{}) {
	h := &r.holds
	h.mu.Lock()
	defer h.mu.Unlock()
	if h.changed == nil {
		h.changed = make(chan struct{})
	}
	return slices.SortedFunc(maps.Values(h.waiting), func(a, b Hold) int { return a.Until.Compare(b.Until) }), h.changed
}

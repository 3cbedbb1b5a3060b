package enforce

import (
	"context"
	"time"

	"github.com/openshell/openshell/internal/access"
)

// A wait holds one attempt of a run with --ask, while a reviewer decides.
type wait struct {
	reporter Reporter
	client   access.Client
	deadline time.Time
	// release is nil unless it is held, for a denial at stage.
	release func()
	stage   access.Stage
}

func (r *Run) newWait(client access.Client) *wait {
	return &wait{reporter: r.Reporter, client: client, deadline: time.Now().Add(r.Mode.Ask)}
}

// forChange waits until a snapshot is replaced. It returns false if the attempt is not to be held,
// or no longer. It marks a denial whose proposal a hold has counted.
func (w *wait) forChange(ctx context.Context, denial *access.Denial, snapshot *Snapshot) bool {
	const checkInterval = 100 * time.Millisecond
	denial.WasHeld = w.release != nil && w.stage == denial.Stage
	if !denial.Proposable || denial.Outcome != access.Denied || !time.Now().Before(w.deadline) {
		return false
	}
	if !denial.WasHeld {
		w.end()
		w.release, w.stage = w.reporter.Hold(*denial), denial.Stage
		denial.WasHeld = w.release != nil
	}
	if w.release == nil {
		return false
	}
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
		w.release()
		w.release = nil
	}
}

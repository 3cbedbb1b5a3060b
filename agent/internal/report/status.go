package report

import (
	"github.com/openshell/openshell/internal/access"
	agentv1 "github.com/openshell/openshell/proto/openshell/agent/v1"
)

// Denials returns how many of the run's attempts have been refused so far.
func (r *Run) Denials() uint64 {
	r.summary.mu.Lock()
	defer r.summary.mu.Unlock()
	return r.summary.saved.GetCounts().GetDenials()
}

// DescribeHold returns a held attempt with the id of its proposal. That is empty until the gateway has given one.
func (r *Run) DescribeHold(d access.Denial) *agentv1.Denial {
	d.Outcome = access.Held
	message := messageOf(d)
	r.sandbox.mu.Lock()
	defer r.sandbox.mu.Unlock()
	if h := r.sandbox.holds[d.Key()]; h != nil {
		message.ChunkId = h.proposalID
	}
	return message
}

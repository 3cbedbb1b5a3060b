package report

import (
	"github.com/openshell/openshell/internal/text"
	agentv1 "github.com/openshell/openshell/proto/openshell/agent/v1"
)

// PrivateChanges notes what the run has changed in its private copy. paths are the first of count.
func (r *Run) PrivateChanges(paths []string, count int, isIncomplete bool) {
	if count == 0 && !isIncomplete { // an update would have the run's record saved again
		return
	}
	r.summary.update(func(counts *agentv1.RunSummary) {
		counts.PrivateChanges, counts.PrivateChangeCount, counts.PrivateChangesIncomplete = nil, uint64(count), isIncomplete
		for _, path := range paths {
			counts.PrivateChanges = append(counts.PrivateChanges, text.Printable(path))
		}
	})
}

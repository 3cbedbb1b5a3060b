package report

import agentv1 "github.com/openshell/openshell/proto/openshell/agent/v1"

// FileWarnings adds to the summary what the run has done to files that the host runs unasked. They must be printable.
func (r *Run) FileWarnings(warnings []string) {
	if len(warnings) > 0 {
		r.summary.update(func(counts *agentv1.RunSummary) { counts.FileWarnings = append(counts.FileWarnings, warnings...) })
	}
}

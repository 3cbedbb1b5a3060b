// Package report is the one sink of denials. It passes each to the metrics, the log, the list of
// recent denials, its run's summary, and the aggregator from which proposals are made.
package report

import (
	"log/slog"
	"sync"

	"golang.org/x/time/rate"

	"github.com/openshell/openshell/internal/access"
)

// Sink is what all sandboxes of an agent report to. It is safe for concurrent use, as are its sandboxes and their runs.
type Sink struct {
	Metrics *Metrics
	Logger  *slog.Logger
	Recent  Recent
}

// Sandbox gathers the denials of one sandbox's runs.
type Sandbox struct {
	ID, Name string
	Denials  Aggregator
	// Urgent gets a value when the gateway should hear of something at once.
	Urgent chan struct{}

	sink    *Sink
	logRate *rate.Limiter

	mu    sync.Mutex
	runs  map[string]*Run
	holds map[access.Key]*hold
}

// NewSandbox returns the reports of a sandbox.
func (s *Sink) NewSandbox(id, name string) *Sandbox {
	const logLinesPerSecond, logBurst = 20, 200
	return &Sandbox{
		ID: id, Name: name, Urgent: make(chan struct{}, 1),
		sink: s, logRate: rate.NewLimiter(logLinesPerSecond, logBurst),
		runs: map[string]*Run{}, holds: map[access.Key]*hold{},
	}
}

func (s *Sandbox) flushSoon() {
	select {
	case s.Urgent <- struct{}{}:
	default:
	}
}

// Dropped counts what was dropped because a limit was reached.
func (s *Sandbox) Dropped(kind string, count uint64) {
	s.sink.Metrics.Dropped.WithLabelValues(s.Name, kind).Add(float64(count))
}

// Proposed says which proposal took the denials of a key, and which runs those came from.
func (s *Sandbox) Proposed(key access.Key, runIDs []string, proposalID string) {
	s.nameHold(key, proposalID)
	for _, run := range s.findRuns(runIDs) {
		if key.File.IsSet() || key.Capability != "" || !run.expects(key.Host, key.Port) {
			run.summary.addProposal(digestOf(key), proposalID)
		}
	}
}

// NotProposed says why the gateway has not taken some denials of some runs.
func (s *Sandbox) NotProposed(runIDs []string, count uint64, why string) {
	s.Dropped(DroppedProposal, count)
	for _, run := range s.findRuns(runIDs) {
		run.NotProposed(why)
	}
}

func (s *Sandbox) findRuns(ids []string) []*Run {
	s.mu.Lock()
	defer s.mu.Unlock()
	var runs []*Run
	for _, id := range ids {
		if run := s.runs[id]; run != nil {
			runs = append(runs, run)
		}
	}
	return runs
}

// HasRuns reports whether any run has been added and not removed.
func (s *Sandbox) HasRuns() bool {
	s.mu.Lock()
	defer s.mu.Unlock()
	return len(s.runs) > 0
}

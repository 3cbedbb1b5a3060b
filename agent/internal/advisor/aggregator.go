package advisor

import (
	"cmp"
	"maps"
	"slices"
	"sync"
	"time"
)

// What may wait for the gateway, in each sandbox.
const (
	maxSummaries = 10_000
	maxBytes     = 16 << 20
	maxRequests  = 20
	maxAddresses = 64
)

// Summary is the denials of one key since the last batch. Its requests are in their general form.
type Summary struct {
	Denial
	First, Last time.Time
	// Common holds the ancestors that were there every time.
	Common []string
	// Runs are the ids of the runs that were refused.
	Runs []string
}

// Aggregator merges a sandbox's denials by key. It is safe for concurrent use.
type Aggregator struct {
	mu        sync.Mutex
	summaries map[Key]*Summary
	bytes     int
}

// Add reports false if the denial was shed, because too many keys are waiting.
func (a *Aggregator) Add(d Denial, run string, now time.Time) bool {
	a.mu.Lock()
	defer a.mu.Unlock()
	s := a.summaries[d.Key]
	if len(d.Requests) > 0 && (a.bytes > maxBytes || !slices.ContainsFunc(d.Requests, Request.isProposable)) {
		return false // without its sample, the denial would propose the whole host
	}
	if s == nil {
		ancestors := slices.DeleteFunc(slices.Clone(d.Ancestors), func(path string) bool { return !storable(path) })
		size := len(d.Host) + len(d.Program) + len(d.Unstable)
		for _, path := range slices.Concat(ancestors, d.Scripts) {
			size += len(path)
		}
		if len(a.summaries) >= maxSummaries || a.bytes+size > maxBytes {
			return false
		}
		if a.summaries == nil {
			a.summaries = map[Key]*Summary{}
		}
		s = &Summary{Denial: Denial{Key: d.Key, Stage: d.Stage, Ancestors: ancestors, Script: d.Script, Scripts: d.Scripts, Unstable: d.Unstable}, First: now, Common: slices.Clone(ancestors)}
		a.summaries[d.Key], a.bytes = s, a.bytes+size
	}
	if d.Stage.severity() > s.Stage.severity() {
		s.Stage = d.Stage
	}
	s.Count, s.Last, s.Replaceable = s.Count+d.Count, now, s.Replaceable || d.Replaceable
	s.Common = slices.DeleteFunc(s.Common, func(path string) bool { return !slices.Contains(d.Ancestors, path) })
	s.Addresses = gather(s.Addresses, d.Addresses, maxAddresses)
	for _, sample := range d.Requests {
		if general, ok := sample.General(); ok && len(s.Requests) < maxRequests && !slices.Contains(s.Requests, general) {
			s.Requests, a.bytes = append(s.Requests, general), a.bytes+len(general.Path)
		}
	}
	s.Runs = gather(s.Runs, []string{run}, maxSummaries)
	return true
}

func gather[T comparable](have, more []T, limit int) []T {
	for _, item := range more {
		if len(have) < limit && !slices.Contains(have, item) {
			have = append(have, item)
		}
	}
	return have
}

// Take empties the aggregator, and returns the oldest summary first.
func (a *Aggregator) Take() []*Summary {
	a.mu.Lock()
	summaries := a.summaries
	a.summaries, a.bytes = nil, 0
	a.mu.Unlock()
	return slices.SortedFunc(maps.Values(summaries), func(x, y *Summary) int {
		return cmp.Or(x.First.Compare(y.First), cmp.Compare(x.Host, y.Host), cmp.Compare(x.Port, y.Port), cmp.Compare(x.Program, y.Program))
	})
}

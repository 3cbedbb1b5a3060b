package report

import (
	"cmp"
	"maps"
	"slices"
	"sync"
	"time"

	"github.com/openshell/openshell/internal/access"
)

// What may wait for the gateway, in each sandbox.
const (
	maxAggregates = 10_000
	maxFiles      = 1000 // of the aggregates, so that a walk through the disk crowds out no host
	maxOperations = 1000 // likewise
	maxBytes      = 16 << 20
	maxRequests   = 20
	maxAddresses  = 64
	maxSecrets    = 8
	maxPackages   = 4
)

// Aggregator merges a sandbox's denials by key. The zero value is ready, and safe for concurrent use.
type Aggregator struct {
	mu                       sync.Mutex
	aggregates               map[access.Key]*access.Aggregate
	files, operations, bytes int
}

// Add returns false if the denial was dropped, because too much is waiting.
func (a *Aggregator) Add(d access.Denial, run string, now time.Time) bool {
	if !d.Key().Operation.IsSet() {
		return a.add(d, run, now)
	}
	// Each operation of a batch is a proposal of its own. The first stands for the denial.
	requests := d.Requests[:min(len(d.Requests), maxRequests)]
	d.Requests = requests[:1]
	isAdded := a.add(d, run, now)
	for i := 1; i < len(requests) && isAdded; i++ {
		d.Requests = requests[i : i+1]
		a.add(d, run, now)
	}
	return isAdded
}

func (a *Aggregator) add(d access.Denial, run string, now time.Time) bool {
	var requests []access.Request
	for _, sample := range d.Requests {
		if general, ok := sample.General(); ok {
			requests = append(requests, general)
		}
	}
	a.mu.Lock()
	defer a.mu.Unlock()
	if len(d.Requests) > 0 && (len(requests) == 0 || a.bytes > maxBytes) {
		return false // without its request, the denial would propose the whole host
	}
	merged := a.findOrAdd(d, now)
	if merged == nil {
		return false
	}
	if d.Stage.Depth() > merged.Stage.Depth() {
		merged.Stage = d.Stage
	}
	merged.Count += d.Count
	merged.Last = now
	merged.Replaceable = merged.Replaceable || d.Replaceable
	merged.Common = slices.DeleteFunc(merged.Common, func(path string) bool { return !slices.Contains(d.Ancestors, path) })
	merged.Addresses = union(merged.Addresses, d.Addresses, maxAddresses)
	merged.Packages = union(slices.Clip(merged.Packages), d.Packages, maxPackages)
	merged.Container = cmp.Or(d.Container, merged.Container)
	merged.Secrets = union(slices.Clip(merged.Secrets), d.Secrets, maxSecrets)
	merged.Runs = union(merged.Runs, []string{run}, maxAggregates)
	known := len(merged.Requests)
	merged.Requests = union(merged.Requests, requests, maxRequests)
	for _, added := range merged.Requests[known:] {
		a.bytes += len(added.Path) + len(added.Operation.Names)
	}
	return true
}

// findOrAdd returns nil if there is no room for a new key.
func (a *Aggregator) findOrAdd(d access.Denial, now time.Time) *access.Aggregate {
	key := d.Key()
	if known := a.aggregates[key]; known != nil {
		return known
	}
	d.Ancestors = slices.DeleteFunc(slices.Clone(d.Ancestors), func(path string) bool { return !access.IsStorable(path) })
	size := len(d.File.Path) + len(d.Host) + len(d.Program) + len(d.Unstable)
	for _, path := range slices.Concat(d.Ancestors, d.Scripts) {
		size += len(path)
	}
	if len(a.aggregates) >= maxAggregates || a.bytes+size > maxBytes || (d.File.IsSet() && a.files >= maxFiles) {
		return nil
	}
	if key.Operation.IsSet() {
		if a.operations >= maxOperations {
			return nil
		}
		a.operations++
	}
	if a.aggregates == nil {
		a.aggregates = map[access.Key]*access.Aggregate{}
	}
	d.Count, d.Addresses, d.Requests = 0, nil, nil
	added := &access.Aggregate{Denial: d, First: now, Common: slices.Clone(d.Ancestors)}
	a.aggregates[key] = added
	a.bytes += size
	if d.File.IsSet() {
		a.files++
	}
	return added
}

// union adds to a list what it lacks, up to a length.
func union[T comparable](have, more []T, limit int) []T {
	for _, item := range more {
		if len(have) < limit && !slices.Contains(have, item) {
			have = append(have, item)
		}
	}
	return have
}

// Take empties the aggregator, and returns the oldest first.
func (a *Aggregator) Take() []*access.Aggregate {
	a.mu.Lock()
	aggregates := a.aggregates
	a.aggregates, a.files, a.operations, a.bytes = nil, 0, 0, 0
	a.mu.Unlock()
	return slices.SortedFunc(maps.Values(aggregates), func(x, y *access.Aggregate) int {
		return cmp.Or(x.First.Compare(y.First), cmp.Compare(x.Host, y.Host), cmp.Compare(x.Port, y.Port), cmp.Compare(x.Program, y.Program),
			cmp.Compare(x.File.Path, y.File.Path), cmp.Compare(x.File.Use, y.File.Use), cmp.Compare(x.Key().Operation.String(), y.Key().Operation.String()))
	})
}

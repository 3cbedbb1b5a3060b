package workload

import (
	"maps"
	"slices"
	"sync"

	"github.com/prometheus/client_golang/prometheus"

	"github.com/openshell/openshell/agent/internal/capture"
	"github.com/openshell/openshell/bpf"
)

// A registry finds runs. It is safe for concurrent use.
type registry struct {
	gauge prometheus.Gauge

	mu sync.RWMutex
	// byCgroup has the live runs: those that the kernel knows.
	byCgroup map[bpf.RunID]*run
	// byID also has those that deliver their last bytes, or whose caller may still ask for the summary.
	byID map[string]*run
}

func newRegistry(gauge prometheus.Gauge) *registry {
	return &registry{gauge: gauge, byCgroup: map[bpf.RunID]*run{}, byID: map[string]*run{}}
}

func (g *registry) add(r *run) {
	g.mu.Lock()
	defer g.mu.Unlock()
	g.byCgroup[r.cgroup], g.byID[r.id] = r, r
	g.gauge.Set(float64(len(g.byCgroup)))
}

// markEnded takes a run off the live ones.
func (g *registry) markEnded(r *run) {
	g.mu.Lock()
	defer g.mu.Unlock()
	delete(g.byCgroup, r.cgroup)
	g.gauge.Set(float64(len(g.byCgroup)))
}

func (g *registry) forget(id string) {
	g.mu.Lock()
	defer g.mu.Unlock()
	delete(g.byID, id)
}

// find returns nil for an unknown id.
func (g *registry) find(id string) *run {
	g.mu.RLock()
	defer g.mu.RUnlock()
	return g.byID[id]
}

// inCgroup returns the live run of a cgroup, or nil.
func (g *registry) inCgroup(id bpf.RunID) *run {
	g.mu.RLock()
	defer g.mu.RUnlock()
	return g.byCgroup[id]
}

func (g *registry) target(id bpf.RunID) *capture.Target {
	if r := g.inCgroup(id); r != nil {
		return &r.target
	}
	return nil
}

func (g *registry) all() []*run {
	g.mu.RLock()
	defer g.mu.RUnlock()
	return slices.Collect(maps.Values(g.byID))
}

func (g *registry) live() []*run {
	g.mu.RLock()
	defer g.mu.RUnlock()
	return slices.Collect(maps.Values(g.byCgroup))
}

// liveIn returns a sandbox's live runs.
func (g *registry) liveIn(s *sandbox) []*run {
	return slices.DeleteFunc(g.live(), func(r *run) bool { return r.sandbox != s })
}

func (g *registry) bySandbox() map[*sandbox][]*run {
	grouped := map[*sandbox][]*run{}
	for _, r := range g.live() {
		grouped[r.sandbox] = append(grouped[r.sandbox], r)
	}
	return grouped
}

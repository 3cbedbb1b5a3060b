package sandbox

import (
	"net/netip"
	"slices"
	"sync"
	"time"

	"github.com/openshell/openshell/agent/internal/host"
	"github.com/openshell/openshell/policy"
)

const (
	verdictsKept = 1024
	// Beside the policy, a verdict rests on the host's addresses, its resolver and its links.
	verdictLife = time.Second
)

// A question is a connection, or with a digest one request on it.
type question struct {
	chain   uint64
	host    string
	port    uint16
	request digest
}

// A verdict is a copy of an answer that allowed.
type verdict struct {
	revision   *Revision
	until      time.Time
	rule       string
	inspection policy.Inspection
	skipsTLS   bool
	destination
}

// A destination is where a host leads.
type destination struct {
	addresses []policy.Address
	ips       []netip.Addr
	// answerEnds is zero for an address, which does not change.
	answerEnds time.Time
	resolver   host.Stamp
	// detour is what the upstream proxy is asked for. It is empty if that is not used.
	detour string
	// unresolved means that only the upstream proxy can look the name up.
	unresolved bool
}

func (d destination) isPublic() bool {
	return !slices.ContainsFunc(d.addresses, func(a policy.Address) bool { return a.Class != policy.Public })
}

func newVerdict(revision *Revision, d policy.Decision, to destination) *verdict {
	v := &verdict{revision, time.Now().Add(verdictLife), d.Rule, d.Inspection, d.SkipsTLS, to}
	if !to.answerEnds.IsZero() && to.answerEnds.Before(v.until) {
		v.until = to.answerEnds
	}
	return v
}

// verdicts is a run's cache. The zero value is ready, and safe for concurrent use.
type verdicts struct {
	mu    sync.Mutex
	known map[question]*verdict
}

func (c *verdicts) get(q question, revision *Revision) *verdict {
	c.mu.Lock()
	defer c.mu.Unlock()
	if v := c.known[q]; v != nil && v.revision == revision && time.Now().Before(v.until) {
		return v
	}
	return nil
}

func (c *verdicts) add(q question, v *verdict) {
	c.mu.Lock()
	defer c.mu.Unlock()
	if c.known == nil || len(c.known) >= verdictsKept {
		c.known = map[question]*verdict{}
	}
	c.known[q] = v
}

func (c *verdicts) clear() {
	c.mu.Lock()
	defer c.mu.Unlock()
	c.known = nil
}

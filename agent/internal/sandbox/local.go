package sandbox

import (
	"context"
	"slices"
	"sync/atomic"
	"time"

	"golang.org/x/time/rate"

	"github.com/openshell/openshell/agent/internal/advisor"
	"github.com/openshell/openshell/policy"
	sandboxv1 "github.com/openshell/openshell/proto/openshell/sandbox/v1"
)

// PolicySite needs no rule on its usual port.
const (
	PolicySite     = advisor.PolicySite
	policySitePort = 80
)

// IsLocal reports whether the agent answers the requests itself, so that there is nothing to dial.
func (p *Passage) IsLocal() bool { return p.Host == PolicySite || p.Host == advisor.InferenceSite }

// portsOf returns the sorted ports at which a connection to a name might be allowed.
func portsOf(engine *policy.Engine, name string) ([]uint16, error) {
	ports, err := engine.Ports(context.Background(), name)
	if at, has := slices.BinarySearch(ports, policySitePort); name == PolicySite && !has {
		ports = slices.Insert(slices.Clone(ports), at, policySitePort)
	}
	return ports, err
}

// byExactName keeps a wildcard or an address range from lending the daemon's key to a program.
func byExactName(decision policy.Decision, host string) policy.Decision {
	if decision.Allows() && !slices.ContainsFunc(decision.Granting, func(e *sandboxv1.NetworkEndpoint) bool { return e.GetHost() == host }) {
		return policy.Decision{Reason: policy.NoRule}
	}
	return decision
}

// Asking bounds a sandbox's use of PolicySite.
type Asking struct {
	Calls, Chunks *rate.Limiter
	Waiters       atomic.Int32
}

func newAsking() *Asking {
	const callsPerSecond, callsAtOnce, chunkPause, chunksAtOnce = 20, 100, 2 * time.Second, 40
	return &Asking{Calls: rate.NewLimiter(callsPerSecond, callsAtOnce), Chunks: rate.NewLimiter(rate.Every(chunkPause), chunksAtOnce)}
}

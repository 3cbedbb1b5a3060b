package enforce

import (
	"crypto/sha256"
	"sync"
	"time"

	"github.com/openshell/openshell/internal/access"
	"github.com/openshell/openshell/policy"
)

const (
	maxCachedVerdicts = 1024
	// verdictTTL is short, because a verdict also rests on the host's addresses, its resolver and the run's links.
	verdictTTL = time.Second
)

// A cacheKey is a connection or, with the digest of all that is judged of a request, that request.
type cacheKey struct {
	chain   uint64
	host    string
	port    uint16
	request [sha256.Size]byte
}

// A verdict is the engine's answer to a query.
type verdict struct {
	snapshot *Snapshot
	query    query
	decision policy.Decision
	to       access.Destination
	expires  time.Time
}

// A verdictCache holds a run's verdicts that allowed. The zero value is ready, and safe for concurrent use.
type verdictCache struct {
	mu       sync.Mutex
	verdicts map[cacheKey]*verdict
}

// get returns nil unless a verdict is fresh, and from the given snapshot.
func (c *verdictCache) get(key cacheKey, snapshot *Snapshot) *verdict {
	c.mu.Lock()
	defer c.mu.Unlock()
	v := c.verdicts[key]
	if v == nil || v.snapshot != snapshot || !time.Now().Before(v.expires) || snapshot.hasExpiredRule() {
		return nil
	}
	return v
}

func (c *verdictCache) add(key cacheKey, v verdict) {
	v.expires = time.Now().Add(verdictTTL)
	if !v.to.AnswerEnds.IsZero() && v.to.AnswerEnds.Before(v.expires) {
		v.expires = v.to.AnswerEnds
	}
	c.mu.Lock()
	defer c.mu.Unlock()
	if c.verdicts == nil || len(c.verdicts) >= maxCachedVerdicts {
		c.verdicts = map[cacheKey]*verdict{}
	}
	c.verdicts[key] = &v
}

func (c *verdictCache) clear() {
	c.mu.Lock()
	defer c.mu.Unlock()
	c.verdicts = nil
}

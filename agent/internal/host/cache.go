package host

import (
	"context"
	"net"
	"net/netip"
	"sync"
	"time"

	"github.com/hashicorp/golang-lru/v2/simplelru"
	"github.com/miekg/dns"
	"golang.org/x/sys/unix"
)

const (
	cachedNames = 1024
	// longestLife also holds for the hosts file, whose changes are noticed sooner.
	longestLife = 30 * time.Second
)

// Answer is where a name leads. It does not change.
type Answer struct {
	IPs   []netip.Addr
	Until time.Time
	// Stamp is from before the query.
	Stamp Stamp
}

// Stamp changes when the host's resolver or its hosts file does.
type Stamp [2][3]int64

// CurrentStamp returns the stamp of the files as they are now.
func CurrentStamp() (stamp Stamp) {
	for i, path := range [...]string{"/etc/resolv.conf", "/etc/hosts"} {
		var stat unix.Stat_t
		_ = unix.Stat(path, &stat) // a missing file has zeroes
		stamp[i] = [3]int64{int64(stat.Ino), stat.Mtim.Nano(), stat.Size}
	}
	return stamp
}

// Cache keeps answers for as long as their records say. It keeps no failure. The zero value is ready, and safe for concurrent use.
type Cache struct {
	mu      sync.Mutex
	answers *simplelru.LRU[string, *cached]
	stamp   Stamp
}

type cached struct {
	ready chan struct{}
	Answer
	err error
}

// Resolve is like the package's. Callers that ask at the same time share one query.
func (c *Cache) Resolve(ctx context.Context, name string) (Answer, error) {
	entry, isNew := c.entryFor(name, CurrentStamp())
	if isNew {
		life := &shortestTTL{life: longestLife}
		asked := time.Now()
		entry.IPs, entry.err = Resolve(context.WithValue(context.WithoutCancel(ctx), ttlKey{}, life), name)
		if entry.err == nil {
			entry.Until = asked.Add(life.get())
		}
		close(entry.ready)
	}
	select {
	case <-entry.ready:
		return entry.Answer, entry.err
	case <-ctx.Done():
		return Answer{}, ctx.Err()
	}
}

func (c *Cache) entryFor(name string, stamp Stamp) (_ *cached, isNew bool) {
	c.mu.Lock()
	defer c.mu.Unlock()
	if c.answers == nil || c.stamp != stamp {
		c.answers, _ = simplelru.NewLRU[string, *cached](cachedNames, nil) // fails only for a size below one
		c.stamp = stamp
	}
	if entry, ok := c.answers.Get(name); ok {
		select {
		case <-entry.ready:
			if time.Now().Before(entry.Until) {
				return entry, false
			}
		default:
			return entry, false
		}
	}
	entry := &cached{ready: make(chan struct{}), Answer: Answer{Stamp: stamp}}
	c.answers.Add(name, entry)
	return entry, true
}

// Forget drops an answer that has led nowhere.
func (c *Cache) Forget(name string) {
	c.mu.Lock()
	defer c.mu.Unlock()
	if c.answers != nil {
		c.answers.Remove(name)
	}
}

type ttlKey struct{}

// Go's resolver does not say how long an answer lasts, so that is read on its way in.
type shortestTTL struct {
	mu   sync.Mutex
	life time.Duration
}

func (s *shortestTTL) get() time.Duration { return s.note(longestLife) }

func (s *shortestTTL) note(life time.Duration) time.Duration {
	s.mu.Lock()
	defer s.mu.Unlock()
	s.life = min(s.life, life)
	return s.life
}

type ttlReader struct {
	*net.UDPConn
	shortest *shortestTTL
}

func (r ttlReader) Read(p []byte) (int, error) {
	n, err := r.UDPConn.Read(p)
	var reply dns.Msg
	if reply.Unpack(p[:n]) != nil {
		r.shortest.note(0)
	}
	for _, record := range reply.Answer {
		r.shortest.note(time.Duration(record.Header().Ttl) * time.Second)
	}
	return n, err
}

// notingTTLs takes an answer over TCP, which is rare, to last a second.
func notingTTLs(ctx context.Context, conn net.Conn) net.Conn {
	shortest, wanted := ctx.Value(ttlKey{}).(*shortestTTL)
	if datagrams, isUDP := conn.(*net.UDPConn); wanted && isUDP {
		return ttlReader{datagrams, shortest}
	} else if wanted {
		shortest.note(time.Second)
	}
	return conn
}

package egress

import (
	"context"
	"fmt"
	"hash/fnv"
	"time"

	lru "github.com/hashicorp/golang-lru/v2"
	"golang.org/x/sync/singleflight"
	"golang.org/x/sys/unix"
)

// CurrentStamp returns a number that changes when the host's resolv.conf or its hosts file does.
func CurrentStamp() uint64 {
	digest := fnv.New64a()
	for _, path := range [...]string{"/etc/resolv.conf", "/etc/hosts"} {
		var stat unix.Stat_t
		_ = unix.Stat(path, &stat) // a missing file has zeroes
		fmt.Fprintln(digest, stat.Ino, stat.Mtim.Nano(), stat.Size)
	}
	return digest.Sum64()
}

// Cache keeps answers for as long as their records say. It keeps no failure. It is safe for concurrent use.
type Cache struct {
	answers *lru.Cache[string, Answer]
	queries singleflight.Group
}

// NewCache returns an empty cache.
func NewCache() *Cache {
	const cachedNames = 1024
	answers, _ := lru.New[string, Answer](cachedNames) // fails only for a size below one
	return &Cache{answers: answers}
}

// Resolve is like the package's. Callers that ask at the same time share one query.
func (c *Cache) Resolve(ctx context.Context, name string) (Answer, error) {
	stamp := CurrentStamp()
	cached, _ := c.answers.Get(name)
	if cached.Stamp == stamp && time.Now().Before(cached.Until) {
		return cached, nil
	}
	shared := c.queries.DoChan(fmt.Sprint(stamp, " ", name), func() (any, error) {
		answer, err := Resolve(context.WithoutCancel(ctx), name)
		answer.Stamp = stamp
		if err == nil {
			c.answers.Add(name, answer)
		}
		return answer, err
	})
	select {
	case result := <-shared:
		return result.Val.(Answer), result.Err
	case <-ctx.Done():
		return Answer{}, ctx.Err()
	}
}

// Forget drops an answer that has led nowhere.
func (c *Cache) Forget(name string) { c.answers.Remove(name) }

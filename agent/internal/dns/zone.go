package dns

import (
	"maps"
	"net/netip"
	"slices"
	"sync"

	"github.com/openshell/openshell/policy"
)

// Watcher keeps something for each synthetic address of a zone, such as its routes in the kernel.
type Watcher interface {
	// AddName is called before a new synthetic address is given out.
	AddName(synthetic netip.Addr, name string)
	RemoveName(synthetic netip.Addr)
}

// Zone holds the synthetic addresses of one sandbox. It is safe for concurrent use.
type Zone struct {
	// changing lets one synthetic address be added at a time, and is held over the watchers. Name does not wait for it.
	changing sync.Mutex
	watchers map[Watcher]struct{}

	mu      sync.Mutex
	table   *table
	evicted []netip.Addr

	onEvicted func()
	queries   queue
}

// NewZone takes an IPv4 range of at least 256 addresses, and the names that an earlier agent has given out.
// onEvicted is called when a name has lost its synthetic address to a newer one.
func NewZone(pool netip.Prefix, saved map[netip.Addr]string, onEvicted func()) *Zone {
	z := &Zone{watchers: map[Watcher]struct{}{}, onEvicted: onEvicted}
	z.table = newTable(pool, func(synthetic netip.Addr) { z.evicted = append(z.evicted, synthetic) })
	for synthetic, name := range saved {
		z.table.restore(synthetic, name)
	}
	return z
}

// AddWatcher tells a watcher of each synthetic address that there is, and of every change until remove is called.
func (z *Zone) AddWatcher(w Watcher) (remove func()) {
	z.changing.Lock()
	defer z.changing.Unlock()
	z.watchers[w] = struct{}{}
	for synthetic, name := range z.All() {
		w.AddName(synthetic, name)
	}
	return func() {
		z.changing.Lock()
		defer z.changing.Unlock()
		delete(z.watchers, w)
	}
}

// Assign returns a name's address of one family.
func (z *Zone) Assign(name string, v6 bool) netip.Addr {
	z.changing.Lock()
	defer z.changing.Unlock()
	z.mu.Lock()
	synthetic, isNew := z.table.assign(name, v6)
	evicted := z.evicted
	z.evicted = nil
	z.mu.Unlock()
	watchers := slices.Collect(maps.Keys(z.watchers))
	for _, old := range evicted {
		z.onEvicted()
		for _, w := range watchers {
			w.RemoveName(old)
		}
	}
	for _, w := range watchers {
		if isNew {
			w.AddName(synthetic, name)
		}
	}
	return synthetic
}

// Name returns the name behind a synthetic address, and counts that as a use.
func (z *Zone) Name(synthetic netip.Addr) (string, bool) {
	z.mu.Lock()
	defer z.mu.Unlock()
	return z.table.name(synthetic)
}

// All returns each synthetic address with its name.
func (z *Zone) All() map[netip.Addr]string {
	z.mu.Lock()
	defer z.mu.Unlock()
	return z.table.all()
}

// HostBehind takes an address or a normalised host, and returns the host that is judged.
func (z *Zone) HostBehind(given string) string {
	addr, err := netip.ParseAddr(given)
	if err != nil {
		return Fold(given)
	}
	if name, ok := z.Name(addr); ok {
		return name
	}
	if normal, err := policy.NormalizeHost(given); err == nil {
		return normal
	}
	return given
}

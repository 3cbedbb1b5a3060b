// Package dns answers a sandbox's look-ups with synthetic addresses, so that no
// query leaves the host, and a later connection still says which name it is for.
package dns

import (
	"encoding/binary"
	"hash/fnv"
	"net/netip"

	"github.com/hashicorp/golang-lru/v2/simplelru"

	"github.com/openshell/openshell/agent/internal/egress"
)

// maxNames is how many names a sandbox has synthetic addresses for. Past it, the one that was used longest ago goes.
const maxNames = 16384

// A table gives each name a synthetic address. It is not safe for concurrent use.
type table struct {
	pool      netip.Prefix
	names     *simplelru.LRU[netip.Addr, string]
	synthetic map[key]netip.Addr
}

type key struct {
	name string
	v6   bool
}

// newTable takes an IPv4 range of at least 256 addresses. dropped hears of each synthetic address that goes.
func newTable(pool netip.Prefix, dropped func(netip.Addr)) *table {
	t := &table{pool: pool, synthetic: map[key]netip.Addr{}}
	// Half stay free, so that the search for one is short.
	t.names, _ = simplelru.NewLRU(int(min(maxNames, t.size()/2)), func(addr netip.Addr, name string) {
		delete(t.synthetic, key{name, addr.Is6()})
		dropped(addr)
	})
	return t
}

func (t *table) size() uint64 { return 1 << (32 - t.pool.Bits()) }

// assign returns a name's synthetic address. It follows from the name, so that it is
// the same in the next run unless another name has taken it.
func (t *table) assign(name string, v6 bool) (synthetic netip.Addr, isNew bool) {
	if addr, ok := t.synthetic[key{name, v6}]; ok {
		t.names.Get(addr)
		return addr, false
	}
	hash := fnv.New64a()
	hash.Write([]byte(name))
	// The stride is odd, so it visits every address, and names that start alike part at once.
	for offset, stride := hash.Sum64(), hash.Sum64()>>32|1; ; offset += stride {
		// Some clients refuse an address that looks like a network's or a broadcast.
		if last := uint8(offset); last == 0 || last == 255 {
			continue
		}
		if addr := t.address(uint32(offset%t.size()), v6); !t.names.Contains(addr) {
			t.restore(addr, name)
			return addr, true
		}
	}
}

func (t *table) address(offset uint32, v6 bool) netip.Addr {
	first := t.pool.Addr()
	if v6 {
		first = egress.SyntheticRange6().Addr()
	}
	b := first.As16()
	binary.BigEndian.PutUint32(b[12:], binary.BigEndian.Uint32(b[12:])+offset)
	return netip.AddrFrom16(b).Unmap()
}

// restore gives a name the synthetic address that it had before.
func (t *table) restore(synthetic netip.Addr, name string) {
	t.synthetic[key{name, synthetic.Is6()}] = synthetic
	t.names.Add(synthetic, name)
}

// name returns the name behind a synthetic address, and counts that as a use.
func (t *table) name(synthetic netip.Addr) (string, bool) { return t.names.Get(synthetic) }

// all returns a copy of the table.
func (t *table) all() map[netip.Addr]string {
	all := make(map[netip.Addr]string, len(t.synthetic))
	for k, addr := range t.synthetic {
		all[addr] = k.name
	}
	return all
}

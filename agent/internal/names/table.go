// Package names answers a sandbox's look-ups with stand-in addresses, so that no
// query leaves the host, and a later connection still says which name it is for.
package names

import (
	"encoding/binary"
	"hash/fnv"
	"net/netip"

	"github.com/hashicorp/golang-lru/v2/simplelru"

	"github.com/openshell/openshell/agent/internal/host"
)

// Limit is how many names a sandbox has stand-ins for. Past it, the one that was used longest ago goes.
const Limit = 16384

// Table gives each name a stand-in. It is not safe for concurrent use.
type Table struct {
	standIns netip.Prefix
	names    *simplelru.LRU[netip.Addr, string]
	standIn  map[key]netip.Addr
}

type key struct {
	name string
	v6   bool
}

// NewTable takes an IPv4 range of at least 256 addresses. dropped hears of each stand-in that goes.
func NewTable(standIns netip.Prefix, dropped func(netip.Addr)) *Table {
	t := &Table{standIns: standIns, standIn: map[key]netip.Addr{}}
	// Half stay free, so that the search for one is short.
	t.names, _ = simplelru.NewLRU(int(min(Limit, t.size()/2)), func(addr netip.Addr, name string) {
		delete(t.standIn, key{name, addr.Is6()})
		dropped(addr)
	})
	return t
}

func (t *Table) size() uint64 { return 1 << (32 - t.standIns.Bits()) }

// Assign returns a name's stand-in. It follows from the name, so that it is
// the same in the next run unless another name has taken it.
func (t *Table) Assign(name string, v6 bool) (standIn netip.Addr, isNew bool) {
	if addr, ok := t.standIn[key{name, v6}]; ok {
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
			t.Restore(addr, name)
			return addr, true
		}
	}
}

func (t *Table) address(offset uint32, v6 bool) netip.Addr {
	first := t.standIns.Addr()
	if v6 {
		first = host.StandIns6().Addr()
	}
	b := first.As16()
	binary.BigEndian.PutUint32(b[12:], binary.BigEndian.Uint32(b[12:])+offset)
	return netip.AddrFrom16(b).Unmap()
}

// Restore gives a name the stand-in that it had before.
func (t *Table) Restore(standIn netip.Addr, name string) {
	t.standIn[key{name, standIn.Is6()}] = standIn
	t.names.Add(standIn, name)
}

// Remove drops a stand-in.
func (t *Table) Remove(standIn netip.Addr) { t.names.Remove(standIn) }

// Name returns the name behind a stand-in, and counts that as a use.
func (t *Table) Name(standIn netip.Addr) (string, bool) { return t.names.Get(standIn) }

// All returns a copy of the table.
func (t *Table) All() map[netip.Addr]string {
	all := make(map[netip.Addr]string, len(t.standIn))
	for k, addr := range t.standIn {
		all[addr] = k.name
	}
	return all
}

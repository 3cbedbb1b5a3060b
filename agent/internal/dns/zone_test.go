package dns

import (
	"fmt"
	"maps"
	"net/netip"
	"testing"
)

// smallPool has room for smallRoom names.
var smallPool = netip.MustParsePrefix("198.18.7.0/24")

const smallRoom = 128

// A mirror is a watcher that keeps what it is told.
type mirror struct{ names map[netip.Addr]string }

func (m *mirror) AddName(synthetic netip.Addr, name string) { m.names[synthetic] += name }
func (m *mirror) RemoveName(synthetic netip.Addr)           { delete(m.names, synthetic) }

func TestSyntheticAddressesAreStableDistinctAndBounded(t *testing.T) {
	evictions := 0
	zone := NewZone(smallPool, nil, func() { evictions++ })
	kept := zone.Assign("kept.example.com", false)
	for i := range 1000 {
		name := fmt.Sprint("n", i)
		addr := zone.Assign(name, false)
		behind, _ := zone.Name(addr)
		if behind != name || !smallPool.Contains(addr) || addr.As4()[3]%255 == 0 {
			t.Fatalf("%s got %s, which stands for %q", name, addr, behind)
		}
		behind, _ = zone.Name(kept)
		if behind != "kept.example.com" {
			t.Fatalf("a name in use was dropped after %d others", i)
		}
	}
	again := NewZone(smallPool, nil, nil).Assign("kept.example.com", false)
	if again != kept || len(zone.All()) != smallRoom || evictions != 1001-smallRoom {
		t.Errorf("%s became %s in a new zone; %d are kept and %d dropped", kept, again, len(zone.All()), evictions)
	}
}

func TestTheNameThatWasUsedLongestAgoGoesAndWatchersHearOfIt(t *testing.T) {
	zone := NewZone(smallPool, nil, func() {})
	early, late, removed := &mirror{map[netip.Addr]string{}}, &mirror{map[netip.Addr]string{}}, &mirror{map[netip.Addr]string{}}
	zone.AddWatcher(early)
	remove := zone.AddWatcher(removed)
	remove()
	var addrs []netip.Addr
	for i := range smallRoom {
		addrs = append(addrs, zone.Assign(fmt.Sprint("n", i), false))
	}
	zone.AddWatcher(late)
	zone.Assign("n0", false)
	zone.Name(addrs[1])
	zone.Assign("new", false)
	all := zone.All()
	for i, want := range []string{"n0", "n1", "", "n3"} {
		if all[addrs[i]] != want {
			t.Errorf("the address of n%d stands for %q, want %q", i, all[addrs[i]], want)
		}
	}
	if !maps.Equal(early.names, all) || !maps.Equal(late.names, all) || len(removed.names) > 0 {
		t.Errorf("of %d names, the watchers have %d, %d and %d", len(all), len(early.names), len(late.names), len(removed.names))
	}
}

func TestASavedNameKeepsItsAddressAgainstANewOne(t *testing.T) {
	contested := NewZone(smallPool, nil, nil).Assign("new.example.com", false)
	zone := NewZone(smallPool, map[netip.Addr]string{contested: "saved.example.com"}, nil)
	forNew := zone.Assign("new.example.com", false)
	forSaved := zone.Assign("saved.example.com", false)
	if forNew == contested || forSaved != contested {
		t.Errorf("the saved name had %s; it gets %s, and the new one %s", contested, forSaved, forNew)
	}
}

func TestTheHostBehindAnAddressIsItsNameIfItHasOne(t *testing.T) {
	zone := NewZone(smallPool, map[netip.Addr]string{netip.MustParseAddr("198.18.7.1"): "a.example.com"}, nil)
	for host, want := range map[string]string{
		"198.18.7.1": "a.example.com", "198.18.7.2": "198.18.7.2", "b.example.com": "b.example.com",
		"127.0.0.1": "localhost", "app.localhost": "localhost",
	} {
		if got := zone.HostBehind(host); got != want {
			t.Errorf("%s: got %s, want %s", host, got, want)
		}
	}
}

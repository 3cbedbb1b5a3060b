package sandbox

import (
	"fmt"
	"maps"
	"net/netip"
	"slices"

	"github.com/openshell/openshell/agent/internal/host"
	"github.com/openshell/openshell/bpf"
	"github.com/openshell/openshell/policy"
)

// MaxRoutes is how many pairs of address and port a sandbox may have in the kernel.
const MaxRoutes = 65536

var errTooManyRoutes = fmt.Errorf("the sandbox is at its limit of %d destinations", MaxRoutes)

// routes mirrors the kernel's list of the destinations that some rule could
// match. The hook refuses all others by itself.
type routes struct {
	table bpf.Table
	ports map[netip.Addr][]uint16 // sorted
	count int
}

func wantedRoutes(engine *policy.Engine, standIns map[netip.Addr]string) (map[netip.Addr][]uint16, error) {
	hosts := maps.Clone(standIns)
	// Only a rule without a host can match the unspecified address.
	hosts[bpf.AnyAddress()] = netip.IPv4Unspecified().String()
	for _, addr := range host.Loopback() {
		hosts[addr] = policy.Localhost
	}
	for _, given := range engine.Hosts() {
		if addr, err := netip.ParseAddr(given); err == nil {
			hosts[addr] = given
		}
	}
	wanted, count := map[netip.Addr][]uint16{}, 0
	for addr, name := range hosts {
		ports, err := portsOf(engine, name)
		if err != nil {
			return nil, err
		}
		if wanted[addr], count = ports, count+len(ports); count > MaxRoutes {
			return nil, errTooManyRoutes
		}
	}
	return wanted, nil
}

func (r *routes) adopt() error {
	pinned, err := r.table.Routes()
	slices.SortFunc(pinned, netip.AddrPort.Compare)
	for _, to := range slices.Compact(pinned) {
		r.ports[to.Addr()] = append(r.ports[to.Addr()], to.Port())
		r.count++
	}
	return err
}

func (r *routes) addAll(wanted map[netip.Addr][]uint16) error {
	for addr, ports := range wanted {
		if err := r.add(addr, ports); err != nil {
			return err
		}
	}
	return nil
}

func (r *routes) add(addr netip.Addr, ports []uint16) error {
	for _, port := range ports {
		if at, has := slices.BinarySearch(r.ports[addr], port); !has {
			if err := r.table.AddRoute(netip.AddrPortFrom(addr, port)); err != nil {
				return err
			}
			r.ports[addr] = slices.Insert(r.ports[addr], at, port)
			r.count++
		}
	}
	return nil
}

// keepOnly takes sorted ports. A route that cannot be removed is tried again the next time.
func (r *routes) keepOnly(addr netip.Addr, ports []uint16) {
	kept := slices.DeleteFunc(r.ports[addr], func(port uint16) bool {
		_, keep := slices.BinarySearch(ports, port)
		return !keep && r.table.RemoveRoute(netip.AddrPortFrom(addr, port)) == nil
	})
	r.count -= len(r.ports[addr]) - len(kept)
	if r.ports[addr] = kept; len(kept) == 0 {
		delete(r.ports, addr)
	}
}

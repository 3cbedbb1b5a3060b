package egress

import (
	"net/netip"
	"os"
	"strings"
	"sync"
	"time"
)

// loopbackNames holds the names to which the hosts file gives a loopback address.
// Package net's look-up is not used, as it goes on to the name servers' configuration for every other name.
var loopbackNames struct {
	sync.Mutex
	modified  time.Time
	addresses map[string][]netip.Addr
}

// LoopbackOf returns the loopback addresses that the hosts file gives a normalised name. Do not change them.
func LoopbackOf(name string) []netip.Addr {
	const path = "/etc/hosts"
	names := &loopbackNames
	names.Lock()
	defer names.Unlock()
	if info, err := os.Stat(path); err != nil {
		names.addresses, names.modified = nil, time.Time{}
	} else if !info.ModTime().Equal(names.modified) {
		file, _ := os.ReadFile(path) // without it there are no such names
		names.addresses, names.modified = parseLoopbackNames(string(file)), info.ModTime()
	}
	return names.addresses[name]
}

func parseLoopbackNames(file string) map[string][]netip.Addr {
	addresses := map[string][]netip.Addr{}
	for line := range strings.Lines(strings.ToLower(file)) {
		line, _, _ = strings.Cut(line, "#")
		fields := strings.Fields(line)
		if len(fields) == 0 {
			continue
		}
		if ip, err := netip.ParseAddr(fields[0]); err == nil && ip.IsLoopback() {
			for _, name := range fields[1:] {
				addresses[name] = append(addresses[name], ip.Unmap())
			}
		}
	}
	return addresses
}

// Package egress is the agent's view of the network around it: the machine's own
// addresses, its resolver, and connections to the outside.
package egress

import (
	"net"
	"net/netip"
	"slices"
	"sync"
	"time"

	"github.com/openshell/openshell/policy"
)

// Network classes addresses with what only this machine knows. It is safe for concurrent use.
type Network struct {
	Site policy.Network
	// InternalDomains count as internal, beside the search domains.
	InternalDomains []string
	// Proxy is nil unless there is an upstream proxy.
	Proxy *Proxy
	// endpoints are the reserved ones. They do not change once there are runs.
	endpoints []endpoint

	mu       sync.Mutex
	reserved []uint16
	own      []netip.Addr
	listed   time.Time
}

const ownAddressesTTL = time.Second

// ReservePort makes a port of this machine one that no rule can allow.
func (n *Network) ReservePort(port uint16) {
	n.mu.Lock()
	defer n.mu.Unlock()
	n.reserved = append(n.reserved, port)
}

type endpoint struct {
	host string
	port uint16
}

// ReserveEndpoint makes a HOST:PORT of another machine, or of this one, one that no rule can allow by that name.
func (n *Network) ReserveEndpoint(address string) {
	name, port, err := policy.SplitHostPort(address)
	if err == nil {
		n.endpoints = append(n.endpoints, endpoint{name, port})
	}
}

// IsReserved reports whether ReserveEndpoint was given a normalised host and a port.
func (n *Network) IsReserved(name string, port uint16) bool {
	return slices.Contains(n.endpoints, endpoint{name, port})
}

func (n *Network) snapshot() (own []netip.Addr, reserved []uint16, err error) {
	n.mu.Lock()
	defer n.mu.Unlock()
	if time.Since(n.listed) > ownAddressesTTL {
		assigned, err := net.InterfaceAddrs()
		if err != nil {
			return nil, nil, err
		}
		n.own, n.listed = nil, time.Now()
		for _, each := range assigned {
			if prefix, err := netip.ParsePrefix(each.String()); err == nil {
				n.own = append(n.own, prefix.Addr())
			}
		}
	}
	return n.own, n.reserved, nil
}

// Classify is like [policy.Network.Classify], but the machine's own addresses
// are private, and the product's listeners on them are out of reach.
func (n *Network) Classify(ips []netip.Addr, port uint16) ([]policy.Address, error) {
	own, reserved, err := n.snapshot()
	if err != nil {
		return nil, err
	}
	addresses := make([]policy.Address, len(ips))
	for i, ip := range ips {
		class := n.Site.Classify(ip)
		switch local := ip.IsLoopback() || slices.Contains(own, ip); {
		case local && slices.Contains(reserved, port), SyntheticRange6().Contains(ip):
			class = policy.Never
		case local && class == policy.Public:
			class = policy.Private
		}
		addresses[i] = policy.Address{IP: ip, Class: class}
	}
	return addresses, nil
}

// SyntheticRange6 returns the range of the synthetic addresses on a machine that has only IPv6.
func SyntheticRange6() netip.Prefix { return netip.MustParsePrefix("fd6f:7065:6e73::/96") }

// OnlyIPv6 reports whether the C library will ask for no IPv4 address.
func (n *Network) OnlyIPv6() bool {
	own, _, _ := n.snapshot()
	return !slices.ContainsFunc(own, func(ip netip.Addr) bool { return ip.Is4() && !ip.IsLoopback() }) &&
		slices.ContainsFunc(own, func(ip netip.Addr) bool { return ip.Is6() && !ip.IsLoopback() })
}

// Literal returns the addresses that a normalised host stands for without a look-up. A name has none.
func Literal(host string) []netip.Addr {
	if addr, err := netip.ParseAddr(host); err == nil {
		return []netip.Addr{addr}
	}
	if host == policy.Localhost {
		return Loopback()
	}
	return nil
}

// Loopback returns the addresses behind [policy.Localhost].
func Loopback() []netip.Addr {
	return []netip.Addr{netip.AddrFrom4([4]byte{127, 0, 0, 1}), netip.IPv6Loopback()}
}

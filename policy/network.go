package policy

import (
	"net/netip"
	"slices"
)

// Class says what it takes to reach an address.
type Class string

// The classes. Anything else, the zero value included, counts as Never.
const (
	// Never cannot be reached under any rule.
	Never Class = "never"
	// Private needs a rule that gives the address.
	Private Class = "private"
	// Public is reached by any rule for its name.
	Public Class = "public"
)

// Network is what a site knows about its addresses. The zero value is the default.
type Network struct {
	// Public lists special-use ranges that count as public here.
	Public []netip.Prefix
	// StandIns is the range that the agent answers look-ups from.
	// If unset it is [DefaultStandIns].
	StandIns netip.Prefix
}

// DefaultStandIns returns 198.18.0.0/15, which RFC 2544 keeps off the internet.
func DefaultStandIns() netip.Prefix { return netip.MustParsePrefix("198.18.0.0/15") }

var (
	neverRanges = prefixes(
		"0.0.0.0/8", "::/128", // unspecified: Linux sends these to loopback
		"169.254.0.0/16", "fe80::/10", // link-local, with most clouds' metadata (RFC 3927, 4291)
		"224.0.0.0/4", "ff00::/8", "255.255.255.255/32", // multicast and broadcast
		"100.100.100.200/32", "168.63.129.16/32", "192.0.0.192/32", // metadata of Alibaba, Azure, Oracle
		"fd00:ec2::254/128", "fd00:ec2::23/128", "fd20:ce::254/128", // metadata of AWS and Google
	)
	privateRanges = prefixes(
		"10.0.0.0/8", "172.16.0.0/12", "192.168.0.0/16", // RFC 1918
		"100.64.0.0/10",                               // carrier-grade NAT (RFC 6598)
		"192.0.0.0/24", "192.88.99.0/24", "2001::/23", // protocol assignments and Teredo (RFC 6890)
		"192.0.2.0/24", "198.51.100.0/24", "203.0.113.0/24", // documentation (RFC 5737)
		"2001:db8::/32", "3fff::/20", // documentation (RFC 3849, 9637)
		"198.18.0.0/15", "240.0.0.0/4", // benchmarking and reserved (RFC 2544, 1112)
		"::/3", "4000::/2", "8000::/1", // all but global unicast, so ULA too (RFC 4291)
	)
	nat64     = netip.MustParsePrefix("64:ff9b::/96") // RFC 6052
	sixToFour = netip.MustParsePrefix("2002::/16")    // RFC 3056

	metadataNames = []string{
		"metadata.google.internal", "metadata.goog", "instance-data", "instance-data.ec2.internal",
		"metadata.tencentyun.com",
	}
)

func prefixes(texts ...string) []netip.Prefix {
	parsed := make([]netip.Prefix, len(texts))
	for i, text := range texts {
		parsed[i] = netip.MustParsePrefix(text)
	}
	return parsed
}

func within(ranges []netip.Prefix, addr netip.Addr) bool {
	return slices.ContainsFunc(ranges, func(p netip.Prefix) bool { return p.Contains(addr) })
}

// Classify returns the class of an address. Mapped, NAT64 and 6to4 forms take
// the class of the address inside.
func (n Network) Classify(addr netip.Addr) Class {
	addr = innermost(addr)
	switch {
	case !addr.IsValid(), within(neverRanges, addr), n.standIns().Contains(addr):
		return Never
	case addr.IsLoopback():
		return Private
	case within(privateRanges, addr) && !within(n.Public, addr):
		return Private
	}
	return Public
}

func (n Network) standIns() netip.Prefix {
	if n.StandIns.IsValid() {
		return n.StandIns
	}
	return DefaultStandIns()
}

// forbids reports whether no rule can ever allow a normalised host.
func (n Network) forbids(host string) bool {
	if addr, err := netip.ParseAddr(host); err == nil {
		return n.Classify(addr) == Never
	}
	return slices.Contains(metadataNames, host)
}

func (n Network) forbidsAll(p netip.Prefix) bool {
	if p.IsSingleIP() {
		return n.Classify(p.Addr()) == Never
	}
	holds := func(never netip.Prefix) bool { return never.Bits() <= p.Bits() && never.Contains(p.Addr()) }
	return holds(n.standIns()) || slices.ContainsFunc(neverRanges, holds)
}

func (n Network) touchesPrivate(p netip.Prefix) bool {
	if p.IsSingleIP() {
		return n.Classify(p.Addr()) == Private
	}
	return n.Classify(p.Addr()) == Private || slices.ContainsFunc(privateRanges, p.Overlaps)
}

func innermost(addr netip.Addr) netip.Addr {
	addr = addr.WithZone("").Unmap()
	b := addr.As16()
	switch {
	case nat64.Contains(addr):
		return netip.AddrFrom4([4]byte(b[12:16]))
	case sixToFour.Contains(addr):
		return netip.AddrFrom4([4]byte(b[2:6]))
	}
	return addr
}

// parseRange reads an allowed_ips entry: an address, or a range in CIDR form.
func parseRange(text string) (netip.Prefix, bool) {
	if addr, err := netip.ParseAddr(text); err == nil {
		return netip.PrefixFrom(addr.Unmap(), addr.Unmap().BitLen()), addr.Zone() == ""
	}
	p, err := netip.ParsePrefix(text)
	if err == nil && p.Addr().Is4In6() && p.Bits() >= 96 {
		p = netip.PrefixFrom(p.Addr().Unmap(), p.Bits()-96)
	}
	return p.Masked(), err == nil
}

func formatRange(p netip.Prefix) string {
	if p.IsSingleIP() {
		return p.Addr().String()
	}
	return p.String()
}

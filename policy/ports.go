package policy

import (
	"cmp"
	"errors"
	"fmt"
	"math"
	"slices"
	"strconv"
	"strings"

	sandboxv1 "github.com/openshell/openshell/proto/openshell/sandbox/v1"
)

// PortRange is the ports from First to Last. They are equal for a single port.
type PortRange struct{ First, Last uint16 }

// ParsePortRange reads a port such as 443, or a range such as 6990-7010.
func ParsePortRange(text string) (PortRange, error) {
	from, to, isRange := strings.Cut(text, "-")
	if !isRange {
		to = from
	}
	first, firstErr := strconv.ParseUint(strings.TrimSpace(from), 10, 16)
	last, lastErr := strconv.ParseUint(strings.TrimSpace(to), 10, 16)
	switch {
	case firstErr != nil || lastErr != nil || first == 0 || last == 0:
		return PortRange{}, errors.New("a port must be one whole number from 1 to 65535, or a range such as 6990-7010, not " + quote(text))
	case first > last:
		return PortRange{}, fmt.Errorf("the range of ports %d-%d runs backwards; write %[2]d-%[1]d", first, last)
	}
	return PortRange{uint16(first), uint16(last)}, nil
}

// String is the inverse of [ParsePortRange].
func (r PortRange) String() string {
	if r.First == r.Last {
		return strconv.Itoa(int(r.First))
	}
	return fmt.Sprintf("%d-%d", r.First, r.Last)
}

// Len returns the number of ports.
func (r PortRange) Len() int { return int(r.Last) - int(r.First) + 1 }

// Contains reports whether a port is in the range.
func (r PortRange) Contains(port uint16) bool { return r.First <= port && port <= r.Last }

// Overlaps reports whether two ranges have a port in common.
func (r PortRange) Overlaps(other PortRange) bool {
	return r.First <= other.Last && other.First <= r.Last
}

// Without returns the ports of r that another range lacks, as at most two ranges.
func (r PortRange) Without(other PortRange) (rest []PortRange) {
	if !r.Overlaps(other) {
		return []PortRange{r}
	}
	if r.First < other.First {
		rest = append(rest, PortRange{r.First, other.First - 1})
	}
	if other.Last < r.Last {
		rest = append(rest, PortRange{other.Last + 1, r.Last})
	}
	return rest
}

// PortsOf returns all the ports of an endpoint: its single ports, and then its ranges.
func PortsOf(e *sandboxv1.NetworkEndpoint) []PortRange {
	var ports []PortRange
	for _, port := range e.GetPorts() {
		ports = append(ports, PortRange{uint16(port), uint16(port)})
	}
	if port := uint16(e.GetPort()); len(ports) == 0 && port != 0 { // it is not normalised yet
		ports = append(ports, PortRange{port, port})
	}
	for _, r := range e.GetPortRanges() {
		ports = append(ports, PortRange{uint16(r.GetFirst()), uint16(r.GetLast())})
	}
	return ports
}

// SetPorts replaces the ports of an endpoint. With only ranges, its Port is 0.
func SetPorts(e *sandboxv1.NetworkEndpoint, ports ...PortRange) {
	e.Port, e.Ports, e.PortRanges = 0, nil, nil
	for _, r := range withoutRepeats(slices.Clone(ports)) {
		if r.First == r.Last {
			e.Port = cmp.Or(e.Port, uint32(r.First))
			e.Ports = append(e.Ports, uint32(r.First))
		} else {
			e.PortRanges = append(e.PortRanges, &sandboxv1.PortRange{First: uint32(r.First), Last: uint32(r.Last)})
		}
	}
}

// HasPort reports whether a normalised endpoint has a port, by itself or in a range.
func HasPort(e *sandboxv1.NetworkEndpoint, port uint16) bool {
	wanted := uint32(port)
	holds := func(r *sandboxv1.PortRange) bool { return r.GetFirst() <= wanted && wanted <= r.GetLast() }
	return slices.Contains(e.GetPorts(), wanted) || slices.ContainsFunc(e.GetPortRanges(), holds)
}

// ExpandPorts returns each port of some ranges once, smallest first.
func ExpandPorts(ranges []PortRange) []uint16 {
	var ports []uint16
	next := 0
	for _, r := range slices.SortedFunc(slices.Values(ranges), comparePortRanges) {
		for next = max(next, int(r.First)); next <= int(r.Last); next++ {
			ports = append(ports, uint16(next))
		}
	}
	return ports
}

func comparePortRanges(a, b PortRange) int {
	return cmp.Or(cmp.Compare(a.First, b.First), cmp.Compare(a.Last, b.Last))
}

// wideRange is the number of ports above which a range is worth a warning.
const wideRange = 1024

func (c checker) ports(e *sandboxv1.NetworkEndpoint) {
	if len(e.Ports) > 0 && e.Port != 0 && !slices.Contains(e.Ports, e.Port) {
		c.warn(at(e, "port"), fmt.Sprintf("port %d has no effect, because ports is given too", e.Port))
	}
	numbers := slices.Clone(e.Ports)
	if len(numbers) == 0 && e.Port != 0 {
		numbers = append(numbers, e.Port)
	}
	for _, r := range e.PortRanges {
		numbers = append(numbers, r.GetFirst(), r.GetLast())
	}
	switch {
	case len(numbers) == 0:
		c.fail(at(e, ""), "the endpoint needs a port, such as port: 443")
		return
	case slices.Min(numbers) == 0 || slices.Max(numbers) > math.MaxUint16:
		c.fail(at(e, "ports"), "a port must be a number from 1 to 65535")
		return
	}
	SetPorts(e, PortsOf(e)...)
	for _, r := range PortsOf(e) {
		if r.First > r.Last {
			c.fail(at(e, ""), "the range of ports "+r.String()+" runs backwards")
		} else if r.Len() > wideRange && foldLocalhost(e.Host) == Localhost {
			c.warn(at(e, ""), "ports "+r.String()+" open every service that listens there on the host's loopback")
		}
	}
}

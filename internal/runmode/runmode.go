// Package runmode reads what one run does differently, for the command line to
// check early and for the agent to go by. It is not part of the module's Go API.
package runmode

import (
	"errors"
	"fmt"
	"net"
	"net/netip"
	"slices"
	"strings"
	"time"

	"github.com/openshell/openshell/policy"
	agentv1 "github.com/openshell/openshell/proto/openshell/agent/v1"
)

const (
	maxAsk     = 24 * time.Hour
	maxEntries = 256
)

// Mode is a checked RunMode.
type Mode struct {
	Ask time.Duration
	// Learning is nil unless the run learns.
	Learning *policy.Learning
	unstable []string
	expected []expectation
}

type expectation struct {
	host       string
	subdomains bool
	port       uint16 // zero for any
}

// Parse takes nil for a plain run.
func Parse(sent *agentv1.RunMode, network policy.Network) (m Mode, err error) {
	switch learns := Learns(sent); {
	case sent.GetAskMs() < 0 || sent.GetAskMs() > maxAsk.Milliseconds():
		return m, errors.New("--ask takes up to 24h")
	case sent.GetLockedPolicy() != nil && (learns || sent.GetAskMs() > 0):
		return m, errors.New("--locked enforces exactly its files, so it goes with neither --ask nor --learn")
	case max(len(sent.GetLearnPrivate()), len(sent.GetExpectDenied()), len(sent.GetUnstableFolders())) > maxEntries:
		return m, fmt.Errorf("a flag may repeat up to %d times", maxEntries)
	case learns:
		m.Learning, m.unstable = &policy.Learning{}, sent.GetUnstableFolders()
	}
	m.Ask = time.Duration(sent.GetAskMs()) * time.Millisecond
	for _, entry := range sent.GetLearnPrivate() {
		if err := addPrivate(m.Learning, strings.TrimSpace(entry), network); err != nil {
			return m, fmt.Errorf("--learn-private %q: %w", entry, err)
		}
	}
	for _, entry := range sent.GetExpectDenied() {
		e, err := parseExpectation(strings.TrimSpace(entry))
		if err != nil {
			return m, fmt.Errorf("--expect-denied %q: want HOST or HOST:PORT: %w", entry, err)
		}
		m.expected = append(m.expected, e)
	}
	return m, nil
}

// Learns reports whether a mode lets through what no rule allows, to propose it.
func Learns(mode *agentv1.RunMode) bool { return mode.GetLearn() || len(mode.GetLearnPrivate()) > 0 }

func addPrivate(l *policy.Learning, entry string, network policy.Network) error {
	written, portText, _ := net.SplitHostPort(entry) // an entry without a port is read below
	if host, _ := policy.NormalizeHost(written); host == policy.Localhost {
		ports, err := policy.ParsePortRange(portText)
		if err == nil {
			l.LoopbackRanges = append(l.LoopbackRanges, ports)
		}
		return err
	}
	addresses, err := netip.ParsePrefix(entry)
	if addr, addrErr := netip.ParseAddr(entry); addrErr == nil {
		addresses, err = netip.PrefixFrom(addr.Unmap(), addr.Unmap().BitLen()), nil
	}
	switch {
	case err != nil:
		return errors.New("want a range such as 10.0.0.0/8, or localhost:PORT")
	case addresses.Addr().IsLoopback() && (!addresses.IsSingleIP() || addresses.Addr().Is6() || addresses.Addr().As4()[3] == 1):
		return errors.New("the host's loopback is learned port by port, as localhost:PORT")
	case addresses.IsSingleIP() && network.Classify(addresses.Addr()) == policy.Never:
		return errors.New(policy.Forbidden.Explain())
	}
	l.Ranges = append(l.Ranges, addresses.Masked())
	return nil
}

func parseExpectation(entry string) (e expectation, err error) {
	if stars, rest, _ := strings.Cut(entry, "."); stars == "*" || stars == "**" {
		entry, e.subdomains = rest, true
	}
	if _, _, splitErr := net.SplitHostPort(entry); splitErr == nil {
		e.host, e.port, err = policy.SplitHostPort(entry)
	} else {
		e.host, err = policy.NormalizeHost(entry)
	}
	return e, err
}

// Expects reports whether denials of a normalised host are quiet.
func (m Mode) Expects(host string, port uint16) bool {
	return slices.ContainsFunc(m.expected, func(e expectation) bool {
		matches := host == e.host
		if e.subdomains {
			matches = strings.HasSuffix(host, "."+e.host)
		}
		return matches && (e.port == 0 || e.port == port)
	})
}

// IsUnstable reports whether a program will have another path on another machine, or the next time.
func (m Mode) IsUnstable(program string) bool {
	return slices.ContainsFunc(m.unstable, func(folder string) bool { return strings.HasPrefix(program, folder+"/") })
}

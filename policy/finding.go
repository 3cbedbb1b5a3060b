package policy

import (
	"fmt"
	"net/netip"
	"slices"

	sandboxv1 "github.com/openshell/openshell/proto/openshell/sandbox/v1"
)

// Severity says how much a finding should worry a reviewer.
type Severity string

// The severities.
const (
	// Notice informs.
	Notice Severity = "notice"
	// Warning says that an attempt looks hostile, or that its rule opens much.
	Warning Severity = "warning"
)

// Finding is one thing that a reviewer should know before approving a rule.
type Finding struct {
	// Code names the kind of finding for programs, such as private_address.
	Code     string   `json:"code"`
	Severity Severity `json:"severity"`
	// Text is a sentence for people.
	Text string `json:"text"`
}

var (
	databasePorts     = []uint32{3306, 5432, 5672, 6379, 9200, 11211, 27017}
	controlPlanePorts = []uint32{2379, 2380, 6443, 10250, 10255}
)

const ephemeralAbove = 49152

// Findings returns the risks that a rule itself shows.
func Findings(rule *sandboxv1.NetworkPolicyRule, network Network) []Finding {
	var found []Finding
	for _, e := range rule.GetEndpoints() {
		found = append(found, hostFindings(e, network)...)
		for _, port := range e.GetPorts() {
			found = append(found, portFindings(port)...)
		}
		for _, ports := range e.GetPortRanges() {
			found = append(found, rangeFindings(ports)...)
		}
		if foldLocalhost(e.GetHost()) == Localhost {
			found = append(found, buildDaemonFindings(e)...)
		}
	}
	for _, binary := range rule.GetBinaries() {
		if isPattern(binary.GetPath()) {
			const text = "The program is a pattern, which covers programs that were never seen."
			found = append(found, Finding{"program_pattern", Warning, text})
		}
	}
	return withoutRepeats(found)
}

// SecurityNotes returns the texts of a rule's [Findings].
func SecurityNotes(rule *sandboxv1.NetworkPolicyRule, network Network) []string {
	var notes []string
	for _, finding := range Findings(rule, network) {
		notes = append(notes, finding.Text)
	}
	return notes
}

func hostFindings(e *sandboxv1.NetworkEndpoint, network Network) []Finding {
	if foldLocalhost(e.GetHost()) == Localhost {
		const text = "This is a service on the host's loopback, which may trust any local client."
		return []Finding{{"host_loopback", Notice, text}}
	}
	var found []Finding
	add := func(applies bool, code string, severity Severity, text string) {
		if applies {
			found = append(found, Finding{code, severity, text})
		}
	}
	literal, _ := netip.ParseAddr(e.GetHost())
	opensPrivate := slices.ContainsFunc(e.GetAllowedIps(), func(text string) bool {
		addresses, ok := parseRange(text)
		return ok && network.touchesPrivate(addresses)
	})
	add(network.Classify(literal) == Private, "private_address", Notice, "The host is a private, internal address.")
	add(opensPrivate, "private_address", Notice, "allowed_ips opens a private, internal address.")
	add(e.GetHost() == "", "any_host", Warning, "The rule has no host, so it covers any name at these addresses.")
	add(isPattern(e.GetHost()), "wildcard_host", Warning, "The host is a wildcard, which covers names that were never seen.")
	return found
}

func portFindings(port uint32) []Finding {
	switch {
	case port > ephemeralAbove:
		text := fmt.Sprintf("Port %d is in the ephemeral range, so what listens there may change.", port)
		return []Finding{{"ephemeral_port", Notice, text}}
	case slices.Contains(databasePorts, port):
		text := fmt.Sprintf("Port %d is a database or queue port (%s).", port, Service(uint16(port)))
		return []Finding{{"database_port", Notice, text}}
	case slices.Contains(controlPlanePorts, port):
		text := fmt.Sprintf("Port %d is a Kubernetes or etcd control-plane port.", port)
		return []Finding{{"control_plane_port", Warning, text}}
	}
	return nil
}

// rangeFindings returns those of the well-known ports in a range, and one for its width.
func rangeFindings(r *sandboxv1.PortRange) (found []Finding) {
	for _, port := range slices.Concat(databasePorts, controlPlanePorts) {
		if r.GetFirst() <= port && port <= r.GetLast() {
			found = append(found, portFindings(port)...)
		}
	}
	if ports := (PortRange{uint16(r.GetFirst()), uint16(r.GetLast())}); ports.Len() > wideRange {
		text := fmt.Sprintf("The range %s has %d ports, which covers services that were never seen.", ports, ports.Len())
		found = append(found, Finding{"wide_port_range", Warning, text})
	}
	return found
}

// buildDaemons are servers that run what a client asks, by their default port on the loopback.
var buildDaemons = []struct {
	port uint16
	name string
}{
	{2113, "Nailgun"}, {2375, "Docker"}, {2376, "Docker"}, {3200, "the Scala compile server"}, {3632, "distcc"},
	{4226, "sccache"}, {5037, "adb"}, {8212, "Bloop"}, {10245, "icecream"},
}

func buildDaemonFindings(e *sandboxv1.NetworkEndpoint) (found []Finding) {
	for _, daemon := range buildDaemons {
		if HasPort(e, daemon.port) {
			found = append(found, BuildDaemonFinding(daemon.name, daemon.port))
		}
	}
	return found
}

// BuildDaemonFinding returns the warning for a build daemon that listens on the host's loopback.
func BuildDaemonFinding(name string, port uint16) Finding {
	text := fmt.Sprintf("Port %d looks like that of %s on the host. Such a daemon runs what its clients ask, outside the sandbox.", port, name)
	return Finding{"build_daemon", Warning, text}
}

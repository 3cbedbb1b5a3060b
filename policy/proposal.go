package policy

import (
	"fmt"
	"net/netip"
	"slices"
	"strings"

	sandboxv1 "github.com/openshell/openshell/proto/openshell/sandbox/v1"
)

var services = map[uint16]string{
	53: "DNS", 80: "HTTP", 443: "HTTPS", 587: "SMTP", 993: "IMAP", 995: "POP3", 2181: "ZooKeeper",
	3306: "MySQL", 5432: "PostgreSQL", 5672: "RabbitMQ", 6379: "Redis", 6443: "Kubernetes API",
	8080: "HTTP-alt", 8443: "HTTPS-alt", 9092: "Kafka", 9200: "Elasticsearch", 11211: "Memcached",
	27017: "MongoDB",
}

var (
	databasePorts     = []uint32{3306, 5432, 5672, 6379, 9200, 11211, 27017}
	controlPlanePorts = []uint32{2379, 2380, 6443, 10250, 10255}
)

const ephemeralAbove = 49152

// Service names what usually listens on a port, or returns "".
func Service(port uint16) string { return services[port] }

// Confidence says, from 0.3 to 0.85, how likely a proposal is to be something
// that the program needs. It says nothing of whether that is safe.
func Confidence(denials int64, port uint16, addressRefused bool) float32 {
	percent := 50
	switch {
	case denials >= 10:
		percent += 20
	case denials >= 3:
		percent += 10
	}
	if Service(port) != "" {
		percent += 15
	}
	if addressRefused {
		percent -= 20
	}
	return float32(percent) / 100
}

// SecurityNotes returns a sentence for each risk that a rule itself shows.
func SecurityNotes(rule *sandboxv1.NetworkPolicyRule, network Network) []string {
	var notes []string
	note := func(applies bool, sentence string) {
		if applies {
			notes = append(notes, sentence)
		}
	}
	private := func(text string) bool {
		addresses, ok := parseRange(text)
		return ok && network.touchesPrivate(addresses)
	}
	for _, e := range rule.GetEndpoints() {
		local := foldLocalhost(e.GetHost()) == Localhost
		literal, _ := netip.ParseAddr(e.GetHost())
		note(local, "This is a service on the host's loopback, which may trust any local client.")
		note(!local && network.Classify(literal) == Private, "The host is a private, internal address.")
		note(!local && slices.ContainsFunc(e.GetAllowedIps(), private), "allowed_ips opens a private, internal address.")
		note(e.GetHost() == "", "The rule has no host, so it covers any name at these addresses.")
		note(isPattern(e.GetHost()), "The host is a wildcard, which covers names that were never seen.")
		for _, port := range e.GetPorts() {
			note(port > ephemeralAbove, fmt.Sprintf("Port %d is in the ephemeral range, so what listens there may change.", port))
			note(slices.Contains(databasePorts, port), fmt.Sprintf("Port %d is a database or queue port (%s).", port, Service(uint16(port))))
			note(slices.Contains(controlPlanePorts, port), fmt.Sprintf("Port %d is a Kubernetes or etcd control-plane port.", port))
		}
	}
	for _, binary := range rule.GetBinaries() {
		note(strings.Contains(binary.GetPath(), "*"), "The program is a pattern, which covers programs that were never seen.")
	}
	return withoutRepeats(notes)
}

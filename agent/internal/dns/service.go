package dns

import (
	"context"
	"net"
	"slices"
	"strings"
	"sync"

	"github.com/miekg/dns"

	"github.com/openshell/openshell/internal/access"
)

// splitService returns the parts of a name such as _mongodb._tcp.cluster.example.com.
func splitService(name string) (service, host string, ok bool) {
	labels := strings.SplitN(name, ".", 3)
	if len(labels) < 3 || !strings.HasPrefix(labels[0], "_") || !strings.HasPrefix(labels[1], "_") {
		return "", "", false
	}
	return labels[0][1:], labels[2], true
}

// portOf returns the port with which a look-up of a service is judged and proposed.
func portOf(service string) uint16 {
	if service == "mongodb" {
		return 27017
	}
	port, err := new(net.Resolver{PreferGo: true}).LookupPort(context.Background(), "tcp", service)
	if err != nil || port == 0 {
		return 443
	}
	return uint16(port)
}

// allowsService judges an SRV query for a host that no rule gives exactly. The sender of a datagram
// is not known, so the reply to one is marked as truncated: the client then asks again over TCP.
func (r *Resolver) allowsService(reply *dns.Msg, name string, asker *access.Subject) bool {
	service, host, isService := splitService(name)
	switch {
	case !isService || r.AuthorizeLookUp == nil || r.Search.IsGuess(host):
		return false
	case asker == nil:
		reply.Truncated = true
		return false
	case !r.AuthorizeLookUp(*asker, host, portOf(service)):
		return false
	}
	r.services.add(host)
	return true
}

// recentHosts holds the last few hosts whose services were looked up. The zero value is ready.
type recentHosts struct {
	mu    sync.Mutex
	hosts []string
}

func (h *recentHosts) add(host string) {
	const kept = 64
	h.mu.Lock()
	defer h.mu.Unlock()
	h.hosts = append(h.hosts[max(len(h.hosts)-kept, 0):], host)
}

func (h *recentHosts) has(host string) bool {
	h.mu.Lock()
	defer h.mu.Unlock()
	return slices.Contains(h.hosts, host)
}

package dns

import (
	"io"
	"strings"

	"github.com/miekg/dns"

	"github.com/openshell/openshell/agent/internal/egress"
)

// Search is how an attached workload's resolver completes names. The zero value completes none.
type Search struct {
	Domains []string
	Dots    int
}

// ReadSearch takes a resolv.conf.
func ReadSearch(file io.Reader) Search {
	const maxBytes, maxDomains = 64 << 10, 32
	config, err := dns.ClientConfigFromReader(io.LimitReader(file, maxBytes))
	if err != nil {
		return Search{}
	}
	s := Search{Dots: config.Ndots}
	for _, domain := range config.Search[:min(len(config.Search), maxDomains)] {
		s.Domains = append(s.Domains, "."+strings.ToLower(strings.Trim(domain, ".")))
	}
	return s
}

// IsGuess reports whether a name is a whole one with a search domain added. Every name
// has a synthetic address, so the resolver would never get to the one that was meant.
func (s Search) IsGuess(name string) bool {
	asked := s.withoutDomain(name)
	if asked == name || strings.Count(asked, ".") >= s.Dots {
		return false
	}
	return egress.HasPublicEnding(asked) || strings.HasSuffix(asked, ".internal") || strings.HasSuffix(asked, ".local") || s.withoutDomain(asked) != asked
}

// withoutDomain cuts the longest that fits: in the namespace shop, db.shop.svc.cluster.local is db, and not db.shop.
func (s Search) withoutDomain(name string) string {
	shortest := name
	for _, domain := range s.Domains {
		if rest := strings.TrimSuffix(name, domain); len(rest) < len(shortest) {
			shortest = rest
		}
	}
	return shortest
}

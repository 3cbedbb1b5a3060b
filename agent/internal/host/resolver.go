package host

import (
	"context"
	"errors"
	"net"
	"net/netip"
	"slices"
	"strings"
	"sync/atomic"

	"github.com/miekg/dns"
	"golang.org/x/net/publicsuffix"

	"github.com/openshell/openshell/policy"
)

const maxAddresses = 64

// readConfig reads the file at every call, because Go's resolver notices a change only after seconds.
func readConfig() *dns.ClientConfig {
	config, err := dns.ClientConfigFromFile("/etc/resolv.conf")
	if err != nil {
		return &dns.ClientConfig{Ndots: 1}
	}
	return config
}

func servers() (addresses []string) {
	config := readConfig()
	for _, server := range config.Servers {
		addresses = append(addresses, net.JoinHostPort(server, config.Port))
	}
	return addresses
}

var (
	nextServer atomic.Uint32

	hostsFile = &net.Resolver{PreferGo: true, Dial: func(context.Context, string, string) (net.Conn, error) {
		return nil, errors.New("not in the hosts file")
	}}
)

func dialServer(ctx context.Context, network, server string) (net.Conn, error) {
	if current := servers(); len(current) > 0 && !slices.Contains(current, server) {
		server = current[int(nextServer.Add(1))%len(current)]
	}
	conn, err := new(net.Dialer).DialContext(ctx, network, server)
	return notingTTLs(ctx, conn), err
}

// Resolve returns where a normalised host leads. It may send a query.
func Resolve(ctx context.Context, host string) ([]netip.Addr, error) {
	ips, err := ResolveOffline(ctx, host)
	for _, name := range readConfig().NameList(host) {
		if failure, ok := errors.AsType[*net.DNSError](err); err == nil || (ok && failure.IsTimeout) {
			break
		}
		ips, err = lookUp(ctx, &net.Resolver{PreferGo: true, Dial: dialServer}, name) // a shared one would merge look-ups, and hide their TTLs
	}
	return ips, err
}

// ResolveOffline is like Resolve, but sends no query.
func ResolveOffline(ctx context.Context, host string) ([]netip.Addr, error) {
	return lookUp(ctx, hostsFile, host)
}

func lookUp(ctx context.Context, r *net.Resolver, host string) ([]netip.Addr, error) {
	if host == policy.Localhost {
		return Loopback(), nil
	}
	found, err := r.LookupNetIP(ctx, "ip", host)
	var ips []netip.Addr
	for _, ip := range found {
		if ip = ip.Unmap().WithZone(""); !slices.Contains(ips, ip) && len(ips) < maxAddresses {
			ips = append(ips, ip)
		}
	}
	return ips, err
}

// internalEndings are reserved for private use, or are so common there that nobody can register them.
// Any other unknown ending may be served by an alternative root, or have been delegated since this build.
var internalEndings = []string{"internal", "local", "localdomain", "test", "lan", "corp", "home", "svc", "home.arpa"}

// IsInternal reports whether a query for a name stays where no outsider can read
// it. domains are those that count as internal besides the search domains.
func IsInternal(name string, domains []string) bool {
	isUnder := func(domain string) bool { return strings.HasSuffix("."+name, "."+domain) }
	if !strings.Contains(name, ".") || slices.ContainsFunc(internalEndings, isUnder) {
		return true
	}
	return slices.ContainsFunc(slices.Concat(domains, readConfig().Search), func(domain string) bool {
		domain = strings.ToLower(strings.Trim(domain, "."))
		return isUnder(domain) && !isOpenToAnyone(domain)
	})
}

// IsPublic reports whether a name belongs to the public DNS. A name under an unknown ending
// is neither public nor internal: it may lead to a private address, and a stranger may serve it.
func IsPublic(name string, internalDomains []string) bool {
	return HasPublicEnding(name) && !IsInternal(name, internalDomains)
}

// isOpenToAnyone reports whether strangers can register names under a domain, as under com or github.io.
func isOpenToAnyone(domain string) bool {
	if !strings.Contains(domain, ".") {
		return isTopLevelDomain(domain)
	}
	suffix, _ := publicsuffix.PublicSuffix(domain)
	return suffix == domain
}

// HasPublicEnding reports whether a name has several labels, of which the last is an ICANN top-level domain.
func HasPublicEnding(name string) bool {
	last := name[strings.LastIndex(name, ".")+1:]
	return last != name && isTopLevelDomain(last)
}

func isTopLevelDomain(label string) bool {
	// Some, such as za, are on the list only through the domains below them.
	return slices.ContainsFunc([]string{"a.", "a.co.", "a.com."}, func(below string) bool {
		_, icann := publicsuffix.PublicSuffix(below + label)
		return icann
	})
}

// Query asks the host's servers for records of one name and type. Nothing else of
// a sandbox's query is sent on.
func Query(ctx context.Context, name string, kind uint16) (*dns.Msg, error) {
	query := new(dns.Msg).SetQuestion(dns.Fqdn(name), kind)
	err := errors.New("the host has no name server")
	for _, server := range servers() {
		var answer *dns.Msg
		if answer, _, err = new(dns.Client).ExchangeContext(ctx, query, server); err == nil && answer.Truncated {
			answer, _, err = (&dns.Client{Net: "tcp"}).ExchangeContext(ctx, query, server)
		}
		if err == nil {
			return answer, nil
		}
	}
	return nil, err
}

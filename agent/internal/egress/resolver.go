package egress

import (
	"bytes"
	"context"
	"errors"
	"fmt"
	"net"
	"net/netip"
	"os"
	"regexp"
	"slices"
	"sync"
	"time"

	"github.com/miekg/dns"

	"github.com/openshell/openshell/policy"
)

const (
	maxAddresses = 64
	// maxTTL also holds for the hosts file.
	maxTTL = 30 * time.Second
)

// Answer is where a name leads. It does not change.
type Answer struct {
	// IPs has those of IPv4 first.
	IPs   []netip.Addr
	Until time.Time
	// Stamp is from before the query. Only a [Cache] sets it.
	Stamp uint64
}

// A resolverConfig is what a resolv.conf says.
type resolverConfig struct {
	*dns.ClientConfig
	// onlyTCP is its option use-vc, for networks that drop datagrams.
	onlyTCP bool
}

var useTCPOption = regexp.MustCompile(`(?m)^options\b.*[ \t]use-vc\b`)

// readConfig reads the file at every call, so that a change counts at once.
func readConfig() resolverConfig {
	file, _ := os.ReadFile("/etc/resolv.conf") // without one, the defaults hold
	return parseConfig(file)
}

func parseConfig(file []byte) resolverConfig {
	config, _ := dns.ClientConfigFromReader(bytes.NewReader(file)) // only a reader can fail
	if len(config.Servers) == 0 {
		config.Servers = []string{"127.0.0.1"} // as in the C library
	}
	return resolverConfig{config, useTCPOption.Match(file)}
}

// Resolve returns where a normalised host leads, by the hosts file or else by the host's servers.
func Resolve(ctx context.Context, host string) (Answer, error) {
	if ips := ResolveOffline(ctx, host); len(ips) > 0 {
		return Answer{IPs: ips, Until: time.Now().Add(maxTTL)}, nil
	}
	return resolveBy(ctx, readConfig(), host)
}

// hostsFile has no way to a name server.
var hostsFile = &net.Resolver{PreferGo: true, Dial: func(context.Context, string, string) (net.Conn, error) {
	return nil, errors.New("not in the hosts file")
}}

// ResolveOffline returns the addresses that a host has without a query.
func ResolveOffline(ctx context.Context, host string) []netip.Addr {
	if host == policy.Localhost {
		return Loopback()
	}
	found, _ := hostsFile.LookupNetIP(ctx, "ip", host)
	var answer Answer
	for _, ip := range found {
		answer.add(ip)
	}
	return answer.IPs
}

func (a *Answer) add(ip netip.Addr) {
	ip = ip.Unmap().WithZone("")
	if !slices.Contains(a.IPs, ip) && len(a.IPs) < maxAddresses {
		a.IPs = append(a.IPs, ip)
	}
}

// resolveBy tries a host with each search domain in turn. It stops at a timeout, as the next would take as long.
func resolveBy(ctx context.Context, config resolverConfig, host string) (Answer, error) {
	for _, name := range config.NameList(host) {
		answer, err := queryAddresses(ctx, config, name)
		if len(answer.IPs) > 0 {
			return answer, nil
		}
		if failure, ok := errors.AsType[net.Error](err); ok && failure.Timeout() {
			return Answer{}, err
		}
	}
	return Answer{}, fmt.Errorf("%s does not resolve", host)
}

// queryAddresses asks for both families at once. If one fails, it returns the other's addresses with the error.
func queryAddresses(ctx context.Context, config resolverConfig, name string) (Answer, error) {
	asked, ttl := time.Now(), maxTTL
	var replies [2]*dns.Msg
	var failures [2]error
	var queries sync.WaitGroup
	for i, kind := range []uint16{dns.TypeA, dns.TypeAAAA} {
		queries.Go(func() { replies[i], failures[i] = query(ctx, config, name, kind) })
	}
	queries.Wait()
	var answer Answer
	for _, reply := range replies {
		if reply == nil {
			continue
		}
		for _, record := range reply.Answer {
			ttl = min(ttl, time.Duration(record.Header().Ttl)*time.Second)
			if ip := AddressIn(record); ip.IsValid() {
				answer.add(ip)
			}
		}
	}
	answer.Until = asked.Add(ttl)
	return answer, errors.Join(failures[:]...)
}

// AddressIn returns the zero address for any record but A and AAAA.
func AddressIn(record dns.RR) (addr netip.Addr) {
	switch record := record.(type) {
	case *dns.A:
		addr, _ = netip.AddrFromSlice(record.A.To4())
	case *dns.AAAA:
		addr, _ = netip.AddrFromSlice(record.AAAA)
	}
	return addr
}

// Query asks the host's servers for records of one name and type. Nothing else of a sandbox's query is sent on.
func Query(ctx context.Context, name string, kind uint16) (*dns.Msg, error) {
	return query(ctx, readConfig(), name, kind)
}

// query goes on to the next server when one is silent or fails. It returns what the last has said.
func query(ctx context.Context, config resolverConfig, name string, kind uint16) (reply *dns.Msg, err error) {
	const datagramBytes = 1232 // passes every path unfragmented
	question := new(dns.Msg).SetQuestion(dns.Fqdn(name), kind).SetEdns0(datagramBytes, false)
	timeout := time.Duration(config.Timeout) * time.Second
	first, tcp := &dns.Client{Timeout: timeout}, &dns.Client{Timeout: timeout, Net: "tcp"}
	if config.onlyTCP {
		first = tcp
	}
	for _, server := range slices.Repeat(config.Servers, config.Attempts) {
		address := net.JoinHostPort(server, config.Port)
		reply, _, err = first.ExchangeContext(ctx, question, address)
		if reply != nil && reply.Truncated {
			reply, _, err = tcp.ExchangeContext(ctx, question, address)
		}
		if err != nil {
			reply = nil
		} else if reply.Rcode == dns.RcodeSuccess || reply.Rcode == dns.RcodeNameError {
			break
		}
	}
	return reply, err
}

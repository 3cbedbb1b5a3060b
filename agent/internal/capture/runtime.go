package capture

import (
	"context"
	"errors"
	"net"
	"net/netip"
	"slices"
	"time"

	"github.com/miekg/dns"

	"github.com/openshell/openshell/agent/internal/egress"
	"github.com/openshell/openshell/bpf"
)

const (
	dnsPort        = 53
	runtimeTimeout = 2 * time.Second
)

var (
	dockersResolver = netip.MustParseAddr("127.0.0.11")
	errNotRuntimes  = errors.New("the server is not the container runtime's")
)

// A runtimeResolver is the server that a process in a foreign namespace has asked, which may be its runtime's.
type runtimeResolver struct {
	server  *Server
	network bpf.NetworkID
	run     bpf.RunID
	cgroup  uint64
	address netip.Addr
}

// Ask sends a query from inside the namespace, since a runtime answers each container for its own networks.
func (r runtimeResolver) Ask(ctx context.Context, name string, kind uint16) (neighbours []netip.Addr, rcode int, _ error) {
	conn, subnets, err := r.dial()
	if err != nil {
		return nil, 0, err
	}
	defer conn.Close()
	client := dns.Client{Timeout: runtimeTimeout}
	question := new(dns.Msg).SetQuestion(dns.Fqdn(name), kind).SetEdns0(dns.DefaultMsgSize, false)
	reply, _, err := client.ExchangeWithConnContext(ctx, question, &dns.Conn{Conn: conn})
	if err != nil {
		return nil, 0, err
	}
	for _, record := range reply.Answer {
		if addr := egress.AddressIn(record); record.Header().Rrtype == kind && isOnAny(subnets, addr) {
			neighbours = append(neighbours, addr)
		}
	}
	return neighbours, reply.Rcode, nil
}

// dial reaches only a runtime: Docker has an address of its own in each container, and podman listens on the host's end of a bridge.
func (r runtimeResolver) dial() (conn net.Conn, subnets []netip.Prefix, _ error) {
	isHosts := slices.ContainsFunc(subnetsHere(), func(own netip.Prefix) bool { return own.Addr() == r.address })
	if r.address != dockersResolver && !isHosts {
		return nil, nil, errNotRuntimes
	}
	n, release, err := r.server.useForeign(r.network, r.run, r.cgroup)
	if err != nil {
		return nil, nil, err
	}
	defer release()
	err = n.inside(func() (err error) {
		subnets = subnetsHere()
		if isHosts && !isOnAny(subnets, r.address) {
			return errNotRuntimes
		}
		conn, err = net.DialUDP("udp", nil, net.UDPAddrFromAddrPort(netip.AddrPortFrom(r.address, dnsPort)))
		return err
	})
	return conn, subnets, err
}

// subnetsHere returns the addresses of the calling thread's namespace, but for loopback, each with its prefix.
func subnetsHere() (subnets []netip.Prefix) {
	addresses, _ := net.InterfaceAddrs() // with none, nothing is a neighbour
	for _, address := range addresses {
		if subnet, err := netip.ParsePrefix(address.String()); err == nil && !subnet.Addr().IsLoopback() {
			subnets = append(subnets, subnet)
		}
	}
	return subnets
}

func isOnAny(subnets []netip.Prefix, addr netip.Addr) bool {
	return slices.ContainsFunc(subnets, func(subnet netip.Prefix) bool { return subnet.Contains(addr) })
}

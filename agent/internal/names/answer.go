package names

import (
	"context"
	"errors"
	"net/netip"
	"os"
	"slices"
	"strings"

	"github.com/miekg/dns"

	"github.com/openshell/openshell/agent/internal/host"
	"github.com/openshell/openshell/policy"
)

// Zone is one sandbox's view of names.
type Zone interface {
	// StandIn returns no address, and no error, if the name has none of that family.
	StandIn(name string, v6 bool) (netip.Addr, error)
	NameOf(standIn netip.Addr) (string, bool)
	// RuleGives reports whether a rule has exactly this name.
	RuleGives(name string) bool
}

// Short, so that a workload that is detached soon forgets its stand-ins.
const ttlSeconds = 10

// ErrNoSuchName has a look-up fail as for a name that does not exist.
var ErrNoSuchName = errors.New("no such name")

// Fold returns [policy.Localhost] for the names that are loopback inside a sandbox.
func Fold(name string) string {
	if machine, _ := os.Hostname(); strings.HasSuffix(name, ".localhost") || strings.EqualFold(name, machine) {
		return policy.Localhost
	}
	return name
}

// Answer replies to a query in wire format. The reply is nil for what is no query.
// If only the host's servers know the answer, forward is set: it completes the
// reply, and may take seconds.
func Answer(zone Zone, wire []byte) (reply *dns.Msg, forward func(context.Context)) {
	var query dns.Msg
	if query.Unpack(wire) != nil || query.Response {
		return nil, nil
	}
	reply = new(dns.Msg).SetReply(&query)
	reply.RecursionAvailable = true
	if query.Opcode != dns.OpcodeQuery || len(query.Question) != 1 || query.Question[0].Qclass != dns.ClassINET {
		reply.Rcode = dns.RcodeRefused
		return reply, nil
	}
	question := query.Question[0]
	header := dns.RR_Header{Name: question.Name, Rrtype: question.Qtype, Class: dns.ClassINET, Ttl: ttlSeconds}
	name, err := policy.NormalizeHost(question.Name)
	switch {
	case err != nil:
		reply.Rcode = dns.RcodeNameError
	case question.Qtype == dns.TypeA || question.Qtype == dns.TypeAAAA:
		answerAddress(zone, reply, header, Fold(name))
	case question.Qtype == dns.TypePTR && strings.HasSuffix(name, ".in-addr.arpa"):
		answerReverse(zone, reply, header, name)
	case mayForward(zone, name, question.Qtype):
		return reply, func(ctx context.Context) { forwardQuery(ctx, reply, name, question.Qtype) }
	}
	return reply, nil
}

func answerAddress(zone Zone, reply *dns.Msg, header dns.RR_Header, name string) {
	v6 := header.Rrtype == dns.TypeAAAA
	var addr netip.Addr
	var err error
	if name != policy.Localhost {
		addr, err = zone.StandIn(name, v6)
	} else if addr = host.Loopback()[0]; v6 {
		addr = netip.IPv6Loopback()
	}
	switch {
	case errors.Is(err, ErrNoSuchName):
		reply.Rcode = dns.RcodeNameError
	case err != nil:
		reply.Rcode = dns.RcodeServerFailure
	case addr.Is4():
		reply.Answer = []dns.RR{&dns.A{Hdr: header, A: addr.AsSlice()}}
	case addr.Is6():
		reply.Answer = []dns.RR{&dns.AAAA{Hdr: header, AAAA: addr.AsSlice()}}
	}
}

func answerReverse(zone Zone, reply *dns.Msg, header dns.RR_Header, name string) {
	octets := strings.Split(strings.TrimSuffix(name, ".in-addr.arpa"), ".")
	slices.Reverse(octets)
	addr, _ := netip.ParseAddr(strings.Join(octets, "."))
	if behind, ok := zone.NameOf(addr); ok {
		reply.Answer = []dns.RR{&dns.PTR{Hdr: header, Ptr: dns.Fqdn(behind)}}
	} else {
		reply.Rcode = dns.RcodeNameError
	}
}

func mayForward(zone Zone, name string, kind uint16) bool {
	// These would give real addresses, or keys that hide the TLS server name.
	if slices.Contains([]uint16{dns.TypeHTTPS, dns.TypeSVCB, dns.TypeANY, dns.TypeAXFR, dns.TypeIXFR}, kind) || name == policy.Localhost {
		return false
	}
	labels := strings.SplitN(name, ".", 3)
	isService := len(labels) == 3 && strings.HasPrefix(labels[0], "_") && strings.HasPrefix(labels[1], "_")
	return zone.RuleGives(name) || (isService && zone.RuleGives(labels[2]))
}

func forwardQuery(ctx context.Context, reply *dns.Msg, name string, kind uint16) {
	answer, err := host.Query(ctx, name, kind)
	if err != nil {
		reply.Rcode = dns.RcodeServerFailure
		return
	}
	reply.Rcode = answer.Rcode
	reply.Answer = slices.DeleteFunc(answer.Answer, func(record dns.RR) bool {
		return record.Header().Rrtype != kind && record.Header().Rrtype != dns.TypeCNAME
	})
}

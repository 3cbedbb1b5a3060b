package dns

import (
	"context"
	"net/netip"
	"os"
	"slices"
	"strings"

	"github.com/miekg/dns"

	"github.com/openshell/openshell/agent/internal/egress"
	"github.com/openshell/openshell/internal/access"
	"github.com/openshell/openshell/policy"
)

// ttlSeconds is short, so that a workload that is detached soon forgets its synthetic addresses.
const ttlSeconds = 10

// Fold returns [policy.Localhost] for the names that are loopback inside a sandbox.
func Fold(name string) string {
	if machine, _ := os.Hostname(); strings.HasSuffix(name, ".localhost") || strings.EqualFold(name, machine) {
		return policy.Localhost
	}
	return name
}

// answer replies to a query in wire format. The reply is nil for what is no query.
// If only another server knows the answer, forward is set: it completes the
// reply, and may take seconds. asker is nil if that is not known.
func (r *Resolver) answer(wire []byte, asker *access.Subject, runtime Runtime) (reply *dns.Msg, forward func(context.Context)) {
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
	if runtime == nil || !r.mayAskRuntime(query.Question[0]) {
		return reply, r.answerQuestion(reply, asker)
	}
	return reply, func(ctx context.Context) {
		if !r.answerFromRuntime(ctx, reply, runtime) {
			r.answerQuestion(reply, asker) // which forwards no question for an address
		}
	}
}

func headerFor(question dns.Question) dns.RR_Header {
	return dns.RR_Header{Name: question.Name, Rrtype: question.Qtype, Class: dns.ClassINET, Ttl: ttlSeconds}
}

func addressRecord(header dns.RR_Header, addr netip.Addr) dns.RR {
	if addr.Is4() {
		return &dns.A{Hdr: header, A: addr.AsSlice()}
	}
	return &dns.AAAA{Hdr: header, AAAA: addr.AsSlice()}
}

// answerQuestion completes a reply, or returns the function that will with the help of the host's servers.
func (r *Resolver) answerQuestion(reply *dns.Msg, asker *access.Subject) (forward func(context.Context)) {
	question := reply.Question[0]
	header := headerFor(question)
	name, err := policy.NormalizeHost(question.Name)
	switch {
	case err != nil, strings.HasSuffix("."+name, ".invalid") && !r.RuleGives(name): // RFC 6761
		reply.Rcode = dns.RcodeNameError
	case question.Qtype == dns.TypeA || question.Qtype == dns.TypeAAAA:
		r.answerAddress(reply, header, Fold(name))
	case question.Qtype == dns.TypePTR && strings.HasSuffix(name, ".in-addr.arpa"):
		r.answerReverse(reply, header, name)
	case r.mayForward(name, question.Qtype), question.Qtype == dns.TypeSRV && r.allowsService(reply, name, asker):
		return func(ctx context.Context) { r.forwardQuery(ctx, reply, name, question.Qtype) }
	}
	return nil
}

func (r *Resolver) answerAddress(reply *dns.Msg, header dns.RR_Header, name string) {
	v6 := header.Rrtype == dns.TypeAAAA
	var addr netip.Addr
	var local []netip.Addr
	if r.Loopback != nil {
		local = r.Loopback(name)
	}
	switch {
	case name == policy.Localhost && v6:
		addr = netip.IPv6Loopback()
	case name == policy.Localhost:
		addr = egress.Loopback()[0]
	case len(local) > 0:
		if at := slices.IndexFunc(local, func(ip netip.Addr) bool { return ip.Is6() == v6 }); at >= 0 {
			addr = local[at]
		}
	case r.Search.IsGuess(name) && !r.RuleGives(name):
		reply.Rcode = dns.RcodeNameError
	case !v6 || r.OnlyIPv6():
		addr = r.Zone.Assign(name, v6)
		if r.OnUnlisted != nil && !r.RuleGives(name) {
			r.OnUnlisted(name)
		}
	}
	if addr.IsValid() {
		reply.Answer = []dns.RR{addressRecord(header, addr)}
	}
}

func (r *Resolver) answerReverse(reply *dns.Msg, header dns.RR_Header, name string) {
	octets := strings.Split(strings.TrimSuffix(name, ".in-addr.arpa"), ".")
	slices.Reverse(octets)
	addr, _ := netip.ParseAddr(strings.Join(octets, "."))
	if behind, ok := r.Zone.Name(addr); ok {
		reply.Answer = []dns.RR{&dns.PTR{Hdr: header, Ptr: dns.Fqdn(behind)}}
	} else {
		reply.Rcode = dns.RcodeNameError
	}
}

func (r *Resolver) mayForward(name string, kind uint16) bool {
	// These would give real addresses, or keys that hide the TLS server name.
	if slices.Contains([]uint16{dns.TypeHTTPS, dns.TypeSVCB, dns.TypeANY, dns.TypeAXFR, dns.TypeIXFR}, kind) || name == policy.Localhost {
		return false
	}
	_, host, isService := splitService(name)
	// Beside its SRV records, a MongoDB cluster has its options in a TXT record.
	return r.RuleGives(name) || (isService && r.RuleGives(host)) || (kind == dns.TypeTXT && r.services.has(name))
}

func (r *Resolver) forwardQuery(ctx context.Context, reply *dns.Msg, name string, kind uint16) {
	answer, err := r.Forward(ctx, name, kind)
	if err != nil {
		reply.Rcode = dns.RcodeServerFailure
		return
	}
	reply.Rcode = answer.Rcode
	reply.Answer = slices.DeleteFunc(answer.Answer, func(record dns.RR) bool {
		return record.Header().Rrtype != kind && record.Header().Rrtype != dns.TypeCNAME
	})
}

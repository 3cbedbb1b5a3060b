package dns

import (
	"context"
	"net/netip"
	"strings"

	"github.com/miekg/dns"

	"github.com/openshell/openshell/policy"
)

// Runtime is the DNS server of a container's runtime, which knows the other containers on its networks.
type Runtime interface {
	// Ask returns the addresses of a name that are on the container's own subnets. It fails if the server does.
	Ask(ctx context.Context, name string, kind uint16) (neighbours []netip.Addr, rcode int, err error)
}

// isContainerName reports whether a name has a form that runtimes give their containers, and no public name has.
// Those are "db", podman's "db.dns.podman", and Docker's "db.shop_default".
func isContainerName(name string) bool {
	last := name[strings.LastIndex(name, ".")+1:]
	return last == name || strings.HasSuffix(name, ".dns.podman") || strings.Contains(last, "_")
}

// mayAskRuntime reports whether a question may be about a container.
// A runtime passes on the names that it does not know, so it is asked for none that an outsider would see.
func (r *Resolver) mayAskRuntime(question dns.Question) bool {
	name := plainName(question)
	isForAddress := question.Qtype == dns.TypeA || question.Qtype == dns.TypeAAAA
	return r.IsInternal != nil && isForAddress && Fold(name) != policy.Localhost && (isContainerName(name) || r.IsInternal(name))
}

func plainName(question dns.Question) string {
	return strings.ToLower(strings.TrimSuffix(question.Name, "."))
}

// answerFromRuntime completes a reply, and reports whether it has. A container has its real address.
// One that is not there gets no synthetic address, which its client might keep after the container has started.
func (r *Resolver) answerFromRuntime(ctx context.Context, reply *dns.Msg, runtime Runtime) bool {
	question := reply.Question[0]
	name := plainName(question)
	neighbours, rcode, err := runtime.Ask(ctx, name, question.Qtype)
	for _, addr := range neighbours {
		reply.Answer = append(reply.Answer, addressRecord(headerFor(question), addr))
	}
	switch {
	case err != nil:
		return false
	case len(neighbours) > 0:
		return true
	case rcode != dns.RcodeNameError || !isContainerName(name) || r.RuleGives(name):
		return false
	}
	if question.Qtype == dns.TypeA { // some runtimes deny a name for want of an IPv6 address
		reply.Rcode = dns.RcodeNameError
	}
	return true
}

package advisor

import (
	"cmp"
	"slices"
	"strings"

	"github.com/openshell/openshell/internal/access"
	"github.com/openshell/openshell/policy"
	sandboxv1 "github.com/openshell/openshell/proto/openshell/sandbox/v1"
)

// enforcing returns an endpoint that allows some general requests. Where it ends an audit,
// it takes over the audit's own rules, which would allow nothing beside it.
func enforcing(requests []access.Request, present policy.Decision) *sandboxv1.NetworkEndpoint {
	if requests[0].Operation.IsSet() {
		return enforcingOperation(requests[0], present)
	}
	e := &sandboxv1.NetworkEndpoint{Protocol: policy.REST, Tls: "terminate", Enforcement: string(policy.Enforced)}
	for _, request := range slices.SortedFunc(slices.Values(requests), func(a, b access.Request) int {
		return cmp.Or(cmp.Compare(a.Method, b.Method), cmp.Compare(a.Path, b.Path))
	}) {
		e.Rules = append(e.Rules, &sandboxv1.L7Rule{Allow: &sandboxv1.L7Allow{Method: request.Method, Path: request.Path}})
		e.AllowEncodedSlash = e.AllowEncodedSlash || strings.Contains(request.Path, "%2F")
	}
	for _, audit := range present.Granting {
		if rules := policy.AllowRules(audit); endsAudit(present) && policy.ProtocolOf(audit) == policy.REST && len(rules) > 0 {
			e.Rules, e.AllowEncodedSlash = append(e.Rules, rules...), e.AllowEncodedSlash || audit.GetAllowEncodedSlash()
		}
	}
	return e
}

// endsAudit reports whether requests like a decision's pass only because they are audited.
func endsAudit(present policy.Decision) bool { return present.Inspection == policy.Audited }

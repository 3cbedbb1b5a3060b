package advisor

import (
	"cmp"
	"regexp"
	"slices"
	"strings"

	"github.com/openshell/openshell/policy"
	sandboxv1 "github.com/openshell/openshell/proto/openshell/sandbox/v1"
)

var (
	numberOrHash = regexp.MustCompile(`^(\d{2,}|[[:xdigit:]]{16,})$`)
	hexDigit     = regexp.MustCompile(`[[:xdigit:]]`)
)

func looksLikeAnID(segment string) bool {
	const uuidDigits = 24
	return numberOrHash.MatchString(segment) || (strings.Contains(segment, "-") && len(hexDigit.FindAllString(segment, uuidDigits)) == uuidDigits)
}

// Twenty of these fit into the largest rule that a gateway takes.
const maxSampleBytes = 512

// General returns the rule for a sample: no query, and a wildcard for an id at the end
// of its path. There is none for a sample that would itself read as a pattern.
func (r Request) General() (_ Request, ok bool) {
	r.Path, _, _ = strings.Cut(r.Path, "?")
	if strings.ContainsAny(r.Method+r.Path, `*[]{}\`) {
		return Request{}, false
	}
	if at := strings.LastIndex(r.Path, "/") + 1; looksLikeAnID(r.Path[at:]) {
		r.Path = r.Path[:at] + "*"
	}
	return r, len(r.Path) <= maxSampleBytes
}

func (r Request) isProposable() bool {
	_, ok := r.General()
	return ok
}

// enforcing returns an endpoint that allows some general requests. Where it ends an audit,
// it takes over the audit's own rules, which would allow nothing beside it.
func enforcing(requests []Request, present policy.Decision) *sandboxv1.NetworkEndpoint {
	e := &sandboxv1.NetworkEndpoint{Protocol: "rest", Tls: "terminate", Enforcement: string(policy.Enforced)}
	for _, request := range slices.SortedFunc(slices.Values(requests), func(a, b Request) int {
		return cmp.Or(cmp.Compare(a.Method, b.Method), cmp.Compare(a.Path, b.Path))
	}) {
		e.Rules = append(e.Rules, &sandboxv1.L7Rule{Allow: &sandboxv1.L7Allow{Method: request.Method, Path: request.Path}})
		e.AllowEncodedSlash = e.AllowEncodedSlash || strings.Contains(request.Path, "%2F")
	}
	for _, audit := range present.Granting {
		if rules := policy.AllowRules(audit); present.Inspection == policy.Audited && policy.ProtocolOf(audit) == "rest" && len(rules) > 0 {
			e.Rules, e.AllowEncodedSlash = append(e.Rules, rules...), e.AllowEncodedSlash || audit.GetAllowEncodedSlash()
		}
	}
	return e
}

// CanEndAudit reports whether one endpoint can stand for those that audit a connection.
func CanEndAudit(granting []*sandboxv1.NetworkEndpoint) bool {
	return !slices.ContainsFunc(granting, func(e *sandboxv1.NetworkEndpoint) bool {
		return !slices.Contains([]string{"", "**", "/**"}, e.GetPath())
	})
}

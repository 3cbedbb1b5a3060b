package policy

import (
	"maps"
	"slices"
	"strings"
	"sync"

	"github.com/open-policy-agent/opa/v1/ast"

	sandboxv1 "github.com/openshell/openshell/proto/openshell/sandbox/v1"
)

// A candidate is one endpoint of one rule.
type candidate struct {
	key      string
	rule     *sandboxv1.NetworkPolicyRule
	endpoint *sandboxv1.NetworkEndpoint
	term     func() *ast.Term // built on first use: most rules of a large policy are never asked about
}

// An index finds the endpoints that might match a host, at a cost that does not
// grow with the rest of the policy.
type index struct {
	candidates []candidate // in the order of their keys
	byHost     map[string][]int
	bySuffix   map[string][]int // wildcards, by what follows the last *
	hostless   []int
}

func newIndex(p *sandboxv1.SandboxPolicy) *index {
	x := &index{byHost: map[string][]int{}, bySuffix: map[string][]int{}}
	for _, key := range slices.Sorted(maps.Keys(p.GetNetworkPolicies())) {
		rule := p.GetNetworkPolicies()[key]
		programs := sync.OnceValues(func() (literal, patterns *ast.Term) { return programTerms(rule) })
		for _, endpoint := range rule.GetEndpoints() {
			id := len(x.candidates)
			term := sync.OnceValue(func() *ast.Term { return endpointTerm(id, endpoint, programs) })
			x.candidates = append(x.candidates, candidate{key, rule, endpoint, term})
			switch host := foldLocalhost(endpoint.GetHost()); {
			case host == "":
				x.hostless = append(x.hostless, id)
			case isPattern(host):
				_, suffix, _ := strings.Cut(host[strings.LastIndex(host, "*"):], ".")
				x.bySuffix[suffix] = append(x.bySuffix[suffix], id)
			default:
				x.byHost[host] = append(x.byHost[host], id)
			}
		}
	}
	return x
}

// find returns candidate ids. Port 0 means every port.
func (x *index) find(host string, port uint16) []int {
	ids := slices.Concat(x.byHost[host], x.hostless)
	for _, suffix, more := strings.Cut(host, "."); more; _, suffix, more = strings.Cut(suffix, ".") {
		ids = append(ids, x.bySuffix[suffix]...)
	}
	return slices.DeleteFunc(ids, func(id int) bool {
		return port != 0 && !HasPort(x.candidates[id].endpoint, port)
	})
}

func (x *index) terms(ids []int) *ast.Term {
	return arrayOf(ids, func(id int) *ast.Term { return x.candidates[id].term() })
}

func programTerms(rule *sandboxv1.NetworkPolicyRule) (literal, patterns *ast.Term) {
	var paths, globs []*ast.Term
	for _, binary := range rule.GetBinaries() {
		if isPattern(binary.GetPath()) {
			globs = append(globs, ast.StringTerm(programGlob(binary.GetPath())))
		} else {
			paths = append(paths, ast.StringTerm(binary.GetPath()))
		}
	}
	return ast.SetTerm(paths...), ast.ArrayTerm(globs...)
}

func endpointTerm(id int, e *sandboxv1.NetworkEndpoint, programs func() (literal, patterns *ast.Term)) *ast.Term {
	var ranges []*ast.Term
	for _, text := range e.GetAllowedIps() {
		if addresses, ok := parseRange(text); ok {
			ranges = append(ranges, ast.StringTerm(addresses.String()))
		}
	}
	literal, patterns := programs()
	var more [][2]*ast.Term
	if inspects(e) {
		more = requestItems(e)
	}
	return ast.ObjectTerm(append(more,
		item("id", ast.InternedTerm(id)),
		item("host", ast.StringTerm(foldLocalhost(e.GetHost()))),
		item("wildcard", ast.InternedTerm(isPattern(e.GetHost()))),
		item("ports", arrayOf(PortsOf(e), portsTerm)),
		item("ranges", ast.SetTerm(ranges...)),
		item("pinned", ast.InternedTerm(len(e.GetAllowedIps()) > 0)), // even if no entry parses
		item("programs", literal),
		item("patterns", patterns),
		item("inspection", ast.StringTerm(string(InspectionOf(e)))),
		item("unenforceable", ast.InternedTerm(unenforceable(e))),
		item("partial", ast.InternedTerm(isPartial(e))),
	)...)
}

func portsTerm(r PortRange) *ast.Term {
	return ast.ArrayTerm(ast.InternedTerm(int(r.First)), ast.InternedTerm(int(r.Last)))
}

func item(key string, value *ast.Term) [2]*ast.Term { return ast.Item(ast.InternedTerm(key), value) }

func arrayOf[T comparable](items []T, convert func(T) *ast.Term) *ast.Term {
	terms := make([]*ast.Term, len(items))
	for i, each := range items {
		terms[i] = convert(each)
	}
	return ast.ArrayTerm(terms...)
}

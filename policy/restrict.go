package policy

import (
	"context"
	"fmt"
	"maps"
	"net/netip"
	"slices"

	"github.com/gobwas/glob"
	"google.golang.org/protobuf/proto"

	sandboxv1 "github.com/openshell/openshell/proto/openshell/sandbox/v1"
)

// maxRestrictedBytes bounds the request rules of a restricted endpoint, so that it fits a proposal.
const maxRestrictedBytes = 12 << 10

// A ruleSet is the endpoints that one program has for a host and port. They pool what they allow.
type ruleSet []*sandboxv1.NetworkEndpoint

// Restrict takes a normalised endpoint with one exact host, and returns one that lets
// through only the requests that it does, and that every program listed for that host and any of its ports may make.
// Where that cannot be written as rules, the result allows less. It has no credential keys.
//
// If no program is listed there, Restrict returns its argument, and listed is false.
func (e *Engine) Restrict(ctx context.Context, own *sandboxv1.NetworkEndpoint) (_ *sandboxv1.NetworkEndpoint, listed bool, err error) {
	var sets []ruleSet
	for _, port := range e.distinctPorts(own) {
		more, err := e.ruleSets(ctx, own, port)
		if err != nil {
			return nil, false, err
		}
		sets = append(sets, more...)
	}
	if len(sets) == 0 {
		return own, false, nil
	}
	restricted := intersect(slices.Insert(sets, 0, ruleSet{own}))
	restricted.Host, restricted.AllowedIps = own.GetHost(), own.GetAllowedIps()
	SetPorts(restricted, PortsOf(own)...)
	return proto.CloneOf(restricted), true, nil
}

// distinctPorts returns one port from each stretch of an endpoint's ports over which the same rules apply.
func (e *Engine) distinctPorts(own *sandboxv1.NetworkEndpoint) (ports []uint16) {
	for _, r := range PortsOf(own) {
		ports = append(ports, r.First)
	}
	for _, id := range e.index.find(foldLocalhost(own.GetHost()), 0) {
		for _, r := range PortsOf(e.index.candidates[id].endpoint) {
			for _, edge := range []uint16{r.First, r.Last + 1} { // after 65535 comes 0, which no endpoint has
				if HasPort(own, edge) {
					ports = append(ports, edge)
				}
			}
		}
	}
	return withoutRepeats(ports)
}

// ruleSets returns each distinct set that a program has at an endpoint's host, on one port.
func (e *Engine) ruleSets(ctx context.Context, at *sandboxv1.NetworkEndpoint, port uint16) ([]ruleSet, error) {
	host := foldLocalhost(at.GetHost())
	ids := e.index.find(host, port)
	if len(ids) == 0 {
		return nil, nil
	}
	decision, err := e.Decide(ctx, Connection{Host: host, Port: port})
	if err != nil {
		return nil, err
	}
	listed := map[*sandboxv1.NetworkEndpoint]bool{}
	for _, endpoint := range decision.Listed {
		listed[endpoint] = endpoint.GetHost() != "" || e.network.mayLeadInto(at, endpoint.GetAllowedIps())
	}
	byProgram := map[string][]int{}
	for _, id := range ids {
		if c := e.index.candidates[id]; listed[c.endpoint] {
			for _, binary := range c.rule.GetBinaries() {
				byProgram[binary.GetPath()] = append(byProgram[binary.GetPath()], id)
			}
		}
	}
	var sets []ruleSet
	for _, pool := range pools(byProgram) {
		var set ruleSet
		for _, id := range pool {
			set = append(set, e.index.candidates[id].endpoint)
		}
		sets = append(sets, set)
	}
	return sets, nil
}

// pools adds to each program's candidates those of the patterns that cover it, and drops repeated lists.
func pools(byProgram map[string][]int) [][]int {
	programs := slices.Sorted(maps.Keys(byProgram))
	patterns := map[string]*glob.Pattern{}
	for _, program := range programs {
		if !isPattern(program) {
			continue
		}
		if compiled, err := glob.Compile(programGlob(program), '/'); err == nil {
			patterns[program] = compiled
		}
	}
	var distinct [][]int
	seen := map[string]bool{}
	for _, program := range programs {
		pool := slices.Clone(byProgram[program])
		for pattern, compiled := range patterns {
			if matchesEveryPath(pattern) || (!isPattern(program) && compiled.Match(program)) {
				pool = append(pool, byProgram[pattern]...)
			}
		}
		slices.Sort(pool)
		pool = slices.Compact(pool)
		if key := fmt.Sprint(pool); !seen[key] {
			seen[key] = true
			distinct = append(distinct, pool)
		}
	}
	return distinct
}

// mayLeadInto reports whether an endpoint could reach an address in some ranges.
func (n Network) mayLeadInto(e *sandboxv1.NetworkEndpoint, ranges []string) bool {
	known := e.GetAllowedIps()
	if isAddress(e.GetHost()) {
		known = []string{e.GetHost()}
	}
	return slices.ContainsFunc(ranges, func(text string) bool {
		addresses, _ := parseRange(text)
		if len(known) == 0 { // it may lead to any public address
			return !n.isAllPrivate(addresses)
		}
		return slices.ContainsFunc(known, func(text string) bool {
			own, _ := parseRange(text)
			return own.Overlaps(addresses)
		})
	})
}

func (n Network) isAllPrivate(p netip.Prefix) bool {
	holds := func(private netip.Prefix) bool { return private.Bits() <= p.Bits() && private.Contains(p.Addr()) }
	return slices.ContainsFunc(privateRanges, holds) && !slices.ContainsFunc(n.Public, p.Overlaps)
}

// intersect returns the request keys of an endpoint that is within every set.
func intersect(sets []ruleSet) *sandboxv1.NetworkEndpoint {
	var limiting []ruleSet
	for _, set := range sets {
		if inspected := set.where(inspects); len(inspected) > 0 {
			limiting = append(limiting, inspected)
		}
	}
	if len(limiting) == 0 {
		return &sandboxv1.NetworkEndpoint{}
	}
	inspection := Audited
	if slices.ContainsFunc(limiting, ruleSet.refusesRequests) {
		inspection = Enforced
	}
	e := &sandboxv1.NetworkEndpoint{Protocol: REST, Enforcement: string(inspection), AllowEncodedSlash: true}
	allows := everyRequest()
	for _, set := range limiting {
		allows = intersectRules(allows, set.allows(inspection))
		e.DenyRules = append(e.DenyRules, set.denies()...)
		e.AllowEncodedSlash = e.AllowEncodedSlash && set.allowsEncodedSlash()
	}
	for _, set := range limiting {
		e.DenyRules = append(e.DenyRules, set.messageDenies(allows)...)
	}
	readsTLS := func(e *sandboxv1.NetworkEndpoint) bool { return e.GetTls() != tlsSkip || unenforceable(e) }
	if !slices.ContainsFunc(slices.Concat(limiting...), readsTLS) {
		e.Tls = tlsSkip
	}
	e.DenyRules = withoutRepeatedMessages(e.DenyRules)
	if proto.Size(e) > maxRestrictedBytes { // with no room for what is denied, nothing can be allowed
		e.DenyRules, allows = nil, nil
	}
	setAllows(e, allows)
	return e
}

// setAllows writes as many rules as fit, or the preset that stands for them.
func setAllows(e *sandboxv1.NetworkEndpoint, allows []*sandboxv1.L7Rule) {
	size := proto.Size(e)
	for _, rule := range allows {
		size += proto.Size(rule)
		if size <= maxRestrictedBytes {
			e.Rules = append(e.Rules, rule)
		}
	}
	written := Hash(&sandboxv1.NetworkEndpoint{Rules: e.Rules})
	for _, access := range []string{accessNone, "read-only", "read-write", accessFull} {
		preset := intersectRules(everyRequest(), AllowRules(&sandboxv1.NetworkEndpoint{Access: access}))
		if Hash(&sandboxv1.NetworkEndpoint{Rules: preset}) == written {
			e.Access, e.Rules = access, nil
		}
	}
}

func withoutRepeatedMessages[M proto.Message](messages []M) []M {
	seen := map[string]bool{}
	return slices.DeleteFunc(messages, func(message M) bool {
		hash := Hash(message)
		repeat := seen[hash]
		seen[hash] = true
		return repeat
	})
}

func (s ruleSet) where(holds func(*sandboxv1.NetworkEndpoint) bool) ruleSet {
	return slices.DeleteFunc(slices.Clone(s), func(e *sandboxv1.NetworkEndpoint) bool { return !holds(e) })
}

// The methods below are for a set of inspected endpoints.

// refusesRequests is false of a set that only audits, and does so on every path.
func (s ruleSet) refusesRequests() bool {
	enforces := func(e *sandboxv1.NetworkEndpoint) bool { return InspectionOf(e) == Enforced }
	return slices.ContainsFunc(s, enforces) || len(s.where(isPartial)) == len(s)
}

// pooled returns the endpoints that can allow a request: beside one that enforces, an audit adds nothing.
func (s ruleSet) pooled() ruleSet {
	if slices.ContainsFunc(s, func(e *sandboxv1.NetworkEndpoint) bool { return unenforceable(e) && !isPartial(e) }) {
		return nil
	}
	enforcing := s.where(func(e *sandboxv1.NetworkEndpoint) bool { return InspectionOf(e) == Enforced && !unenforceable(e) })
	if len(enforcing) > 0 {
		return enforcing
	}
	return s.where(func(e *sandboxv1.NetworkEndpoint) bool { return InspectionOf(e) == Audited })
}

// allows returns the set's rules for an endpoint with the given inspection. To one that
// enforces, an audit allows all that it lets pass. To another audit, it allows what it lists.
func (s ruleSet) allows(inspection Inspection) []*sandboxv1.L7Rule {
	var allows []*sandboxv1.L7Rule
	for _, e := range s.pooled() {
		var rules []*sandboxv1.L7Rule
		if ProtocolOf(e) == REST {
			rules = AllowRules(e)
		}
		if InspectionOf(e) != inspection {
			rules = everyRequest()
		}
		if isPartial(e) {
			rules = intersectRules(rules, anyMethodAt(selectedPaths(e)))
		}
		allows = append(allows, rules...)
	}
	return allows
}

// denies returns deny rules for at least what the set denies, with the paths that need a missing filter.
func (s ruleSet) denies() []*sandboxv1.L7DenyRule {
	var denies []*sandboxv1.L7DenyRule
	for _, e := range s {
		rules := e.GetDenyRules()
		if unenforceable(e) && isPartial(e) {
			rules = []*sandboxv1.L7DenyRule{{}}
		} else if unenforceable(e) {
			continue // the set allows nothing
		}
		for _, rule := range rules {
			if !unenforceable(e) && isForOperations(e, rule) {
				continue // messageDenies covers it
			}
			paths := []string{rule.GetPath()}
			if isPartial(e) && (rule.GetPath() == "" || matchesEveryPath(rule.GetPath())) {
				paths = selectedPaths(e)
			}
			for _, path := range paths {
				denies = append(denies, &sandboxv1.L7DenyRule{Method: rule.GetMethod(), Path: path, Query: rule.GetQuery()})
			}
		}
	}
	return denies
}

// allowsEncodedSlash reports whether %2F passes on every path that the set allows.
func (s ruleSet) allowsEncodedSlash() bool {
	pooled := s.pooled()
	allowing := pooled.where((*sandboxv1.NetworkEndpoint).GetAllowEncodedSlash)
	onEveryPath := len(allowing.where(isPartial)) < len(allowing)
	return onEveryPath || (len(allowing) > 0 && len(allowing) == len(pooled))
}

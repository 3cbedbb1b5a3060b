package policy

import (
	"cmp"
	"context"
	_ "embed"
	"errors"
	"fmt"
	"maps"
	"net/netip"
	"slices"
	"sync"

	"github.com/open-policy-agent/opa/v1/ast"
	"github.com/open-policy-agent/opa/v1/topdown"

	sandboxv1 "github.com/openshell/openshell/proto/openshell/sandbox/v1"
)

//go:embed policy.rego
var connectionsRego string

//go:embed requests.rego
var requestsRego string

//go:embed messages.rego
var messagesRego string

// The module is the same for every policy, so it is compiled once: rules are its input.
var compiledRego = sync.OnceValues(func() (*ast.Compiler, error) {
	return ast.CompileModules(map[string]string{"policy.rego": connectionsRego, "requests.rego": requestsRego, "messages.rego": messagesRego})
})

var (
	decisionQuery = sync.OnceValue(func() ast.Body { return ast.MustParseBody("data.openshell.decision = answer") })
	portsQuery    = sync.OnceValue(func() ast.Body { return ast.MustParseBody("data.openshell.ports = answer") })
)

// Engine judges connections against one policy, with Open Policy Agent. It does
// not change, and is safe for concurrent use.
type Engine struct {
	compiler    *ast.Compiler
	network     Network
	index       *index
	middlewares *ast.Term
	rules       map[string]*sandboxv1.NetworkPolicyRule
}

// NewEngine indexes a normalised policy, which the caller must not change afterwards.
func NewEngine(p *sandboxv1.SandboxPolicy, network Network) (*Engine, error) {
	compiler, err := compiledRego()
	if err != nil {
		return nil, fmt.Errorf("compile rego: %w", err)
	}
	host := func(pattern string) *ast.Term { return ast.StringTerm(foldLocalhost(pattern)) }
	var middlewares []*ast.Term
	for _, m := range p.GetNetworkMiddlewares() {
		middlewares = append(middlewares, ast.ObjectTerm(
			item("include", arrayOf(m.GetEndpoints().GetInclude(), host)),
			item("exclude", arrayOf(m.GetEndpoints().GetExclude(), host))))
	}
	return &Engine{compiler, network, newIndex(p), ast.ArrayTerm(middlewares...), p.GetNetworkPolicies()}, nil
}

// Decide judges a connection. On an error the decision denies.
func (e *Engine) Decide(ctx context.Context, c Connection) (Decision, error) {
	if ip, err := netip.ParseAddr(c.Host); err == nil && len(c.Addresses) == 0 {
		c.Addresses = []Address{{ip, e.network.Classify(ip)}}
	}
	var readings []reading
	if c.Request != nil {
		var err error
		if readings, err = c.Request.readings(); err != nil {
			return Decision{}, err
		}
	}
	programs := slices.DeleteFunc(append([]string{c.Program}, c.Ancestors...), func(path string) bool { return path == "" })
	answer, err := e.ask(ctx, decisionQuery(), c.Host, e.index.find(c.Host, c.Port),
		item("port", ast.InternedTerm(int(c.Port))),
		item("forbidden", ast.InternedTerm(c.Reserved || e.network.forbids(c.Host))),
		item("udp", ast.InternedTerm(c.UDP)),
		item("own_listener", ast.InternedTerm(c.OwnListener)),
		item("identified", ast.InternedTerm(c.Program != "")),
		item("programs", arrayOf(programs, ast.StringTerm)),
		item("links", arrayOf(c.Links, ast.StringTerm)),
		item("aliases", arrayOf(c.Aliases, ast.StringTerm)),
		item("addresses", arrayOf(c.Addresses, addressTerm)),
		item("middlewares", e.middlewares),
		item("request", requestTerm(c.Request, readings)),
		item("learning", learningTerm(c.Learning)))
	if err != nil {
		return Decision{}, err
	}
	field := func(key string) *ast.Term { return answer.Get(ast.InternedTerm(key)) }
	decision := Decision{Reason: Reason(textOf(field("reason"))), Inspection: Inspection(textOf(field("inspection")))}
	decision.Learnable = field("learnable").Equal(ast.InternedTerm(true))
	for _, id := range numbersIn(field("listed")) {
		decision.Listed = append(decision.Listed, e.index.candidates[id].endpoint)
	}
	for i, id := range numbersIn(field("granting")) {
		if i == 0 {
			decision.Rule = e.index.candidates[id].key
		}
		decision.Granting = append(decision.Granting, e.index.candidates[id].endpoint)
	}
	decision.SkipsTLS = field("skips_tls").Equal(ast.InternedTerm(true))
	if verdict := field("request"); (decision.Allows() || decision.Learnable) && verdict.Get(ast.InternedTerm("reason")) != nil {
		e.addRequestVerdict(&decision, verdict, readings)
	}
	if decision.Reason == AddressRefused {
		for _, ip := range membersOf(field("refused")) {
			decision.Refused = append(decision.Refused, netip.MustParseAddr(textOf(ip)))
		}
	}
	return decision, nil
}

func (e *Engine) addRequestVerdict(d *Decision, verdict *ast.Term, readings []reading) {
	field := func(key string) *ast.Term { return verdict.Get(ast.InternedTerm(key)) }
	reason := Reason(textOf(field("reason")))
	d.Inspection = Inspection(textOf(field("inspection")))
	if ids := numbersIn(field("rules")); len(ids) > 0 {
		d.Rule = e.index.candidates[ids[0]].key
	}
	for _, i := range numbersIn(field("denied")) {
		d.Denied = append(d.Denied, Request{Method: readings[i].method, Path: readings[i].path})
	}
	d.Protocol = textOf(field("protocol"))
	if HasMessages(d.Protocol) {
		d.MessageLimit = cmp.Or(numberOf(field("max_bytes")), DefaultMessageBytes)
	}
	for _, operation := range membersOf(field("operations")) {
		d.Operations = append(d.Operations, operationOf(operation))
	}
	switch {
	case reason == Allowed:
	case d.Inspection != Audited:
		d.Reason = reason
	case d.Allows():
		d.Audit = reason
	}
}

// Ports returns the ports of a host that any program might be allowed to reach.
// On every other port, [Engine.Decide] denies.
func (e *Engine) Ports(ctx context.Context, host string) ([]uint16, error) {
	ranges, err := e.PortRanges(ctx, host)
	return ExpandPorts(ranges), err
}

// PortRanges is like [Engine.Ports], at a cost that does not grow with the width of a range. The ranges may overlap.
func (e *Engine) PortRanges(ctx context.Context, host string) ([]PortRange, error) {
	ids := e.index.find(host, 0)
	if len(ids) == 0 && host != PolicySite {
		return nil, nil
	}
	answer, err := e.ask(ctx, portsQuery(), host, ids)
	if err != nil {
		return nil, err
	}
	var ports []PortRange
	for _, pair := range membersOf(answer) {
		first, last := numberOf(pair.Get(ast.InternedTerm(0))), numberOf(pair.Get(ast.InternedTerm(1)))
		ports = append(ports, PortRange{uint16(first), uint16(last)})
	}
	return ports, nil
}

// Inspects reports whether any endpoint has its requests inspected.
func (e *Engine) Inspects() bool {
	return slices.ContainsFunc(e.index.candidates, func(c candidate) bool { return inspects(c.endpoint) && ProtocolOf(c.endpoint) != protocolSQL })
}

// Hosts returns the names and addresses that rules give exactly, in no order.
func (e *Engine) Hosts() []string { return slices.Collect(maps.Keys(e.index.byHost)) }

// Names reports whether a rule gives this host exactly.
func (e *Engine) Names(host string) bool { return len(e.index.byHost[host]) > 0 }

// Programs returns the paths, patterns aside, of the rules that might match a
// host and port. It is empty if there is no such rule.
func (e *Engine) Programs(host string, port uint16) []string {
	var paths []string
	var last *sandboxv1.NetworkPolicyRule
	for _, id := range e.index.find(host, port) {
		if rule := e.index.candidates[id].rule; rule != last {
			last = rule
			for _, binary := range rule.GetBinaries() {
				if !isPattern(binary.GetPath()) {
					paths = append(paths, binary.GetPath())
				}
			}
		}
	}
	return withoutRepeats(paths)
}

func (e *Engine) ask(ctx context.Context, query ast.Body, host string, candidates []int, more ...[2]*ast.Term) (*ast.Term, error) {
	kind := "name"
	if host == Localhost {
		kind = Localhost
	} else if isAddress(host) {
		kind = "address"
	}
	input := ast.ObjectTerm(append(more,
		item("host", ast.StringTerm(host)),
		item("kind", ast.InternedTerm(kind)),
		item("candidates", e.index.terms(candidates)))...)
	results, err := topdown.NewQuery(query).WithCompiler(e.compiler).WithInput(input).WithStrictBuiltinErrors(true).Run(ctx)
	if err != nil {
		return nil, fmt.Errorf("evaluate policy: %w", err)
	}
	if len(results) != 1 {
		return nil, errors.New("evaluate policy: no answer")
	}
	return results[0][ast.Var("answer")], nil
}

func learningTerm(l *Learning) *ast.Term {
	if l == nil {
		return ast.InternedTerm(false)
	}
	ports := slices.Clone(l.LoopbackRanges)
	for _, port := range l.LoopbackPorts {
		ports = append(ports, PortRange{port, port})
	}
	return ast.ObjectTerm(
		item("ranges", arrayOf(l.Ranges, func(p netip.Prefix) *ast.Term { return ast.StringTerm(p.String()) })),
		item("ports", arrayOf(ports, portsTerm)))
}

func addressTerm(address Address) *ast.Term {
	ip := address.IP.Unmap().WithZone("")
	if !ip.IsValid() {
		ip, address.Class = netip.IPv4Unspecified(), Never
	}
	return ast.ObjectTerm(
		item("ip", ast.StringTerm(ip.String())),
		item("alone", ast.StringTerm(netip.PrefixFrom(ip, ip.BitLen()).String())),
		item("class", ast.InternedTerm(string(address.Class))),
		item("loopback", ast.InternedTerm(innermost(ip).IsLoopback())))
}

func textOf(term *ast.Term) string {
	text, _ := term.Value.(ast.String)
	return string(text)
}

// membersOf returns the members of a set or an array.
func membersOf(term *ast.Term) (members []*ast.Term) {
	switch collection := term.Value.(type) {
	case ast.Set:
		return collection.Slice()
	case *ast.Array:
		collection.Foreach(func(member *ast.Term) { members = append(members, member) })
	}
	return members
}

func numberOf(term *ast.Term) int {
	number, _ := term.Value.(ast.Number)
	n, _ := number.Int()
	return n
}

// numbersIn returns the members of a set of numbers, smallest first.
func numbersIn(term *ast.Term) []int {
	var numbers []int
	for _, member := range membersOf(term) {
		numbers = append(numbers, numberOf(member))
	}
	slices.Sort(numbers)
	return numbers
}

package policy

import (
	"cmp"
	"net/url"
	"slices"
	"strings"

	"github.com/open-policy-agent/opa/v1/ast"

	sandboxv1 "github.com/openshell/openshell/proto/openshell/sandbox/v1"
)

var presetMethods = map[string][]string{
	"read-only":  {"GET", "HEAD", "OPTIONS"},
	"read-write": {"GET", "HEAD", "OPTIONS", "POST", "PUT", "PATCH"},
	"full":       {"*"},
}

var webSocketPresets = map[string][]string{"read-only": {"GET"}, "read-write": {"GET", "WEBSOCKET_TEXT"}, "full": {"*"}}

// AllowRules returns a REST or WebSocket endpoint's rules, or those that its access stands for.
func AllowRules(e *sandboxv1.NetworkEndpoint) []*sandboxv1.L7Rule {
	rules, presets := slices.Clip(e.GetRules()), presetMethods
	if e.GetProtocol() == "websocket" {
		presets = webSocketPresets
	}
	for _, method := range presets[e.GetAccess()] {
		rules = append(rules, &sandboxv1.L7Rule{Allow: &sandboxv1.L7Allow{Method: method, Path: "**"}})
	}
	return rules
}

// A matcher is an allow or a deny rule, as requests are held against it.
type matcher struct {
	method, path string
	query        map[string][]string
}

func newMatcher(method, path string, query map[string]*sandboxv1.L7QueryMatcher) matcher {
	m := matcher{method, canonicalPattern(path), map[string][]string{}}
	for name, values := range query {
		m.query[name] = values.GetAny()
		if len(values.GetAny()) == 0 {
			m.query[name] = []string{values.GetGlob()}
		}
	}
	return m
}

func allowMatchers(e *sandboxv1.NetworkEndpoint) (matchers []matcher) {
	for _, rule := range AllowRules(e) {
		matchers = append(matchers, newMatcher(rule.GetAllow().GetMethod(), rule.GetAllow().GetPath(), rule.GetAllow().GetQuery()))
	}
	return matchers
}

// What a deny rule leaves out, it does not narrow.
func denyMatchers(e *sandboxv1.NetworkEndpoint) (matchers []matcher) {
	for _, rule := range e.GetDenyRules() {
		matchers = append(matchers, newMatcher(cmp.Or(rule.GetMethod(), "*"), cmp.Or(rule.GetPath(), "**"), rule.GetQuery()))
	}
	return matchers
}

func selectorOf(e *sandboxv1.NetworkEndpoint) string {
	return canonicalPattern(cmp.Or(e.GetPath(), "**"))
}

// requestItems is what the Rego module needs of an endpoint to judge requests.
func requestItems(e *sandboxv1.NetworkEndpoint) [][2]*ast.Term {
	selector := selectorOf(e)
	return [][2]*ast.Term{
		item("selector", ast.StringTerm(selector)),
		item("specificity", ast.InternedTerm(len(strings.ReplaceAll(selector, "*", "")))),
		item("skips_tls", ast.InternedTerm(e.GetTls() == "skip")),
		item("encoded_slash", ast.InternedTerm(e.GetAllowEncodedSlash())),
		item("allows", matchersTerm(allowMatchers(e))),
		item("denies", matchersTerm(denyMatchers(e))),
	}
}

func matchersTerm(matchers []matcher) *ast.Term {
	terms := make([]*ast.Term, len(matchers))
	for i, m := range matchers {
		terms[i] = ast.ObjectTerm(item("method", ast.StringTerm(m.method)), item("path", ast.StringTerm(m.path)), item("query", queryTerm(m.query)))
	}
	return ast.ArrayTerm(terms...)
}

func queryTerm(query map[string][]string) *ast.Term {
	var items [][2]*ast.Term
	for name, values := range query {
		items = append(items, ast.Item(ast.StringTerm(name), arrayOf(values, ast.StringTerm)))
	}
	return ast.ObjectTerm(items...)
}

// A reading is one thing that a server might take a request for.
type reading struct {
	method string
	pathReading
}

// readings returns each of the request's methods with each reading of its paths, as they were sent first.
func (r *Request) readings() ([]reading, error) {
	var paths []pathReading
	for _, target := range append([]string{cmp.Or(r.RawPath, r.Path)}, strings.Fields(r.TargetOverrides)...) {
		path, _, _ := strings.Cut(target, "?")
		more, err := readingsOf(path)
		if err != nil {
			return nil, err
		}
		paths = append(paths, more...)
	}
	var all []reading
	for _, method := range append([]string{r.Method}, strings.Fields(r.MethodOverrides)...) {
		for _, path := range paths {
			all = append(all, reading{method, path})
		}
	}
	return withoutRepeats(all), nil
}

// requestTerm is what the Rego module is told of a request.
func requestTerm(r *Request, readings []reading) *ast.Term {
	if r == nil {
		return ast.InternedTerm(false)
	}
	// With a semicolon, a bad escape or a second query, servers disagree on what the parameters are.
	query, err := url.ParseQuery(r.Query)
	queryIsClear := err == nil && !strings.Contains(r.TargetOverrides, "?")
	return ast.ObjectTerm(
		item("readings", arrayOf(readings, readingTerm)),
		item("query", queryTerm(query)),
		item("query_is_clear", ast.InternedTerm(queryIsClear)))
}

func readingTerm(r reading) *ast.Term {
	return ast.ObjectTerm(
		item("method", ast.StringTerm(r.method)),
		item("path", ast.StringTerm(r.path)),
		item("needs_allow", ast.InternedTerm(r.needsAllow)))
}

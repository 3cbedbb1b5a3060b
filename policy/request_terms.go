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

var webSocketPresets = map[string][]string{"read-only": {"GET"}, "read-write": {"GET", WebSocketText}, "full": {"*"}}

// AllowRules returns a REST or WebSocket endpoint's rules, or those that its access stands for.
func AllowRules(e *sandboxv1.NetworkEndpoint) []*sandboxv1.L7Rule {
	rules, presets := slices.Clip(e.GetRules()), presetMethods
	if e.GetProtocol() == WebSocket {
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
		m.query[name] = patternsOf(values)
	}
	return m
}

func patternsOf(m *sandboxv1.L7QueryMatcher) []string {
	if len(m.GetAny()) == 0 {
		return []string{m.GetGlob()}
	}
	return slices.Clone(m.GetAny())
}

func allowMatchers(e *sandboxv1.NetworkEndpoint) (matchers []matcher) {
	for _, rule := range AllowRules(e) {
		if allow := rule.GetAllow(); !limitsBody(rule) {
			matchers = append(matchers, newMatcher(allow.GetMethod(), allow.GetPath(), allow.GetQuery()))
		}
	}
	return matchers
}

// isReadOnly reports whether a REST endpoint has access: read-only, or the rules that commands write for it.
func isReadOnly(e *sandboxv1.NetworkEndpoint) bool {
	has := func(method string) bool {
		return slices.ContainsFunc(allowMatchers(e), matcher{method: method}.isPresetLike)
	}
	return has("GET") && has("OPTIONS") && !has("POST")
}

// isPresetLike reports whether other is the rule that an access preset has for m's method.
func (m matcher) isPresetLike(other matcher) bool {
	return other.method == m.method && other.path == "**" && len(other.query) == 0
}

// upgradeMatchers returns the rules of a REST endpoint that can open a WebSocket. Its
// messages are not judged there, so the rules that stand for read-only are not among them.
func upgradeMatchers(e *sandboxv1.NetworkEndpoint) []matcher {
	matchers := allowMatchers(e)
	if !isReadOnly(e) {
		return matchers
	}
	for _, method := range presetMethods["read-only"] {
		matchers = slices.DeleteFunc(matchers, matcher{method: method}.isPresetLike)
	}
	return matchers
}

// What a deny rule leaves out, it does not narrow.
func denyMatchers(e *sandboxv1.NetworkEndpoint) (matchers []matcher) {
	for _, rule := range e.GetDenyRules() {
		if !isForOperations(e, rule) {
			matchers = append(matchers, newMatcher(cmp.Or(rule.GetMethod(), "*"), cmp.Or(rule.GetPath(), "**"), rule.GetQuery()))
		}
	}
	return matchers
}

func selectorOf(e *sandboxv1.NetworkEndpoint) string {
	return canonicalPattern(cmp.Or(e.GetPath(), "**"))
}

// foldedSelector returns the path of an endpoint that reads messages, in lower case and
// without its last slash. ok is false for any other endpoint, and for a pattern.
func foldedSelector(e *sandboxv1.NetworkEndpoint) (folded string, ok bool) {
	selector := selectorOf(e)
	return strings.ToLower(strings.TrimRight(selector, "/")), messageProtocol(e) != "" && isLiteral(selector)
}

// specificity is larger for an endpoint with a narrower path. An exact path is narrower than any pattern.
func specificity(e *sandboxv1.NetworkEndpoint) int {
	const exact = 4 * maxPathLength
	selector := selectorOf(e)
	if isLiteral(selector) {
		return exact
	}
	return len(strings.ReplaceAll(selector, "*", ""))
}

// requestItems is what the Rego module needs of an endpoint to judge requests.
func requestItems(e *sandboxv1.NetworkEndpoint) [][2]*ast.Term {
	plain, webSocket := rolesOf(e)
	items := append(messageItems(e),
		item("protocol", ast.StringTerm(ProtocolOf(e))),
		item("selector", ast.StringTerm(selectorOf(e))),
		item("specificity", ast.InternedTerm(specificity(e))),
		item("skips_tls", ast.InternedTerm(e.GetTls() == "skip")),
		item("encoded_slash", ast.InternedTerm(e.GetAllowEncodedSlash())),
		item("roles", ast.ObjectTerm(item("http", plain.term()), item("websocket", webSocket.term()))),
		item("denies", matchersTerm(denyMatchers(e))))
	if folded, ok := foldedSelector(e); ok {
		items = append(items, item("folded_selector", ast.StringTerm(folded)))
	}
	return items
}

// A role is what an endpoint makes of plain requests, or of WebSockets.
type role struct {
	protocol    string
	specificity int
	// allows are for the method and the path. A message must be allowed too.
	allows []matcher
}

func rolesOf(e *sandboxv1.NetworkEndpoint) (plain, webSocket role) {
	switch protocol := ProtocolOf(e); {
	case protocol == WebSocket: // it has no say in plain requests
		return role{protocol: REST}, role{cmp.Or(messageProtocol(e), WebSocket), specificity(e), allowMatchers(e)}
	case HasMessages(protocol):
		both := role{protocol, specificity(e), []matcher{{method: "*", path: "**"}}}
		return both, both
	}
	return role{REST, specificity(e), allowMatchers(e)}, role{REST, specificity(e), upgradeMatchers(e)}
}

// byPrecedence orders the protocols of endpoints whose paths are equally specific. The last is the one that counts.
var byPrecedence = []string{REST, JSONRPC, MCP, WebSocket, GraphQL}

func (r role) term() *ast.Term {
	rank := r.specificity*len(byPrecedence) + slices.Index(byPrecedence, r.protocol)
	return ast.ObjectTerm(
		item("protocol", ast.StringTerm(r.protocol)),
		item("rank", ast.InternedTerm(rank)),
		item("allows", matchersTerm(r.allows)))
}

func (m matcher) items() [][2]*ast.Term {
	return [][2]*ast.Term{item("method", ast.StringTerm(m.method)), item("path", ast.StringTerm(m.path)), item("query", queryTerm(m.query))}
}

func matchersTerm(matchers []matcher) *ast.Term {
	terms := make([]*ast.Term, len(matchers))
	for i, m := range matchers {
		terms[i] = ast.ObjectTerm(m.items()...)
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
		item("query_is_clear", ast.InternedTerm(queryIsClear)),
		item("transport", ast.InternedTerm(string(r.Transport))),
		item("message", messageTerm(r.Message)))
}

func readingTerm(r reading) *ast.Term {
	return ast.ObjectTerm(
		item("method", ast.StringTerm(r.method)),
		item("path", ast.StringTerm(r.path)),
		item("needs_allow", ast.InternedTerm(r.needsAllow)))
}

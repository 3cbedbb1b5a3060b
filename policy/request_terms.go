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

// requestItems is what the Rego module needs of an endpoint to judge requests.
func requestItems(e *sandboxv1.NetworkEndpoint) [][2]*ast.Term {
	selector := canonicalPattern(cmp.Or(e.GetPath(), "**"))
	return [][2]*ast.Term{
		item("selector", ast.StringTerm(selector)),
		item("specificity", ast.InternedTerm(len(strings.ReplaceAll(selector, "*", "")))),
		item("skips_tls", ast.InternedTerm(e.GetTls() == "skip")),
		item("encoded_slash", ast.InternedTerm(e.GetAllowEncodedSlash())),
		item("allows", arrayOf(AllowRules(e), func(rule *sandboxv1.L7Rule) *ast.Term {
			return matcherTerm(rule.GetAllow().GetMethod(), rule.GetAllow().GetPath(), rule.GetAllow().GetQuery())
		})),
		// What a deny rule leaves out, it does not narrow.
		item("denies", arrayOf(e.GetDenyRules(), func(rule *sandboxv1.L7DenyRule) *ast.Term {
			return matcherTerm(cmp.Or(rule.GetMethod(), "*"), cmp.Or(rule.GetPath(), "**"), rule.GetQuery())
		})),
	}
}

func matcherTerm(method, path string, query map[string]*sandboxv1.L7QueryMatcher) *ast.Term {
	var patterns [][2]*ast.Term
	for name, matcher := range query {
		globs := matcher.GetAny()
		if len(globs) == 0 {
			globs = []string{matcher.GetGlob()}
		}
		patterns = append(patterns, ast.Item(ast.StringTerm(name), arrayOf(globs, ast.StringTerm)))
	}
	return ast.ObjectTerm(item("method", ast.StringTerm(method)), item("path", ast.StringTerm(canonicalPattern(path))), item("query", ast.ObjectTerm(patterns...)))
}

var asSlashes = strings.NewReplacer(encodedSlash, "/", "%5C", "/")

func requestTerm(r *Request) *ast.Term {
	if r == nil {
		return ast.InternedTerm(false)
	}
	// With a semicolon or a bad escape, servers disagree on what the parameters are.
	values, err := url.ParseQuery(r.Query)
	var query [][2]*ast.Term
	for name, list := range values {
		query = append(query, ast.Item(ast.StringTerm(name), arrayOf(list, ast.StringTerm)))
	}
	readings := []string{r.Path}
	if decoded := asSlashes.Replace(r.Path); decoded != r.Path {
		merged, _ := canonicalPath(decoded) // it has no dots left to resolve
		readings = append(readings, decoded, merged)
	}
	return ast.ObjectTerm(
		item("method", ast.StringTerm(r.Method)),
		item("path", ast.StringTerm(r.Path)),
		item("readings", arrayOf(readings, ast.StringTerm)),
		item("encoded_slash", ast.InternedTerm(strings.Contains(r.Path, encodedSlash))),
		item("query", ast.ObjectTerm(query...)),
		item("query_is_clear", ast.InternedTerm(err == nil)))
}

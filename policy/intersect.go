package policy

import (
	"maps"
	"slices"
	"strings"

	"github.com/gobwas/glob"
	"google.golang.org/protobuf/proto"

	sandboxv1 "github.com/openshell/openshell/proto/openshell/sandbox/v1"
)

// The functions here intersect allow rules. A result never matches a request that either argument
// does not. It may match fewer than both do, because not every two globs have a third for their overlap.

func everyRequest() []*sandboxv1.L7Rule { return anyMethodAt([]string{"**"}) }

func anyMethodAt(paths []string) []*sandboxv1.L7Rule {
	var rules []*sandboxv1.L7Rule
	for _, path := range paths {
		rules = append(rules, &sandboxv1.L7Rule{Allow: &sandboxv1.L7Allow{Method: "*", Path: path}})
	}
	return rules
}

// selectedPaths returns an endpoint's path as those of rules: in a rule, /x/** does not cover /x.
func selectedPaths(e *sandboxv1.NetworkEndpoint) []string {
	if folder, found := strings.CutSuffix(e.GetPath(), "/**"); found {
		return []string{e.GetPath(), glob.QuoteMeta(folder)}
	}
	return []string{e.GetPath()}
}

// intersectRules keeps each of first that one of second covers, and replaces the others by their
// overlaps with second. It stops at maxRestrictedBytes.
func intersectRules(first, second []*sandboxv1.L7Rule) []*sandboxv1.L7Rule {
	var kept []*sandboxv1.L7Rule
	size := 0
	for _, rule := range first {
		for _, overlap := range overlaps(rule, second) {
			if size > maxRestrictedBytes {
				return kept
			}
			if !isCovered(overlap, kept) {
				kept = append(kept, overlap)
				size += proto.Size(overlap)
			}
		}
	}
	return kept
}

func overlaps(rule *sandboxv1.L7Rule, others []*sandboxv1.L7Rule) []*sandboxv1.L7Rule {
	if isCovered(rule, others) {
		return []*sandboxv1.L7Rule{rule}
	}
	var found []*sandboxv1.L7Rule
	for _, other := range others {
		if both := intersectAllows(rule.GetAllow(), other.GetAllow()); both != nil {
			found = append(found, &sandboxv1.L7Rule{Allow: both})
		}
	}
	return found
}

func isCovered(rule *sandboxv1.L7Rule, by []*sandboxv1.L7Rule) bool {
	return slices.ContainsFunc(by, func(other *sandboxv1.L7Rule) bool {
		both := intersectAllows(rule.GetAllow(), other.GetAllow())
		return both != nil && proto.Equal(both, rule.GetAllow())
	})
}

// intersectAllows returns nil if it finds no overlap. Where b covers a, the result equals a.
func intersectAllows(a, b *sandboxv1.L7Allow) *sandboxv1.L7Allow {
	method := intersectMethods(a.GetMethod(), b.GetMethod())
	if method == "" {
		return nil
	}
	path := intersectPaths(a.GetPath(), b.GetPath())
	if path == "" {
		return nil
	}
	query := map[string]*sandboxv1.L7QueryMatcher{}
	maps.Copy(query, a.GetQuery())
	for name, values := range b.GetQuery() {
		if own, both := query[name]; both {
			values = intersectValues(own, values)
		}
		if values == nil {
			return nil
		}
		query[name] = values
	}
	return &sandboxv1.L7Allow{Method: method, Path: path, Query: query}
}

func intersectMethods(a, b string) string {
	switch {
	case a == b, b == "*", a == "HEAD" && b == "GET":
		return a
	case a == "*", a == "GET" && b == "HEAD":
		return b
	}
	return ""
}

func intersectValues(a, b *sandboxv1.L7QueryMatcher) *sandboxv1.L7QueryMatcher {
	first, second := patternsOf(a), patternsOf(b)
	shared := slices.DeleteFunc(patternsOf(a), func(pattern string) bool { return !slices.Contains(second, pattern) })
	switch {
	case len(shared) == len(first), slices.Contains(second, "*"):
		return a
	case slices.Contains(first, "*"):
		return b
	case len(shared) > 0:
		return &sandboxv1.L7QueryMatcher{Any: shared}
	}
	return nil
}

// intersectPaths returns "" if it finds no overlap.
func intersectPaths(a, b string) string {
	if a == "" || b == "" {
		return ""
	}
	first, second := canonicalPattern(a), canonicalPattern(b)
	switch {
	case coversPath(second, first):
		return a
	case coversPath(first, second):
		return b
	}
	both := intersectSegments(plainSegments(first), plainSegments(second))
	if both == first {
		return a
	}
	return both
}

func isLiteral(pattern string) bool { return !strings.ContainsAny(pattern, `*?[]{}\`) }

func coversPath(wide, narrow string) bool {
	if wide == narrow || matchesEveryPath(wide) {
		return true
	}
	if prefix, found := strings.CutSuffix(wide, "**"); found && isLiteral(prefix) {
		return strings.HasPrefix(narrow, prefix)
	}
	return !isLiteral(wide) && matchesLiteral(wide, narrow)
}

func matchesLiteral(pattern, text string) bool {
	if !isLiteral(text) {
		return false
	}
	compiled, err := glob.Compile(pattern, '/')
	return err == nil && compiled.Match(text)
}

// plainSegments splits a pattern in which only a final ** can match a slash. It returns nil for any other.
func plainSegments(pattern string) []string {
	if strings.ContainsAny(pattern, `[]{}\`) || strings.Contains(strings.TrimSuffix(pattern, "/**"), "**") {
		return nil
	}
	return strings.Split(pattern, "/")
}

func intersectSegments(a, b []string) string {
	var both []string
	for i := range min(len(a), len(b)) {
		switch {
		case a[i] == "**":
			return strings.Join(append(both, b[i:]...), "/")
		case b[i] == "**":
			return strings.Join(append(both, a[i:]...), "/")
		case a[i] == b[i], b[i] == "*", !isLiteral(b[i]) && matchesLiteral(b[i], a[i]):
			both = append(both, a[i])
		case a[i] == "*", !isLiteral(a[i]) && matchesLiteral(a[i], b[i]):
			both = append(both, b[i])
		default:
			return ""
		}
	}
	if len(a) != len(b) {
		return ""
	}
	return strings.Join(both, "/")
}

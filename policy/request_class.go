package policy

import (
	"slices"
	"strconv"

	"github.com/gobwas/glob"

	sandboxv1 "github.com/openshell/openshell/proto/openshell/sandbox/v1"
)

// RequestClass returns what the rules for a host and port can tell of a request: its method, and
// which of their patterns it matches. On one connection, [Engine.Decide] gives all requests
// of a class the same decision, so the class is a key to keep that under. It judges nothing.
func (e *Engine) RequestClass(host string, port uint16, r *Request) string {
	if r == nil {
		return ""
	}
	seen := viewOf(r)
	class := strconv.AppendQuote(make([]byte, 0, 64), r.Method)
	class = append(class, mark(seen.hasEncodedSlash), mark(seen.queryIsClear), byte(len(seen.readings)))
	for _, id := range e.index.find(host, port) {
		if c := e.index.candidates[id]; inspects(c.endpoint) {
			class = c.sieve().appendMarks(class, seen)
		}
	}
	return string(class)
}

// A sieve is every pattern of an endpoint that requests.rego holds against a request.
type sieve struct {
	selector   string
	paths      []*glob.Pattern
	parameters []parameterSieve
}

type parameterSieve struct {
	name   string
	values []*glob.Pattern
}

func newSieve(e *sandboxv1.NetworkEndpoint) *sieve {
	s := &sieve{selector: selectorOf(e)}
	paths := []string{s.selector}
	for _, m := range slices.Concat(allowMatchers(e), denyMatchers(e)) {
		paths = append(paths, m.path)
		for name, values := range m.query {
			s.parameters = append(s.parameters, parameterSieve{name, compileGlobs(values)})
		}
	}
	s.paths = compileGlobs(withoutRepeats(paths), '/')
	return s
}

// compileGlobs leaves out a bad pattern: it fails an evaluation whatever the text.
func compileGlobs(patterns []string, separators ...rune) (compiled []*glob.Pattern) {
	for _, pattern := range patterns {
		if g, err := glob.Compile(pattern, separators...); err == nil {
			compiled = append(compiled, g)
		}
	}
	return compiled
}

func (s *sieve) appendMarks(class []byte, seen requestView) []byte {
	for _, path := range seen.readings {
		class = append(class, mark(s.selector == path+"/**"))
		for _, pattern := range s.paths {
			class = append(class, mark(pattern.Match(path)))
		}
	}
	for _, parameter := range s.parameters {
		var someMatch, someDoNot bool
		for _, value := range seen.query[parameter.name] {
			matches := slices.ContainsFunc(parameter.values, func(g *glob.Pattern) bool { return g.Match(value) })
			someMatch, someDoNot = someMatch || matches, someDoNot || !matches
		}
		class = append(class, mark(someMatch), mark(someDoNot))
	}
	return class
}

func mark(holds bool) byte {
	if holds {
		return '1'
	}
	return '0'
}

package advisor

import (
	"cmp"
	"regexp"
	"slices"
	"strings"

	sandboxv1 "github.com/openshell/openshell/proto/openshell/sandbox/v1"
)

func withoutQueries(requests []Request) []Request {
	bare := slices.Clone(requests)
	for i := range bare {
		bare[i].Path, _, _ = strings.Cut(bare[i].Path, "?")
	}
	return bare
}

var (
	numberOrHash = regexp.MustCompile(`^(\d{2,}|[[:xdigit:]]{16,})$`)
	hexDigit     = regexp.MustCompile(`[[:xdigit:]]`)
)

func looksLikeAnID(segment string) bool {
	const uuidDigits = 24
	return numberOrHash.MatchString(segment) || (strings.Contains(segment, "-") && len(hexDigit.FindAllString(segment, uuidDigits)) == uuidDigits)
}

// requestRules allows the samples, with an id at the end of a path made a wildcard.
// A sample that would itself read as a pattern gets no rule.
func requestRules(samples []Request) []*sandboxv1.L7Rule {
	var general []Request
	for _, sample := range withoutQueries(samples) {
		if strings.ContainsAny(sample.Method+sample.Path, `*[]{}\`) {
			continue
		}
		if at := strings.LastIndex(sample.Path, "/") + 1; looksLikeAnID(sample.Path[at:]) {
			sample.Path = sample.Path[:at] + "*"
		}
		general = append(general, sample)
	}
	slices.SortFunc(general, func(a, b Request) int { return cmp.Or(cmp.Compare(a.Method, b.Method), cmp.Compare(a.Path, b.Path)) })
	var rules []*sandboxv1.L7Rule
	for _, request := range slices.Compact(general) {
		rules = append(rules, &sandboxv1.L7Rule{Allow: &sandboxv1.L7Allow{Method: request.Method, Path: request.Path}})
	}
	return rules
}

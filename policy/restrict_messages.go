package policy

import (
	"slices"
	"strings"
	"unicode"

	sandboxv1 "github.com/openshell/openshell/proto/openshell/sandbox/v1"
)

// messageDenies returns deny rules that keep some REST rules away from all whose content the set judges.
// They name only methods that those rules allow, so that a message by any other method can still be proposed.
func (s ruleSet) messageDenies(allows []*sandboxv1.L7Rule) []*sandboxv1.L7DenyRule {
	var denies []*sandboxv1.L7DenyRule
	deny := func(method string, paths ...string) {
		for _, path := range paths {
			denies = append(denies, &sandboxv1.L7DenyRule{Method: method, Path: path})
		}
	}
	restricted := &sandboxv1.NetworkEndpoint{Rules: allows}
	opensWebSockets := len(upgradeMatchers(restricted)) > 0
	for _, e := range s.pooled() {
		switch protocol := ProtocolOf(e); {
		case HasMessages(protocol):
			for _, rule := range allows {
				deny(rule.GetAllow().GetMethod(), judgedPaths(e)...)
			}
		case !opensWebSockets || InspectionOf(e) != Enforced:
		case protocol == WebSocket, isReadOnly(e) && !slices.ContainsFunc(s.pooled(), opensEveryWebSocket):
			deny(WebSocketText, judgedPaths(e)...)
		}
	}
	return denies
}

func opensEveryWebSocket(e *sandboxv1.NetworkEndpoint) bool {
	isWide := func(m matcher) bool {
		return (m.method == "*" || m.method == "GET") && matchesEveryPath(m.path) && len(m.query) == 0
	}
	return ProtocolOf(e) == REST && !isPartial(e) && slices.ContainsFunc(upgradeMatchers(e), isWide)
}

// judgedPaths returns the paths that an endpoint is for, as those of rules.
func judgedPaths(e *sandboxv1.NetworkEndpoint) []string {
	if !isPartial(e) {
		return []string{"**"}
	}
	folded, ok := foldedSelector(e)
	if !ok {
		return selectedPaths(e)
	}
	var anyCase strings.Builder
	inEscape := 0
	for _, r := range folded {
		switch {
		case r == '%':
			inEscape = 2
			anyCase.WriteRune(r)
		case inEscape > 0:
			inEscape--
			anyCase.WriteRune(r)
		case unicode.IsLetter(r):
			anyCase.WriteString("[" + string(r) + string(unicode.ToUpper(r)) + "]")
		default:
			anyCase.WriteRune(r)
		}
	}
	return []string{anyCase.String(), anyCase.String() + "/"}
}

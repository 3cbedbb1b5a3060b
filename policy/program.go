package policy

import (
	"slices"
	"strings"

	"github.com/gobwas/glob"

	sandboxv1 "github.com/openshell/openshell/proto/openshell/sandbox/v1"
)

// programGlob returns a program's pattern for the glob library, with brackets and braces standing for themselves.
// What a backslash has escaped already stays as it is.
func programGlob(pattern string) string {
	var b strings.Builder
	isEscaped := false
	for _, c := range []byte(pattern) {
		if !isEscaped && strings.IndexByte("[]{}", c) >= 0 {
			b.WriteByte('\\')
		}
		b.WriteByte(c)
		isEscaped = !isEscaped && c == '\\'
	}
	return b.String()
}

// RuleLists reports whether the rule with some key has a program, by its path, one of its [Aliases], or one
// of the links to it. It serves to explain a [Decision], and decides nothing.
func (e *Engine) RuleLists(key, program string, aliases, links []string) bool {
	paths := append([]string{program}, aliases...)
	return slices.ContainsFunc(e.rules[key].GetBinaries(), func(binary *sandboxv1.NetworkBinary) bool {
		listed := binary.GetPath()
		if !isPattern(listed) {
			return slices.Contains(paths, listed) || slices.Contains(links, listed)
		}
		compiled, err := glob.Compile(programGlob(listed), '/')
		return err == nil && slices.ContainsFunc(paths, compiled.Match)
	})
}

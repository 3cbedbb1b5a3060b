package privatecopy

import (
	_ "embed"
	"path/filepath"
	"strings"
	"sync"
)

//go:embed wellknown.txt
var wellKnownLines string

// pattern is one line of wellknown.txt.
type pattern struct {
	glob string
	// literal is what comes before the first wildcard.
	literal string
	slashes int
}

type patterns struct {
	inHome, absolute []pattern
	// anywhere holds names, each between two slashes.
	anywhere []string
}

var wellKnown = sync.OnceValue(func() (all patterns) {
	for line := range strings.Lines(wellKnownLines) {
		glob, isInHome := strings.CutPrefix(strings.TrimSpace(line), "~")
		p := pattern{glob, glob, strings.Count(glob, "/")}
		if i := strings.IndexAny(glob, "*?"); i >= 0 {
			p.literal = glob[:i]
		}
		switch {
		case glob == "" || glob[0] == '#':
		case isInHome:
			all.inHome = append(all.inHome, p)
		case p.slashes > 0:
			all.absolute = append(all.absolute, p)
		default:
			all.anywhere = append(all.anywhere, "/"+glob+"/")
		}
	}
	return all
})

// IsWellKnown reports whether a path is, or is inside, a cache or the state that a tool keeps for itself.
// The path may end in a slash.
func IsWellKnown(path, home string) bool {
	all := wellKnown()
	path = strings.TrimSuffix(path, "/") + "/"
	for _, name := range all.anywhere {
		if strings.Contains(path, name) {
			return true
		}
	}
	// A home folder may itself be in a temporary folder, and is no cache for that.
	if rest, ok := strings.CutPrefix(path, strings.TrimSuffix(home, "/")); ok && len(home) > 1 && strings.HasPrefix(rest, "/") {
		return coversAny(all.inHome, rest)
	}
	return coversAny(all.absolute, path)
}

// coversAny takes a path that begins and ends with a slash.
func coversAny(list []pattern, path string) bool {
	for _, p := range list {
		if !strings.HasPrefix(path, p.literal) {
			continue
		}
		names := strings.SplitN(path, "/", p.slashes+2)
		if len(names) < p.slashes+2 {
			continue
		}
		head := path[:len(path)-len(names[p.slashes+1])-1]
		if matches, _ := filepath.Match(p.glob, head); matches {
			return true
		}
	}
	return false
}

package identity

import (
	"path/filepath"
	"slices"
	"sync"
)

// Links remembers where each path of the policy led when a run first saw it. A
// link that is pointed elsewhere in mid-run therefore moves no grant.
type Links struct {
	Viewer
	targets sync.Map // a rule's path to its target
}

// Pin follows those of the paths that exist and are not known yet.
func (l *Links) Pin(paths []string) {
	unknown := slices.DeleteFunc(slices.Clone(paths), func(path string) bool {
		_, known := l.targets.Load(path)
		return known || !filepath.IsAbs(path)
	})
	if len(unknown) == 0 {
		return
	}
	_ = l.As(func() { // a path that stays unknown matches only itself
		for _, path := range unknown {
			if target, err := filepath.EvalSymlinks(path); err == nil {
				l.targets.LoadOrStore(path, target)
			}
		}
	})
}

// Pinned returns each path that has been followed, and where it led.
func (l *Links) Pinned() map[string]string {
	pinned := map[string]string{}
	for path, target := range l.targets.Range {
		pinned[path.(string)] = target.(string)
	}
	return pinned
}

// Restore takes what Pinned returned.
func (l *Links) Restore(pinned map[string]string) {
	for path, target := range pinned {
		l.targets.Store(path, target)
	}
}

// Leading returns those of a policy's paths that are links to one of the programs.
func (l *Links) Leading(paths, programs []string) []string {
	l.Pin(paths)
	var links []string
	for _, path := range paths {
		if target, ok := l.targets.Load(path); ok && target != path && slices.Contains(programs, target.(string)) {
			links = append(links, path)
		}
	}
	return links
}

// WithTargets adds to scripts the files that they lead to. A script is known by the
// path that it was started as, so a link counts only if the command could not have
// moved it since, or could as well have rewritten the target.
func (l *Links) WithTargets(scripts []string) []string {
	if len(scripts) == 0 {
		return nil
	}
	all := slices.Clone(scripts)
	_ = l.As(func() {
		for _, script := range scripts {
			target, err := filepath.EvalSymlinks(script)
			if err == nil && target != script && (!l.canReplace(script) || l.canReplace(target)) {
				all = append(all, target)
			}
		}
	})
	return all
}

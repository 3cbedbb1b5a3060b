package identity

import (
	"path/filepath"
	"slices"
	"strings"
	"sync"
	"sync/atomic"
	"time"

	"github.com/openshell/openshell/policy"
)

// Links remembers where each path of the policy led when a run first saw it. A
// link that is pointed elsewhere in mid-run therefore moves no grant.
type Links struct {
	Viewer
	// Home and Project are where the paths of rules that start with ~/ and ./ start. Where one is empty, those match nothing.
	Home, Project string

	targets sync.Map // a rule's path to its target
	// stuck counts the look-ups that have passed their timeout, and not returned yet.
	stuck atomic.Int32
}

// LookUp calls look as the viewer. It returns false if that fails, or if a file system hangs.
// Until a look-up that hangs has returned, no other is tried.
func (l *Links) LookUp(look func()) bool {
	const timeout = 2 * time.Second
	if l.stuck.Load() > 0 {
		return false
	}
	done := make(chan bool, 1)
	go func() { done <- l.As(look) == nil }()
	select {
	case hasLooked := <-done:
		return hasLooked
	case <-time.After(timeout):
	}
	l.stuck.Add(1)
	go func() {
		<-done
		l.stuck.Add(-1)
	}()
	return false
}

// CanReplace reports whether the command could make a path lead to other content. If that cannot be told, it could.
func (l *Links) CanReplace(path string) bool {
	var replaceable bool
	isKnown := l.LookUp(func() { replaceable = l.canReplace(path) })
	return !isKnown || replaceable
}

// Pin follows those of the paths that exist and are not known yet.
func (l *Links) Pin(paths []string) {
	if slices.ContainsFunc(paths, policy.IsAnchored) {
		paths = slices.Concat(paths, []string{homeAnchor, projectAnchor})
	}
	unknown := slices.DeleteFunc(slices.Clone(paths), func(path string) bool {
		_, known := l.targets.Load(path)
		return known || l.resolve(path) == ""
	})
	if len(unknown) == 0 {
		return
	}
	l.LookUp(func() { // a path that stays unknown matches only itself
		for _, path := range unknown {
			if target, err := filepath.EvalSymlinks(l.resolve(path)); err == nil {
				l.targets.LoadOrStore(path, target)
			}
		}
	})
}

// The home folder and the project are pinned under these paths, as either may be reached through a link.
const homeAnchor, projectAnchor = "~/", "./"

// resolve returns a rule's path as an absolute one, or "" if it names no file in this run.
func (l *Links) resolve(path string) string {
	switch {
	case filepath.IsAbs(path):
		return path
	case policy.IsAnchored(path) && !slices.Contains(strings.Split(path, "/"), ".."):
		return policy.ResolvePath(path, l.Home, l.Project)
	}
	return ""
}

// Aliases returns how a rule can write some programs from the home folder or the project. It reads no file.
func (l *Links) Aliases(programs []string) []string {
	folder := func(anchor string) string {
		if target, ok := l.targets.Load(anchor); ok {
			return target.(string)
		}
		return l.resolve(anchor)
	}
	return policy.Aliases(programs, folder(homeAnchor), folder(projectAnchor))
}

// Pinned returns each path that has been followed, and where it led.
func (l *Links) Pinned() map[string]string {
	pinned := map[string]string{}
	for path, target := range l.targets.Range {
		pinned[path.(string)] = target.(string)
	}
	return pinned
}

// HasLinks reports whether any pinned path is a link.
func (l *Links) HasLinks() bool {
	for path, target := range l.targets.Range {
		if path != target {
			return true
		}
	}
	return false
}

// Restore takes one of the pairs that Pinned has returned.
func (l *Links) Restore(path, target string) { l.targets.Store(path, target) }

// Leading returns those of the pinned paths that are links to one of the programs. It reads no file.
func (l *Links) Leading(paths, programs []string) []string {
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
	isComplete := l.LookUp(func() {
		for _, script := range scripts {
			target, err := filepath.EvalSymlinks(script)
			if err == nil && target != script && (!l.canReplace(script) || l.canReplace(target)) {
				all = append(all, target)
			}
		}
	})
	if !isComplete {
		return scripts
	}
	return all
}

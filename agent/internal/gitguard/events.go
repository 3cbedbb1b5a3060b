package gitguard

import (
	"path/filepath"
	"slices"
	"strings"
	"sync"
	"time"

	"github.com/openshell/openshell/agent/internal/filewatch"
	"github.com/openshell/openshell/internal/project"
)

const (
	// pollInterval is the longest time between two sweeps, for changes that cause no event.
	pollInterval = 500 * time.Millisecond
	// maxNoted bounds each set of written paths.
	maxNoted = 1024
)

// meaningfulNames are those of a git folder or a work tree whose change starts a sweep. The empty one is the folder itself.
var meaningfulNames = []string{"", ".git", "HEAD", "commondir", "config", "config.worktree", "gitdir", "hooks", "index", "modules", "objects", "worktrees"}

// writes is a set of paths that runs have written.
type writes map[string]bool

func (w writes) add(path string) {
	if len(w) < maxNoted {
		w[path] = true
	}
}

// events gathers what happens in a guard's folders. It is a [filewatch.Handler].
type events struct {
	subscription *filewatch.Subscription
	// due holds a value while a sweep is wanted. stop is closed when the guard is over.
	due, stop chan struct{}
	// covered is guarded by the guard's mutex.
	covered []string

	mu sync.Mutex
	// anyName has the watched folders in which each name matters.
	anyName map[string]bool
	configs writes
	runs    map[string]*runWrites
}

// runWrites is what has been written in a project during one run.
type runWrites struct {
	root                   string
	settings, repositories writes
}

func newEvents(watcher *filewatch.Watcher) *events {
	e := &events{
		due: make(chan struct{}, 1), stop: make(chan struct{}),
		anyName: map[string]bool{}, configs: writes{}, runs: map[string]*runWrites{},
	}
	e.subscription = watcher.Subscribe(e)
	return e
}

func (e *events) cover(service *Service, folders []string) {
	for _, folder := range folders {
		if !slices.Contains(e.covered, folder) {
			e.covered = append(e.covered, folder)
			service.warn("the host's changes to git's files during a run count as the run's", e.subscription.Cover(folder))
		}
	}
}

func (e *events) watch(folder string, anyName bool) {
	e.mu.Lock()
	if anyName && len(e.anyName) < maxFolders {
		e.anyName[folder] = true
	}
	e.mu.Unlock()
	e.subscription.Watch(folder)
}

func (e *events) wake() {
	select {
	case e.due <- struct{}{}:
	default:
	}
}

// Changed starts a sweep if the name matters.
func (e *events) Changed(folder, name string) {
	e.mu.Lock()
	defer e.mu.Unlock()
	if e.anyName[folder] || slices.Contains(meaningfulNames, name) {
		e.wake()
	}
}

// Written notes a run's writes to settings.
func (e *events) Written(path string, byHost bool) {
	if byHost {
		return
	}
	e.mu.Lock()
	defer e.mu.Unlock()
	file := strings.TrimSuffix(path, ".lock")
	gitDir, inGitDir, isInGitDir := strings.Cut(file, "/.git/")
	if name := filepath.Base(file); (name == "config" || name == "config.worktree") && strings.Contains(file, ".git/") {
		e.configs.add(file)
	}
	isHook := strings.HasPrefix(inGitDir, "hooks/") && !strings.HasSuffix(file, ".sample")
	for _, run := range e.runs {
		switch {
		case !project.Holds(run.root, path):
		case isInGitDir && (inGitDir == "config" || inGitDir == "commondir" || isHook):
			run.repositories.add(gitDir + "/.git")
		case !isInGitDir && isToolSetting(path[len(run.root):]):
			run.settings.add(path)
		}
	}
}

func (e *events) takeConfigs() writes {
	e.mu.Lock()
	defer e.mu.Unlock()
	configs := e.configs
	e.configs = writes{}
	return configs
}

func (e *events) addRun(id, root string) {
	e.mu.Lock()
	defer e.mu.Unlock()
	e.runs[id] = &runWrites{root, writes{}, writes{}}
}

func (e *events) removeRun(id string) (settings, repositories writes) {
	e.mu.Lock()
	defer e.mu.Unlock()
	run := e.runs[id]
	delete(e.runs, id)
	if run == nil {
		return nil, nil
	}
	return run.settings, run.repositories
}

// follow sweeps after each change, and by the clock, until the guard is over.
func (g *guard) follow() {
	const minPause, pendingPause = time.Millisecond, 5 * time.Millisecond
	for {
		began := time.Now()
		s := g.sweepLive()
		// A run that keeps the guard busy gets at most half of a processor's time for that.
		pause := max(minPause, time.Since(began))
		if s != nil && (s.found > 0 || s.isPending) {
			g.events.wake()
			pause = max(pause, pendingPause)
		}
		select {
		case <-g.events.stop:
			return
		case <-time.After(pause):
		}
		select {
		case <-g.events.stop:
			return
		case <-g.events.due:
		case <-time.After(max(pollInterval, 50*pause)):
		}
	}
}

// sweepLive returns nil if the guard is over, or its folder is out of reach.
func (g *guard) sweepLive() (s *sweep) {
	g.mu.Lock()
	defer g.mu.Unlock()
	if g.isOver || len(g.record.GetRuns()) == 0 {
		return nil
	}
	_ = g.visit(func() { s = g.sweep(toUndo) }) // the run's end tells of an error
	_ = g.save()                                // its start has told of a full disk
	return s
}

// overlaps reports whether some run's project holds a folder, or lies in it.
func (e *events) overlaps(folder string) bool {
	e.mu.Lock()
	defer e.mu.Unlock()
	for _, run := range e.runs {
		if project.Holds(run.root, folder) || project.Holds(folder, run.root) {
			return true
		}
	}
	return false
}

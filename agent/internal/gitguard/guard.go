package gitguard

import (
	"fmt"
	"maps"
	"path/filepath"
	"slices"
	"strings"
	"sync"
	"time"

	"github.com/openshell/openshell/agent/internal/filewatch"
	"github.com/openshell/openshell/agent/internal/state"
	"github.com/openshell/openshell/internal/gitconfig"
	"github.com/openshell/openshell/internal/project"
	"github.com/openshell/openshell/internal/text"
)

const (
	// maxWarnings bounds each kind of warning for one run. The rest are counted.
	maxWarnings = 30
	// maxPasses bounds the sweeps at a run's end. Undoing one thing may uncover another.
	maxPasses    = 8
	maxWorkTrees = 1024
)

// A guard keeps one repository, with its submodules and worktrees, for all of a user's runs in it.
// They share it, so that a run that starts does not take for the host's what another has planted.
type guard struct {
	service *Service
	key     string
	events  *events

	// mu lets one sweep happen at a time, and guards what follows.
	mu     sync.Mutex
	record *state.GitGuard
	// These three are the record's.
	writable, startFolders, hookPaths []string
	files                             map[string]*state.TrustedGitFile
	isUnsaved                         bool
	// areCopiesStale means that more has changed than the set of runs.
	areCopiesStale bool
	// sweptAt is the cursor of the last sweep that left nothing undecided.
	sweptAt filewatch.Cursor
	// busy has the files that were open for writing at the last sweep, and since when.
	busy map[string]time.Time
	// blanked has the configuration files that settings were taken out of.
	blanked   map[string]bool
	keptCount int
	// covered are the git folders of the last sweep.
	covered []string
	isOver  bool
}

func newGuard(service *Service, key string, record *state.GitGuard) *guard {
	g := &guard{
		service: service, key: key, record: record, files: map[string]*state.TrustedGitFile{}, blanked: map[string]bool{},
		writable: state.Strings(record.GetWritable()), startFolders: state.Strings(record.GetStartFolders()),
		hookPaths: state.Strings(record.GetHookPaths()),
	}
	for _, file := range record.GetFiles() {
		g.files[string(file.GetPath())] = file
	}
	g.events = newEvents(service.watcher)
	return g
}

// snapshot returns the record, up to date.
func (g *guard) snapshot() *state.GitGuard {
	g.record.Writable, g.record.StartFolders = state.Bytes(g.writable), state.Bytes(g.startFolders)
	g.record.HookPaths, g.record.Files = state.Bytes(g.hookPaths), slices.Collect(maps.Values(g.files))
	return g.record
}

func (g *guard) save() error {
	if !g.isUnsaved || g.isOver || g.service.folder == "" {
		return nil
	}
	if g.areCopiesStale {
		for _, run := range g.record.GetRuns() {
			g.service.warn("git guard not copied", g.saveCopy(run))
		}
		g.areCopiesStale = false
	}
	err := state.SaveLasting(filepath.Join(g.service.folder, g.key), g.snapshot())
	g.isUnsaved = err != nil
	return err
}

// visit calls look with the user's rights.
func (g *guard) visit(look func()) error {
	return filewatch.At(g.record.GetView(), g.writable[0], filewatch.IDOf(g.record.GetId()), look)
}

func (g *guard) newSweep(p purpose) *sweep {
	s := &sweep{
		guard: g, purpose: p, cursor: g.service.watcher.Sync(), visited: map[visit]bool{},
		configs: map[string][]gitconfig.Entry{}, stillBusy: map[string]time.Time{},
	}
	s.runWrote = g.events.takeConfigs()
	return s
}

// sweep makes one pass. It must be called by visit.
func (g *guard) sweep(p purpose) *sweep {
	s := g.newSweep(p)
	s.all()
	g.busy, g.covered = s.stillBusy, s.gitDirs
	if !s.isPending {
		g.sweptAt = s.cursor
	}
	return s
}

// sweepUntilClean returns false if something is left.
func (g *guard) sweepUntilClean(p purpose) bool {
	const pause = 10 * time.Millisecond
	for passes, deadline := 0, time.Now().Add(3*busyTime); passes < maxPasses; {
		switch s := g.sweep(p); {
		case s.found > 0:
			passes++
		case !s.isPending:
			return true
		case time.Now().After(deadline):
			return false
		default:
			time.Sleep(pause)
		}
	}
	return false
}

// join adds a run whose command has not started. It must be called by visit.
func (g *guard) join(run Run, copyPath string) {
	isFirst := len(g.record.GetRuns()) == 0
	guardedBefore := g.writable
	for _, folder := range append([]string{run.Project.Root}, run.Project.GitDirs...) {
		if !g.canWrite(folder) {
			g.writable = append(g.writable, folder)
		}
	}
	directory, err := filepath.EvalSymlinks(run.Directory)
	if err != nil || !project.Holds(run.Project.Root, directory) {
		directory = run.Project.Root
	}
	// Git on the host may be started in any folder from the root to the working directory.
	var folders []string
	for ; directory != run.Project.Root; directory = filepath.Dir(directory) {
		folders = slices.Insert(folders, 0, directory)
	}
	for i, folder := range slices.Insert(folders, 0, run.Project.Root) {
		g.addWorkTree(folder)
		if (i == 0 || i == len(folders)) && !slices.Contains(g.startFolders, folder) {
			g.startFolders = append(g.startFolders, folder)
		}
	}
	g.setReadOnly(run, isFirst)
	g.events.cover(g.service, g.writable)
	if isFirst {
		s := g.sweep(toLearn)
		g.record.GitDirs, g.hookPaths = state.Bytes(s.gitDirs), s.hookPaths
		g.areCopiesStale = false
	} else if len(g.writable) > len(guardedBefore) { // another worktree, which no run could write so far
		s := g.newSweep(toUndo)
		s.guardedBefore = guardedBefore
		s.all()
		g.hookPaths = slices.Compact(slices.Sorted(slices.Values(slices.Concat(g.hookPaths, s.hookPaths))))
	}
	guarded := &state.GuardedRun{Id: run.ID, Root: []byte(run.Project.Root), Began: filewatch.Now(), Copy: []byte(copyPath), CallerUid: run.Caller}
	for path, digest := range g.toolFiles() {
		guarded.Settings = append(guarded.Settings, &state.FileDigest{Path: []byte(path), Digest: digest})
	}
	g.record.Runs, g.isUnsaved = append(g.record.Runs, guarded), true
	g.events.addRun(run.ID, run.Project.Root)
}

// setReadOnly keeps the folders of hooks that every run so far has had read-only.
func (g *guard) setReadOnly(run Run, isFirst bool) {
	var readOnly []*state.FileID
	for _, path := range run.ReadOnly {
		stamp, err := filewatch.Lstat(path)
		if err == nil && stamp.IsDir() && (isFirst || g.isReadOnly(stamp.ID)) {
			readOnly = append(readOnly, stamp.Record())
		}
	}
	g.record.ReadOnly = readOnly
}

func (g *guard) isReadOnly(folder filewatch.ID) bool {
	return slices.ContainsFunc(g.record.GetReadOnly(), func(id *state.FileID) bool { return filewatch.IDOf(id) == folder })
}

// addWorkTree has a folder checked from now on, whatever becomes of the file that named it.
func (g *guard) addWorkTree(tree string) {
	trees := g.record.GetWorkTrees()
	if len(trees) < maxWorkTrees && !slices.ContainsFunc(trees, func(known []byte) bool { return string(known) == tree }) {
		g.record.WorkTrees = append(g.record.WorkTrees, []byte(tree))
		g.isUnsaved = true
	}
}

// leave undoes what is left of a run that has no processes, and returns its warnings.
func (g *guard) leave(id string) (warnings []string) {
	at := slices.IndexFunc(g.record.GetRuns(), func(run *state.GuardedRun) bool { return run.GetId() == id })
	if at < 0 {
		return nil
	}
	run, isLast := g.record.Runs[at], len(g.record.GetRuns()) == 1
	var noticed []string
	err := g.visit(func() {
		if !isLast {
			g.sweepUntilClean(toUndo) // the others may go on planting
		} else if !g.sweepUntilClean(toFinish) {
			g.warn("not all that git on the host could run has been undone; look at git's settings and hooks before you use it here")
		}
		for path := range g.blanked {
			if isLast {
				tidy(path)
			}
		}
		settings, repositories := g.events.removeRun(id)
		noticed = slices.Concat(g.otherRepositories(run, repositories), g.toolWarnings(run, settings))
	})
	if err != nil {
		g.warn(fmt.Sprintf("git's files could not be checked at the end: %v", err))
	}
	warnings = run.GetWarnings()
	if dropped := run.GetWarningsDropped(); dropped > 0 {
		warnings = append(warnings, fmt.Sprintf("undid %s in git's files; see the folder %s in the git folder", text.Count(dropped, "more change"), keptFolder))
	}
	if len(noticed) > maxWarnings {
		noticed = append(noticed[:maxWarnings], "the command changed "+text.Count(len(noticed)-maxWarnings, "more file")+" of that kind")
	}
	g.record.Runs, g.isUnsaved = slices.Delete(g.record.Runs, at, at+1), true
	return append(warnings, noticed...)
}

// otherRepositories warns of repositories that a run has set up to start programs, and that no index names.
func (g *guard) otherRepositories(run *state.GuardedRun, gitDirs writes) (warnings []string) {
	for _, gitDir := range slices.Sorted(maps.Keys(gitDirs)) {
		if slices.Contains(g.covered, gitDir) {
			continue
		}
		s := g.newSweep(toReport)
		if s.openFolder(gitDir) == nil {
			s.gitDir(gitDir, "")
		}
		if s.found > 0 {
			warnings = append(warnings, fmt.Sprintf("%s has settings or hooks that start programs; they are not undone, as the index "+
				"does not name that repository, so look at them before you use git there or add it", showIn(string(run.GetRoot()), gitDir)))
		}
	}
	return warnings
}

// warn tells each of the guard's runs, since any of them may be the cause.
func (g *guard) warn(warning string) {
	for _, run := range g.record.GetRuns() {
		switch {
		case slices.Contains(run.GetWarnings(), warning):
		case len(run.GetWarnings()) < maxWarnings:
			run.Warnings = append(run.Warnings, warning)
			g.isUnsaved, g.areCopiesStale = true, true
		default:
			run.WarningsDropped++
		}
	}
}

// hasWarned reports whether each run has a warning that begins so.
func (g *guard) hasWarned(beginning string) bool {
	return !slices.ContainsFunc(g.record.GetRuns(), func(run *state.GuardedRun) bool {
		return !slices.ContainsFunc(run.GetWarnings(), func(warning string) bool { return strings.HasPrefix(warning, beginning) })
	})
}

// show writes a path for a warning: relative to the project, if all runs have the same.
func (g *guard) show(path string) string {
	roots := map[string]bool{}
	root := ""
	for _, run := range g.record.GetRuns() {
		root = string(run.GetRoot())
		roots[root] = true
	}
	if len(roots) != 1 {
		root = ""
	}
	return showIn(root, path)
}

func showIn(root, path string) string {
	const maxBytes = 512
	if isBelow(root, path) {
		path = strings.TrimPrefix(path[len(root):], "/")
	}
	return text.Printable(path[:min(len(path), maxBytes)])
}

// watch has a sweep follow each change in a folder, or only those of the names that git gives a meaning.
func (s *sweep) watch(folder string, anyName bool) {
	if s.purpose == toUndo && s.canWrite(folder) {
		s.events.watch(folder, anyName)
	}
}

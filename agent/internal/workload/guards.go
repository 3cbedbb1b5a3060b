package workload

import (
	"errors"
	"fmt"
	"log/slog"
	"os"
	"path/filepath"
	"slices"
	"sync"
	"time"

	"golang.org/x/sys/unix"

	"github.com/openshell/openshell/agent/internal/fileview"
	"github.com/openshell/openshell/agent/internal/filewatch"
	"github.com/openshell/openshell/agent/internal/gitguard"
	"github.com/openshell/openshell/agent/internal/identity"
	"github.com/openshell/openshell/agent/internal/state"
	"github.com/openshell/openshell/agent/internal/trust"
	"github.com/openshell/openshell/internal/access"
	"github.com/openshell/openshell/internal/project"
	"github.com/openshell/openshell/internal/supervisor"
)

// guards keep runs from leaving behind what the host would use unasked: settings for git, and policy files.
type guards struct {
	watcher *filewatch.Watcher
	git     *gitguard.Service
	trust   *trust.Store
	logger  *slog.Logger
}

// openGuards takes over an earlier agent's guards, and finishes those of the runs that have ended since.
func openGuards(l layout, logger *slog.Logger) (*guards, error) {
	watcher, err := filewatch.New()
	if err != nil {
		logger.Warn("what the host changes in a project during a run may count as the run's", "error", err)
	}
	g := &guards{watcher: watcher, trust: trust.New(l.instance.Trust(), watcher, logger), logger: logger}
	g.git, err = gitguard.New(gitguard.Config{Folder: l.instance.GitGuards(), Watcher: watcher, ChangedInRun: g.trust.ChangedInRun, Logger: logger})
	if err != nil {
		watcher.Close()
		return nil, err
	}
	ids := slices.Concat(g.trust.Resume(), g.git.Load())
	slices.Sort(ids)
	for _, id := range slices.Compact(ids) {
		if !supervisor.Alive(l.runFolder(id)) {
			g.endAbandoned(l, id)
		}
	}
	g.git.Resume()
	return g, nil
}

// endAbandoned is for a run that has ended while no agent ran.
func (g *guards) endAbandoned(l layout, id string) {
	if at, isDone := gitguard.UndoneAlone(l.runFolder(id)); isDone {
		g.git.Forget(id)
		g.trust.End(id, at)
		return
	}
	if err := l.endRun(id); err != nil { // its last processes may still be dying
		g.logger.Warn("run not ended", "error", err)
	}
	g.endGit(id)
	at := time.Now()
	var system unix.Sysinfo_t
	if _, err := os.Stat(l.runFolder(id)); errors.Is(err, os.ErrNotExist) && unix.Sysinfo(&system) == nil {
		at = at.Add(-time.Duration(system.Uptime) * time.Second) // if it began before that, the machine has restarted
	}
	g.trust.End(id, at)
}

// finishGuards ends the runs of an instance that has no agent, and undoes what they have left.
func finishGuards(l layout) error {
	for _, id := range l.runIDs() {
		if err := l.endRun(id); err != nil {
			return err
		}
	}
	g, err := openGuards(l, slog.Default())
	if err == nil {
		g.close()
	}
	return err
}

func (g *guards) close() {
	g.git.Close()
	g.trust.Close()
	g.watcher.Close()
}

// end is for a run that has no processes any more. It returns the warnings for its caller.
func (g *guards) end(id string) []string {
	warnings := g.endGit(id)
	g.trust.End(id, time.Now())
	return warnings
}

// endGit logs the warnings, since the caller may be gone.
func (g *guards) endGit(id string) []string {
	warnings := g.git.End(id)
	for _, warning := range warnings {
		g.logger.Warn(warning, "run", id)
	}
	return warnings
}

// Trust returns what knows the policy files that runs have changed.
func (m *Manager) Trust() *trust.Store { return m.env.guards.trust }

// guardedFiles is what a launch has found out about the files that its run can write.
type guardedFiles struct {
	project project.Project
	// surveyor can reach the project.
	surveyor identity.Viewer
	grants   []access.File
}

// beginGuards works while the supervisor makes its mounts. The command starts only once its caller has the answer.
func (l *launch) beginGuards(r *run) error {
	if r.files.view.Mode == fileview.Host {
		return nil
	}
	writable, readOnly := r.files.view.Real()
	if listed := l.spec.Filesystem; listed != nil {
		writable = makeListed(r.files.view, listed.ReadWrite)
	}
	writable = append(writable, writtenPaths(l.guarded.grants)...)
	run := r.guardedRun(viewOf(l.guarded.surveyor))
	run.Project, run.Directory, run.ReadOnly = l.guarded.project, string(l.request.GetDirectory()), readOnly
	var projectErr error
	var projectGuarded sync.WaitGroup
	if slices.ContainsFunc(writable, func(path string) bool { return overlaps(run.Project, path) }) {
		projectGuarded.Go(func() { projectErr = r.env.guards.git.Begin(run) })
	}
	failures := r.notePaths(run.View, writable)
	projectGuarded.Wait()
	var unsaved error
	for _, err := range slices.Concat(failures, []error{projectErr}, r.guardRepositories(run, writable)) {
		if errors.Is(err, state.ErrNotSaved) {
			unsaved = err
		} else if err != nil {
			return fmt.Errorf("guard what it can write: %w", err)
		}
	}
	if unsaved != nil {
		l.warnCaller(fmt.Sprintf("git's settings and policy files are guarded only as long as the daemon runs: %v", unsaved))
	}
	return nil
}

// makeListed returns the writable paths of a filesystem_policy without their links.
// It makes those that are missing, as the run would, since only what exists can be guarded.
func makeListed(view *fileview.View, listed []string) (paths []string) {
	for _, entry := range listed {
		if path, err := view.RealPath(entry, nil); err == nil { // else the run does not get it
			view.MakeFolders([]access.File{{Path: path, Use: access.Write}})
			paths = append(paths, path)
		}
	}
	return paths
}

func overlaps(p project.Project, path string) bool {
	return p.Root != "" && slices.ContainsFunc(append([]string{p.Root}, p.GitDirs...), func(folder string) bool {
		return project.Holds(folder, path) || project.Holds(path, folder)
	})
}

func writtenPaths(grants []access.File) (paths []string) {
	for _, grant := range grants {
		if grant.Use == access.Write {
			paths = append(paths, grant.Path)
		}
	}
	return paths
}

func (r *run) guardedRun(view *state.View) gitguard.Run {
	return gitguard.Run{ID: r.id, View: view, Home: r.files.view.Home, Folder: r.env.layout.runFolder(r.id), Caller: r.setup.GetCallerUid()}
}

// guardShares comes before grants are mounted in mid-run. It stops nothing, as the same update may take a share away.
func (r *run) guardShares(grants []access.File) {
	if r.files.view.Mode == fileview.Host {
		return
	}
	run, paths := r.guardedRun(r.setup.GetView()), writtenPaths(grants)
	failures := r.notePaths(run.View, paths)
	failures = append(failures, r.guardRepositories(run, paths)...)
	r.env.warn("a share is not guarded", errors.Join(failures...))
}

// notePaths notes that a run can change the policy files at some paths.
func (r *run) notePaths(view *state.View, paths []string) (failures []error) {
	for _, path := range paths {
		failures = append(failures, r.env.guards.trust.Begin(r.id, view, path))
	}
	return failures
}

// guardRepositories guards those of some shared paths that are repositories outside the project.
func (r *run) guardRepositories(run gitguard.Run, paths []string) (failures []error) {
	for _, path := range paths {
		if project.Holds(r.files.view.Project, path) || slices.Contains(run.Project.GitDirs, path) {
			continue
		}
		isRepository := false
		err := filewatch.As(run.View, func() {
			_, err := filewatch.Lstat(filepath.Join(path, ".git"))
			_, bareErr := filewatch.Lstat(filepath.Join(path, "HEAD"))
			isRepository = err == nil || bareErr == nil
		})
		if isRepository {
			shared := run
			shared.Project, shared.Directory, shared.ReadOnly = project.Project{Root: path}, path, nil
			err = r.env.guards.git.Begin(shared)
		}
		failures = append(failures, err)
	}
	return failures
}

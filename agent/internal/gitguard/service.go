// Package gitguard takes out of a project's git folders what a run has put there for git on the host to start:
// settings, hooks, and files that lead git elsewhere. It reads and changes them with the user's rights, and never runs git.
package gitguard

import (
	"crypto/sha256"
	"errors"
	"fmt"
	"log/slog"
	"maps"
	"os"
	"path/filepath"
	"slices"
	"strings"
	"sync"

	lru "github.com/hashicorp/golang-lru/v2"
	"golang.org/x/sys/unix"

	"github.com/openshell/openshell/agent/internal/filewatch"
	"github.com/openshell/openshell/agent/internal/state"
	"github.com/openshell/openshell/internal/project"
)

const (
	maxCachedIndexes = 1024
	maxCachedDigests = 4096
)

// Config has what a service works with.
type Config struct {
	// Folder keeps a record of each guard until its last run has ended.
	Folder string
	// Without Watcher, guards look by the clock, and all that changes during a run counts as the run's.
	Watcher *filewatch.Watcher
	// ChangedInRun reports whether an earlier run may have made the last change to any of some files in a folder.
	ChangedInRun func(folder string, stamps ...filewatch.Stamp) bool
	Logger       *slog.Logger
}

// Service has the guards of one agent. It is safe for concurrent use.
type Service struct {
	folder       string
	watcher      *filewatch.Watcher
	changedInRun func(folder string, stamps ...filewatch.Stamp) bool
	logger       *slog.Logger
	// descriptors is this process's folder of them in /proc, which a thread with another root cannot name.
	descriptors *os.File
	indexes     *lru.Cache[indexKey, cachedIndex]
	digests     *lru.Cache[filewatch.Stamp, []byte]
	followers   sync.WaitGroup

	mu     sync.Mutex
	guards map[string]*guard
	runs   map[string][]*guard
}

// New returns a service with no guards.
func New(c Config) (*Service, error) {
	descriptors, err := os.OpenFile("/proc/self/fd", unix.O_PATH|unix.O_DIRECTORY, 0)
	if err != nil {
		return nil, err
	}
	s := &Service{
		folder: c.Folder, watcher: c.Watcher, changedInRun: c.ChangedInRun, logger: c.Logger, descriptors: descriptors,
		guards: map[string]*guard{}, runs: map[string][]*guard{},
	}
	s.indexes, _ = lru.New[indexKey, cachedIndex](maxCachedIndexes) // only a size of zero fails
	s.digests, _ = lru.New[filewatch.Stamp, []byte](maxCachedDigests)
	return s, nil
}

// Run is a command that is about to get a project.
type Run struct {
	ID      string
	View    *state.View
	Project project.Project
	// Directory is its working directory, and Home its user's home on the host.
	Directory, Home string
	// ReadOnly are the paths in the project that it cannot change.
	ReadOnly []string
	// Folder gets what [UndoAlone] needs, in files of the user Caller.
	Folder string
	Caller uint32
}

// Begin guards a project until the run's End. Call it before the run can write there.
// After [state.ErrNotSaved], the guard lasts as long as the agent.
func (s *Service) Begin(run Run) error {
	anchor := run.Project.Root
	if gitDirs := run.Project.GitDirs; len(gitDirs) > 0 {
		anchor = gitDirs[0]
	}
	key := fmt.Sprintf("%d-%x", run.View.GetUid(), sha256.Sum256([]byte(strings.TrimSuffix(anchor, "/.git"))))
	s.sweepOthers(key, anchor)
	g := s.lockGuard(key)
	defer g.mu.Unlock()
	if slices.ContainsFunc(g.record.GetRuns(), func(other *state.GuardedRun) bool {
		return other.GetId() == run.ID && string(other.GetRoot()) == run.Project.Root
	}) {
		return nil
	}
	isFirst := len(g.record.GetRuns()) == 0
	g.record.View = run.View
	var err error
	if isFirst {
		g.writable, g.record.Home, g.record.Began = []string{anchor}, []byte(run.Home), filewatch.Now()
		err = filewatch.As(run.View, func() {
			stamp, _ := filewatch.Lstat(anchor) // visit tells of an error
			g.record.Id = stamp.Record()
		})
	}
	copyPath := s.nextCopy(run)
	if err == nil {
		err = g.visit(func() { g.join(run, copyPath) })
	}
	if err != nil {
		s.closeIfIdle(g)
		return err
	}
	s.addToRun(run.ID, g)
	if isFirst {
		s.followers.Go(g.follow)
	}
	return errors.Join(g.save(), g.saveCopy(g.record.Runs[len(g.record.Runs)-1]))
}

// sweepOthers has the guards of enclosing and enclosed repositories undo what is due, before a new guard trusts what it finds.
func (s *Service) sweepOthers(key, anchor string) {
	s.mu.Lock()
	guards := slices.Collect(maps.Values(s.guards))
	s.mu.Unlock()
	for _, g := range guards {
		if g.key != key && g.events.overlaps(anchor) {
			g.sweepLive()
		}
	}
}

// lockGuard returns a guard that is not over. It makes one if there is none.
func (s *Service) lockGuard(key string) *guard {
	for {
		s.mu.Lock()
		g := s.guards[key]
		if g == nil {
			g = newGuard(s, key, &state.GitGuard{})
			s.guards[key] = g
		}
		s.mu.Unlock()
		g.mu.Lock()
		if !g.isOver {
			return g
		}
		g.mu.Unlock()
	}
}

func (s *Service) addToRun(id string, g *guard) {
	s.mu.Lock()
	defer s.mu.Unlock()
	s.runs[id] = append(s.runs[id], g)
}

// closeIfIdle ends a guard that has no runs. It needs the guard's mutex.
func (s *Service) closeIfIdle(g *guard) {
	if len(g.record.GetRuns()) > 0 {
		s.warn("git guard not saved", g.save())
		return
	}
	if s.folder != "" {
		os.Remove(filepath.Join(s.folder, g.key))
	}
	g.stop()
	s.mu.Lock()
	defer s.mu.Unlock()
	delete(s.guards, g.key)
}

func (g *guard) stop() {
	g.isOver = true
	close(g.events.stop)
	g.service.followers.Go(g.events.subscription.Close) // the caller need not wait for the kernel
}

// End undoes what is left of a run that has no processes. It returns what was undone during the run, and what its user should look at.
func (s *Service) End(id string) (warnings []string) {
	for _, g := range s.takeRun(id) {
		g.mu.Lock()
		if !g.isOver {
			warnings = append(warnings, g.leave(id)...)
			s.closeIfIdle(g)
		}
		g.mu.Unlock()
	}
	return warnings
}

// Forget is like End for a run that [UndoAlone] has dealt with. What has changed since then is the host's.
func (s *Service) Forget(id string) {
	for _, g := range s.takeRun(id) {
		g.mu.Lock()
		g.record.Runs = slices.DeleteFunc(g.record.Runs, func(run *state.GuardedRun) bool { return run.GetId() == id })
		g.isUnsaved = true
		if !g.isOver {
			s.closeIfIdle(g)
		}
		g.mu.Unlock()
	}
}

func (s *Service) takeRun(id string) []*guard {
	s.mu.Lock()
	defer s.mu.Unlock()
	guards := s.runs[id]
	delete(s.runs, id)
	return guards
}

// Load reads the guards that an earlier agent has left. It returns their runs, each of which needs an End or a Forget.
func (s *Service) Load() []string {
	entries, _ := os.ReadDir(s.folder) // there is none before the first run
	for _, entry := range entries {
		file, record := filepath.Join(s.folder, entry.Name()), &state.GitGuard{}
		if strings.HasPrefix(entry.Name(), ".") {
			continue
		}
		if err := state.Load(file, record); err != nil {
			s.logger.Error("what a run has put into a project's git folder cannot be undone", "record", file, "error", err)
			os.Remove(file)
			continue
		}
		s.adopt(entry.Name(), record)
	}
	return slices.Collect(maps.Keys(s.runs))
}

func (s *Service) adopt(key string, record *state.GitGuard) {
	if len(record.GetWritable()) == 0 {
		return
	}
	g := newGuard(s, key, record)
	s.guards[key] = g
	for _, run := range record.GetRuns() {
		s.addToRun(run.GetId(), g)
		g.events.addRun(run.GetId(), string(run.GetRoot()))
	}
}

// Resume has the loaded guards that still have runs follow them. Call it before any Begin.
func (s *Service) Resume() {
	for _, g := range s.guards {
		s.warn("a project is not watched", g.visit(func() { g.events.cover(s, g.writable) }))
		s.followers.Go(g.follow)
	}
}

// Close leaves the guards of the runs that have not ended to the next agent.
func (s *Service) Close() {
	s.mu.Lock()
	guards := slices.Collect(maps.Values(s.guards))
	s.mu.Unlock()
	for _, g := range guards {
		g.sweepLive()
		g.mu.Lock()
		if !g.isOver {
			g.stop()
		}
		g.mu.Unlock()
	}
	s.followers.Wait()
	s.descriptors.Close()
}

func (s *Service) warn(what string, err error) {
	if err != nil {
		s.logger.Warn(what, "error", err)
	}
}

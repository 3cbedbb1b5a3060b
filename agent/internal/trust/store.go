// Package trust keeps a run from writing the policy of a later one. It knows when runs could write each
// folder, and so which files they may have changed, and it keeps what users have accepted.
package trust

import (
	"errors"
	"fmt"
	"log/slog"
	"maps"
	"os"
	"path/filepath"
	"slices"
	"strings"
	"sync"
	"time"

	"github.com/openshell/openshell/agent/internal/filewatch"
	"github.com/openshell/openshell/agent/internal/state"
	"github.com/openshell/openshell/internal/project"
)

// historyKept is how long the history of a folder lasts that is no longer at its path. It may only have been moved.
const historyKept = 180 * 24 * time.Hour

// Store holds the histories of one instance. It is safe for concurrent use.
type Store struct {
	folder     string
	watcher    *filewatch.Watcher
	logger     *slog.Logger
	isReadOnly bool
	// background has the work that Close waits for.
	background sync.WaitGroup
	// confirming lets one change to the confirmations happen at a time.
	confirming sync.Mutex

	mu sync.Mutex
	// histories are those in use, and those that could not be saved.
	histories map[filewatch.ID]*history
	// runs has the folders of each run that has not ended.
	runs map[string][]*history
}

// New returns the store in a folder. Without a watcher, all that changes during a run counts as the run's.
func New(folder string, watcher *filewatch.Watcher, logger *slog.Logger) *Store {
	return &Store{
		folder: folder, watcher: watcher, logger: logger,
		histories: map[filewatch.ID]*history{}, runs: map[string][]*history{},
	}
}

// NewReadOnly returns a store that saves nothing, for checking files beside an agent that may start at any time.
func NewReadOnly(folder string, logger *slog.Logger) *Store {
	s := New(folder, nil, logger)
	s.isReadOnly = true
	return s
}

func (s *Store) historyFolder() string { return filepath.Join(s.folder, "folders") }

// Resume takes over from an earlier agent. It returns the runs that it had not ended, each of which needs an End.
func (s *Store) Resume() []string {
	entries, _ := os.ReadDir(s.historyFolder()) // there is none before the first run
	for _, entry := range entries {
		file, record := filepath.Join(s.historyFolder(), entry.Name()), &state.FolderHistory{}
		if strings.HasPrefix(entry.Name(), ".") || state.Load(file, record) != nil {
			continue
		}
		if len(record.GetRunning()) == 0 {
			removeIfAbandoned(file, record)
		}
		for run := range record.GetRunning() {
			h := s.acquire(filewatch.IDOf(record.GetId()))
			s.addToRun(run, h)
			h.resume()
		}
	}
	s.mu.Lock()
	defer s.mu.Unlock()
	return slices.Collect(maps.Keys(s.runs))
}

func removeIfAbandoned(file string, record *state.FolderHistory) {
	info, err := os.Stat(file)
	if err != nil || time.Since(info.ModTime()) < historyKept {
		return
	}
	if _, err := filewatch.Lstat(string(record.GetPath())); filewatch.IsAbsent(err) {
		os.Remove(file)
	}
}

// Begin notes that a run can write a file or folder from now until its End. Call it before the run can.
// The path has no links. After [state.ErrNotSaved], the note lasts as long as the agent.
func (s *Store) Begin(run string, view *state.View, path string) error {
	var stamp filewatch.Stamp
	if err := filewatch.As(view, func() { stamp, _ = filewatch.Lstat(path) }); err != nil { // what is missing is not shared
		return err
	}
	if (!stamp.IsDir() && !stamp.IsRegular()) || isKernels(path) {
		return nil
	}
	h := s.acquire(stamp.ID)
	if !s.addToRun(run, h) {
		s.release(h)
		return nil
	}
	return h.begin(run, view, path)
}

// elsewhere calls do with the agent's own rights and root, from a thread that may have a user's.
func (s *Store) elsewhere(do func()) {
	var done sync.WaitGroup
	done.Go(do)
	done.Wait()
}

// isKernels is for folders that hold no policy. Watching /dev would open each device that anyone has closed.
func isKernels(path string) bool {
	return project.Holds("/proc", path) || project.Holds("/sys", path) || (project.Holds("/dev", path) && !project.Holds("/dev/shm", path))
}

// addToRun returns false if the run has the history already.
func (s *Store) addToRun(run string, h *history) bool {
	s.mu.Lock()
	defer s.mu.Unlock()
	if slices.Contains(s.runs[run], h) {
		return false
	}
	s.runs[run] = append(s.runs[run], h)
	return true
}

// End notes that a run has had no processes since some time.
func (s *Store) End(run string, at time.Time) {
	s.mu.Lock()
	histories := s.runs[run]
	delete(s.runs, run)
	s.mu.Unlock()
	for _, h := range histories {
		h.end(run, at)
		s.background.Go(func() {
			// What the host writes next may still get a time within the run, so it is watched a little longer.
			time.Sleep(filewatch.Tick)
			h.catchUp()
			s.release(h)
		})
	}
}

// Close leaves the runs that have not ended to the next agent.
func (s *Store) Close() {
	s.background.Wait()
	s.mu.Lock()
	runs := s.runs
	s.runs = map[string][]*history{}
	s.mu.Unlock()
	for _, histories := range runs {
		for _, h := range histories {
			h.catchUp()
			s.release(h)
		}
	}
}

func (s *Store) fileOf(id filewatch.ID) string {
	return filepath.Join(s.historyFolder(), fmt.Sprintf("%x-%x-%x", id.Inode, id.Born, id.Device))
}

// acquire returns a folder's history, which may be empty. It is found by the folder's id, and so follows a move.
func (s *Store) acquire(id filewatch.ID) *history {
	s.mu.Lock()
	h := s.histories[id]
	if h == nil {
		h = newHistory(s, id)
		s.histories[id] = h
	}
	h.users++
	s.mu.Unlock()
	h.load()
	return h
}

func (s *Store) release(h *history) {
	h.mu.Lock()
	defer h.mu.Unlock()
	s.warn("a folder's history is not saved", h.save())
	s.mu.Lock()
	h.users--
	isIdle := h.users == 0
	if isIdle && !h.isUnsaved {
		delete(s.histories, h.id)
	}
	s.mu.Unlock()
	if isIdle {
		h.stopWatching()
	}
}

func (s *Store) warn(what string, err error) {
	if err != nil && !errors.Is(err, filewatch.ErrMoved) {
		s.logger.Warn(what, "error", err)
	}
}

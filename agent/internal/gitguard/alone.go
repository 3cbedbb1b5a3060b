package gitguard

import (
	"errors"
	"fmt"
	"io/fs"
	"log/slog"
	"os"
	"path/filepath"
	"time"

	"github.com/openshell/openshell/agent/internal/filewatch"
	"github.com/openshell/openshell/agent/internal/state"
)

// A run's caller has a copy of each of its guards, so that it can do the last undoing if the agent is gone by then.
// It empties the copies afterwards, which tells the next agent.

func copyPath(folder string, n int) string { return filepath.Join(folder, fmt.Sprint("git-guard-", n)) }

func (s *Service) nextCopy(run Run) string {
	s.mu.Lock()
	defer s.mu.Unlock()
	return copyPath(run.Folder, len(s.runs[run.ID]))
}

func (g *guard) saveCopy(run *state.GuardedRun) error {
	record, path := g.snapshot(), string(run.GetCopy())
	all := record.Runs
	record.Runs = []*state.GuardedRun{run}
	err := state.Save(path, record)
	record.Runs = all
	if err == nil {
		err = os.Lchown(path, int(run.GetCallerUid()), -1)
	}
	if err != nil {
		return fmt.Errorf("%w: %w", state.ErrNotSaved, err)
	}
	return nil
}

// UndoAlone does what [Service.End] does, in the process of a run's caller. folder is the [Run]'s.
// It cannot tell the host's changes from the run's, other than those that the agent had seen.
func UndoAlone(folder string) (warnings []string, _ error) {
	s, err := New(Config{ChangedInRun: func(string, ...filewatch.Stamp) bool { return false }, Logger: slog.New(slog.DiscardHandler)})
	if err != nil {
		return nil, err
	}
	defer s.Close()
	for n := 0; ; n++ {
		record := &state.GitGuard{}
		err := state.Load(copyPath(folder, n), record)
		if errors.Is(err, fs.ErrNotExist) {
			return warnings, nil
		} else if err != nil {
			return warnings, err
		}
		record.View.RootPid = 0 // this process has that root
		s.adopt(copyPath(folder, n), record)
		for _, run := range record.GetRuns() {
			warnings = append(warnings, s.End(run.GetId())...)
		}
		if err := os.Truncate(copyPath(folder, n), 0); err != nil && !errors.Is(err, fs.ErrNotExist) {
			return warnings, err
		}
	}
}

// UndoneAlone returns when [UndoAlone] has dealt with a run, if it has.
func UndoneAlone(folder string) (at time.Time, isDone bool) {
	for n := 0; ; n++ {
		info, err := os.Lstat(copyPath(folder, n))
		if err != nil {
			return at, n > 0
		}
		if info.Size() > 0 {
			return time.Time{}, false
		}
		at = info.ModTime()
	}
}

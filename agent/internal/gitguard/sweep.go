package gitguard

import (
	"bytes"
	"errors"
	"fmt"
	"io/fs"
	"os"
	"path/filepath"
	"slices"
	"strings"
	"time"

	"golang.org/x/sys/unix"

	"github.com/openshell/openshell/agent/internal/filewatch"
	"github.com/openshell/openshell/agent/internal/state"
	"github.com/openshell/openshell/internal/gitconfig"
	"github.com/openshell/openshell/internal/project"
)

const (
	// maxFolders bounds the folders of one sweep, and maxEntries the hooks, submodules or worktrees in one folder.
	maxFolders = 16384
	maxEntries = 2048
	// busyTime is how long a file that is open for writing may turn out to be the host's.
	busyTime = 100 * time.Millisecond
)

// A purpose says what a sweep does with what it finds.
type purpose int

const (
	// toUndo is for while commands run, and toFinish for when the last has ended.
	toUndo purpose = iota
	toFinish
	// toLearn trusts all that is there, before the first command starts.
	toLearn
	// toReport changes nothing.
	toReport
)

// A sweep is one pass over a guard's repositories. It runs with the user's rights, and holds the guard's mutex.
type sweep struct {
	*guard
	purpose purpose
	// cursor is from before the first reading.
	cursor filewatch.Cursor
	// runWrote has the configuration files that runs have written since the last sweep.
	runWrote map[string]bool
	// guardedBefore is set when a run brings more folders. What is outside these is the host's.
	guardedBefore []string
	visited       map[visit]bool
	gitDirs       []string
	configs       map[string][]gitconfig.Entry
	// hookPaths are the hooks, and folders of them, that live in a work tree.
	hookPaths []string
	// found counts what is planted. isPending means that something has no verdict yet.
	found     int
	isPending bool
	stillBusy map[string]time.Time
}

// A visit is a path with the role in which it was looked at.
type visit struct{ role, path string }

func (s *sweep) isFirst(role, path string) bool {
	isFirst := !s.visited[visit{role, path}]
	s.visited[visit{role, path}] = true
	return isFirst
}

func (g *guard) canWrite(path string) bool { return isInAny(g.writable, path) }

func isInAny(folders []string, path string) bool {
	return slices.ContainsFunc(folders, func(folder string) bool { return project.Holds(folder, path) })
}

// A verdict is about a file that could make git start something.
type verdict int

const (
	planted verdict = iota
	undecided
	trusted
)

// judge decides on a file whose content has an identity, and remembers it if it is the host's.
func (s *sweep) judge(path string, stamp filewatch.Stamp, identity []byte) verdict {
	if known := s.files[path]; known != nil && bytes.Equal(known.GetIdentity(), identity) {
		return trusted
	}
	v := s.whoChanged(path, stamp)
	if v == trusted {
		s.trust(path, stamp, identity, nil)
	}
	return v
}

// whoChanged decides on a file that is not as it is known.
func (s *sweep) whoChanged(path string, stamp filewatch.Stamp) verdict {
	isNewlyGuarded := s.purpose == toLearn || (s.guardedBefore != nil && !isInAny(s.guardedBefore, path))
	if isNewlyGuarded || !s.canWrite(path) || (s.files[path] == nil && s.isUntouched(path, stamp)) {
		return trusted
	}
	if s.runWrote[path] { // the host's git copies what it finds there
		return planted
	}
	switch s.service.watcher.AuthorOf(path, stamp, s.sweptAt) {
	case filewatch.Host:
		return trusted
	case filewatch.Busy:
		since, wasBusy := s.busy[path]
		if !wasBusy {
			since = time.Now()
		}
		s.stillBusy[path] = since
		if time.Since(since) < busyTime {
			s.isPending = true
			return undecided
		}
	}
	return planted
}

// isUntouched reports whether no run can have written a file or moved it into its git folder.
// That keeps the settings of a repository that was in the project before a run added it to the index.
func (s *sweep) isUntouched(path string, stamp filewatch.Stamp) bool {
	top := ""
	if at := strings.Index(path+"/", "/.git/"); at >= 0 {
		top = path[:at]
	}
	stamps := []filewatch.Stamp{stamp}
	for folder := filepath.Dir(path); folder != top && s.canWrite(filepath.Dir(folder)); folder = filepath.Dir(folder) {
		stamp, err := filewatch.Lstat(folder)
		if err != nil || folder == "/" {
			return false
		}
		stamps = append(stamps, stamp)
	}
	isRecent := func(stamp filewatch.Stamp) bool { return stamp.Latest() >= s.record.GetBegan() }
	return !slices.ContainsFunc(stamps, isRecent) && !s.service.changedInRun(filepath.Dir(path), stamps...)
}

// trust remembers a file as it may stay. text is what it can be restored from, or nil.
func (s *sweep) trust(path string, stamp filewatch.Stamp, identity, text []byte) {
	known := s.files[path]
	if s.purpose == toReport || !s.canWrite(path) {
		return
	}
	if known == nil || !bytes.Equal(known.GetIdentity(), identity) || !bytes.Equal(known.GetText(), text) {
		s.files[path] = &state.TrustedGitFile{Path: []byte(path), Mode: stamp.Mode, Identity: identity, Text: text}
		s.isUnsaved, s.areCopiesStale = true, true
	}
}

func stampIdentity(stamp filewatch.Stamp) []byte { return fmt.Append(nil, stamp) }

// enter returns what is at a path whose folder has no links. It follows a link that is the host's, and takes out any other.
func (s *sweep) enter(path string) (real string, stamp filewatch.Stamp, found bool) {
	stamp, err := s.lstat(path)
	if err != nil || !stamp.IsLink() {
		return path, stamp, err == nil
	}
	target, err := os.Readlink(path)
	if err != nil {
		s.fail(path, err)
		return "", stamp, false
	}
	identity := []byte("link to " + target)
	switch s.judge(path, stamp, identity) {
	case planted:
		s.undoFile(path, "a link to "+excerpt(target))
	case trusted:
		s.trust(path, stamp, identity, []byte(target))
		return s.resolve(path)
	}
	return "", stamp, false
}

// resolve follows every link of a path that the host has chosen.
func (s *sweep) resolve(path string) (real string, stamp filewatch.Stamp, found bool) {
	err := s.retry(path, func() (err error) {
		real, err = filepath.EvalSymlinks(path)
		return err
	})
	if err == nil {
		stamp, err = s.lstat(real)
	}
	return real, stamp, err == nil
}

// reach is like enter for each part of the clean path of a folder.
func (s *sweep) reach(path string) (real string, found bool) {
	if s.openFolder(path) == nil {
		return path, true
	}
	real = "/"
	var stamp filewatch.Stamp
	for name := range strings.SplitSeq(path, "/") {
		if real, stamp, found = s.enter(filepath.Join(real, name)); !found {
			return "", false
		}
	}
	return real, stamp.IsDir()
}

// openFolder fails unless a path leads to a folder by no link.
func (s *sweep) openFolder(path string) error {
	return s.retry(path, func() error {
		file, err := filewatch.Open(path, unix.O_PATH|unix.O_DIRECTORY)
		if err == nil {
			file.Close()
		}
		return err
	})
}

func (s *sweep) lstat(path string) (stamp filewatch.Stamp, err error) {
	err = s.retry(path, func() (err error) {
		stamp, err = filewatch.Lstat(path)
		return err
	})
	s.fail(path, err)
	return stamp, err
}

func (s *sweep) exists(folder, name string) bool {
	_, err := s.lstat(filepath.Join(folder, name))
	return err == nil
}

// list returns a folder's entries. It takes out a folder that a run has filled too full to be checked.
func (s *sweep) list(folder string, stamp filewatch.Stamp) (entries []fs.DirEntry) {
	isWhole := false
	err := s.retry(folder, func() (err error) {
		entries, isWhole, err = filewatch.List(folder, maxEntries)
		return err
	})
	s.fail(folder, err)
	s.watch(folder, true)
	if err != nil || (isWhole && len(s.visited) <= maxFolders) {
		return entries
	}
	if s.judge(folder, stamp, []byte("too full")) == planted {
		s.undoFile(folder, "a folder with too many entries to be checked")
	} else if s.canWrite(folder) {
		s.warn(fmt.Sprintf("%s has too many entries, so not all of them are checked", s.show(folder)))
	}
	return nil
}

// fail notes that a file could not be checked, unless it is just not there. Only the last sweep warns, as an earlier one may race with git.
func (s *sweep) fail(path string, err error) {
	if err == nil || filewatch.IsAbsent(err) || !s.canWrite(path) {
		return
	}
	if cause, ok := errors.AsType[*fs.PathError](err); ok {
		err = cause.Err
	}
	if s.purpose == toFinish {
		s.warn(fmt.Sprintf("%s could not be checked or undone (%v); look at it before you use git here", s.show(path), err))
	}
}

package trust

import (
	"bytes"
	"errors"
	"fmt"
	"io/fs"
	"os"
	"path/filepath"
	"slices"
	"strings"
	"syscall"

	"golang.org/x/sys/unix"

	"github.com/openshell/openshell/agent/internal/filewatch"
	"github.com/openshell/openshell/agent/internal/state"
	"github.com/openshell/openshell/internal/project"
)

// Why a file is not checked or not accepted.
var (
	ErrDiffers  = errors.New("it has changed since it was read")
	ErrNotYours = errors.New("only someone who may change it can accept it")
)

// File is a policy file as a caller has read it.
type File struct {
	// Path is absolute, and may have links.
	Path   string
	SHA256 []byte
}

// Verdict says what runs have done to a policy file.
type Verdict struct {
	// Changed has the file, or links on the way to it. If it is empty, the file may be used.
	Changed []string
	// Earlier is the file's text before that, or nil if it is not known.
	Earlier []byte
}

// A step is a link on the way to a file, or the file, as one history has it.
type step struct {
	history    *history
	root, name string
	content    content
	cursor     filewatch.Cursor
}

func (s step) path() string { return filepath.Join(s.root, s.name) }

func (s step) judge() bool {
	return s.history.judge(s.root, s.name, s.content, s.history.listener.writersOf(s.name), s.cursor)
}

// Check judges a file, which it reads as a user.
func (s *Store) Check(view *state.View, file File) (verdict Verdict, err error) {
	err = s.walk(view, file, func(at step) error {
		if !at.judge() {
			return nil
		}
		if !slices.Contains(verdict.Changed, at.path()) {
			verdict.Changed = append(verdict.Changed, at.path())
		}
		if tracked := at.history.files[at.name]; tracked != nil && len(tracked.GetTrustedText()) > 0 {
			verdict.Earlier = tracked.GetTrustedText()
		}
		return nil
	})
	return verdict, err
}

// Accept trusts a file as it is. That holds for all users, since one who may change it could also replace it.
func (s *Store) Accept(view *state.View, file File) error {
	return s.walk(view, file, func(at step) error {
		if !at.judge() {
			return nil
		}
		if !mayChange(view.GetUid(), at.path()) {
			return ErrNotYours
		}
		tracked := at.history.files[at.name]
		if tracked == nil {
			tracked = &trackedFile{TrackedFile: &state.TrackedFile{Path: []byte(at.name)}}
		}
		at.history.track(tracked, at.content, false)
		tracked.readAt = at.cursor
		return nil
	})
}

func mayChange(uid uint32, path string) bool {
	info, err := os.Lstat(path)
	if err != nil {
		return false
	}
	mayWrite := func(path string) bool { return unix.Faccessat(unix.AT_FDCWD, path, unix.W_OK, unix.AT_EACCESS) == nil }
	isOwner := uid == 0 || info.Sys().(*syscall.Stat_t).Uid == uid
	return isOwner || mayWrite(filepath.Dir(path)) || (info.Mode().IsRegular() && mayWrite(path))
}

// walk calls visit, as a user, for each step to a file that lies where a run could write. It holds that history's mutex.
func (s *Store) walk(view *state.View, file File, visit func(step) error) error {
	histories := map[filewatch.ID]*history{}
	defer func() {
		for _, h := range histories {
			s.release(h)
		}
	}()
	var walkErr error
	err := filewatch.As(view, func() {
		cursor := s.watcher.Sync()
		var passed []placed
		if passed, walkErr = resolve(file); walkErr != nil {
			return
		}
		for _, at := range passed {
			s.above(at.path, histories, func(h *history, root string) {
				name, _ := filepath.Rel(root, at.path) // both are absolute
				walkErr = errors.Join(walkErr, visit(step{h, root, name, at.content, cursor}))
			})
		}
	})
	return errors.Join(err, walkErr)
}

// above calls visit with the history of a path, and of each folder above it, that has one. It adds those that it acquires to held.
func (s *Store) above(path string, held map[filewatch.ID]*history, visit func(h *history, root string)) {
	for root := path; ; root = filepath.Dir(root) {
		if stamp, err := filewatch.Lstat(root); err == nil {
			if held[stamp.ID] == nil {
				s.elsewhere(func() { held[stamp.ID] = s.acquire(stamp.ID) })
			}
			if h := held[stamp.ID]; !h.isEmpty() {
				h.mu.Lock()
				visit(h, root)
				h.mu.Unlock()
			}
		}
		if root == "/" {
			return
		}
	}
}

// ChangedInRun reports whether the last change of any of some files in a folder was made while a run could write them.
// The calling thread must see the host's files.
func (s *Store) ChangedInRun(folder string, stamps ...filewatch.Stamp) (found bool) {
	histories := map[filewatch.ID]*history{}
	s.above(folder, histories, func(h *history, _ string) { found = found || slices.ContainsFunc(stamps, h.wasInRun) })
	s.elsewhere(func() {
		for _, h := range histories {
			s.release(h)
		}
	})
	return found
}

type placed struct {
	path    string
	content content
}

// resolve returns each link on the way to a file, and then the file. It stops at /proc, which shows the agent its own descriptors.
func resolve(file File) (passed []placed, _ error) {
	const maxLinks = 40
	at, rest := "/", strings.Split(file.Path, "/")
	for len(rest) > 0 {
		folder := at
		at, rest = filepath.Join(folder, rest[0]), rest[1:]
		if project.Holds("/proc", at) {
			return passed, nil
		}
		if stamp, err := filewatch.Lstat(at); err != nil {
			return nil, err
		} else if !stamp.IsLink() {
			continue
		}
		link, err := readContent(at)
		if err != nil {
			return nil, err
		}
		passed = append(passed, placed{at, link})
		target, isLink := strings.CutPrefix(string(link.digest), linkPrefix)
		if !isLink || len(passed) > maxLinks {
			return nil, &fs.PathError{Op: "resolve", Path: at, Err: unix.ELOOP}
		}
		at, rest = folder, append(strings.Split(target, "/"), rest...)
		if filepath.IsAbs(target) {
			at = "/"
		}
	}
	last, err := readContent(at)
	if err != nil {
		return nil, err
	}
	// What a pipe or a device gave the caller cannot be read again.
	isStream := !last.stamp.IsRegular() && !last.stamp.IsLink() && !last.stamp.IsDir()
	if isStream {
		last.digest = fmt.Appendf(nil, "stream %x", file.SHA256)
	} else if !last.stamp.IsRegular() || !bytes.Equal(last.digest, file.SHA256) {
		return nil, ErrDiffers
	}
	return append(passed, placed{at, last}), nil
}

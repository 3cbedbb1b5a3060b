package gitguard

import (
	"bytes"
	"crypto/rand"
	"errors"
	"fmt"
	"os"
	"path/filepath"
	"slices"
	"strconv"
	"strings"
	"time"

	"golang.org/x/sys/unix"

	"github.com/openshell/openshell/agent/internal/filewatch"
	"github.com/openshell/openshell/internal/text"
)

const (
	// keptFolder is in a git folder, and has what was undone there. Git does not look at it.
	keptFolder = "openshell-undone"
	// maxKept bounds the files that one guard keeps under names of their own.
	maxKept = 200
)

// undoFile moves a file aside, and puts back what the host had there.
func (s *sweep) undoFile(path, what string) {
	s.found++
	if s.purpose == toReport {
		return
	}
	replacement, mode := s.files[path].GetText(), s.files[path].GetMode()
	if filepath.Base(path) == todoFile { // the rebase can go on without its commands
		todo, stamp, _ := filewatch.Read(path, maxKeptBytes)
		replacement, mode = withoutCommands(todo), stamp.Mode
	}
	kept, err := s.moveAside(path)
	if err != nil {
		s.fail(path, err)
		return
	}
	s.warnUndone(fmt.Sprintf("%s (%s)", s.show(path), what), func() string { return kept })
	if len(replacement) > 0 {
		s.fail(path, restore(path, replacement, mode))
	}
}

func withoutCommands(todo []byte) (rest []byte) {
	for line := range bytes.Lines(todo) {
		if !execLine().Match(line) {
			rest = append(rest, line...)
		}
	}
	return append(rest, '\n')
}

// moveAside returns where a file is now, or "" if it could only be removed.
func (s *sweep) moveAside(path string) (kept string, err error) {
	for _, kept := range s.keptPaths(path) {
		if s.retry(path, func() error { return keepIn(kept, func() error { return rename(path, kept) }) }) == nil {
			return kept, nil
		}
	}
	err = s.retry(path, func() error { return unlink(path) })
	if errors.Is(err, unix.EISDIR) {
		kept = path + ".undone-" + rand.Text()[:6]
		err = rename(path, kept)
	}
	return kept, err
}

// keepText returns where it has put a text that was taken out of a file, or "".
func (s *sweep) keepText(path string, content []byte) string {
	for _, kept := range s.keptPaths(path) {
		if keepIn(kept, func() error { return restore(kept, content, 0o600) }) == nil {
			return kept
		}
	}
	return ""
}

// keptPaths returns new names for a file in the outermost git folder above it, and else in the guard's first.
func (s *sweep) keptPaths(path string) (paths []string) {
	s.keptCount++
	if s.keptCount > maxKept {
		return nil
	}
	name := fmt.Sprintf("%s-%.6s-%.100s", time.Now().Format("20060102-150405"), strings.ToLower(rand.Text()), filepath.Base(path))
	gitDirs := slices.DeleteFunc(slices.Clone(s.gitDirs), func(gitDir string) bool { return !s.canWrite(gitDir) })
	for _, gitDir := range gitDirs {
		if isBelow(gitDir, path) && (len(paths) == 0 || len(gitDir) < len(filepath.Dir(filepath.Dir(paths[0])))) {
			paths = []string{filepath.Join(gitDir, keptFolder, name)}
		}
	}
	if len(gitDirs) > 0 {
		paths = append(paths, filepath.Join(gitDirs[0], keptFolder, name))
	}
	return paths
}

func keepIn(kept string, put func() error) error {
	_ = inFolder(filepath.Dir(kept), func(folder int, name string) error { // put tells of an error
		if err := unix.Mkdirat(folder, name, 0o755); err != nil {
			return err
		}
		made, err := unix.Openat(folder, name, unix.O_PATH|unix.O_DIRECTORY|unix.O_NOFOLLOW|unix.O_CLOEXEC, 0)
		if err != nil {
			return err
		}
		defer unix.Close(made)
		return giveToOwnerOf(folder, made)
	})
	return put()
}

// giveToOwnerOf keeps a guard with root's rights from leaving root's files in a user's repository. For others it fails, or does nothing.
func giveToOwnerOf(folder, file int) error {
	var stat unix.Stat_t
	if err := unix.Fstat(folder, &stat); err != nil {
		return err
	}
	return unix.Fchownat(file, "", int(stat.Uid), int(stat.Gid), unix.AT_EMPTY_PATH)
}

// warnUndone calls keep only for what has not been named yet, so that a run that plants in a loop fills no disk.
func (s *sweep) warnUndone(what string, keep func() string) {
	warning := "undid what git on the host could run: " + what
	if s.hasWarned(warning) {
		return
	}
	if kept := keep(); kept != "" {
		warning += "; it is kept in " + s.show(kept)
	}
	s.warn(warning)
}

// excerpt makes a run's text fit for a warning.
func excerpt(value string) string {
	const maxBytes = 100
	if len(value) > maxBytes {
		value = value[:maxBytes] + "..."
	}
	return text.Printable(value)
}

// inFolder calls do with a path's folder, which it has opened by no link, and with its last name.
func inFolder(path string, do func(folder int, name string) error) error {
	folder, err := filewatch.Open(filepath.Dir(path), unix.O_PATH|unix.O_DIRECTORY)
	if err != nil {
		return err
	}
	defer folder.Close()
	return do(int(folder.Fd()), filepath.Base(path))
}

func rename(from, to string) error {
	return inFolder(from, func(fromFolder int, fromName string) error {
		return inFolder(to, func(toFolder int, toName string) error { return unix.Renameat(fromFolder, fromName, toFolder, toName) })
	})
}

func unlink(path string) error {
	return inFolder(path, func(folder int, name string) error { return unix.Unlinkat(folder, name, 0) })
}

// restore makes a file or a link where there is none.
func restore(path string, content []byte, mode uint32) error {
	if mode&unix.S_IFMT == unix.S_IFLNK {
		return inFolder(path, func(folder int, name string) error { return unix.Symlinkat(string(content), folder, name) })
	}
	file, err := filewatch.Open(path, unix.O_WRONLY|unix.O_CREAT|unix.O_EXCL)
	if err != nil {
		return err
	}
	defer file.Close()
	return fill(file, content, mode)
}

func fill(file *os.File, content []byte, mode uint32) error {
	_ = inFolder(file.Name(), func(folder int, _ string) error { return giveToOwnerOf(folder, int(file.Fd())) })
	if _, err := file.Write(content); err != nil {
		return err
	}
	return file.Chmod(os.FileMode(mode).Perm())
}

// retry calls do, and once more if a run may have taken the owner's rights to a path away. It has given them back by then.
func (s *sweep) retry(path string, do func() error) error {
	err := do()
	if !errors.Is(err, unix.EACCES) || s.purpose == toLearn || s.purpose == toReport {
		return err
	}
	at := "/"
	for name := range strings.SplitSeq(filepath.Clean(path), "/") {
		at = filepath.Join(at, name)
		if s.canWrite(at) {
			s.service.giveOwnerRights(at)
		}
	}
	return do()
}

// giveOwnerRights changes the mode through /proc, since that is the only way that follows no link before Linux 6.6.
func (s *Service) giveOwnerRights(path string) {
	file, err := filewatch.Open(path, unix.O_PATH)
	if err != nil {
		return
	}
	defer file.Close()
	var stat unix.Stat_t
	if unix.Fstat(int(file.Fd()), &stat) != nil {
		return
	}
	wanted := uint32(0o600)
	if stat.Mode&unix.S_IFMT == unix.S_IFDIR {
		wanted = 0o700
	}
	if stat.Mode&wanted != wanted {
		// The next attempt tells if this has failed.
		_ = unix.Fchmodat(int(s.descriptors.Fd()), strconv.Itoa(int(file.Fd())), stat.Mode&0o7777|wanted, 0)
	}
}

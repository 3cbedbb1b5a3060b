package fileview

import (
	"errors"
	"io/fs"
	"maps"
	"os"
	"path/filepath"
	"slices"
	"syscall"
	"time"

	"golang.org/x/sys/unix"

	"github.com/openshell/openshell/internal/project"
)

// A tree is files to be made on a tmpfs, by their paths in a run. It serves
// as an overlay's mask, as covers to mount over secrets, or as a run's /run.
type tree map[string]entry

// An entry is a file, a link, a folder, or a whiteout, which makes an overlay lack the name.
type entry struct {
	mode     uint32 // with the type
	uid, gid uint32
	// content is a file's, or a link's target.
	content string
	// isOpaque means that an overlay shows nothing of the host's in this folder.
	isOpaque bool
	modified time.Time
}

var (
	whiteout = entry{mode: unix.S_IFCHR}
	// stubTime tells a stub from a file that a run has written in its place.
	stubTime = time.Unix(1, 0)
)

const opaqueAttribute = "trusted.overlay.opaque"

// entryLike returns an empty entry with the type, permissions and owner of a file.
func entryLike(info fs.FileInfo) entry {
	stat := info.Sys().(*syscall.Stat_t)
	return entry{mode: stat.Mode, uid: stat.Uid, gid: stat.Gid, modified: info.ModTime()}
}

func (e entry) isFolder() bool { return e.mode&unix.S_IFMT == unix.S_IFDIR }
func (e entry) isStub() bool   { return e.modified.Equal(stubTime) }

// addWithParents adds an entry, with folders above it that only root can enter.
func (t tree) addWithParents(path string, e entry) {
	t[path] = e
	for path = filepath.Dir(path); path != "/" && t[path].mode == 0; path = filepath.Dir(path) {
		t[path] = entry{mode: unix.S_IFDIR | 0o700}
	}
}

// addSubtree copies the entries at and below a path from another tree, and puts a prefix before their paths.
func (t tree) addSubtree(prefix string, other tree, top string) {
	for path, e := range other {
		if project.Holds(top, path) && e != whiteout {
			e.isOpaque = false
			t.addWithParents(prefix+path, e)
		}
	}
}

// equal disregards the times, since those of folders change all the time.
func (t tree) equal(other tree) bool {
	return maps.EqualFunc(t, other, func(a, b entry) bool {
		a.modified, b.modified = time.Time{}, time.Time{}
		return a == b
	})
}

// dropIdleWhiteouts removes those below opaque folders. An overlay would list them, as they have nothing to hide.
// The opaque folders that are given do not count, since each is the root of another overlay.
func (t tree) dropIdleWhiteouts(isRoot func(path string) bool) {
	maps.DeleteFunc(t, func(path string, e entry) bool {
		for folder := filepath.Dir(path); e == whiteout && folder != "/" && !isRoot(folder); folder = filepath.Dir(folder) {
			if t[folder].isOpaque {
				return true
			}
		}
		return false
	})
}

// write makes each entry at its path below a folder, which must hold the parents that the tree lacks.
func (t tree) write(folder string) error {
	paths := slices.Sorted(maps.Keys(t))
	for _, path := range paths {
		if err := t[path].make(filepath.Join(folder, path)); err != nil {
			return &fs.PathError{Op: "make", Path: path, Err: err}
		}
	}
	for _, path := range paths {
		if modified := t[path].modified; !modified.IsZero() {
			times := slices.Repeat([]unix.Timespec{unix.NsecToTimespec(modified.UnixNano())}, 2)
			if err := unix.UtimesNanoAt(unix.AT_FDCWD, filepath.Join(folder, path), times, unix.AT_SYMLINK_NOFOLLOW); err != nil {
				return err
			}
		}
	}
	return nil
}

func (e entry) make(path string) (err error) {
	switch e.mode & unix.S_IFMT {
	case unix.S_IFCHR:
		return unix.Mknod(path, unix.S_IFCHR, 0)
	case unix.S_IFLNK:
		err = unix.Symlink(e.content, path)
	case unix.S_IFDIR:
		err = unix.Mkdir(path, 0o700)
	default:
		err = os.WriteFile(path, []byte(e.content), fs.FileMode(e.mode).Perm())
	}
	if err != nil {
		return err
	}
	return e.setAttributes(path)
}

func (e entry) setAttributes(path string) error {
	if err := unix.Lchown(path, int(e.uid), int(e.gid)); err != nil || !e.isFolder() {
		return err
	}
	if e.isOpaque {
		if err := unix.Lsetxattr(path, opaqueAttribute, []byte("y"), 0); err != nil {
			return err
		}
	}
	return unix.Chmod(path, e.mode&^unix.S_IFMT)
}

// moveInto moves the entries, which write has made below from, into a mask that is in use. A
// name changes in one step, and no folder goes, so that the runs which use the mask never see past it.
func (t tree) moveInto(mask, from string) error {
	moved := map[string]bool{}
	for _, path := range slices.Sorted(maps.Keys(t)) {
		if moved[filepath.Dir(path)] {
			moved[path] = true
			continue
		}
		source, target := filepath.Join(from, path), filepath.Join(mask, path)
		present, err := os.Lstat(target)
		switch {
		case errors.Is(err, fs.ErrNotExist):
			moved[path], err = true, os.Rename(source, target)
		case err != nil:
		case !present.IsDir():
			moved[path], err = true, unix.Renameat2(unix.AT_FDCWD, source, unix.AT_FDCWD, target, unix.RENAME_EXCHANGE)
		case t[path].isFolder():
			err = t[path].setAttributes(target)
		}
		if err != nil {
			return err
		}
	}
	return os.RemoveAll(from)
}

// maskHides reports whether the mask in a folder keeps an overlay from showing the host's file at a path.
func maskHides(mask, path string) bool {
	for ; len(path) > 1; path = filepath.Dir(path) {
		info, err := os.Lstat(filepath.Join(mask, path))
		if err != nil {
			continue
		}
		if _, err := unix.Lgetxattr(filepath.Join(mask, path), opaqueAttribute, nil); err == nil || !info.IsDir() {
			return true
		}
	}
	return false
}

package privatecopy

import (
	"encoding/hex"
	"errors"
	"io/fs"
	"os"
	"path/filepath"
	"strconv"
	"strings"
	"time"

	"golang.org/x/sys/unix"
)

// Owners returns the owners of all copies.
func (s Store) Owners() (owners []Owner, _ error) {
	sandboxes, err := os.ReadDir(string(s))
	if err != nil && !errors.Is(err, fs.ErrNotExist) {
		return nil, err
	}
	for _, sandbox := range sandboxes {
		if id, err := hex.DecodeString(sandbox.Name()); err == nil {
			owners = append(owners, s.OwnersIn(string(id))...)
		}
	}
	return owners, nil
}

// OwnersIn returns the owners of one sandbox's copies.
func (s Store) OwnersIn(sandboxID string) (owners []Owner) {
	users, _ := os.ReadDir(s.sandboxFolder(sandboxID)) // most often it has none
	for _, user := range users {
		if uid, err := strconv.ParseUint(user.Name(), 10, 32); err == nil {
			owners = append(owners, Owner{sandboxID, uint32(uid)})
		}
	}
	return owners
}

// Remove discards an owner's whole copy, which must be unmounted. It needs no room on the disk.
func (s Store) Remove(owner Owner) error {
	top, err := os.Open(s.sandboxFolder(owner.SandboxID))
	if isGone(err) {
		return nil
	} else if err != nil {
		return err
	}
	defer top.Close()
	return folder{top}.removeAll(filepath.Base(s.ownerFolder(owner)))
}

// removeSandbox removes the folder of a deleted sandbox, if it has no copy left.
func (s Store) removeSandbox(sandboxID string) { _ = os.Remove(s.sandboxFolder(sandboxID)) }

// Drop discards what the layer has at and below a path of the host. The layer must be unmounted.
func (l Layer) Drop(path string) error {
	upper, err := l.openUpper()
	if isGone(err) {
		return nil
	} else if err != nil {
		return err
	}
	defer upper.Close()
	if isWithin(l.Path, path) {
		return upper.empty()
	}
	if !isWithin(path, l.Path) {
		return nil
	}
	return upper.removeBelow(strings.TrimPrefix(path[len(l.Path):], "/"), folder.removeAll)
}

// removeBelow calls remove with the parent and the name of a path below f. What is not there is no error.
func (f folder) removeBelow(path string, remove func(parent folder, name string) error) error {
	parent, err := f.open(filepath.Dir(path))
	if err == nil {
		err = remove(parent, filepath.Base(path))
		parent.Close()
	}
	if isGone(err) {
		return nil
	}
	return err
}

func (f folder) empty() error {
	entries, err := f.list()
	for _, entry := range entries {
		err = errors.Join(err, f.removeAll(entry.Name()))
	}
	return err
}

// unlink removes an entry that is no folder, or an empty folder. For another it returns ENOTEMPTY.
func (f folder) unlink(name string) error {
	err := unix.Unlinkat(f.fd(), name, 0)
	if errors.Is(err, unix.EISDIR) {
		err = unix.Unlinkat(f.fd(), name, unix.AT_REMOVEDIR)
	}
	if errors.Is(err, unix.ENOENT) {
		return nil
	}
	return err
}

// removeAll removes a tree that nothing else is changing. Unlike os.RemoveAll it keeps
// no descriptor for each level, of which a command can make millions.
func (f folder) removeAll(name string) error {
	current, err := f.open(".")
	if err != nil {
		return err
	}
	defer func() { current.Close() }()
	move := func(to string) error {
		fd, err := unix.Openat(current.fd(), to, unix.O_RDONLY|unix.O_DIRECTORY|unix.O_NOFOLLOW|unix.O_CLOEXEC, 0)
		if err == nil {
			current.Close()
			current = folder{os.NewFile(uintptr(fd), to)}
		}
		return err
	}
	// left has, for each level down to the current one, the names that are still there.
	for left := [][]string{{name}}; len(left[0]) > 0; {
		level := len(left) - 1
		if len(left[level]) == 0 {
			left = left[:level]
			if err := move(".."); err != nil {
				return err
			}
			continue
		}
		next := left[level][0]
		err := current.unlink(next)
		if err == nil {
			left[level] = left[level][1:]
			continue
		}
		if !errors.Is(err, unix.ENOTEMPTY) {
			return err
		}
		if err := move(next); err != nil {
			return err
		}
		names, err := current.Readdirnames(-1)
		if err != nil {
			return err
		}
		if len(names) == 0 { // the file system is broken, and trying again would never end
			return unix.ENOTEMPTY
		}
		left = append(left, names)
	}
	return nil
}

// NoteTaken records that the host now has what some entries hold, so that its own copy of them is no conflict.
// The layer may be mounted. runningSince and isCache are as for [Layer.Settle], but the time may be zero.
func (l Layer) NoteTaken(taken Versions, runningSince time.Time, isCache func(path string) bool) error {
	return l.settle(runningSince, isCache, taken)
}

// Release removes entries that the host now has, unless they have changed since. The layer must be unmounted.
func (l Layer) Release(taken Versions) error {
	related := map[string]bool{}
	for path := range taken {
		for ; path != "." && path != "/" && !related[path]; path = filepath.Dir(path) {
			related[path] = true
		}
	}
	upper, err := l.openUpper()
	if isGone(err) {
		return nil
	} else if err != nil {
		return err
	}
	defer upper.Close()
	return releasing{taken, related}.visit(upper, "")
}

type releasing struct {
	taken Versions
	// related has the taken paths, and the folders on the way to them.
	related map[string]bool
}

func (r releasing) visit(f folder, folderPath string) error {
	entries, err := f.list()
	if err != nil {
		return err
	}
	for _, entry := range entries {
		name, path := entry.Name(), filepath.Join(folderPath, entry.Name())
		switch {
		case !r.related[path]:
		case entry.IsDir() && !f.replacesHosts(name):
			err = r.visitFolder(f, name, path)
		case r.isWhollyTaken(f, name, path): // what left a replaced folder by itself would vanish for runs
			err = f.removeAll(name)
		}
		if err != nil {
			return err
		}
	}
	return nil
}

// visitFolder removes the folder too, if nothing is left in it.
func (r releasing) visitFolder(f folder, name, path string) error {
	inner, err := f.open(name)
	if err != nil {
		return err
	}
	defer inner.Close()
	if err := r.visit(inner, path); err != nil {
		return err
	}
	if err := f.unlink(name); !errors.Is(err, unix.ENOTEMPTY) {
		return err
	}
	return nil
}

func (r releasing) isWhollyTaken(f folder, name, path string) bool {
	found, err := f.stat(name)
	if version, isTaken := r.taken[path]; err != nil || !isTaken || version != found.version() {
		return false
	}
	if !found.isFolder() {
		return true
	}
	inner, err := f.open(name)
	if err != nil {
		return false
	}
	defer inner.Close()
	for innerName, err := range inner.names() {
		if err != nil || !r.isWhollyTaken(inner, innerName, filepath.Join(path, innerName)) {
			return false
		}
	}
	return true
}

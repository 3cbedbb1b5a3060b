package confine

import (
	"cmp"
	"errors"
	"fmt"
	"io/fs"
	"os"
	"path/filepath"
	"slices"
	"strings"
	"syscall"

	"golang.org/x/sys/unix"
)

// Filesystem lists the files and folders that a command may use.
type Filesystem struct {
	ReadOnly, ReadWrite []string
}

// AddBaseline adds the system's folders to a list that has none of them. Such lists are written
// for NVIDIA OpenShell, which always adds them.
func (f *Filesystem) AddBaseline() {
	for _, path := range slices.Concat(f.ReadOnly, f.ReadWrite) {
		for _, folder := range []string{"/usr", "/lib", "/lib64", "/bin", "/etc", "/nix"} {
			if isWithin(filepath.Clean(path), folder) || isWithin(folder, filepath.Clean(path)) {
				return
			}
		}
	}
	f.ReadOnly = append(f.ReadOnly, "/usr", "/lib", "/etc")
}

// temporaryFolders are where the runs of any sandbox may have left a link.
var temporaryFolders = []string{"/tmp", "/var/tmp", "/dev/shm"}

// A listedPath is one entry of a Filesystem, as this thread's view has it.
type listedPath struct {
	written string
	// real has no links. It may not exist.
	real       string
	isWritable bool
	// problem is why it has no real path, or nil.
	problem error
}

// listedPaths are sorted so that each comes after those that hold it. Of two equal paths, the read-only one is last.
type listedPaths []listedPath

// resolve follows only the links that a user's runs could not have made.
func (f *Filesystem) resolve(uid uint32) listedPaths {
	writable := f.ReadWrite
	var shared []string
	for _, path := range slices.Concat(writable, temporaryFolders) {
		if real, err := filepath.EvalSymlinks(path); err == nil {
			shared = append(shared, real)
		}
	}
	couldPlantIn := func(folder string) bool {
		isShared := slices.ContainsFunc(shared, func(top string) bool { return isWithin(folder, top) })
		return isShared && mayWriteTo(folder, uid)
	}
	var listed listedPaths
	for i, path := range slices.Concat(writable, f.ReadOnly) {
		real, err := RealPath(path, couldPlantIn)
		listed = append(listed, listedPath{written: path, real: real, isWritable: i < len(writable), problem: err})
	}
	slices.SortStableFunc(listed, func(a, b listedPath) int { return cmp.Compare(a.real, b.real) })
	return listed
}

// mayWriteTo errs towards true. An access list shows in the group's bits.
func mayWriteTo(folder string, uid uint32) bool {
	info, err := os.Stat(folder)
	return err != nil || info.Sys().(*syscall.Stat_t).Uid == uid || info.Mode()&0o022 != 0
}

// RealPath is like [filepath.EvalSymlinks], but the path need not exist, and a link in a suspect folder is an error.
func RealPath(path string, isSuspect func(folder string) bool) (string, error) {
	const maxLinks = 40
	real, rest := "/", strings.Split(path, "/")
	for links := 0; len(rest) > 0; {
		next := filepath.Join(real, rest[0])
		rest = rest[1:]
		target, err := os.Readlink(next)
		switch {
		case errors.Is(err, unix.EINVAL), errors.Is(err, fs.ErrNotExist): // it is no link
			real = next
			continue
		case err != nil:
			return "", errors.Unwrap(err)
		case isSuspect(real):
			return "", fmt.Errorf("%q is a symbolic link that a sandboxed command could have made; list its target instead", next)
		case links == maxLinks:
			return "", unix.ELOOP
		case filepath.IsAbs(target):
			real = "/"
		}
		rest = append(strings.Split(target, "/"), rest...)
		links++
	}
	return real, nil
}

// writableAbove returns the outermost writable entry that holds a path, or "".
func (listed listedPaths) writableAbove(path string) string {
	for _, entry := range listed {
		if entry.isWritable && entry.problem == nil && isWithin(path, entry.real) {
			return entry.real
		}
	}
	return ""
}

// needsMount reports whether an entry is read-only inside a writable one. Landlock cannot do that, as its rules only add.
func (listed listedPaths) needsMount(entry listedPath) bool {
	return !entry.isWritable && entry.problem == nil && listed.writableAbove(entry.real) != ""
}

// isWritable goes by the most specific entry that holds a path.
func (listed listedPaths) isWritable(path string) (writable bool) {
	for _, entry := range listed {
		if entry.problem == nil && isWithin(path, entry.real) {
			writable = entry.isWritable
		}
	}
	return writable
}

// mountPoints returns the paths that must be mounted on themselves, each after those that hold it. Beside the entries
// that need it, these are the folders on the way to them, which could otherwise be renamed, and writable entries inside them.
func (listed listedPaths) mountPoints() (paths []string) {
	for _, entry := range listed {
		if !listed.needsMount(entry) {
			continue
		}
		paths = append(paths, entry.real)
		for above, top := filepath.Dir(entry.real), listed.writableAbove(entry.real); len(above) > len(top); above = filepath.Dir(above) {
			paths = append(paths, above)
		}
		for _, inner := range listed {
			if inner.isWritable && inner.problem == nil && isWithin(inner.real, entry.real) {
				paths = append(paths, inner.real)
			}
		}
	}
	slices.Sort(paths)
	return slices.Compact(paths)
}

// open returns an O_PATH descriptor. It makes a writable entry that is missing, as a folder. Its errors name no path.
func (entry listedPath) open() (*os.File, error) {
	if entry.problem != nil {
		return nil, entry.problem
	}
	file, err := openWithoutLinks(entry.real)
	if errors.Is(err, fs.ErrNotExist) && entry.isWritable && MakeFolders(entry.real) == nil {
		file, err = openWithoutLinks(entry.real)
	}
	return file, errors.Unwrap(err)
}

// MakeFolders is like [os.MkdirAll], but follows no link. It makes nothing directly in / or in /dev:
// policies for containers list folders such as /sandbox, and devices that this host may lack.
func MakeFolders(path string) error {
	if filepath.Dir(path) == "/" || isWithin(path, "/dev") {
		return fs.ErrPermission
	}
	parent, err := openWithoutLinks(filepath.Dir(path))
	if errors.Is(err, fs.ErrNotExist) && MakeFolders(filepath.Dir(path)) == nil {
		parent, err = openWithoutLinks(filepath.Dir(path))
	}
	if err != nil {
		return err
	}
	defer parent.Close()
	if err := unix.Mkdirat(int(parent.Fd()), filepath.Base(path), 0o777); !errors.Is(err, unix.EEXIST) {
		return err
	}
	return nil
}

package privatecopy

import (
	"errors"
	"io"
	"io/fs"
	"iter"
	"os"
	"slices"
	"strconv"
	"strings"
	"time"

	"golang.org/x/sys/unix"
)

// The attributes in which overlayfs describes an entry of the upper folder.
const (
	// originAttribute is on what was copied up from the host.
	originAttribute = "trusted.overlay.origin"
	// opaqueAttribute is "y" on a folder that hides the host's.
	opaqueAttribute = "trusted.overlay.opaque"
	// redirectAttribute is on a renamed folder, and says where the host has it.
	redirectAttribute = "trusted.overlay.redirect"
)

// folder is an open folder. Nothing that is reached from it is reached through a link.
type folder struct{ *os.File }

func (l Layer) openUpper() (folder, error) {
	file, err := os.OpenFile(l.Upper(), os.O_RDONLY|unix.O_DIRECTORY|unix.O_NOFOLLOW|unix.O_NOATIME, 0)
	return folder{file}, err
}

func (f folder) fd() int { return int(f.Fd()) }

// openAt opens a path below f. It leaves the time of last use alone, by which temporary files age.
func (f folder) openAt(path string, flags uint64) (*os.File, error) {
	if flags&unix.O_PATH == 0 {
		flags |= unix.O_NOATIME
	}
	how := unix.OpenHow{Flags: flags | unix.O_CLOEXEC, Resolve: unix.RESOLVE_BENEATH | unix.RESOLVE_NO_SYMLINKS}
	fd, err := unix.Openat2(f.fd(), path, &how)
	if err != nil {
		return nil, &fs.PathError{Op: "open", Path: path, Err: err}
	}
	return os.NewFile(uintptr(fd), path), nil
}

func (f folder) open(path string) (folder, error) {
	file, err := f.openAt(path, unix.O_RDONLY|unix.O_DIRECTORY)
	return folder{file}, err
}

// names yields the folder's names. It reads a few at a time, so that stopping early is cheap.
func (f folder) names() iter.Seq2[string, error] {
	return func(yield func(string, error) bool) {
		for {
			batch, err := f.Readdirnames(128)
			for _, name := range batch {
				if !yield(name, nil) {
					return
				}
			}
			if err != nil {
				if !errors.Is(err, io.EOF) {
					yield("", err)
				}
				return
			}
		}
	}
}

// list returns the folder's entries, in the order of their names.
func (f folder) list() ([]fs.DirEntry, error) {
	if _, err := f.Seek(0, io.SeekStart); err != nil {
		return nil, err
	}
	entries, err := f.ReadDir(-1)
	slices.SortFunc(entries, func(a, b fs.DirEntry) int { return strings.Compare(a.Name(), b.Name()) })
	return entries, err
}

// status is what statx says of an entry.
type status struct{ unix.Statx_t }

// stat describes an entry, or the folder itself if name is empty.
func (f folder) stat(name string) (s status, err error) {
	const flags = unix.AT_SYMLINK_NOFOLLOW | unix.AT_EMPTY_PATH | unix.AT_NO_AUTOMOUNT
	err = unix.Statx(f.fd(), name, flags, unix.STATX_BASIC_STATS|unix.STATX_BTIME, &s.Statx_t)
	return s, err
}

// attribute returns an extended attribute of an entry, and whether it has it.
func (f folder) attribute(name, attribute string) (string, bool) {
	var value [unix.PathMax]byte
	n, err := unix.Lgetxattr(f.pathOf(name), attribute, value[:])
	if err != nil {
		return "", false
	}
	return string(value[:n]), true
}

func (f folder) has(name, attribute string) bool {
	_, has := f.attribute(name, attribute)
	return has
}

func (f folder) isOpaque(name string) bool {
	value, _ := f.attribute(name, opaqueAttribute)
	return value == "y"
}

// replacesHosts reports whether a run sees, in a folder, none of what the host has at that path.
func (f folder) replacesHosts(name string) bool {
	return f.isOpaque(name) || f.has(name, redirectAttribute)
}

// pathOf names an entry for the calls that take no descriptor.
func (f folder) pathOf(name string) string { return f.procPath() + "/" + name }

func (f folder) procPath() string { return "/proc/self/fd/" + strconv.Itoa(f.fd()) }

func (s status) is(kind uint16) bool { return s.Mode&unix.S_IFMT == kind }

func (s status) isFolder() bool { return s.is(unix.S_IFDIR) }

// isWhiteout reports whether the entry stands for the deletion of the host's.
func (s status) isWhiteout() bool {
	return s.is(unix.S_IFCHR) && s.Rdev_major == 0 && s.Rdev_minor == 0
}

// born returns when the entry was made or copied up, as far as the file system tells.
func (s status) born() time.Time {
	if s.Mask&unix.STATX_BTIME == 0 {
		return timeOf(s.Ctime)
	}
	return timeOf(s.Btime)
}

func timeOf(t unix.StatxTimestamp) time.Time { return time.Unix(t.Sec, int64(t.Nsec)) }

// isGone reports whether an error only means that a running command has removed or replaced the entry.
func isGone(err error) bool {
	return errors.Is(err, unix.ENOENT) || errors.Is(err, unix.ENOTDIR) || errors.Is(err, unix.ELOOP)
}

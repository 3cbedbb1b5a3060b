package confine

import (
	"bytes"
	"errors"
	"io"
	"io/fs"
	"math"
	"os"
	"path/filepath"
	"slices"
	"strings"

	"github.com/moby/sys/mountinfo"
	"golang.org/x/sys/unix"
)

// A mountTable lists the mounts of a view, each after the one that it is on.
type mountTable []*mountinfo.Info

// readAll reads a file of /proc anew, from its start.
func readAll(file *os.File) ([]byte, error) {
	return io.ReadAll(io.NewSectionReader(file, 0, math.MaxInt64))
}

func parseTable(text []byte) (mountTable, error) {
	return mountinfo.GetMountsFromReader(bytes.NewReader(text), nil)
}

// openOwn opens an entry of this thread's folder in proc, which need not be in the thread's view.
func openOwn(proc *os.File, name string) (*os.File, error) {
	fd, err := unix.Openat(int(proc.Fd()), "thread-self/"+name, unix.O_RDONLY|unix.O_CLOEXEC, 0)
	if err != nil {
		return nil, &fs.PathError{Op: "open", Path: name, Err: err}
	}
	return os.NewFile(uintptr(fd), name), nil
}

// readTable returns the mounts that this thread sees.
func readTable(proc *os.File) (mountTable, error) {
	file, err := openOwn(proc, "mountinfo")
	if err != nil {
		return nil, err
	}
	defer file.Close()
	return mountinfo.GetMountsFromReader(file, nil)
}

func (t mountTable) find(id int) *mountinfo.Info {
	if at := slices.IndexFunc(t, func(m *mountinfo.Info) bool { return m.ID == id }); at >= 0 {
		return t[at]
	}
	return nil
}

// below returns the table as it is after a chroot to a folder.
func (t mountTable) below(root string) (inside mountTable) {
	for _, m := range t {
		if isWithin(m.Mountpoint, root) {
			moved := *m
			moved.Mountpoint = afterChroot(m.Mountpoint, root)
			inside = append(inside, &moved)
		}
	}
	return inside
}

// afterChroot returns what a path at or below a folder is called once that folder is the root.
func afterChroot(path, root string) string { return filepath.Join("/", strings.TrimPrefix(path, root)) }

// isWithin reports whether a clean path is a folder, or below it.
func isWithin(path, folder string) bool {
	return strings.HasPrefix(path+"/", strings.TrimSuffix(folder, "/")+"/")
}

// errCovered means that a mount cannot be reached: another is over it, or it has just gone.
var errCovered = errors.New("the mount is out of reach")

// openMount returns an O_PATH descriptor of a mount's root, or errCovered.
func openMount(m *mountinfo.Info) (*os.File, error) {
	file, err := openWithoutLinks(m.Mountpoint)
	// Root is kept out of a FUSE mount of a user's, and a server may be gone.
	for _, unreachable := range []error{unix.ENOENT, unix.ENOTDIR, unix.ELOOP, unix.EACCES, unix.ENOTCONN, unix.ESTALE} {
		if errors.Is(err, unreachable) {
			return nil, errCovered
		}
	}
	if err != nil {
		return nil, err
	}
	id, err := mountID(file)
	if err == nil && id != m.ID {
		err = errCovered
	}
	if err != nil {
		file.Close()
		return nil, err
	}
	return file, nil
}

// changeMount calls change with a mount's root, unless the mount is out of reach.
func changeMount(m *mountinfo.Info, change func(*os.File) error) error {
	mount, err := openMount(m)
	if errors.Is(err, errCovered) {
		return nil
	} else if err != nil {
		return err
	}
	defer mount.Close()
	return change(mount)
}

func openWithoutLinks(path string) (*os.File, error) {
	how := &unix.OpenHow{Flags: unix.O_PATH | unix.O_CLOEXEC, Resolve: unix.RESOLVE_NO_SYMLINKS}
	fd, err := unix.Openat2(unix.AT_FDCWD, path, how)
	if err != nil {
		return nil, &fs.PathError{Op: "open", Path: path, Err: err}
	}
	return os.NewFile(uintptr(fd), path), nil
}

// mountID returns the id of the mount that a file is on.
// It asks for no field, as the kernel gives this one anyway, so it waits for no file system.
func mountID(file *os.File) (int, error) {
	var stat unix.Statx_t
	if err := unix.Statx(int(file.Fd()), "", unix.AT_EMPTY_PATH|unix.AT_STATX_DONT_SYNC, 0, &stat); err != nil {
		return 0, &fs.PathError{Op: "statx", Path: file.Name(), Err: err}
	}
	return int(stat.Mnt_id), nil
}

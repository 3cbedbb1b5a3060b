package filewatch

import (
	"errors"
	"io"
	"io/fs"
	"os"
	"time"

	"golang.org/x/sys/unix"
)

// Tick is the most that a file's times lag behind the clock, with a margin.
const Tick = 20 * time.Millisecond

// Why Read refuses a file.
var (
	ErrNotRegular = errors.New("not a regular file")
	ErrTooLarge   = errors.New("too large")
)

// ID tells a file from all others, also from a later one with its inode number, and lasts across reboots.
type ID struct {
	Inode uint64
	// Born is the time of its making in nanoseconds. Only if the file system keeps none is Device set.
	Born   int64
	Device uint64
}

// Stamp is the state of a file. A process without privileges cannot choose Changed.
type Stamp struct {
	ID
	Mode              uint32
	Size              int64
	Modified, Changed int64
}

// IsDir reports whether the file is a folder.
func (s Stamp) IsDir() bool { return s.Mode&unix.S_IFMT == unix.S_IFDIR }

// IsLink reports whether the file is a symbolic link.
func (s Stamp) IsLink() bool { return s.Mode&unix.S_IFMT == unix.S_IFLNK }

// IsRegular reports whether the file is a regular one.
func (s Stamp) IsRegular() bool { return s.Mode&unix.S_IFMT == unix.S_IFREG }

// IsSettled reports whether the file is old enough that any later change would show in its stamp.
func (s Stamp) IsSettled() bool { return time.Now().UnixNano()-s.Latest() > int64(Tick) }

// Latest returns the last time that Changed may stand for. Some file systems keep whole seconds, or even ones.
func (s Stamp) Latest() int64 {
	if s.Changed%int64(time.Second) == 0 {
		return s.Changed + int64(2*time.Second)
	}
	return s.Changed
}

// Now returns the earliest time that a change from here on can give a file.
func Now() int64 {
	var now unix.Timespec
	_ = unix.ClockGettime(unix.CLOCK_REALTIME_COARSE, &now) // Linux has had it since 2.6
	return now.Nano()
}

// Lstat returns the stamp of a file, or of a link itself.
func Lstat(path string) (Stamp, error) {
	stamp, _, err := statx(unix.AT_FDCWD, path)
	if err != nil {
		return stamp, &fs.PathError{Op: "stat", Path: path, Err: err}
	}
	return stamp, nil
}

func statx(fd int, path string) (_ Stamp, mount uint64, _ error) {
	var x unix.Statx_t
	flags := unix.AT_SYMLINK_NOFOLLOW | unix.AT_NO_AUTOMOUNT
	if path == "" {
		flags |= unix.AT_EMPTY_PATH
	}
	if err := unix.Statx(fd, path, flags, unix.STATX_BASIC_STATS|unix.STATX_BTIME|unix.STATX_MNT_ID, &x); err != nil {
		return Stamp{}, 0, err
	}
	nanoseconds := func(t unix.StatxTimestamp) int64 { return t.Sec*int64(time.Second) + int64(t.Nsec) }
	id := ID{Inode: x.Ino}
	if x.Mask&unix.STATX_BTIME != 0 {
		id.Born = nanoseconds(x.Btime)
	}
	if id.Born == 0 {
		id.Device = unix.Mkdev(x.Dev_major, x.Dev_minor)
	}
	return Stamp{id, uint32(x.Mode), int64(x.Size), nanoseconds(x.Mtime), nanoseconds(x.Ctime)}, x.Mnt_id, nil
}

// Open follows no link in any part of a path, and waits for neither a FIFO nor a lease.
func Open(path string, flags int) (*os.File, error) {
	how := unix.OpenHow{Flags: uint64(flags | unix.O_CLOEXEC), Resolve: unix.RESOLVE_NO_SYMLINKS}
	if flags&unix.O_PATH == 0 {
		how.Flags |= unix.O_NONBLOCK | unix.O_NOCTTY
	}
	if flags&unix.O_CREAT != 0 {
		how.Mode = 0o600
	}
	fd, err := unix.Openat2(unix.AT_FDCWD, path, &how)
	if err != nil {
		return nil, &fs.PathError{Op: "open", Path: path, Err: err}
	}
	return os.NewFile(uintptr(fd), path), nil
}

// OpenRegular is like Open, but only for a regular file. It returns its stamp too.
func OpenRegular(path string, flags int) (*os.File, Stamp, error) {
	stamp, err := Lstat(path)
	if err != nil {
		return nil, stamp, err
	}
	if !stamp.IsRegular() {
		return nil, stamp, ErrNotRegular
	}
	file, err := Open(path, flags)
	if err != nil {
		return nil, stamp, err
	}
	stamp, _, err = statx(int(file.Fd()), "")
	if err == nil && !stamp.IsRegular() {
		err = ErrNotRegular
	}
	if err != nil {
		file.Close()
		return nil, stamp, err
	}
	return file, stamp, nil
}

// Read returns a regular file of at most limit bytes, and its stamp after the reading.
func Read(path string, limit int64) ([]byte, Stamp, error) {
	file, stamp, err := OpenRegular(path, unix.O_RDONLY)
	if err != nil {
		return nil, stamp, err
	}
	defer file.Close()
	if stamp.Size > limit {
		return nil, stamp, ErrTooLarge
	}
	text, err := io.ReadAll(io.LimitReader(file, limit+1))
	if err != nil {
		return nil, stamp, err
	}
	if int64(len(text)) > limit {
		return nil, stamp, ErrTooLarge
	}
	stamp, _, err = statx(int(file.Fd()), "")
	return text, stamp, err
}

// List returns a folder's first entries, and whether those are all.
func List(folder string, limit int) (entries []fs.DirEntry, isWhole bool, err error) {
	file, err := Open(folder, unix.O_RDONLY|unix.O_DIRECTORY)
	if err != nil {
		return nil, false, err
	}
	defer file.Close()
	entries, err = file.ReadDir(limit + 1)
	if errors.Is(err, io.EOF) {
		err = nil
	}
	return entries[:min(len(entries), limit)], len(entries) <= limit, err
}

// IsAbsent reports whether an error means that a path leads to nothing.
func IsAbsent(err error) bool { return errors.Is(err, unix.ENOENT) || errors.Is(err, unix.ENOTDIR) }

package login

import (
	"bytes"
	"crypto/rand"
	"errors"
	"io"
	"io/fs"
	"os"
	"time"

	"golang.org/x/sys/unix"
)

// maxBytes is far more than any login needs.
const maxBytes = 1 << 20

var errUnfit = errors.New("it is not a regular file of at most 1 MiB")

// A File is a name in an open folder. It is used with the rights of the calling thread, and no link is followed.
type File struct {
	Folder *os.File
	Name   string
	// StubTime is the time of a stub, which stands for a hidden file and so counts as missing. It may be zero.
	StubTime time.Time
}

// A version is a file's content, which is nil if the file is missing.
type version struct {
	content  []byte
	modified time.Time
}

func (f File) folder() int { return int(f.Folder.Fd()) }

func (f File) read() (version, error) {
	var stat unix.Stat_t
	err := unix.Fstatat(f.folder(), f.Name, &stat, unix.AT_SYMLINK_NOFOLLOW)
	switch {
	case errors.Is(err, fs.ErrNotExist):
		return version{}, nil
	case err != nil:
		return version{}, err
	case stat.Mode&unix.S_IFMT != unix.S_IFREG:
		return version{}, errUnfit
	case time.Unix(stat.Mtim.Unix()).Equal(f.StubTime):
		return version{}, nil
	}
	fd, err := unix.Openat(f.folder(), f.Name, unix.O_NOFOLLOW|unix.O_NONBLOCK|unix.O_NOCTTY|unix.O_CLOEXEC, 0)
	if err != nil {
		return version{}, err
	}
	file := os.NewFile(uintptr(fd), f.Name)
	defer file.Close()
	if unix.Fstat(fd, &stat) != nil || stat.Mode&unix.S_IFMT != unix.S_IFREG || stat.Size > maxBytes {
		return version{}, errUnfit
	}
	content, err := io.ReadAll(io.LimitReader(file, maxBytes))
	if err != nil {
		return version{}, err
	}
	// A run can set the time of modification ahead, but not that of the last change.
	return version{content, time.Unix(0, min(stat.Mtim.Nano(), stat.Ctim.Nano()))}, nil
}

// Remove succeeds if the file is missing.
func (f File) Remove() error {
	if err := unix.Unlinkat(f.folder(), f.Name, 0); !errors.Is(err, fs.ErrNotExist) {
		return err
	}
	return nil
}

// replace puts a version in place in one step.
func (f File) replace(next version) error {
	if next.content == nil {
		return f.Remove()
	}
	staged, err := f.stage(next, false)
	defer staged.Remove() //nolint:errcheck // it is gone unless a step has failed
	if err != nil {
		return err
	}
	return unix.Renameat(f.folder(), staged.Name, f.folder(), f.Name)
}

// replaceIfStill is replace for a file that must survive a crash, and that another program may have written since it was read.
func (f File) replaceIfStill(known, next version) error {
	staged, err := f.stage(next, true)
	defer staged.Remove() //nolint:errcheck // it is gone unless a step has failed
	if err != nil {
		return err
	}
	if now, err := f.read(); err != nil || !bytes.Equal(now.content, known.content) {
		return errors.New("it has just changed")
	}
	return unix.Renameat(f.folder(), staged.Name, f.folder(), f.Name)
}

// stage writes a version under a new name beside the file.
func (f File) stage(next version, isDurable bool) (File, error) {
	staged := File{Folder: f.Folder, Name: ".openshell-" + rand.Text()}
	fd, err := unix.Openat(f.folder(), staged.Name, unix.O_WRONLY|unix.O_CREAT|unix.O_EXCL|unix.O_CLOEXEC, 0o600)
	if err != nil {
		return staged, err
	}
	file := os.NewFile(uintptr(fd), staged.Name)
	defer file.Close()
	if _, err := file.Write(next.content); err != nil {
		return staged, err
	}
	if isDurable {
		if err := file.Sync(); err != nil {
			return staged, err
		}
	}
	modified := unix.NsecToTimespec(next.modified.UnixNano())
	return staged, unix.UtimesNanoAt(f.folder(), staged.Name, []unix.Timespec{modified, modified}, unix.AT_SYMLINK_NOFOLLOW)
}

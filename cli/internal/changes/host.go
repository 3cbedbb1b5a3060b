package changes

import (
	"errors"
	"fmt"
	"io/fs"
	"os"
	"path/filepath"
	"time"

	"golang.org/x/sys/unix"
)

var errHostChanged = errors.New("it has just changed on the host")

// open opens an absolute path in which nothing is a link.
func open(path string, flags, permissions uint64) (*os.File, error) {
	how := unix.OpenHow{Flags: flags | unix.O_CLOEXEC, Mode: permissions, Resolve: unix.RESOLVE_NO_SYMLINKS}
	fd, err := unix.Openat2(unix.AT_FDCWD, path, &how)
	if err != nil {
		return nil, &fs.PathError{Op: "open", Path: path, Err: err}
	}
	return os.NewFile(uintptr(fd), path), nil
}

// inParent calls do with a path's folder and its last name.
func inParent(path string, do func(folder int, name string) error) error {
	parent, err := open(filepath.Dir(path), unix.O_PATH|unix.O_DIRECTORY, 0)
	if err != nil {
		return err
	}
	defer parent.Close()
	return do(int(parent.Fd()), filepath.Base(path))
}

// onHost describes what the host has at a path. Behind a link it has nothing.
func onHost(path string) (item Item, _ error) {
	err := inParent(path, func(folder int, name string) (err error) {
		item, err = describe(folder, name)
		return err
	})
	if errors.Is(err, unix.ENOENT) || errors.Is(err, unix.ENOTDIR) || errors.Is(err, unix.ELOOP) {
		return Item{}, nil
	}
	item.hostPath = path
	return item, err
}

// describe takes an empty name for the descriptor itself.
func describe(folder int, name string) (Item, error) {
	var status unix.Stat_t
	if err := unix.Fstatat(folder, name, &status, unix.AT_SYMLINK_NOFOLLOW|unix.AT_EMPTY_PATH); err != nil {
		return Item{}, err
	}
	item := Item{
		Type: Special, Permissions: status.Mode & 0o777, modified: time.Unix(status.Mtim.Unix()),
		inode: status.Ino, inodeChanged: time.Unix(status.Ctim.Unix()),
	}
	switch status.Mode & unix.S_IFMT {
	case unix.S_IFREG:
		item.Type, item.Size = File, status.Size
	case unix.S_IFDIR:
		item.Type = Folder
	case unix.S_IFLNK:
		var target [unix.PathMax]byte
		n, err := unix.Readlinkat(folder, name, target[:])
		if err != nil {
			return Item{}, err
		}
		item.Type, item.Target, item.Size = Link, string(target[:n]), int64(n)
	}
	return item, nil
}

// isStill reports whether two descriptions are of the same file of the host, with no write between them.
func (i Item) isStill(earlier Item) bool {
	return i.Type == earlier.Type && i.inode == earlier.inode && i.Size == earlier.Size && i.modified.Equal(earlier.modified)
}

// openOnHost opens a regular file of the host, if it is still the one that was described.
func (i Item) openOnHost() (*os.File, error) {
	file, err := open(i.hostPath, unix.O_RDONLY|unix.O_NONBLOCK|unix.O_NOCTTY, 0)
	if err != nil {
		return nil, err
	}
	if now, err := describe(int(file.Fd()), ""); err != nil || !now.isStill(i) {
		file.Close()
		return nil, errHostChanged
	}
	return file, nil
}

func namesOnHost(path string) ([]string, error) {
	folder, err := open(path, unix.O_RDONLY|unix.O_DIRECTORY, 0)
	if err != nil {
		return nil, err
	}
	defer folder.Close()
	return folder.Readdirnames(-1)
}

// mayWriteIn returns why this process cannot make or remove a name in a folder, or nil.
func mayWriteIn(folder string) error {
	err := inParent(folder, func(parent int, name string) error {
		return unix.Faccessat(parent, name, unix.W_OK|unix.X_OK, unix.AT_EACCESS)
	})
	if err != nil {
		return fmt.Errorf("write in %s: %w", folder, err)
	}
	return nil
}

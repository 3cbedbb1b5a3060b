package confine

import (
	"errors"
	"fmt"
	"io/fs"
	"os"
	"strings"
	"syscall"

	"golang.org/x/sys/unix"
)

const inert = unix.MOUNT_ATTR_NOSUID | unix.MOUNT_ATTR_NODEV | unix.MOUNT_ATTR_NOEXEC

// newMount makes a file system that is not attached anywhere yet. Each option is NAME=VALUE.
func newMount(kind string, attributes int, options ...string) (*os.File, error) {
	context, err := unix.Fsopen(kind, unix.FSOPEN_CLOEXEC)
	if err != nil {
		return nil, fmt.Errorf("mount %s: %w", kind, err)
	}
	defer unix.Close(context)
	for _, option := range append(options, "source="+kind) {
		name, value, _ := strings.Cut(option, "=")
		if err := unix.FsconfigSetString(context, name, value); err != nil {
			return nil, fmt.Errorf("mount %s with %s: %w", kind, option, err)
		}
	}
	if err := unix.FsconfigCreate(context); err != nil {
		return nil, fmt.Errorf("mount %s: %w", kind, err)
	}
	fd, err := unix.Fsmount(context, unix.FSMOUNT_CLOEXEC, attributes)
	if err != nil {
		return nil, fmt.Errorf("mount %s: %w", kind, err)
	}
	return os.NewFile(uintptr(fd), kind), nil
}

// cloneMount makes a bind mount of a file below a folder, or with no name of the folder itself.
// It is not attached anywhere yet. flags are those of open_tree.
func cloneMount(folder int, name string, flags uint) (*os.File, error) {
	fd, err := unix.OpenTree(folder, name,
		unix.OPEN_TREE_CLONE|unix.OPEN_TREE_CLOEXEC|unix.AT_EMPTY_PATH|unix.AT_NO_AUTOMOUNT|flags)
	if err != nil {
		return nil, &fs.PathError{Op: "bind", Path: name, Err: err}
	}
	return os.NewFile(uintptr(fd), name), nil
}

// Whether attach follows a symbolic link at its target, or covers the link itself.
const (
	followLink = unix.MOVE_MOUNT_T_SYMLINKS
	coverLink  = 0
)

func attach(mount *os.File, target string, link int) error {
	if err := unix.MoveMount(int(mount.Fd()), "", unix.AT_FDCWD, target, unix.MOVE_MOUNT_F_EMPTY_PATH|link); err != nil {
		return &fs.PathError{Op: "mount", Path: target, Err: err}
	}
	return nil
}

// attachWithoutLinks fails if any part of the path is a symbolic link.
func attachWithoutLinks(mount *os.File, path string) error {
	target, err := openWithoutLinks(path)
	if err != nil {
		return err
	}
	defer target.Close()
	const byDescriptors = unix.MOVE_MOUNT_F_EMPTY_PATH | unix.MOVE_MOUNT_T_EMPTY_PATH
	if err := unix.MoveMount(int(mount.Fd()), "", int(target.Fd()), "", byDescriptors); err != nil {
		return &fs.PathError{Op: "mount", Path: path, Err: err}
	}
	return nil
}

// bind mounts a file below a folder over a target.
func bind(folder int, name, target string, link int) error {
	mount, err := cloneMount(folder, name, 0)
	if err != nil {
		return err
	}
	defer mount.Close()
	return attach(mount, target, link)
}

func setAttributes(mount *os.File, flags uint, attributes unix.MountAttr) error {
	if err := unix.MountSetattr(int(mount.Fd()), "", unix.AT_EMPTY_PATH|flags, &attributes); err != nil {
		return &fs.PathError{Op: "change the mount", Path: mount.Name(), Err: err}
	}
	return nil
}

// makeReadOnly also changes the mounts below.
func makeReadOnly(mount *os.File) error {
	return setAttributes(mount, unix.AT_RECURSIVE, unix.MountAttr{Attr_set: unix.MOUNT_ATTR_RDONLY})
}

// newFolder makes a read-only file system that holds some files and empty folders.
func newFolder[Content string | []byte](files map[string]Content, folders ...string) (*os.File, error) {
	mount, err := newMount("tmpfs", inert, "mode=755", "size=64m")
	if err != nil {
		return nil, err
	}
	if err := fillFolder(mount, files, folders); err != nil {
		mount.Close()
		return nil, err
	}
	return mount, nil
}

func fillFolder[Content string | []byte](mount *os.File, files map[string]Content, folders []string) error {
	// A process that was forked now would hold a file open for writing, and the mount could not be made read-only.
	syscall.ForkLock.RLock()
	defer syscall.ForkLock.RUnlock()
	for _, name := range folders {
		if err := unix.Mkdirat(int(mount.Fd()), name, 0o755); err != nil {
			return err
		}
	}
	for name, content := range files {
		// A caller chooses the names.
		how := &unix.OpenHow{
			Flags: unix.O_WRONLY | unix.O_CREAT | unix.O_CLOEXEC, Mode: 0o644, Resolve: unix.RESOLVE_BENEATH,
		}
		fd, err := unix.Openat2(int(mount.Fd()), name, how)
		if err != nil {
			return &fs.PathError{Op: "create", Path: name, Err: err}
		}
		file := os.NewFile(uintptr(fd), name)
		_, err = file.Write([]byte(content))
		file.Close()
		if err != nil {
			return err
		}
	}
	return makeReadOnly(mount)
}

func ifPresent(err error) error {
	if errors.Is(err, fs.ErrNotExist) || errors.Is(err, unix.ENOTDIR) {
		return nil
	}
	return err
}

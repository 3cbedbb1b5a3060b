package confine

import (
	"errors"
	"fmt"
	"os"
	"syscall"

	"golang.org/x/sys/unix"

	"github.com/openshell/openshell/internal/osthread"
)

// Staging is a mount namespace with none of the host's files, where the agent keeps the file systems that it
// makes for runs. Before Linux 6.15 a mount must be in a namespace to be copied, or to be an overlay's layer.
// Each supervisor holds it open, so that it outlasts the agent for as long as a run does.
type Staging struct{ view View }

// NewStaging returns one that has an empty root.
func NewStaging() (*Staging, error) {
	var namespace *os.File
	err := osthread.Run(func() (err error) {
		namespace, err = enterEmptyNamespace()
		return err
	})
	if err != nil {
		return nil, fmt.Errorf("make a mount namespace: %w", err)
	}
	return OpenStaging(namespace)
}

func enterEmptyNamespace() (*os.File, error) {
	proc, err := os.Open("/proc")
	if err != nil {
		return nil, err
	}
	defer proc.Close()
	own, err := openOwn(proc, "ns/mnt")
	if err != nil {
		return nil, err
	}
	defer own.Close()
	root, err := newMount("tmpfs", 0, "mode=700")
	if err != nil {
		return nil, err
	}
	defer root.Close()
	for _, step := range []func() error{
		View{Namespace: own}.enterNamespace, // leaves a chroot
		func() error { return unix.Unshare(unix.CLONE_NEWNS) },
		func() error { return unix.Mount("", "/", "", unix.MS_REC|unix.MS_PRIVATE, "") },
		func() error { return attach(root, "/", followLink) },
		root.Chdir,
	} {
		if err := step(); err != nil {
			return nil, err
		}
	}
	// The copies of the host's mounts would keep their devices busy. Where the root is an initramfs they must stay.
	if unix.PivotRoot(".", ".") == nil {
		if err := unix.Unmount(".", unix.MNT_DETACH); err != nil {
			return nil, err
		}
	}
	return openOwn(proc, "ns/mnt")
}

// OpenStaging takes over the namespace of one that NewStaging has made.
func OpenStaging(namespace *os.File) (*Staging, error) {
	s := &Staging{View{Namespace: namespace}}
	err := osthread.Run(func() (err error) {
		if err := s.view.enterNamespace(); err != nil {
			return err
		}
		s.view.Root, err = os.OpenFile("/", unix.O_PATH|unix.O_DIRECTORY, 0)
		return err
	})
	if err != nil {
		namespace.Close()
		return nil, err
	}
	return s, nil
}

// View returns the namespace and its root.
func (s *Staging) View() View { return s.view }

// Do calls work on a thread that is in the staging, with no umask. The functions below are for that thread.
func (s *Staging) Do(work func() error) error {
	return s.view.do(func() error {
		unix.Umask(0)
		return work()
	})
}

// Close lets go of the namespace.
func (s *Staging) Close() { s.view.Close() }

// CloneFolder returns a detached bind mount of a folder of a view, without the mounts below it.
// The folder is opened with a user's rights, and its path may have no link.
func (v View) CloneFolder(path string, user syscall.Credential) (mount *os.File, err error) {
	err = v.do(func() error {
		if err := setFileUser(user, true); err != nil {
			return err
		}
		folder, err := openWithoutLinks(path)
		if err != nil {
			return err
		}
		defer folder.Close()
		mount, err = cloneMount(int(folder.Fd()), "", 0)
		return err
	})
	return mount, err
}

// CloneOwnFolder is like [View.CloneFolder], for a folder of the agent's.
func CloneOwnFolder(path string) (*os.File, error) { return cloneMount(unix.AT_FDCWD, path, 0) }

// MountAt attaches a detached mount at a new folder.
func MountAt(mount *os.File, path string) error {
	if err := setAttributes(mount, 0, unix.MountAttr{Propagation: unix.MS_PRIVATE}); err != nil {
		return err
	}
	if err := os.MkdirAll(path, 0o700); err != nil {
		return err
	}
	return attach(mount, path, coverLink)
}

// MountTmpfs mounts an empty tmpfs at a new folder.
func MountTmpfs(path string) error {
	mount, err := newMount("tmpfs", unix.MOUNT_ATTR_NOSUID|unix.MOUNT_ATTR_NODEV, "mode=700")
	if err != nil {
		return err
	}
	defer mount.Close()
	return MountAt(mount, path)
}

// Overlay names the folders of an overlayfs.
type Overlay struct{ Lower, Upper, Work string }

// MountOverlay mounts one at a new folder. The overlay reaches its layers under the user's ids, so that
// quotas and the disk's reserve for root hold, and an NFS server sees the user. The thread keeps those ids.
func MountOverlay(o Overlay, path string, user syscall.Credential) error {
	if err := setFileUser(user, true); err != nil {
		return err
	}
	mount, err := newMount("overlay", unix.MOUNT_ATTR_NOSUID|unix.MOUNT_ATTR_NODEV,
		"lowerdir="+o.Lower, "upperdir="+o.Upper, "workdir="+o.Work, "redirect_dir=on", "index=off", "metacopy=off")
	if err != nil {
		return err
	}
	defer mount.Close()
	return MountAt(mount, path)
}

// DropCachedNames has an overlay look each name up anew that no process has open. Otherwise
// it would go on showing a file that the host has replaced, and missing one that the host has made.
func DropCachedNames(path string) error {
	context, err := unix.Fspick(unix.AT_FDCWD, path, unix.FSPICK_CLOEXEC)
	if err != nil {
		return err
	}
	defer unix.Close(context)
	return unix.FsconfigReconfigure(context)
}

// Unmount detaches a mount with those below it, and removes its folder. Copies of it in runs go on working.
func Unmount(path string) error {
	if err := unix.Unmount(path, unix.MNT_DETACH); err != nil && !errors.Is(err, unix.EINVAL) {
		return ifPresent(err)
	}
	return os.Remove(path)
}

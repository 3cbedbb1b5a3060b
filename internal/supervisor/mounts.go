package supervisor

import (
	"errors"
	"fmt"
	"io/fs"
	"os"
	"slices"
	"strings"

	"github.com/prometheus/procfs"
	"golang.org/x/sys/unix"
)

const inert = unix.MS_NOSUID | unix.MS_NODEV | unix.MS_NOEXEC

// File systems through which uid 0 steers the kernel, even with no capabilities.
var kernelControls = []string{
	"sysfs", "cgroup", "cgroup2", "debugfs", "tracefs", "securityfs", "configfs", "efivarfs", "pstore", "binfmt_misc", "fusectl",
}

// arrangeMounts shapes the run's view of the files. The host's later mounts still appear.
func arrangeMounts(spec Spec) error {
	if err := mount("", "/", "", unix.MS_REC|unix.MS_SLAVE, ""); err != nil {
		return err
	}
	if err := errors.Join(disarmKernelMounts(), ownProc()); err != nil {
		return err
	}
	// In the host's devpts, the user's other terminals could be read and written.
	if err := mount("devpts", "/dev/pts", "devpts", unix.MS_NOSUID|unix.MS_NOEXEC, "newinstance,ptmxmode=0666,mode=0600"); err != nil {
		return err
	}
	// In a container /dev/ptmx may be a mount from the old devpts.
	if err := ifPresent(mount("/dev/pts/ptmx", "/dev/ptmx", "", unix.MS_BIND, "")); err != nil {
		return err
	}
	// nscd would send the sandbox's queries for it.
	for _, folder := range slices.Concat([]string{"/run/nscd", "/var/run/nscd"}, spec.Hidden[1:]) {
		if err := ifPresent(mount("hidden", folder, "tmpfs", inert|unix.MS_RDONLY, "mode=755")); err != nil {
			return err
		}
	}
	if err := ownResolverFiles(spec.Hidden[0]); err != nil {
		return err
	}
	if spec.CoverSockets {
		return coverSockets(spec.Sockets)
	}
	return nil
}

func mount(source, target, kind string, flags uintptr, options string) error {
	if err := unix.Mount(source, target, kind, flags, options); err != nil {
		return &fs.PathError{Op: "mount", Path: target, Err: err}
	}
	return nil
}

// SpareFolder is in the first hidden folder, and can serve as a Spec's TrustFolder.
const SpareFolder = "tls"

// ownFiles covers a folder with one that holds only some files and empty folders, and cannot be changed.
func ownFiles[Content string | []byte](folder string, files map[string]Content, folders ...string) error {
	if err := mount("hidden", folder, "tmpfs", inert, "mode=755,size=64m"); err != nil {
		return err
	}
	root, err := os.OpenRoot(folder) // a caller chooses the names
	if err != nil {
		return err
	}
	defer root.Close()
	for name, content := range files {
		err = errors.Join(err, root.WriteFile(name, []byte(content), 0o644), root.Chmod(name, 0o644))
	}
	for _, name := range folders {
		err = errors.Join(err, root.Mkdir(name, 0o755))
	}
	return errors.Join(err, makeReadOnly(folder))
}

func ifPresent(err error) error {
	if errors.Is(err, fs.ErrNotExist) {
		return nil
	}
	return err
}

func makeReadOnly(path string) error {
	if err := unix.MountSetattr(unix.AT_FDCWD, path, unix.AT_RECURSIVE|unix.AT_NO_AUTOMOUNT, &unix.MountAttr{Attr_set: unix.MOUNT_ATTR_RDONLY}); err != nil {
		return fmt.Errorf("make %s read-only: %w", path, err)
	}
	return nil
}

var mountEscapes = strings.NewReplacer(`\040`, " ", `\011`, "\t", `\012`, "\n", `\134`, `\`)

func disarmKernelMounts() error {
	mounts, err := procfs.GetMounts()
	if err != nil {
		return err
	}
	for _, m := range slices.Backward(mounts) {
		switch path := mountEscapes.Replace(m.MountPoint); {
		case m.FSType == "bpf", m.FSType == "proc" && !strings.HasPrefix(path+"/", "/proc/"):
			err = unix.Unmount(path, unix.MNT_DETACH)
		case slices.Contains(kernelControls, m.FSType):
			err = makeReadOnly(path)
		}
		// These two mean that another mount covers it, or that it has just gone.
		if err != nil && !errors.Is(err, unix.ENOENT) && !errors.Is(err, unix.EINVAL) {
			return fmt.Errorf("disarm the mount at %s: %w", m.MountPoint, err)
		}
	}
	return nil
}

// ownProc shows only the run's processes, and none of the kernel's knobs as writable.
func ownProc() error {
	if err := mount("proc", "/proc", "proc", inert, ""); err != nil {
		return err
	}
	entries, err := os.ReadDir("/proc")
	if err != nil {
		return err
	}
	for _, entry := range entries {
		info, err := entry.Info()
		if err != nil || entry.Name() == "1" || info.Mode()&fs.ModeSymlink != 0 || (!info.IsDir() && info.Mode()&0o222 == 0) {
			continue
		}
		path := "/proc/" + entry.Name()
		if err := errors.Join(mount(path, path, "", unix.MS_BIND, ""), makeReadOnly(path)); err != nil {
			return err
		}
	}
	return nil
}

// coverSockets reaches only the sockets that are there now, and that have a path.
func coverSockets(except []string) error {
	proc, err := procfs.NewDefaultFS()
	if err != nil {
		return err
	}
	sockets, err := proc.NetUNIX()
	if err != nil {
		return err
	}
	for _, socket := range sockets.Rows {
		info, err := os.Stat(socket.Path)
		if err != nil || info.Mode().Type() != fs.ModeSocket {
			continue
		}
		allowed := slices.ContainsFunc(except, func(path string) bool {
			other, err := os.Stat(path)
			return err == nil && os.SameFile(info, other)
		})
		if !allowed {
			if err := ifPresent(mount(os.DevNull, socket.Path, "", unix.MS_BIND, "")); err != nil {
				return err
			}
		}
	}
	return nil
}

package confine

import (
	"errors"
	"fmt"
	"io/fs"
	"os"
	"slices"
	"strconv"
	"strings"

	"github.com/moby/sys/mountinfo"
	"golang.org/x/sys/unix"
)

var (
	// File systems through which uid 0 steers the kernel, even with no capabilities. A run has them read-only.
	readOnlyKinds = []string{
		"sysfs", "cgroup", "cgroup2", "debugfs", "tracefs", "securityfs", "configfs", "efivarfs", "pstore", "binfmt_misc",
		"fusectl", "selinuxfs", "resctrl",
	}
	// File systems that show the host's pins, processes and terminals. A run has none of the host's.
	absentKinds = []string{"bpf", "proc", "devpts"}
)

// disarmKernelMounts removes the kernel's file systems, or makes them read-only.
// It leaves what is at and below /proc to mountProc, which covers it.
func (r *Mounts) disarmKernelMounts() error {
	// A mount that is removed may have covered another, so this goes on until none is.
	for removed := true; removed; {
		removed = false
		remove := func(mount *os.File) error {
			removed = true
			return r.detach(mount)
		}
		for _, m := range slices.Backward(r.table) {
			var err error
			switch {
			case isWithin(m.Mountpoint, "/proc"), m.Mountpoint == "/dev/pts", m.Mountpoint == "/dev/ptmx":
			case slices.Contains(absentKinds, m.FSType):
				err = changeMount(m, remove)
			case slices.Contains(readOnlyKinds, m.FSType):
				err = changeMount(m, makeReadOnly)
			}
			if err != nil {
				return &fs.PathError{Op: "disarm the mount at", Path: m.Mountpoint, Err: err}
			}
		}
	}
	return nil
}

// detach unmounts by descriptor, because a folder on the mount's path could be swapped for a link to
// another mount. It changes the thread's working directory.
func (r *Mounts) detach(mount *os.File) error {
	if err := r.agentProc.Chdir(); err != nil {
		return err
	}
	return unix.Unmount(fmt.Sprint("thread-self/fd/", mount.Fd()), unix.MNT_DETACH)
}

// mountProc shows only the run's processes, and none of the kernel's knobs as writable.
// What the caller cannot see of its own /proc stays out of sight.
func (r *Mounts) mountProc() error {
	masks, err := r.cloneProcMasks()
	defer CloseAll(masks)
	if err != nil {
		return err
	}
	var options []string
	if slices.ContainsFunc(r.table, isProcOfProcessesOnly) {
		options = append(options, "subset=pid")
	}
	if r.proc, err = newMount("proc", inert, options...); err != nil {
		return err
	}
	if err := attach(r.proc, "/proc", followLink); err != nil {
		return err
	}
	r.reserve("/proc")
	if err := r.lockProc(); err != nil {
		return err
	}
	for _, mask := range masks {
		if err := ifPresent(attach(mask, mask.Name(), coverLink)); err != nil {
			return err
		}
	}
	return nil
}

// makeProcWritable undoes makeAllReadOnly for the run's /proc alone, and not for what is mounted on parts of it.
func (r *Mounts) makeProcWritable() error {
	found, err := os.OpenFile("/proc", unix.O_PATH, 0)
	if err != nil {
		return err
	}
	defer found.Close()
	if !isSameFile(found, r.proc) { // in a chroot, the caller may have put a link there since
		return errors.New("/proc has been replaced")
	}
	return setAttributes(found, 0, unix.MountAttr{Attr_clr: unix.MOUNT_ATTR_RDONLY})
}

func isSameFile(a, b *os.File) bool {
	first, firstErr := a.Stat()
	second, secondErr := b.Stat()
	return firstErr == nil && secondErr == nil && os.SameFile(first, second)
}

// isProcOfProcessesOnly recognises what systemd's ProcSubset=pid mounts.
func isProcOfProcessesOnly(m *mountinfo.Info) bool {
	return m.Mountpoint == "/proc" && slices.Contains(strings.Split(m.VFSOptions, ","), "subset=pid")
}

// cloneProcMasks copies what the caller has mounted over parts of /proc. Each copy is named by its path.
func (r *Mounts) cloneProcMasks() (masks []*os.File, err error) {
	for _, m := range r.table {
		ofKernel := m.FSType == "autofs" || slices.Contains(absentKinds, m.FSType) ||
			slices.Contains(readOnlyKinds, m.FSType)
		if ofKernel || !strings.HasPrefix(m.Mountpoint, "/proc/") {
			continue
		}
		mask, err := cloneMount(unix.AT_FDCWD, m.Mountpoint, 0)
		if errors.Is(err, fs.ErrNotExist) {
			continue
		} else if err != nil {
			return masks, err
		}
		masks = append(masks, mask)
	}
	return masks, nil
}

// lockProc mounts each folder and writable file at the top of /proc over itself, read-only.
func (r *Mounts) lockProc() error {
	// The kernel gives an inner sandbox a /proc only if nothing covers this one. Such a run is not root's, so it can write no knob.
	if r.spec.Nested {
		return nil
	}
	proc := int(r.proc.Fd())
	names, err := r.listProc()
	if err != nil {
		return err
	}
	for _, name := range names {
		var stat unix.Stat_t
		if err := unix.Fstatat(proc, name, &stat, unix.AT_SYMLINK_NOFOLLOW); err != nil {
			continue
		}
		kind := stat.Mode & unix.S_IFMT
		isProcess := name[0] >= '0' && name[0] <= '9' // the one that becomes the command may be there already
		if isProcess || kind == unix.S_IFLNK || (kind != unix.S_IFDIR && stat.Mode&0o222 == 0) {
			continue
		}
		if err := bindReadOnly(proc, name); err != nil {
			return err
		}
	}
	return nil
}

func bindReadOnly(folder int, name string) error {
	mount, err := cloneMount(folder, name, 0)
	if err != nil {
		return err
	}
	defer mount.Close()
	if err := makeReadOnly(mount); err != nil {
		return err
	}
	return unix.MoveMount(int(mount.Fd()), "", folder, name, unix.MOVE_MOUNT_F_EMPTY_PATH)
}

// listProc returns the names at the top of the run's /proc.
func (r *Mounts) listProc() ([]string, error) {
	fd, err := unix.Openat(int(r.proc.Fd()), ".", unix.O_RDONLY|unix.O_DIRECTORY|unix.O_CLOEXEC, 0)
	if err != nil {
		return nil, err
	}
	folder := os.NewFile(uintptr(fd), "/proc")
	defer folder.Close()
	return folder.Readdirnames(0)
}

// ProcessStats returns the text of /proc/PID/stat for each process of the run but the first.
func (r *Mounts) ProcessStats() (stats []string) {
	entries, _ := r.listProc()
	for _, entry := range entries {
		if pid, err := strconv.Atoi(entry); err != nil || pid == 1 {
			continue
		}
		fd, err := unix.Openat(int(r.proc.Fd()), entry+"/stat", unix.O_RDONLY|unix.O_CLOEXEC, 0)
		if err != nil {
			continue
		}
		file := os.NewFile(uintptr(fd), "stat")
		stat, _ := readAll(file)
		file.Close()
		stats = append(stats, string(stat))
	}
	return stats
}

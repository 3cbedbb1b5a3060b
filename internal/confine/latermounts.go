package confine

import (
	"errors"
	"os"
	"slices"

	"github.com/moby/sys/mountinfo"
	"golang.org/x/sys/unix"
)

// The kernel could propagate the caller's later mounts to a run, but a proc or sysfs would then be
// writable until someone noticed. So propagation is off, and the supervisor copies each mount
// once it has looked at it. Only autofs goes on propagating, since a program waits for its mounts.

// stopPropagation makes this thread's mounts private, and returns them as they are from then on.
func (r *Mounts) stopPropagation() (mountTable, error) {
	table, err := readTable(r.agentProc)
	if err != nil {
		return nil, err
	}
	if !slices.ContainsFunc(table, propagates) {
		return table, nil
	}
	if slices.ContainsFunc(table, isAutomountPoint) {
		err = makePrivateButAutofs(table)
	} else {
		err = unix.Mount("", "/", "", unix.MS_REC|unix.MS_PRIVATE, "")
	}
	if err != nil {
		return nil, err
	}
	return readTable(r.agentProc)
}

// isAutomountPoint recognises autofs.
// It leaves out the one that systemd keeps in /proc, which the run's own covers.
func isAutomountPoint(m *mountinfo.Info) bool {
	return m.FSType == "autofs" && !isWithin(m.Mountpoint, "/proc")
}

func makePrivateButAutofs(table mountTable) error {
	for _, m := range table {
		if !propagates(m) || isAutomountPoint(m) {
			continue
		}
		if err := changeMount(m, makePrivate); err != nil {
			return err
		}
	}
	return nil
}

// propagates reports whether a mount receives the mounts that are made on another.
func propagates(m *mountinfo.Info) bool { return m.Optional != "" && m.Optional != "unbindable" }

func makePrivate(mount *os.File) error {
	return setAttributes(mount, 0, unix.MountAttr{Propagation: unix.MS_PRIVATE})
}

// followCaller repeats the caller's mounts and unmounts in the run. It starts from the text of an earlier table.
// What it fails to copy stays absent.
func (r *Mounts) followCaller(known []byte) {
	for {
		watched := []unix.PollFd{{Fd: int32(r.caller.Table.Fd()), Events: unix.POLLPRI}}
		if _, err := unix.Poll(watched, -1); errors.Is(err, unix.EINTR) {
			continue
		} else if err != nil {
			return
		}
		current, err := readAll(r.caller.Table)
		if err != nil {
			return
		}
		before, beforeErr := parseTable(known)
		after, afterErr := parseTable(current)
		if beforeErr != nil || afterErr != nil {
			continue
		}
		r.repeatChanges(before, after)
		known = current
	}
}

func (r *Mounts) repeatChanges(before, after mountTable) {
	for _, m := range slices.Backward(before.without(after)) {
		if r.mayChange(m) {
			_ = r.do(func() error { return r.unmount(m) })
			_ = r.host.do(func() error { return r.unmount(m) })
		}
	}
	for _, m := range after.without(before) {
		parent := after.find(m.Parent)
		switch {
		case parent != nil && parent.FSType == "autofs":
			_ = r.host.do(func() error { return r.adoptAutomount(m) })
			_ = r.do(func() error { return r.adoptAutomount(m) })
			_ = r.repeatInOwnView(m)
		case r.mayChange(m):
			_ = r.copyMount(m)
		}
	}
}

// without returns the mounts that another table lacks, each after those on shorter paths.
func (t mountTable) without(other mountTable) mountTable {
	rest := slices.DeleteFunc(slices.Clone(t), func(m *mountinfo.Info) bool {
		twin := other.find(m.ID)
		// The id alone is not enough, because the kernel reuses ids.
		return twin != nil && twin.Parent == m.Parent && sameSource(twin, m) && twin.Mountpoint == m.Mountpoint
	})
	slices.SortStableFunc(rest, func(a, b *mountinfo.Info) int { return len(a.Mountpoint) - len(b.Mountpoint) })
	return rest
}

func sameSource(a, b *mountinfo.Info) bool {
	return a.Major == b.Major && a.Minor == b.Minor && a.Root == b.Root
}

// mayChange reports whether a mount of the caller's may come to the run, or go from it.
func (r *Mounts) mayChange(m *mountinfo.Info) bool {
	touches := func(path string) bool { return isWithin(path, m.Mountpoint) || isWithin(m.Mountpoint, path) }
	shows := func(file hiddenFile) bool { return file.shownBy(m) != "" }
	return !slices.Contains(absentKinds, m.FSType) &&
		!slices.ContainsFunc(r.reserved, touches) &&
		!slices.ContainsFunc(r.hidden, shows)
}

// copyMount brings a mount of the caller's to the run. It is read-only before it arrives, if its kind must be.
func (r *Mounts) copyMount(m *mountinfo.Info) error {
	var copied *os.File
	err := r.caller.do(func() (err error) {
		copied, err = r.cloneCallers(m)
		return err
	})
	if err != nil {
		return err
	}
	defer copied.Close()
	attributes := unix.MountAttr{Propagation: unix.MS_PRIVATE}
	if m.FSType == "autofs" {
		attributes.Propagation = unix.MS_SLAVE
	}
	if slices.Contains(readOnlyKinds, m.FSType) || isWithin(m.Mountpoint, "/sys") {
		attributes.Attr_set = unix.MOUNT_ATTR_RDONLY
	}
	if err := setAttributes(copied, 0, attributes); err != nil {
		return err
	}
	if err := r.host.do(func() error { return r.attachCopy(copied, m) }); err != nil {
		return err
	}
	return r.repeatInOwnView(m)
}

// repeatInOwnView brings a mount from the host's view to the run's, if those are two.
// It is read-only unless the folder that it arrives in is shared for writing.
func (r *Mounts) repeatInOwnView(m *mountinfo.Info) error {
	if r.host == r.View || !r.mayChange(m) {
		return nil
	}
	r.sharing.Lock()
	defer r.sharing.Unlock()
	wanted := Mount{Path: m.Mountpoint, From: m.Mountpoint}
	if !r.isSharedForWriting(m.Mountpoint) {
		wanted.Attributes = unix.MOUNT_ATTR_RDONLY
	}
	sources, err := r.cloneSources([]Mount{wanted})
	defer CloseAll(sources)
	if err != nil || sources[0] == nil {
		return err
	}
	return r.do(func() error { return r.attachCopy(sources[0], m) })
}

func (r *Mounts) cloneCallers(m *mountinfo.Info) (*os.File, error) {
	original, err := openMount(m)
	if err != nil {
		return nil, err
	}
	defer original.Close()
	// Its id may have passed to a mount of another kind since the table was read. While it is open, it cannot.
	current, err := r.callersMount(m.ID)
	if err != nil {
		return nil, err
	}
	if current == nil || !sameSource(current, m) || current.FSType != m.FSType {
		return nil, errCovered
	}
	return cloneMount(int(original.Fd()), "", 0)
}

func (r *Mounts) attachCopy(copied *os.File, of *mountinfo.Info) error {
	table, err := readTable(r.agentProc)
	if err != nil {
		return err
	}
	// A mount looks new when a folder above it is renamed, but then the run has it already.
	isPresent := slices.ContainsFunc(table, func(m *mountinfo.Info) bool {
		return m.Mountpoint == of.Mountpoint && sameSource(m, of)
	})
	if isPresent {
		return nil
	}
	return attachWithoutLinks(copied, of.Mountpoint)
}

// callersMount returns the mount that has an id now, or nil.
func (r *Mounts) callersMount(id int) (*mountinfo.Info, error) {
	text, err := readAll(r.caller.Table)
	if err != nil {
		return nil, err
	}
	table, err := parseTable(text)
	return table.find(id), err
}

// unmount removes the run's copy of a mount, unless that would uncover another, which has not been disarmed.
func (r *Mounts) unmount(gone *mountinfo.Info) error {
	table, err := readTable(r.agentProc)
	if err != nil {
		return err
	}
	there := slices.DeleteFunc(table, func(m *mountinfo.Info) bool { return !isWithin(m.Mountpoint, gone.Mountpoint) })
	if len(there) != 1 || there[0].Mountpoint != gone.Mountpoint || !sameSource(there[0], gone) {
		return nil
	}
	return changeMount(there[0], r.detach)
}

// adoptAutomount stops propagation into a mount that the kernel has brought through autofs.
func (r *Mounts) adoptAutomount(arrived *mountinfo.Info) error {
	table, err := readTable(r.agentProc)
	if err != nil {
		return err
	}
	for _, m := range table {
		if m.Mountpoint == arrived.Mountpoint && m.FSType != "autofs" {
			return changeMount(m, makePrivate)
		}
	}
	return nil
}

package cgroup

import (
	"fmt"

	"golang.org/x/sys/unix"
)

// Keep makes g impossible to remove, until Release. It gives it an empty child with a mount
// on it: a cgroup with a child cannot be removed, and neither can a folder with a mount.
func (g Group) Keep(name string) error {
	child := g.Child(name)
	if err := child.Create(); err != nil {
		return err
	}
	if !child.IsCgroup() {
		return nil // it has its mount
	}
	if err := unix.Mount("openshell", string(child), "tmpfs", unix.MS_RDONLY|unix.MS_NOSUID|unix.MS_NODEV|unix.MS_NOEXEC, "size=4k,mode=555"); err != nil {
		return fmt.Errorf("keep the cgroup %s from being removed: %w", g, err)
	}
	return nil
}

// Release undoes Keep.
func (g Group) Release(name string) error {
	child := g.Child(name)
	_ = unix.Unmount(string(child), unix.MNT_DETACH) // if it is needed and fails, so does the removal
	return child.Remove()
}

// IsCgroup reports whether g is the folder of a cgroup that exists.
func (g Group) IsCgroup() bool {
	var filesystem unix.Statfs_t
	return unix.Statfs(string(g)+"/.", &filesystem) == nil && filesystem.Type == unix.CGROUP2_SUPER_MAGIC
}

package confine

import (
	"os"

	"golang.org/x/sys/unix"
)

// mountReadOnlyEntries makes the entries of a filesystem_policy read-only that are inside a writable one.
// It skips a path that root cannot open. The exec stage then refuses to start, if the command's user can.
func (r *Mounts) mountReadOnlyEntries() error {
	if r.spec.Filesystem == nil {
		return nil
	}
	listed := r.spec.Filesystem.resolve(r.spec.User.Uid)
	paths := listed.mountPoints()
	// All are copied first, so that a writable entry is as writable as the caller has it.
	copies := make([]*os.File, len(paths))
	defer CloseAll(copies)
	for i, path := range paths {
		copies[i], _ = cloneTree(path)
	}
	for i, path := range paths {
		if copies[i] == nil {
			continue
		}
		if !listed.isWritable(path) {
			r.reserved = append(r.reserved, path)
			if err := makeReadOnly(copies[i]); err != nil {
				return err
			}
		}
		if err := attachWithoutLinks(copies[i], path); err != nil {
			return err
		}
	}
	return nil
}

// cloneTree makes a bind mount of a path with the mounts below it. It is not attached anywhere yet.
func cloneTree(path string) (*os.File, error) {
	file, err := openWithoutLinks(path)
	if err != nil {
		return nil, err
	}
	defer file.Close()
	return cloneMount(int(file.Fd()), "", unix.AT_RECURSIVE)
}

func isOnReadOnlyMount(file *os.File) bool {
	var stat unix.Statfs_t
	return unix.Fstatfs(int(file.Fd()), &stat) == nil && stat.Flags&unix.ST_RDONLY != 0
}

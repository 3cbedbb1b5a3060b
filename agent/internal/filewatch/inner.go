package filewatch

import (
	"fmt"
	"strconv"
	"strings"

	"golang.org/x/sys/unix"
)

// TraceInnerWrites is for as long as a run can make mounts of its own, and so write a file under any path.
// Until stop is called, a write through a mount other than the host's is looked up in the covered folders.
func (w *Watcher) TraceInnerWrites() (stop func()) {
	if w == nil {
		return func() {}
	}
	w.mu.Lock()
	defer w.mu.Unlock()
	w.tracers++
	return func() {
		w.Sync()
		w.mu.Lock()
		defer w.mu.Unlock()
		w.tracers--
	}
}

// MayMissWrites reports whether a run can now write a file unseen, so that the host's write need not be the only one.
// An inner sandbox can mount an overlay, and older kernels send no event for the files in its layers.
func (w *Watcher) MayMissWrites() bool {
	if w == nil {
		return false
	}
	w.mu.Lock()
	defer w.mu.Unlock()
	return w.tracers > 0 && !reportsOverlayWrites()
}

func reportsOverlayWrites() bool {
	var system unix.Utsname
	var major, minor int
	_ = unix.Uname(&system) // it cannot fail
	_, err := fmt.Sscanf(unix.ByteSliceToString(system.Release[:]), "%d.%d", &major, &minor)
	return err == nil && (major > 6 || (major == 6 && minor >= 6))
}

// pathOnHost returns the path in a covered folder of the file that a descriptor has open, or "".
// It opens the file anew by its handle, through the host's mount.
func (w *Watcher) pathOnHost(descriptors, fd int, id ID, mount uint64) string {
	handle, _, err := unix.NameToHandleAt(fd, "", unix.AT_EMPTY_PATH)
	if err != nil {
		return ""
	}
	for _, s := range w.subscriptions {
		for _, folder := range s.covered {
			if folder.mount == mount {
				return ""
			}
			if path := folder.pathOf(descriptors, handle, id); s.covers(path) {
				return path
			}
		}
	}
	return ""
}

func (c coveredFolder) pathOf(descriptors int, handle unix.FileHandle, id ID) string {
	folder, err := unix.Openat(int(c.file.Fd()), ".", unix.O_RDONLY|unix.O_DIRECTORY|unix.O_CLOEXEC, 0) // O_PATH will not do
	if err != nil {
		return ""
	}
	defer unix.Close(folder)
	fd, err := unix.OpenByHandleAt(folder, handle, unix.O_PATH|unix.O_CLOEXEC)
	if err != nil {
		return ""
	}
	defer unix.Close(fd)
	if stamp, _, err := statx(fd, ""); err != nil || stamp.ID != id { // the handle is from another file system
		return ""
	}
	return pathOfDescriptor(descriptors, fd)
}

// pathOfDescriptor reads a link in /proc/self/fd, which descriptors has open. A path that is too long is in no folder.
func pathOfDescriptor(descriptors, fd int) string {
	var buffer [unix.PathMax]byte
	n, _ := unix.Readlinkat(descriptors, strconv.Itoa(fd), buffer[:])
	return strings.TrimSuffix(string(buffer[:max(n, 0)]), " (deleted)")
}

package confine

import (
	"fmt"
	"io/fs"
	"os"
	"path/filepath"
	"slices"
	"strings"

	"github.com/moby/sys/mountinfo"
	"github.com/prometheus/procfs"
	"golang.org/x/sys/unix"
)

// A hiddenFile is a folder or socket of the agent's view that a run must not reach. It is known by
// its place in its file system, because bind mounts may show it under other paths.
type hiddenFile struct {
	path         string // as it was looked up
	major, minor int
	inFilesystem string
	info         fs.FileInfo
}

// locate looks paths up in this thread's view, whose mounts are given. It leaves out those that do not exist.
func locate(paths []string, mounts mountTable) (files []hiddenFile) {
	for _, path := range paths {
		resolved, err := filepath.EvalSymlinks(path)
		if err != nil {
			continue
		}
		file, err := openWithoutLinks(resolved)
		if err != nil {
			continue
		}
		info, statErr := file.Stat()
		id, idErr := mountID(file)
		file.Close()
		if m := mounts.find(id); m != nil && statErr == nil && idErr == nil {
			inFilesystem := filepath.Join(m.Root, strings.TrimPrefix(resolved, m.Mountpoint))
			files = append(files, hiddenFile{path, m.Major, m.Minor, inFilesystem, info})
		}
	}
	return files
}

// shownBy returns the path at which a mount shows the file or a part of it, or "".
func (h hiddenFile) shownBy(m *mountinfo.Info) string {
	switch {
	case m.Major != h.major || m.Minor != h.minor:
		return ""
	case isWithin(m.Root, h.inFilesystem):
		return m.Mountpoint
	case isWithin(h.inFilesystem, m.Root):
		return filepath.Join(m.Mountpoint, strings.TrimPrefix(h.inFilesystem, m.Root))
	}
	return ""
}

// hideEverywhere covers each path at which the mounts show a file, but for one, and returns those paths.
func (h hiddenFile) hideEverywhere(mounts mountTable, except string) (covered []string, err error) {
	for _, m := range mounts {
		path := h.shownBy(m)
		if path == "" || path == except {
			continue
		}
		file, err := openWithoutLinks(path)
		if err != nil { // another mount is in the way
			continue
		}
		id, err := mountID(file)
		file.Close()
		if err != nil {
			return nil, err
		}
		if id != m.ID {
			continue
		}
		if err := hide(path); err != nil {
			return nil, err
		}
		covered = append(covered, path)
	}
	return covered, nil
}

// hide covers a folder with an empty one, and another file with /dev/null.
func hide(path string) error {
	info, err := os.Stat(path)
	if err != nil {
		return ifPresent(err)
	}
	var cover *os.File
	if info.IsDir() {
		cover, err = newMount("tmpfs", inert|unix.MOUNT_ATTR_RDONLY, "mode=755")
	} else {
		cover, err = cloneMount(unix.AT_FDCWD, os.DevNull)
	}
	if err != nil {
		return fmt.Errorf("hide %s: %w", path, err)
	}
	defer cover.Close()
	return ifPresent(attach(cover, path, followLink))
}

// boundSockets returns the paths to which the host's Unix sockets are bound now, as their owners named them.
func boundSockets() (paths []string, err error) {
	proc, err := procfs.NewDefaultFS()
	if err != nil {
		return nil, err
	}
	sockets, err := proc.NetUNIX()
	if err != nil {
		return nil, err
	}
	for _, socket := range sockets.Rows {
		if filepath.IsAbs(socket.Path) {
			paths = append(paths, socket.Path)
		}
	}
	slices.Sort(paths)
	return slices.Compact(paths), nil
}

// hideSockets covers those of the files that are sockets, but for the allowed paths.
func hideSockets(files []hiddenFile, mounts mountTable, allowed []string) error {
	for _, file := range files {
		isAllowed := slices.ContainsFunc(allowed, func(path string) bool {
			other, err := os.Stat(path)
			return err == nil && os.SameFile(file.info, other)
		})
		if isAllowed || file.info.Mode().Type() != fs.ModeSocket {
			continue
		}
		if _, err := file.hideEverywhere(mounts, ""); err != nil {
			return err
		}
	}
	return nil
}

package confine

import (
	"fmt"
	"io/fs"
	"os"
	"path/filepath"
	"slices"
	"strings"

	"github.com/moby/sys/mountinfo"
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

// Alias is another path of a file, or of a part of it.
type Alias struct {
	// Path shows what is at Of.
	Path, Of string
}

// Aliases returns the other paths that this thread's mounts give to a file, whose path has no links.
func Aliases(path string, mounts []*mountinfo.Info) (aliases []Alias) {
	for _, h := range locate([]string{path}, mounts) {
		for _, m := range mounts {
			alias := Alias{h.shownBy(m), path}
			if alias.Path == "" || isWithin(alias.Path, path) || !isOnMount(alias.Path, m) {
				continue
			}
			if part, isPart := strings.CutPrefix(m.Root, h.inFilesystem+"/"); isPart {
				alias.Of += "/" + part
			}
			aliases = append(aliases, alias)
		}
	}
	return aliases
}

// isOnMount is false if another mount is in the way.
func isOnMount(path string, m *mountinfo.Info) bool {
	file, err := openWithoutLinks(path)
	if err != nil {
		return false
	}
	defer file.Close()
	id, err := mountID(file)
	return err != nil || id == m.ID
}

// hideEverywhere covers each path at which the mounts show a file, but for one, and returns those paths.
func (h hiddenFile) hideEverywhere(mounts mountTable, except string) (covered []string, err error) {
	for _, m := range mounts {
		path := h.shownBy(m)
		if path == "" || path == except || !isOnMount(path, m) {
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
		cover, err = cloneMount(unix.AT_FDCWD, os.DevNull, 0)
	}
	if err != nil {
		return fmt.Errorf("hide %s: %w", path, err)
	}
	defer cover.Close()
	return ifPresent(attach(cover, path, followLink))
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

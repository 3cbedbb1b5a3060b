package project

import (
	"io"
	"io/fs"
	"os"
	"path/filepath"
	"strings"

	"golang.org/x/sys/unix"
)

// open follows no link in any part of a path, and does not wait for a FIFO.
func open(path string, flags uint64) (*os.File, error) {
	how := unix.OpenHow{Flags: flags | unix.O_CLOEXEC, Resolve: unix.RESOLVE_NO_SYMLINKS}
	if flags&unix.O_PATH == 0 {
		how.Flags |= unix.O_NONBLOCK | unix.O_NOCTTY
	}
	fd, err := unix.Openat2(unix.AT_FDCWD, path, &how)
	if err != nil {
		return nil, err
	}
	return os.NewFile(uintptr(fd), path), nil
}

// readFile returns the first bytes of a regular file, or nothing.
func readFile(path string, limit int64) []byte {
	if info, err := os.Lstat(path); err != nil || !info.Mode().IsRegular() {
		return nil
	}
	file, err := open(path, unix.O_RDONLY)
	if err != nil {
		return nil
	}
	defer file.Close()
	content, _ := io.ReadAll(io.LimitReader(file, limit))
	return content
}

// readLine returns a file that holds one path, as git trims it.
func readLine(path string) string {
	return strings.TrimRight(string(readFile(path, 2*unix.PathMax)), "\r\n")
}

// subfolders returns the paths of the folders among a folder's first entries.
func subfolders(folder string, limit int) (paths []string) {
	file, err := open(folder, unix.O_RDONLY|unix.O_DIRECTORY)
	if err != nil {
		return nil
	}
	defer file.Close()
	entries, _ := file.ReadDir(limit)
	for _, entry := range entries {
		if entry.Type() == fs.ModeDir {
			paths = append(paths, filepath.Join(folder, entry.Name()))
		}
	}
	return paths
}

func exists(path string) bool {
	_, err := os.Lstat(path)
	return err == nil
}

// existsWithoutLinks reports whether a path leads to something, and no part of it is a link.
func existsWithoutLinks(path string) bool {
	file, err := open(path, unix.O_PATH)
	if err == nil {
		file.Close()
	}
	return err == nil
}

// join resolves a path that may be relative to a folder, by its text.
func join(folder, path string) string {
	if filepath.IsAbs(path) {
		return filepath.Clean(path)
	}
	return filepath.Join(folder, path)
}

package privatecopy

import (
	"errors"
	"io"
	"io/fs"
	"os"
	"slices"
	"strings"

	"golang.org/x/sys/unix"
)

// ErrChanged means that an entry is no longer the version that was asked for.
var ErrChanged = errors.New("a running command has changed it meanwhile")

// Reader is who wants a file's content.
type Reader struct {
	UID    uint32
	Groups []uint32
}

// Read calls send for each piece of a regular file, in order, and passes over its holes.
// If the file is not that version from start to end, it returns ErrChanged.
//
// Renaming a file copies it up, also for a user who may not read it. So Read checks the permissions.
func (l Layer) Read(reader Reader, path string, version uint64, send func(offset int64, data []byte) error) error {
	upper, err := l.openUpper()
	if err != nil {
		return changedIfGone(err)
	}
	defer upper.Close()
	handle, err := upper.openAt(path, unix.O_PATH) // which would not open a FIFO or a device
	if err != nil {
		return changedIfGone(err)
	}
	defer handle.Close()
	entry := folder{handle}
	before, err := entry.stat("")
	switch {
	case err != nil:
		return err
	case !before.is(unix.S_IFREG), before.version() != version:
		return ErrChanged
	case !reader.mayRead(entry, before):
		return fs.ErrPermission
	}
	// O_NONBLOCK, so that a lease on the file cannot hold the agent.
	file, err := os.OpenFile(entry.procPath(), os.O_RDONLY|unix.O_NOATIME|unix.O_NONBLOCK, 0)
	if err != nil {
		return err
	}
	defer file.Close()
	if err := sendData(file, int64(before.Size), send); err != nil {
		return err
	}
	after, err := entry.stat("")
	if err == nil && after.version() != version {
		return ErrChanged
	}
	return err
}

// Holds reports whether the layer has a small regular file at a path of the host, whose content passes a test.
func (l Layer) Holds(path string, test func(content string) bool) bool {
	const maxBytes = 1 << 20
	upper, err := l.openUpper()
	if err != nil {
		return false
	}
	defer upper.Close()
	if !isWithin(path, l.Path) {
		return false
	}
	handle, err := upper.openAt(strings.TrimPrefix(path[len(l.Path):], "/"), unix.O_PATH)
	if err != nil {
		return false
	}
	defer handle.Close()
	entry := folder{handle}
	if s, err := entry.stat(""); err != nil || !s.is(unix.S_IFREG) || s.Size > maxBytes {
		return false
	}
	file, err := os.OpenFile(entry.procPath(), os.O_RDONLY|unix.O_NOATIME|unix.O_NONBLOCK, 0)
	if err != nil {
		return false
	}
	defer file.Close()
	content, err := io.ReadAll(io.LimitReader(file, maxBytes))
	return err == nil && test(string(content))
}

func changedIfGone(err error) error {
	if isGone(err) {
		return ErrChanged
	}
	return err
}

// mayRead errs on the closed side for another user's file that has an access control list.
func (r Reader) mayRead(entry folder, s status) bool {
	if r.UID == 0 || r.UID == s.Uid {
		return true
	}
	if _, err := unix.Getxattr(entry.procPath(), "system.posix_acl_access", nil); err == nil {
		return false
	}
	if slices.Contains(r.Groups, s.Gid) {
		return s.Mode&unix.S_IRGRP != 0
	}
	return s.Mode&unix.S_IROTH != 0
}

func sendData(file *os.File, size int64, send func(offset int64, data []byte) error) error {
	const maxPiece = 256 << 10
	for offset := int64(0); offset < size; {
		start, err := file.Seek(offset, unix.SEEK_DATA)
		if errors.Is(err, unix.ENXIO) { // the rest is a hole
			return nil
		} else if err != nil {
			return err
		}
		end, err := file.Seek(start, unix.SEEK_HOLE)
		if err != nil || start >= size {
			return ErrChanged
		}
		for offset, end = start, min(end, size); offset < end; {
			data := make([]byte, min(end-offset, maxPiece))
			if _, err := file.ReadAt(data, offset); errors.Is(err, io.EOF) {
				return ErrChanged
			} else if err != nil {
				return err
			}
			if err := send(offset, data); err != nil {
				return err
			}
			offset += int64(len(data))
		}
	}
	return nil
}

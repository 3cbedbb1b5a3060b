package privatecopy

import (
	"errors"
	"io/fs"
	"maps"
	"os"
	"path/filepath"
	"time"

	"golang.org/x/sys/unix"
)

// cacheLevels is how far Settle goes into a cache, which may be huge.
const cacheLevels = 2

// Settle is called at the end of a run that may have written to the layer, which may still be mounted.
// since is when that run began, or an earlier one that is still running with the layer.
//
// It records when each path was first changed, so that a later edit on the host is never overwritten unasked.
// And it lets each new folder merge with one that the host makes later, from the next mount on.
// It reads only the folders that the host has too, and only the top of those for which isCache is true.
func (l Layer) Settle(since time.Time, isCache func(path string) bool) error {
	return l.settle(since, isCache, nil)
}

// settle also starts new records for the paths that have just been taken.
func (l Layer) settle(since time.Time, isCache func(path string) bool, taken Versions) error {
	upper, err := l.openUpper()
	if isGone(err) {
		return nil
	} else if err != nil {
		return err
	}
	defer upper.Close()
	lock, err := l.lockRecords()
	if err != nil {
		return err
	}
	defer lock.Close()
	s := &settling{layer: l, since: since, isCache: isCache, old: l.loadRecords(), current: records{}}
	if err := s.visit(upper, "", nil, 0); err != nil {
		return err
	}
	now := time.Now().Round(0)
	for path := range taken {
		if earlier, isRecorded := s.current[path]; isRecorded {
			s.current[path] = record{Since: now, IsDeleted: earlier.IsDeleted}
		}
	}
	if maps.Equal(s.old, s.current) {
		return nil
	}
	return l.saveRecords(s.current)
}

// settling is the state of one call of Settle.
type settling struct {
	layer        Layer
	since        time.Time
	isCache      func(path string) bool
	old, current records
}

// visit records the entries of a folder that merges with the host's. inherited is the
// record that the folder had before it did so, or nil.
func (s *settling) visit(f folder, folderPath string, inherited *record, levelsInCache int) error {
	if levelsInCache > 0 || s.isCache(filepath.Join(s.layer.Path, folderPath)) {
		levelsInCache++
	}
	if levelsInCache > cacheLevels {
		if inherited != nil {
			s.current[folderPath] = *inherited
		}
		return nil
	}
	entries, err := f.list()
	if err != nil && !isGone(err) {
		return err
	}
	for _, entry := range entries {
		path, known := filepath.Join(folderPath, entry.Name()), inherited
		if own, isRecorded := s.old[path]; isRecorded {
			known = &own
		}
		if !entry.IsDir() || !s.merge(f, entry.Name(), path) {
			s.record(f, entry, path, known)
			continue
		}
		inner, err := f.open(entry.Name())
		if err == nil {
			err = s.visit(inner, path, known, levelsInCache)
			inner.Close()
		}
		if err != nil && !isGone(err) {
			return err
		}
	}
	return nil
}

func (s *settling) record(f folder, entry fs.DirEntry, path string, known *record) {
	if known == nil {
		found, err := f.stat(entry.Name())
		if err != nil {
			return
		}
		_, err = s.onHost(path)
		known = &record{Since: firstChange(found, s.since).Round(0), WasAbsent: isGone(err)}
	}
	s.current[path] = record{known.Since, known.WasAbsent, entry.Type()&fs.ModeCharDevice != 0}
}

// merge reports whether a folder merges with one of the host's. Overlayfs marks every new folder as opaque,
// to save look-ups. merge undoes that, unless the folder took the place of one that the host still has.
func (s *settling) merge(f folder, name, path string) bool {
	host, err := s.onHost(path)
	switch {
	case errors.Is(err, errOtherFolder):
		return f.has(name, originAttribute) && !f.replacesHosts(name)
	case f.has(name, redirectAttribute), err != nil && !isGone(err):
		return false
	}
	isOnHost := err == nil && host.isFolder()
	if !f.isOpaque(name) {
		return isOnHost
	}
	// Renaming gives a folder a new place and no new birth, so only an unmoved one is known to be older than the host's.
	own, ownErr := f.stat(name)
	cameLater := ownErr == nil && host.Mask&unix.STATX_BTIME != 0 && host.born().After(own.born()) &&
		(s.old[path].WasAbsent || host.born().After(timeOf(own.Ctime)))
	if isOnHost && !cameLater {
		return false
	}
	return unix.Lremovexattr(f.pathOf(name), opaqueAttribute) == nil && isOnHost
}

var errOtherFolder = errors.New("the layer lies over a folder that only its caller has")

// onHost describes what the host has at a path below the layer's. It follows no link.
func (s *settling) onHost(path string) (status, error) {
	if s.layer.ID() != layerID(s.layer.Path, "") {
		return status{}, errOtherFolder
	}
	how := unix.OpenHow{Flags: unix.O_PATH | unix.O_NOFOLLOW | unix.O_CLOEXEC, Resolve: unix.RESOLVE_NO_SYMLINKS}
	fd, err := unix.Openat2(unix.AT_FDCWD, filepath.Join(s.layer.Path, path), &how)
	if err != nil {
		return status{}, err
	}
	entry := folder{os.NewFile(uintptr(fd), path)}
	defer entry.Close()
	return entry.stat("")
}

package privatecopy

import (
	"os"
	"path/filepath"
	"slices"
	"time"

	"golang.org/x/sys/unix"
)

const (
	// maxNamed is the most paths that ChangedSince returns.
	maxNamed = 20
	// leastSteps is how many files and folders it looks at whatever the time, so that a busy machine still searches a small layer.
	leastSteps = 500
)

// ChangedSince returns what a run that began at start has added, changed or deleted, as the host's paths.
// It returns the first few, nearest to the top first, and how many there are. A new folder counts once, and ends in a slash.
//
// Call it before [Layer.Settle]. It does not look at or below a path for which skip is true.
// In a large layer it stops at the deadline, and then isComplete is false.
func (l Layer) ChangedSince(start, deadline time.Time, skip func(path string) bool) (paths []string, count int, isComplete bool) {
	upper, err := l.openUpper()
	if err != nil {
		return nil, 0, isGone(err)
	}
	defer upper.Close()
	s := &search{layer: l, upper: upper, start: byFileClock(start), deadline: deadline, skip: skip, isComplete: true}
	s.queue = []queued{{path: "."}}
	for len(s.queue) > 0 && s.mayStep() {
		next := s.queue[0]
		s.queue = s.queue[1:]
		s.read(next)
	}
	slices.Sort(s.paths)
	return s.paths, s.count, s.isComplete
}

// byFileClock returns the earliest time that a file can bear which was changed at t.
// The kernel stamps files with the time of its last tick, and a tick may come late.
func byFileClock(t time.Time) time.Time {
	tick := unix.NsecToTimespec(int64(10 * time.Millisecond))
	_ = unix.ClockGetres(unix.CLOCK_REALTIME_COARSE, &tick)
	return t.Add(-2 * time.Duration(tick.Nano()))
}

// search is the state of one call of ChangedSince.
type search struct {
	layer           Layer
	upper           folder
	start, deadline time.Time
	skip            func(path string) bool

	queue      []queued
	paths      []string
	count      int
	steps      int
	isComplete bool
	// records is nil until it is needed.
	records records
}

// queued is a folder that is yet to be read.
type queued struct {
	// path is relative to the upper folder.
	path string
	// within is the outermost new folder that it is in, itself included, or nil.
	within *newFolder
}

// newFolder is a folder that the run made. It is named once something is found in it that is not skipped.
type newFolder struct {
	path    string
	isNamed bool
}

func (s *search) mayStep() bool {
	s.steps++
	if s.steps > leastSteps && time.Now().After(s.deadline) {
		s.isComplete = false
		return false
	}
	return true
}

func (s *search) isRecent(t time.Time) bool {
	if t.Nanosecond() == 0 { // some file systems keep whole seconds
		return t.Unix() >= s.start.Unix()
	}
	return !t.Before(s.start)
}

func (s *search) name(path string) {
	s.count++
	if len(s.paths) < maxNamed {
		s.paths = append(s.paths, path)
	}
}

func (s *search) nameFolder(f *newFolder) {
	f.isNamed = true
	s.name(f.path + "/")
}

func (s *search) read(q queued) {
	if q.within != nil && q.within.isNamed {
		return
	}
	f, err := s.upper.open(q.path)
	if err != nil {
		s.isComplete = s.isComplete && isGone(err)
		return
	}
	defer f.Close()
	self, _ := f.stat("")
	hasNewNames, isEmpty := s.isRecent(timeOf(self.Ctime)), true
	for name, err := range f.names() {
		if err != nil || !s.mayStep() {
			s.isComplete = false
			return
		}
		isEmpty = false
		s.look(f, q, name, hasNewNames)
		if q.within != nil && q.within.isNamed {
			return
		}
	}
	if isEmpty && q.within != nil && q.within.path == filepath.Join(s.layer.Path, q.path) {
		s.nameFolder(q.within)
	}
}

// look names an entry of f, or queues it, or passes over it.
func (s *search) look(f folder, q queued, name string, hasNewNames bool) {
	inner := queued{filepath.Join(q.path, name), q.within}
	path := filepath.Join(s.layer.Path, inner.path)
	if s.skip(path) {
		return
	}
	entry, err := f.stat(name)
	isRecent := s.isRecent(timeOf(entry.Ctime))
	switch {
	case err != nil, entry.is(unix.S_IFSOCK), entry.is(unix.S_IFIFO): // these hold nothing
	case entry.isFolder() && q.within == nil && isRecent && hasNewNames:
		s.lookAtFolder(f, name, entry, inner)
	case entry.isFolder():
		s.queue = append(s.queue, inner)
	case q.within != nil:
		s.nameFolder(q.within)
	case !isRecent:
	case entry.isWhiteout():
		// Whiteouts are links to one inode, so each new one renews the time of all.
		if hasNewNames && !s.wasDeleted(inner.path) {
			s.name(path)
		}
	case !f.has(name, originAttribute) || !isAsOnHost(path, entry):
		s.name(path)
	}
}

// wasDeleted reports whether an earlier run has deleted a path.
func (s *search) wasDeleted(path string) bool {
	if s.records == nil {
		s.records = s.layer.loadRecords()
	}
	record := s.records[path]
	return record.IsDeleted && record.Since.Before(s.start)
}

// lookAtFolder handles a folder that the run may have made, renamed or emptied.
func (s *search) lookAtFolder(f folder, name string, entry status, inner queued) {
	path := filepath.Join(s.layer.Path, inner.path)
	// Renaming a folder changes its inode, and not its content.
	isNewHere := s.isRecent(entry.born()) || entry.Ctime != entry.Mtime
	switch {
	case !isNewHere:
	case f.has(name, redirectAttribute):
		s.name(path + "/")
		return
	case !f.has(name, originAttribute):
		inner.within = &newFolder{path: path}
		if _, err := os.Lstat(path); err == nil && f.isOpaque(name) { // it replaces the host's
			s.nameFolder(inner.within)
		}
	}
	s.queue = append(s.queue, inner)
}

// isAsOnHost reports whether a file was copied up, as opening it for writing does, and then left alone.
func isAsOnHost(path string, entry status) bool {
	var host unix.Stat_t
	if unix.Lstat(path, &host) != nil {
		return false
	}
	return host.Mode == uint32(entry.Mode) && host.Size == int64(entry.Size) && host.Mtim.Nano() == timeOf(entry.Mtime).UnixNano()
}

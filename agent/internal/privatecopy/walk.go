package privatecopy

import (
	"errors"
	"fmt"
	"hash/fnv"
	"path/filepath"
	"slices"
	"strings"
	"time"

	"golang.org/x/sys/unix"
)

// Kind is what an entry of an upper folder is.
type Kind int

// The kinds.
const (
	// Special is a FIFO, a socket or a device.
	Special Kind = iota
	File
	Folder
	Link
	// Deletion hides what the host has at its path.
	Deletion
	// TooDeep is a folder in which a path could be longer than the kernel takes. It is not entered.
	TooDeep
)

// Entry is one name in an upper folder.
type Entry struct {
	// Path is relative to the layer's.
	Path string
	Kind Kind
	// Permissions are without the setuid, setgid and sticky bits.
	Permissions uint32
	Size        int64
	Modified    time.Time
	// Target is a link's.
	Target string
	// IsOpaque means that a folder shows nothing of the host's.
	IsOpaque bool
	// Redirect is where a renamed folder came from: a name in what its parent shows
	// of the host, or a path from the layer's top that begins with a slash.
	Redirect string
	// FirstChange is no later than when a run first changed the path. WasAbsent means that the host had nothing there.
	FirstChange time.Time
	WasAbsent   bool
	// Version changes when the entry does.
	Version uint64

	status status
}

// Versions are those of some entries, by their paths.
type Versions map[string]uint64

// Selection chooses what Walk yields.
type Selection struct {
	// Paths are the host's. Each selects what is at it, below it, and on the way to it. None selects everything.
	Paths []string
	// Covered are the paths of other layers that lie over this one, so that no run sees its entries there.
	Covered []string
	// RunningSince is when the earliest command began that is running with the layer, or zero.
	RunningSince time.Time
}

func (s Selection) has(path string) bool {
	isRelated := func(chosen string) bool { return isWithin(path, chosen) || isWithin(chosen, path) }
	return !slices.Contains(s.Covered, path) && (len(s.Paths) == 0 || slices.ContainsFunc(s.Paths, isRelated))
}

// isWithin reports whether a path is top, or below it.
func isWithin(path, top string) bool {
	rest, ok := strings.CutPrefix(path, strings.TrimSuffix(top, "/"))
	return ok && (rest == "" || rest[0] == '/')
}

// PathsInside returns the paths of those layers that are inside this one.
func (l Layer) PathsInside(layers []Layer) (paths []string) {
	for _, other := range layers {
		if other.Path != l.Path && isWithin(other.Path, l.Path) {
			paths = append(paths, other.Path)
		}
	}
	return paths
}

// Walk calls yield for each selected entry, in the order of their names, and a folder before what is in it.
// A command may be changing the layer meanwhile. It stops at the first error from yield.
func (l Layer) Walk(selection Selection, yield func(Entry) error) error {
	upper, err := l.openUpper()
	if isGone(err) {
		return nil
	} else if err != nil {
		return err
	}
	defer upper.Close()
	w := walker{l, selection, l.loadRecords(), yield}
	return w.visit(upper, "", nil)
}

type walker struct {
	layer     Layer
	selection Selection
	records   records
	yield     func(Entry) error
}

// visit takes the record of the nearest folder that has one, or nil.
func (w walker) visit(f folder, folderPath string, inherited *record) error {
	names, err := f.list()
	if err != nil && !isGone(err) {
		return err
	}
	for _, listed := range names {
		path := filepath.Join(folderPath, listed.Name())
		if !w.selection.has(filepath.Join(w.layer.Path, path)) {
			continue
		}
		if err := w.visitEntry(f, listed.Name(), path, inherited); err != nil && !isGone(err) {
			return err
		}
	}
	return nil
}

func (w walker) visitEntry(f folder, name, path string, known *record) error {
	entry, err := w.layer.describe(f, name, path)
	if err != nil {
		return err
	}
	if own, isRecorded := w.records[path]; isRecorded {
		known = &own
	}
	entry.FirstChange = firstChange(entry.status, w.selection.RunningSince)
	if known != nil {
		entry.FirstChange, entry.WasAbsent = known.Since, known.WasAbsent
	}
	if err := w.yield(entry); err != nil || entry.Kind != Folder {
		return err
	}
	inner, err := f.open(name)
	if err != nil {
		return err
	}
	defer inner.Close()
	return w.visit(inner, path, known)
}

// describe leaves out what comes from the records.
func (l Layer) describe(f folder, name, path string) (Entry, error) {
	found, err := f.stat(name)
	if err != nil {
		return Entry{}, err
	}
	entry := Entry{Path: path, Permissions: uint32(found.Mode) & 0o777, Modified: timeOf(found.Mtime), Version: found.version(), status: found}
	switch {
	case found.is(unix.S_IFREG):
		entry.Kind, entry.Size = File, int64(found.Size)
	case found.isWhiteout():
		entry.Kind = Deletion
	case found.is(unix.S_IFLNK):
		var target [unix.PathMax]byte
		n, err := unix.Readlinkat(f.fd(), name, target[:])
		if errors.Is(err, unix.EINVAL) { // it has just been replaced
			err = unix.ENOENT
		}
		if err != nil {
			return Entry{}, err
		}
		entry.Kind, entry.Target, entry.Size = Link, string(target[:n]), int64(n)
	case found.isFolder() && len(l.Path)+len(path)+unix.NAME_MAX+2 >= unix.PathMax:
		entry.Kind = TooDeep
	case found.isFolder():
		entry.Kind, entry.IsOpaque = Folder, f.isOpaque(name)
		entry.Redirect, _ = f.attribute(name, redirectAttribute)
	}
	return entry, nil
}

// version leaves out the inode's time of change, which the removal of another link to it moves.
func (s status) version() uint64 {
	hash := fnv.New64a()
	fmt.Fprint(hash, s.Ino, s.Btime)
	if !s.isFolder() {
		fmt.Fprint(hash, s.Mode, s.Size, s.Mtime)
	}
	return hash.Sum64()
}

// Usage is how much a private copy holds.
type Usage struct {
	// Bytes is the room that it takes on the disk.
	Bytes int64
	// Files counts files and links, and Unique those of them that are in no cache.
	Files, Unique int64
}

// Usage measures an owner's copy.
func (s Store) Usage(owner Owner, isCache func(path string) bool) (usage Usage, _ error) {
	const blockBytes = 512
	layers, err := s.Layers(owner)
	if err != nil {
		return usage, err
	}
	linked := map[uint64]bool{}
	for _, l := range layers {
		err := l.Walk(Selection{}, func(entry Entry) error {
			if !linked[entry.status.Ino] {
				usage.Bytes += int64(entry.status.Blocks) * blockBytes
			}
			if entry.Kind == File && entry.status.Nlink > 1 {
				linked[entry.status.Ino] = true
			}
			if entry.Kind == File || entry.Kind == Link || entry.Kind == TooDeep {
				usage.Files++
				if !isCache(filepath.Join(l.Path, entry.Path)) {
					usage.Unique++
				}
			}
			return nil
		})
		if err != nil {
			return usage, err
		}
	}
	return usage, nil
}

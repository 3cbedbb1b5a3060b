package filewatch

import (
	"errors"
	"path/filepath"
	"strings"
	"time"

	"github.com/hashicorp/golang-lru/v2/simplelru"
	"golang.org/x/sys/unix"
)

const (
	// How many written files are remembered: by the host in covered folders and elsewhere, and by runs.
	maxHostWrites  = 16384
	maxOtherWrites = 1024
	maxRunWrites   = 16384
	// renameTime is how long after writing a file a program may rename it, or set its mode, as part of saving it.
	renameTime = time.Second
)

// Author is who has made a file what it is.
type Author int

// The authors. Only Host is reason to trust a file.
const (
	Unknown Author = iota
	// Busy means that the file is open for writing, so that its author is not known yet.
	Busy
	Run
	Host
)

// Cursor is a place in the order of writes.
type Cursor uint64

// Sync hands out the writes that have ended, and returns the place after them.
func (w *Watcher) Sync() Cursor {
	if w == nil {
		return 0
	}
	// The kernel opens each event's file with the reader's rights, and this thread may have a user's.
	result := make(chan Cursor)
	go func() {
		w.mu.Lock()
		defer w.mu.Unlock()
		if !w.isClosed {
			w.readWrites()
		}
		result <- w.ledger.cursor
	}()
	return <-result
}

// AuthorOf judges a file that the caller has just read. since is where it last knew the file's text,
// or zero: a file that a run has written after that is the run's, even if the host then wrote it too.
func (w *Watcher) AuthorOf(path string, stamp Stamp, since Cursor) Author {
	if w == nil || !stamp.IsRegular() {
		return Unknown
	}
	// In this order, each write before the reading is either still open or in the ledger.
	isOpen := isOpenForWriting(path, stamp)
	w.Sync()
	w.mu.Lock()
	defer w.mu.Unlock()
	author := w.ledger.authorOf(path, stamp, since)
	if isOpen && author != Run {
		return Busy
	}
	return author
}

// RunWrote reports whether a run has written a file after a cursor, as of the last Sync.
// Writes through a memory map need not show in a stamp.
func (w *Watcher) RunWrote(id ID, since Cursor) bool {
	if w == nil {
		return false
	}
	w.mu.Lock()
	defer w.mu.Unlock()
	at, _ := w.ledger.byRuns.Peek(id)
	return max(at, w.ledger.lost) > since
}

// isOpenForWriting asks for a read lease, which the kernel refuses just then. It is also true if the file has changed again.
func isOpenForWriting(path string, stamp Stamp) bool {
	file, now, err := OpenRegular(path, unix.O_RDONLY)
	if err != nil {
		return true
	}
	defer file.Close()
	_, err = unix.FcntlInt(file.Fd(), unix.F_SETLEASE, unix.F_RDLCK)
	if err == nil { // at once, as a child that is being started may share the descriptor
		_, _ = unix.FcntlInt(file.Fd(), unix.F_SETLEASE, unix.F_UNLCK)
	}
	return now != stamp || errors.Is(err, unix.EAGAIN)
}

// A ledger has the last write of each file. What it forgets is no longer credited to the host.
type ledger struct {
	cursor, lost Cursor
	// elsewhere is for temporary files, which the host may yet move into a covered folder.
	byHost, elsewhere *simplelru.LRU[ID, hostWrite]
	byRuns            *simplelru.LRU[ID, Cursor]
}

type hostWrite struct {
	path  string
	stamp Stamp
}

func newLedger() *ledger {
	l := &ledger{cursor: 1}
	l.byHost, _ = simplelru.NewLRU[ID, hostWrite](maxHostWrites, nil) // only a size of zero fails
	l.elsewhere, _ = simplelru.NewLRU[ID, hostWrite](maxOtherWrites, nil)
	l.byRuns, _ = simplelru.NewLRU[ID, Cursor](maxRunWrites, nil)
	return l
}

func (l *ledger) note(path string, stamp Stamp, byHost, isCovered bool) {
	l.cursor++
	l.byHost.Remove(stamp.ID)
	l.elsewhere.Remove(stamp.ID)
	switch {
	case byHost && isCovered:
		l.byHost.Add(stamp.ID, hostWrite{path, stamp})
	case byHost:
		l.elsewhere.Add(stamp.ID, hostWrite{path, stamp})
	case isCovered:
		l.byRuns.Add(stamp.ID, l.cursor)
	}
}

// forgetHost is for when a write has gone unseen, which may have been to any file.
func (l *ledger) forgetHost() {
	l.cursor++
	l.lost = l.cursor
	l.byHost.Purge()
	l.elsewhere.Purge()
}

func (l *ledger) authorOf(path string, now Stamp, since Cursor) Author {
	if at, _ := l.byRuns.Peek(now.ID); at > since {
		return Run
	}
	write, found := l.byHost.Peek(now.ID)
	if !found {
		write, found = l.elsewhere.Peek(now.ID)
	}
	then := write.stamp
	if !found || then.Size != now.Size || then.Modified != now.Modified || now.Changed-then.Changed > int64(renameTime) {
		return Unknown
	}
	// Nothing tells who has renamed a file. One that was written under a temporary name was being saved.
	wasSaved := !IsYAML(write.path) && filepath.Base(write.path) != filepath.Base(path)
	if strings.HasSuffix(write.path, path) || wasSaved { // the caller's root may be below the agent's
		return Host
	}
	return Unknown
}

// IsYAML reports whether a file is named as a YAML file is.
func IsYAML(path string) bool {
	return strings.HasSuffix(path, ".yaml") || strings.HasSuffix(path, ".yml")
}

package privatecopy

import (
	"bytes"
	"encoding/gob"
	"errors"
	"maps"
	"os"
	"path/filepath"
	"time"

	"golang.org/x/sys/unix"
)

// recordsFile is in a layer's folder.
const recordsFile = "first-changes"

// record says when runs first changed a path. The file's own times cannot, as an editor replaces it with each change.
// A folder's record counts for all that is in it and has none.
type record struct {
	// Since is no later than the first change.
	Since time.Time
	// WasAbsent means that the host had nothing at the path.
	WasAbsent bool
	// IsDeleted means that the entry is a whiteout.
	IsDeleted bool
}

// records are by the path below the upper folder.
type records map[string]record

// loadRecords gives none if the file is missing or broken. The files' own times count then.
func (l Layer) loadRecords() records {
	var loaded records
	content, err := os.ReadFile(filepath.Join(l.folder, recordsFile))
	if err != nil || gob.NewDecoder(bytes.NewReader(content)).Decode(&loaded) != nil || loaded == nil {
		return records{}
	}
	return loaded
}

func (l Layer) saveRecords(all records) error {
	var content bytes.Buffer
	if err := gob.NewEncoder(&content).Encode(all); err != nil {
		return err
	}
	path := filepath.Join(l.folder, recordsFile)
	if err := os.WriteFile(path+".new", content.Bytes(), 0o600); err != nil {
		return errors.Join(err, os.RemoveAll(path+".new"))
	}
	return os.Rename(path+".new", path)
}

// lockRecords holds off other writers of the records until the file is closed.
func (l Layer) lockRecords() (*os.File, error) {
	file, err := os.Open(l.folder)
	if err != nil {
		return nil, err
	}
	if err := unix.Flock(int(file.Fd()), unix.LOCK_EX); err != nil {
		file.Close()
		return nil, err
	}
	return file, nil
}

// forgetRemoved drops the records of what is no longer in the layer, so that a new change there counts from its own time.
// A record that stays because of an error is merely too early.
func (l Layer) forgetRemoved() {
	lock, err := l.lockRecords()
	if err != nil {
		return
	}
	defer lock.Close()
	upper, err := l.openUpper()
	if err != nil {
		return
	}
	defer upper.Close()
	all := l.loadRecords()
	before := len(all)
	maps.DeleteFunc(all, func(path string, _ record) bool {
		entry, err := upper.openAt(path, unix.O_PATH|unix.O_NOFOLLOW)
		if err == nil {
			entry.Close()
		}
		return isGone(err)
	})
	if len(all) < before {
		_ = l.saveRecords(all)
	}
}

// firstChange returns the best bound for an entry that has no record. since is when the
// earliest run began whose changes have none, or zero.
func firstChange(entry status, since time.Time) time.Time {
	// Whiteouts are links to one inode, whose birth may be much earlier.
	if !since.IsZero() && (entry.isWhiteout() || since.Before(entry.born())) {
		return since
	}
	return entry.born()
}

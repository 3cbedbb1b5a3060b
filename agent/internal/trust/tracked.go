package trust

import (
	"bytes"
	"crypto/sha256"
	"errors"
	"maps"
	"os"
	"path/filepath"
	"slices"

	"github.com/openshell/openshell/agent/internal/filewatch"
	"github.com/openshell/openshell/agent/internal/state"
	"github.com/openshell/openshell/policy"
)

const (
	// How many files of a folder are tracked, if they were only found and if they were used. Others are judged by their times.
	maxFoundFiles = 64
	maxUsedFiles  = 256
	// maxKeptBytes is the size of the largest text that is kept for showing a difference.
	maxKeptBytes = 64 << 10
)

// linkPrefix and its target are the digest of a link.
const linkPrefix = "link to "

// isLikePolicy tells a project's policy files from its other YAML, to keep few. One that it misses is judged by its times.
func isLikePolicy(text []byte) bool {
	keys := []string{"network_policies", "filesystem_policy", "version: 1\n"}
	return slices.ContainsFunc(keys, func(key string) bool { return bytes.Contains(text, []byte(key)) })
}

type trackedFile struct {
	*state.TrackedFile
	// readAt is where its content was last known, or zero if that was before this agent watched it.
	readAt filewatch.Cursor
}

// A content is what is at a path: a file's text, a link's target, or something else.
type content struct {
	stamp        filewatch.Stamp
	text, digest []byte
}

func readContent(path string) (content, error) {
	text, stamp, err := filewatch.Read(path, policy.MaxBytes)
	digest := sha256.Sum256(text)
	switch {
	case stamp.IsLink():
		target, err := os.Readlink(path)
		return content{stamp, nil, []byte(linkPrefix + target)}, err
	case errors.Is(err, filewatch.ErrNotRegular), errors.Is(err, filewatch.ErrTooLarge):
		return content{stamp, nil, []byte(err.Error())}, nil
	}
	return content{stamp, text, digest[:]}, err
}

// writers says who has been seen to write a path since it was last read.
type writers struct{ run, host bool }

// lookAtAll brings the tracked files up to date, and those that have been written. It needs the mutex.
func (h *history) lookAtAll(root string) {
	cursor := h.store.watcher.Sync()
	written := h.listener.takeWritten()
	for name, file := range h.files {
		if _, isWritten := written[name]; isWritten {
			continue
		}
		stamp, err := filewatch.Lstat(filepath.Join(root, name))
		isSame := err == nil && stamp.ID == filewatch.IDOf(file.GetId()) && stamp.Changed == file.GetChangedAt()
		if isSame && (file.readAt == 0 || !h.store.watcher.RunWrote(stamp.ID, file.readAt)) {
			file.readAt = cursor
		} else {
			written[name] = writers{}
		}
	}
	for _, name := range slices.Sorted(maps.Keys(written)) {
		h.look(root, name, written[name], cursor)
	}
}

// look reads a file, and tracks it if it is tracked already or is like a policy.
func (h *history) look(root, name string, by writers, cursor filewatch.Cursor) {
	file := h.files[name]
	if file == nil && len(h.files) >= maxFoundFiles {
		return
	}
	now, err := readContent(filepath.Join(root, name))
	switch {
	case filewatch.IsAbsent(err) && file != nil && len(file.GetDigest()) > 0:
		file.Digest, file.ChangedAt, file.ChangedByRun, h.isUnsaved = nil, 0, false, true
	case err == nil && (file != nil || isLikePolicy(now.text)):
		h.judge(root, name, now, by, cursor)
	}
}

// judge reports whether a run has had a part in what is now at a path, and tracks it. cursor is from before the reading.
func (h *history) judge(root, name string, now content, by writers, cursor filewatch.Cursor) (byRun bool) {
	file := h.files[name]
	isNew := file == nil
	if isNew {
		file = &trackedFile{TrackedFile: &state.TrackedFile{Path: []byte(name)}}
	}
	if by.run && by.host { // the run may have put back what the host has just changed
		file.Digest, file.TrustedDigest = nil, nil
	}
	switch {
	case bytes.Equal(now.digest, file.GetTrustedDigest()):
	case bytes.Equal(now.digest, file.GetDigest()), file.GetChangedByRun():
		byRun = file.GetChangedByRun() // an edit of what a run has written may keep the run's part
	case by.run:
		byRun = true
	default:
		// At the start of each run, every tracked file has been read.
		byRun = (!isNew && len(h.record.Running) > 0) || h.timesPointToRun(root, name, now.stamp, file)
		if byRun {
			author := h.store.watcher.AuthorOf(filepath.Join(root, name), now.stamp, file.readAt)
			if author == filewatch.Busy { // it may be the host, halfway through
				return true
			}
			byRun = author != filewatch.Host || h.store.watcher.MayMissWrites()
		}
	}
	h.track(file, now, byRun)
	file.readAt = cursor
	return byRun
}

func (h *history) timesPointToRun(root, name string, now filewatch.Stamp, file *trackedFile) bool {
	wasMadeInRun := now.ID != filewatch.IDOf(file.GetId()) && now.Born != 0 && h.wasInRun(filewatch.Stamp{Changed: now.Born})
	return h.wasInRun(now) || wasMadeInRun || h.mayHaveMoved(root, name, now)
}

func (h *history) track(file *trackedFile, now content, byRun bool) {
	var changedAt int64
	if now.stamp.IsSettled() {
		changedAt = now.stamp.Changed
	}
	name := string(file.GetPath())
	if h.files[name] == nil {
		h.makeRoom()
		h.files[name] = file
	}
	isSame := changedAt == file.GetChangedAt() && byRun == file.GetChangedByRun() && bytes.Equal(now.digest, file.GetDigest())
	h.isUnsaved = h.isUnsaved || !isSame
	file.Id, file.ChangedAt, file.Digest, file.ChangedByRun = now.stamp.Record(), changedAt, now.digest, byRun
	if !byRun {
		file.TrustedDigest, file.TrustedText = now.digest, nil
		if len(now.text) <= maxKeptBytes {
			file.TrustedText = now.text
		}
	}
}

// makeRoom forgets a file that is missing, or else the one that has been unchanged for longest.
func (h *history) makeRoom() {
	if len(h.files) < maxUsedFiles {
		return
	}
	var oldest *trackedFile
	for _, file := range h.files {
		if !file.GetChangedByRun() && (oldest == nil || file.GetChangedAt() < oldest.GetChangedAt()) {
			oldest = file
		}
	}
	if oldest != nil {
		delete(h.files, string(oldest.GetPath()))
	}
}

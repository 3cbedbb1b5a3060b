package trust

import (
	"path/filepath"
	"strings"
	"sync"
	"time"

	"github.com/openshell/openshell/agent/internal/filewatch"
	"github.com/openshell/openshell/internal/project"
)

const (
	// lookDelay lets a program finish saving, and keeps a busy one from having files read all the time.
	lookDelay = 20 * time.Millisecond
	// How many written files and folders wait to be read, and how many entries of a folder are read.
	maxWaitingFiles   = 1024
	maxWaitingFolders = 16
	maxListedEntries  = 128
)

// A listener gathers what is written in a folder while runs can write it. It is a [filewatch.Handler].
// A nil one has nothing, and searches nothing.
type listener struct {
	root         string
	subscription *filewatch.Subscription
	catchUp      func()

	mu      sync.Mutex
	written map[string]writers
	folders map[string]bool
	// timer is nil unless a catchUp is due.
	timer *time.Timer
}

// watch needs the mutex, and the host's view of the files.
func (h *history) watch(root string) {
	if h.listener != nil {
		return
	}
	l := &listener{root: root, catchUp: h.catchUp, written: map[string]writers{}, folders: map[string]bool{}}
	l.subscription = h.store.watcher.Subscribe(l)
	if stamp, _ := filewatch.Lstat(root); !stamp.IsDir() {
		root = filepath.Dir(root)
	}
	h.store.warn("the host's edits during a run count as the run's", l.subscription.Cover(root))
	h.listener = l
}

func (h *history) stopWatching() {
	if h.listener != nil {
		h.listener.subscription.Close()
		h.listener = nil
	}
}

// catchUp reads what has been written, and saves the history.
func (h *history) catchUp() {
	h.mu.Lock()
	defer h.mu.Unlock()
	if h.listener == nil {
		return
	}
	h.store.warn("policy files not read", h.visit(func(root string) {
		h.lookAtAll(root)
		for folder := range h.listener.takeFolders() {
			h.search(root, folder)
		}
	}))
	h.store.warn("a folder's history is not saved", h.save())
}

// search tracks a folder's policy files, so that it is known what they were before a run changes them.
func (h *history) search(root, folder string) {
	entries, _, _ := filewatch.List(filepath.Join(root, folder), maxListedEntries) // any others are judged by their times
	for _, entry := range entries {
		name := filepath.Join(folder, entry.Name())
		if !mayBePolicy(name) || h.files[name] != nil {
			continue
		}
		if stamp, err := filewatch.Lstat(filepath.Join(root, name)); err == nil && stamp.Size <= maxKeptBytes {
			cursor := h.store.watcher.Sync()
			h.look(root, name, h.listener.writersOf(name), cursor)
		}
	}
}

func mayBePolicy(name string) bool {
	base := filepath.Base(name)
	return filewatch.IsYAML(base) || (strings.HasSuffix(base, ".json") && strings.Contains(base, "policy"))
}

// Written notes a file that may be a policy. For the host's other files it notes the folder, as an editor saves by renaming.
func (l *listener) Written(path string, byHost bool) {
	if !project.Holds(l.root, path) || strings.Contains(path, "/node_modules/") || strings.Contains(path, "/.git/") {
		return
	}
	if !byHost && !mayBePolicy(path) && path != l.root {
		return
	}
	name, _ := filepath.Rel(l.root, path) // both are absolute
	if !mayBePolicy(name) && name != "." {
		l.search(filepath.Dir(name))
		return
	}
	l.mu.Lock()
	defer l.mu.Unlock()
	if by, isKnown := l.written[name]; isKnown || len(l.written) < maxWaitingFiles {
		l.written[name] = writers{run: by.run || !byHost, host: by.host || byHost}
	}
	l.schedule()
}

// Changed is called only after a loss of events.
func (l *listener) Changed(string, string) { l.search(".") }

func (l *listener) search(folder string) {
	if l == nil {
		return
	}
	l.mu.Lock()
	defer l.mu.Unlock()
	if len(l.folders) < maxWaitingFolders {
		l.folders[folder] = true
	}
	l.schedule()
}

func (l *listener) schedule() {
	if l.timer != nil {
		return
	}
	l.timer = time.AfterFunc(lookDelay, func() {
		l.mu.Lock()
		l.timer = nil
		l.mu.Unlock()
		l.catchUp()
	})
}

func (l *listener) takeWritten() map[string]writers {
	if l == nil {
		return map[string]writers{}
	}
	l.mu.Lock()
	defer l.mu.Unlock()
	written := l.written
	l.written = map[string]writers{}
	return written
}

func (l *listener) writersOf(name string) writers {
	if l == nil {
		return writers{}
	}
	l.mu.Lock()
	defer l.mu.Unlock()
	by := l.written[name]
	delete(l.written, name)
	return by
}

func (l *listener) takeFolders() map[string]bool {
	l.mu.Lock()
	defer l.mu.Unlock()
	folders := l.folders
	l.folders = map[string]bool{}
	return folders
}

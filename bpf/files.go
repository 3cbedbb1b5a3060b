package bpf

import (
	"errors"
	"slices"
	"strings"
	"syscall"
	"unsafe"

	"github.com/openshell/openshell/internal/access"
)

// FileRefusal is one or more equal system calls of a run that failed on a file or on a Unix socket's path.
type FileRefusal struct {
	Run     RunID
	Subject access.Subject
	// Path is absolute as the process sees it: its argument, after its working directory or the folder that it
	// gave. Links and ".." are not resolved.
	Path string
	Use  access.Use
	// InFolder means that the call adds, removes or renames a name, so it needs the folder that holds Path.
	// It is false for an open that may create its file.
	InFolder bool
	Errno    syscall.Errno
	// IsInner means that the process is in an inner sandbox, which may be what refused it.
	IsInner bool
	// OfNamespace means that the call asked for a user namespace, and not for a file.
	OfNamespace bool
	Count       uint64
	// Lost means that only the run and the count are known, because the run made
	// too many different calls too quickly, or because the path could not be read.
	Lost bool
}

// A fileTally is how much of a run's counters of refused files has been passed on.
// Only the goroutine of the files' ring changes it, and it holds Hooks.mu to add a counter.
type fileTally struct {
	counters      map[uint64]*fileCounter // by the refusal's id
	repeats, lost uint64
}

type fileCounter struct {
	refusal FileRefusal
	passed  uint64
}

// watchFiles has a run's refused files reported. Its caller holds h.mu.
func (h *Hooks) watchFiles(run RunID, reportsForbidden bool) error {
	t := h.tallies[run]
	if t.files != nil {
		return nil
	}
	var watch hooksFileWatch
	if reportsForbidden {
		watch.ReportsForbidden = 1
	}
	if err := h.maps.FileWatches.Put(run, watch); err != nil {
		return err
	}
	t.files = &fileTally{counters: map[uint64]*fileCounter{}}
	return h.fileHook.addRun()
}

// unwatchFiles undoes watchFiles, if that was called. Its caller holds h.mu.
func (h *Hooks) unwatchFiles(run RunID) error {
	t := h.tallies[run]
	if t == nil || t.files == nil {
		return nil
	}
	h.fileHook.removeRun()
	err := remove(h.maps.FileWatches, run)
	for id := range t.files.counters {
		err = errors.Join(err, remove(h.maps.FileRepeats, id))
	}
	return err
}

func (h *Hooks) handleFileRefusal(record []byte) {
	var event hooksFileRefusal
	copy(unsafe.Slice((*byte)(unsafe.Pointer(&event)), unsafe.Sizeof(event)), record)
	refusal := FileRefusal{
		Run: RunID(event.By.Key.Run), Subject: h.decode(&event.By).Subject, Path: event.Text.pathAsWritten(),
		Use: access.Write, Errno: syscall.Errno(event.Error), Count: 1, IsInner: event.IsInner != 0,
	}
	switch hooksFileUse(event.Use) {
	case hooksFileUseUSE_READ:
		refusal.Use = access.Read
	case hooksFileUseUSE_REACH:
		refusal.Use = access.Reach
	case hooksFileUseUSE_FOLDER:
		refusal.InFolder = true
	case hooksFileUseUSE_NAMESPACE:
		refusal.OfNamespace = true
	}
	if event.HasCounter != 0 {
		h.addFileCounter(event.Id, refusal)
	}
	h.handler.FileRefused(refusal)
}

func (h *Hooks) addFileCounter(id uint64, refusal FileRefusal) {
	h.mu.Lock()
	defer h.mu.Unlock()
	t := h.tallies[refusal.Run]
	if t == nil || t.files == nil {
		_ = remove(h.maps.FileRepeats, id) // nothing else would
		return
	}
	t.files.counters[id] = &fileCounter{refusal: refusal}
}

// pathAsWritten keeps each "..", since what comes before it may be a link.
func (t *hooksPathText) pathAsWritten() string {
	parts := strings.Split(string(unsafe.Slice((*byte)(unsafe.Pointer(&t.Parts[0])), t.Length)), "\x00")
	slices.Reverse(parts)
	names := strings.Split(strings.Join(parts, "/"), "/")
	names = slices.DeleteFunc(names, func(name string) bool { return name == "" || name == "." })
	return "/" + strings.Join(names, "/")
}

// sweepFiles passes on the repeats, and the count of what was lost.
func (h *Hooks) sweepFiles() error {
	watches := map[RunID]hooksFileWatch{}
	err := each(h.maps.FileWatches, func(run RunID, watch *hooksFileWatch) { watches[run] = *watch })
	for run, watch := range watches {
		t := h.fileTallyOf(run)
		if t == nil {
			continue
		}
		if watch.Repeats > t.repeats {
			h.passRepeats(t)
		}
		if watch.Lost > t.lost {
			h.handler.FileRefused(FileRefusal{Run: run, Count: watch.Lost - t.lost, Lost: true})
			t.lost = watch.Lost
		}
	}
	return err
}

func (h *Hooks) fileTallyOf(run RunID) *fileTally {
	h.mu.Lock()
	defer h.mu.Unlock()
	if t := h.tallies[run]; t != nil {
		return t.files
	}
	return nil
}

func (h *Hooks) passRepeats(t *fileTally) {
	for id, c := range t.counters {
		var repeats uint64
		if h.maps.FileRepeats.Lookup(id, &repeats) != nil || repeats <= c.passed {
			continue
		}
		refusal := c.refusal
		refusal.Count = repeats - c.passed
		h.handler.FileRefused(refusal)
		c.passed = repeats
		t.repeats += refusal.Count
	}
}

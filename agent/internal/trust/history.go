package trust

import (
	"cmp"
	"errors"
	"io/fs"
	"maps"
	"path/filepath"
	"slices"
	"sync"
	"time"

	"github.com/openshell/openshell/agent/internal/filewatch"
	"github.com/openshell/openshell/agent/internal/state"
)

// maxPeriods bounds a history. Past it, the two runs that are closest in time count as one.
const maxPeriods = 4096

// A history is what is known of one folder, or one file, that runs could write.
type history struct {
	store *Store
	id    filewatch.ID
	// users is guarded by the store's mutex.
	users int

	mu     sync.Mutex
	record *state.FolderHistory
	// files has the record's, by their paths relative to the folder.
	files     map[string]*trackedFile
	isUnsaved bool
	// listener is nil while no run can write the folder.
	listener *listener
}

func newHistory(s *Store, id filewatch.ID) *history {
	return &history{store: s, id: id, files: map[string]*trackedFile{}}
}

func (h *history) load() {
	h.mu.Lock()
	defer h.mu.Unlock()
	if h.record != nil {
		return
	}
	h.record = &state.FolderHistory{}
	if err := state.Load(h.store.fileOf(h.id), h.record); err != nil && !errors.Is(err, fs.ErrNotExist) {
		h.store.warn("a folder's history is lost, so its policy files must be accepted again", err)
		h.record = &state.FolderHistory{Periods: []int64{0, time.Now().UnixNano()}}
		h.isUnsaved = true
	}
	h.record.Id = h.id.Record()
	if h.record.Running == nil {
		h.record.Running = map[string]int64{}
	}
	for _, file := range h.record.GetFiles() {
		h.files[string(file.GetPath())] = &trackedFile{TrackedFile: file}
	}
}

// save needs the mutex, and the agent's own rights.
func (h *history) save() error {
	if !h.isUnsaved || h.store.isReadOnly {
		return nil
	}
	h.record.Files = nil
	for _, file := range h.files {
		h.record.Files = append(h.record.Files, file.TrackedFile)
	}
	err := state.SaveLasting(h.store.fileOf(h.id), h.record)
	h.isUnsaved = err != nil
	return err
}

func (h *history) isEmpty() bool {
	h.mu.Lock()
	defer h.mu.Unlock()
	return len(h.record.GetPeriods())+len(h.record.GetRunning()) == 0
}

// visit calls look as the last run's user. It needs the mutex.
func (h *history) visit(look func(root string)) error {
	root := string(h.record.GetPath())
	return filewatch.At(h.record.GetView(), root, h.id, func() { look(root) })
}

func (h *history) begin(run string, view *state.View, root string) error {
	h.mu.Lock()
	defer h.mu.Unlock()
	h.record.Path, h.record.View = []byte(root), view
	viewErr := h.visit(func(root string) {
		h.watch(root)
		h.lookAtAll(root) // what the host has done since the last run
	})
	h.record.Running[run], h.isUnsaved = filewatch.Now(), true
	h.listener.search(".")
	return cmp.Or(viewErr, h.save())
}

func (h *history) resume() {
	h.mu.Lock()
	defer h.mu.Unlock()
	h.store.warn("a folder is not watched", h.visit(h.watch))
}

func (h *history) end(run string, at time.Time) {
	h.mu.Lock()
	defer h.mu.Unlock()
	began := h.record.Running[run]
	if at.UnixNano() < began {
		at = time.Now()
	}
	isJustOver := time.Since(at) < time.Second
	if isJustOver { // else the host may have changed files since, and only their times tell
		h.store.warn("policy files not read", h.visit(h.lookAtAll))
	}
	delete(h.record.Running, run)
	h.addPeriod(min(began, at.UnixNano()), max(began, at.UnixNano())) // the clock may have been set back
	if !isJustOver {
		h.store.warn("policy files not read", h.visit(h.lookAtAll))
	}
	h.isUnsaved = true
	h.listener.search(".") // for what was renamed into place, which no event tells
}

func (h *history) addPeriod(from, to int64) {
	var periods []int64
	for period := range slices.Chunk(h.record.Periods, 2) {
		switch first, last := period[0], period[len(period)-1]; {
		case last < from || first > to:
			periods = append(periods, first, last)
		default:
			from, to = min(from, first), max(to, last)
		}
	}
	at, _ := slices.BinarySearch(periods, from)
	periods = slices.Insert(periods, at, from, to)
	if len(periods) > 2*maxPeriods {
		closest := 1
		for end := 3; end < len(periods)-1; end += 2 {
			if periods[end+1]-periods[end] < periods[closest+1]-periods[closest] {
				closest = end
			}
		}
		periods = slices.Delete(periods, closest, closest+2)
	}
	h.record.Periods = periods
}

// runAt returns the beginning of the run in which a change may have been made, if there was one.
func (h *history) runAt(changed filewatch.Stamp) (began int64, found bool) {
	for period := range slices.Chunk(h.record.Periods, 2) {
		if changed.Latest() >= period[0] && changed.Changed <= period[len(period)-1] {
			return period[0], true
		}
	}
	if len(h.record.Running) == 0 {
		return 0, false
	}
	began = slices.Min(slices.Collect(maps.Values(h.record.Running)))
	return began, changed.Latest() >= began
}

func (h *history) wasInRun(changed filewatch.Stamp) bool {
	_, found := h.runAt(changed)
	return found
}

// mayHaveMoved reports whether a run may have renamed a folder on the way to a file, with the file in it.
// A rename changes the ctime of the folder and of its new parent, and nothing else tells of it.
func (h *history) mayHaveMoved(root, name string, file filewatch.Stamp) bool {
	for folder := filepath.Dir(name); folder != "."; folder = filepath.Dir(folder) {
		stamp, err := filewatch.Lstat(filepath.Join(root, folder))
		parent, parentErr := filewatch.Lstat(filepath.Join(root, folder, ".."))
		if err != nil || parentErr != nil {
			return true
		}
		if began, found := h.runAt(stamp); found && file.Changed <= stamp.Latest() && parent.Latest() >= began {
			return true
		}
	}
	return false
}

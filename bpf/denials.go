package bpf

import (
	"cmp"
	"errors"
	"unsafe"
)

// Denial is one or more equal attempts that the kernel refused.
type Denial struct {
	Attempt
	Count uint64
	// Lost means that only the run and the count are known, because the run made
	// too many different attempts too quickly.
	Lost bool
}

// A tally is how much of each of a run's counters has been passed on. Counters
// are never reset: that would lose what the hook adds in between.
type tally struct {
	counters map[hooksAttemptKey]*counter
	// unsettled holds the counters that have moved since the last Checkpoint. It is guarded by Hooks.mu.
	unsettled map[hooksAttemptKey]uint64
	// files is nil unless the run's refused files are reported. It is guarded by Hooks.mu.
	files *fileTally
	// isNested means that the run may have origins. It is guarded by Hooks.mu.
	isNested bool
}

type counter struct {
	attempt *Attempt // nil until it is first needed
	passed  uint64
}

func newTally() *tally {
	return &tally{counters: map[hooksAttemptKey]*counter{}, unsettled: map[hooksAttemptKey]uint64{}}
}

func (h *Hooks) loadTallies() error {
	err := each(h.maps.Runs, func(run RunID, _ *hooksRun) { h.tallies[run] = newTally() })
	if err != nil {
		return err
	}
	return each(h.maps.Settled, func(key hooksAttemptKey, passed *uint64) {
		if t := h.tallies[RunID(key.Run)]; t != nil {
			t.counters[key] = &counter{passed: *passed}
		}
	})
}

// Checkpoint notes how many of a run's denials have been passed on. Once the
// result is called, the next process to take over the hooks leaves those out.
func (h *Hooks) Checkpoint(run RunID) (settle func() error) {
	h.mu.Lock()
	defer h.mu.Unlock()
	var totals map[hooksAttemptKey]uint64
	if t := h.tallies[run]; t != nil {
		totals, t.unsettled = t.unsettled, map[hooksAttemptKey]uint64{}
	}
	return func() (err error) {
		h.mu.Lock()
		defer h.mu.Unlock()
		if h.tallies[run] == nil {
			return nil
		}
		for key, total := range totals {
			err = cmp.Or(h.maps.Settled.Put(key, total), err)
		}
		return err
	}
}

// Handler hears of the kernel's events. Denied and FileRefused each have a goroutine of their own.
// They may block for a moment, but must not call [Hooks.Sweep].
type Handler interface {
	SocketHandler
	Denied(Denial)
	FileRefused(FileRefusal)
	// VerifyInner returns the path by which a file counts in its run, or "" if it does not. Any goroutine
	// that names a process may call it, and waits meanwhile.
	VerifyInner(InnerFile) string
}

// Start begins the calls of a handler. Until then the events wait in the kernel.
func (h *Hooks) Start(handler Handler) {
	h.handler = handler
	h.denialRing.start(h.handleDenial)
	h.fileRing.start(h.handleFileRefusal)
	h.socketRing.start(func(record []byte) { h.handleSocketEvent(record, handler) })
}

// Sweep passes on every denial and refused file that happened before it was called. Without it,
// only the first of each kind is heard of. It also frees room in the maps, so
// call it every few seconds.
func (h *Hooks) Sweep() error {
	denialsErr := h.denialRing.afterBacklog(h.sweepCounters)
	filesErr := h.fileRing.afterBacklog(h.sweepFiles)
	return errors.Join(denialsErr, filesErr)
}

func (h *Hooks) handleDenial(record []byte) {
	switch event := (*hooksAttempt)(unsafe.Pointer(&record[0])); {
	case event.Count > 0:
		h.handler.Denied(Denial{Attempt: h.decode(event), Count: event.Count})
	case h.maps.Denials.Lookup(event.Key, event) == nil:
		h.pass(event)
	}
}

func (h *Hooks) sweepCounters() error {
	usages, counters := map[RunID]hooksUsage{}, uint64(0)
	err := each(h.maps.Usages, func(run RunID, usage *hooksUsage) { usages[run], counters = *usage, counters+usage.Counters })
	if counters > 0 { // to walk the table takes a millisecond even when it is empty
		err = errors.Join(err, each(h.maps.Denials, func(_ hooksAttemptKey, total *hooksAttempt) { h.pass(total) }))
	}
	for run, usage := range usages {
		h.pass(&hooksAttempt{Key: hooksAttemptKey{Run: uint64(run)}, Count: usage.LostDenials})
	}
	return errors.Join(err, h.reclaimPaths(usages))
}

// pass reports what a counter has gained. A key with no protocol stands for the lost denials.
// Only the goroutine of the denials' ring calls it.
func (h *Hooks) pass(total *hooksAttempt) {
	h.mu.Lock()
	t := h.tallies[RunID(total.Key.Run)]
	h.mu.Unlock()
	if t == nil {
		return
	}
	c := t.counters[total.Key]
	if c == nil {
		c = &counter{}
		t.counters[total.Key] = c
	}
	if total.Count <= c.passed {
		return
	}
	if c.attempt == nil {
		c.attempt = new(h.decode(total))
	}
	h.handler.Denied(Denial{Attempt: *c.attempt, Count: total.Count - c.passed, Lost: total.Key.Protocol == 0})
	c.passed = total.Count
	h.mu.Lock()
	defer h.mu.Unlock()
	t.unsettled[total.Key] = total.Count
}

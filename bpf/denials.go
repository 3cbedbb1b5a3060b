package bpf

import (
	"errors"
	"unsafe"

	"github.com/cilium/ebpf/ringbuf"
)

// Denial is one or more equal attempts that the kernel refused.
type Denial struct {
	Attempt
	Count uint64
	// Lost means that only the run and the count are known, because the run made
	// too many different attempts too quickly.
	Lost bool
	// Breach means that a direct connection named another host, or could not be read. It is reset next.
	Breach bool
}

// A tally is how much of each of a run's counters has been passed on. Counters
// are never reset: that would lose what the hook adds in between.
type tally struct {
	counters map[hooksAttemptKey]*counter
	// unsettled holds the counters that have moved since the last Checkpoint.
	unsettled map[hooksAttemptKey]uint64
}

type counter struct {
	attempt *Attempt // nil until it is first needed
	passed  uint64
}

func newTally() *tally {
	return &tally{map[hooksAttemptKey]*counter{}, map[hooksAttemptKey]uint64{}}
}

func (h *Hooks) loadTallies() error {
	return errors.Join(
		each(h.maps.Runs, func(run RunID, _ *hooksRun) { h.tallies[run] = newTally() }),
		each(h.maps.Settled, func(key hooksAttemptKey, passed *uint64) {
			if t := h.tallies[RunID(key.Run)]; t != nil {
				t.counters[key] = &counter{passed: *passed}
			}
		}))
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
			err = errors.Join(err, h.maps.Settled.Put(key, total))
		}
		return err
	}
}

type watcher struct {
	events   *ringbuf.Reader
	onDenial func(Denial)
	sweeps   chan chan error
	started  chan struct{}
	stopped  chan struct{}
}

const eventBytes = int(unsafe.Sizeof(hooksAttempt{})) + 8 // with the ring's header

func (h *Hooks) watch(onDenial func(Denial)) error {
	events, err := ringbuf.NewReader(h.maps.Events)
	if err != nil {
		return err
	}
	h.watcher = watcher{events, onDenial, make(chan chan error, 64), make(chan struct{}), make(chan struct{})}
	go h.readEvents()
	return nil
}

// Start begins the calls of onDenial. Until then denials wait in the kernel.
func (h *Hooks) Start() { close(h.started) }

func (h *Hooks) stopWatching() error {
	err := h.events.Close()
	select {
	case <-h.started:
	default:
		h.Start()
	}
	<-h.stopped
	return err
}

// Sweep passes on every denial that happened before it was called. Without it,
// only the first of each kind is heard of. It also frees room in the maps, so
// call it every few seconds.
func (h *Hooks) Sweep() error {
	done := make(chan error, 1)
	select {
	case h.sweeps <- done:
		_ = h.events.Flush() // wakes the reader; it fails only when that has stopped
	case <-h.stopped:
	}
	select {
	case err := <-done:
		return err
	case <-h.stopped:
		return ringbuf.ErrClosed
	}
}

func (h *Hooks) readEvents() {
	defer close(h.stopped)
	<-h.started
	var record ringbuf.Record
	read := func() error {
		err := h.events.ReadInto(&record)
		if err == nil {
			h.handleEvent((*hooksAttempt)(unsafe.Pointer(&record.RawSample[0])))
		}
		return err
	}
	for !errors.Is(read(), ringbuf.ErrClosed) {
		for len(h.sweeps) > 0 {
			// Only what is there now: a flood would never let the ring run empty.
			for waiting := h.events.AvailableBytes() / eventBytes; waiting > 0; {
				if err := read(); errors.Is(err, ringbuf.ErrClosed) {
					return
				} else if err == nil {
					waiting--
				}
			}
			done := <-h.sweeps
			done <- h.sweepCounters()
		}
	}
}

func (h *Hooks) handleEvent(event *hooksAttempt) {
	switch {
	case event.Key.Protocol == breachEvent:
		h.onDenial(Denial{Attempt: h.decode(event), Count: 1, Breach: true})
		_ = h.links.resetSocket(event.Count) // it can send nothing either way
	case event.Count > 0:
		h.onDenial(Denial{Attempt: h.decode(event), Count: event.Count})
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
		h.mu.Lock()
		if h.tallies[run] != nil {
			err = errors.Join(err, h.reclaimPaths(run, usage.PathsAdded))
		}
		h.mu.Unlock()
	}
	return err
}

// pass reports what a counter has gained. A key with no protocol stands for the lost denials.
func (h *Hooks) pass(total *hooksAttempt) {
	h.mu.Lock()
	defer h.mu.Unlock()
	t := h.tallies[RunID(total.Key.Run)]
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
	h.onDenial(Denial{Attempt: *c.attempt, Count: total.Count - c.passed, Lost: total.Key.Protocol == 0})
	c.passed, t.unsettled[total.Key] = total.Count, total.Count
}

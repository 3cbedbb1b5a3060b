package bpf

import (
	"errors"
	"fmt"
	"runtime"
	"slices"
	"sync"
	"sync/atomic"
	"unsafe"

	"github.com/cilium/ebpf"
	"golang.org/x/sys/unix"
)

// As in maps.h.
const (
	linkRows   = 1 << 14
	linkPlaces = 2
	phaseBits  = 2
	linkOpen   = 2
)

// linkTable is the kernel's array of direct connections, mapped into memory: by system calls, a walk would delay every revoke.
type linkTable struct {
	mu     sync.Mutex
	places []hooksLink
	// abandoned holds the connections whose cgroup has lost its hooks, until their grants end.
	abandoned []hooksLink
}

func mapLinks(links *ebpf.Map) (*linkTable, error) {
	memory, err := unix.Mmap(links.FD(), 0, linkRows*linkPlaces*int(unsafe.Sizeof(hooksLink{})), unix.PROT_READ|unix.PROT_WRITE, unix.MAP_SHARED)
	if err != nil {
		return nil, fmt.Errorf("map the direct connections: %w", err)
	}
	t := &linkTable{places: unsafe.Slice((*hooksLink)(unsafe.Pointer(&memory[0])), linkRows*linkPlaces)}
	runtime.AddCleanup(t, func(memory []byte) { _ = unix.Munmap(memory) }, memory)
	return t, nil
}

// ifOpen copies a link. It reports false unless the same socket had it open before and after.
func (l *hooksLink) ifOpen() (hooksLink, bool) {
	holder := atomic.LoadUint64(&l.Holder)
	if holder&(1<<phaseBits-1) != linkOpen {
		return hooksLink{}, false
	}
	return *l, atomic.LoadUint64(&l.Holder) == holder
}

// reset resets the connections of the grants that have ended.
func (t *linkTable) reset(ended func(grant uint64) bool) (failures error) {
	resetIfEnded := func(link hooksLink) bool {
		if !ended(link.Grant) {
			return false
		}
		failures = errors.Join(failures, link.reset())
		return true
	}
	t.mu.Lock()
	defer t.mu.Unlock()
	for i := range t.places {
		if link, open := t.places[i].ifOpen(); open {
			resetIfEnded(link)
		}
	}
	t.abandoned = slices.DeleteFunc(t.abandoned, resetIfEnded)
	return failures
}

// find returns a connection that is still open.
func (t *linkTable) find(stream hooksStreamKey) (hooksLink, bool) {
	defer runtime.KeepAlive(t)
	for choice := range uint64(linkPlaces) {
		link, open := t.places[stream.Cookie%linkRows*linkPlaces+choice].ifOpen()
		if open && link.Holder>>phaseBits == stream.Cookie && link.Stream.Start == stream.Start {
			return link, true
		}
	}
	return hooksLink{}, false
}

// abandon frees the places of a run whose hooks are off, and so will not see its sockets close.
func (t *linkTable) abandon(run RunID) {
	t.mu.Lock()
	defer t.mu.Unlock()
	for i := range t.places {
		place := &t.places[i]
		if atomic.LoadUint64(&place.Run) != uint64(run) {
			continue
		}
		holder := atomic.LoadUint64(&place.Holder)
		link, open := place.ifOpen()
		// A hook that was under way may still close it, and then another run may take it.
		if atomic.CompareAndSwapUint64(&place.Run, uint64(run), 0) && atomic.CompareAndSwapUint64(&place.Holder, holder, 0) && open {
			t.abandoned = append(t.abandoned, link)
		}
	}
}

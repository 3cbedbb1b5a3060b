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

const (
	connRows   = uint64(hooksSizeCONN_ROWS)
	connPlaces = uint64(hooksSizeCONN_PLACES)
	phaseBits  = uint64(hooksSizePHASE_BITS)
	connOpen   = uint64(hooksPhaseCONN_OPEN)
)

// connTable is the kernel's array of direct connections, mapped into memory: by system calls, a walk would delay every revoke.
type connTable struct {
	mu     sync.Mutex
	places []hooksConn
	// abandoned holds the connections whose cgroup has lost its hooks, until their permits end.
	abandoned []hooksConn
}

func mapConns(conns *ebpf.Map) (*connTable, error) {
	memory, err := unix.Mmap(conns.FD(), 0, int(connRows*connPlaces)*int(unsafe.Sizeof(hooksConn{})), unix.PROT_READ|unix.PROT_WRITE, unix.MAP_SHARED)
	if err != nil {
		return nil, fmt.Errorf("map the direct connections: %w", err)
	}
	t := &connTable{places: unsafe.Slice((*hooksConn)(unsafe.Pointer(&memory[0])), connRows*connPlaces)}
	runtime.AddCleanup(t, func(memory []byte) { _ = unix.Munmap(memory) }, memory)
	return t, nil
}

// ifOpen copies a conn. It reports false unless the same socket had it open before and after.
func (c *hooksConn) ifOpen() (hooksConn, bool) {
	holder := atomic.LoadUint64(&c.Holder)
	if holder&(1<<phaseBits-1) != connOpen {
		return hooksConn{}, false
	}
	return *c, atomic.LoadUint64(&c.Holder) == holder
}

// reset resets the chosen connections.
func (t *connTable) reset(isChosen func(*hooksConn) bool) (failures error) {
	resetIfChosen := func(conn hooksConn) bool {
		if !isChosen(&conn) {
			return false
		}
		failures = errors.Join(failures, conn.reset())
		return true
	}
	t.mu.Lock()
	defer t.mu.Unlock()
	for i := range t.places {
		if conn, open := t.places[i].ifOpen(); open {
			resetIfChosen(conn)
		}
	}
	t.abandoned = slices.DeleteFunc(t.abandoned, resetIfChosen)
	return failures
}

// find returns a connection that is still open.
func (t *connTable) find(stream hooksStreamKey) (hooksConn, bool) {
	defer runtime.KeepAlive(t)
	for choice := range connPlaces {
		conn, open := t.places[stream.Cookie%connRows*connPlaces+choice].ifOpen()
		if open && conn.Holder>>phaseBits == stream.Cookie && conn.Stream.Start == stream.Start {
			return conn, true
		}
	}
	return hooksConn{}, false
}

// abandon frees the places of a run whose hooks are off, and so will not see its sockets close.
func (t *connTable) abandon(run RunID) {
	t.mu.Lock()
	defer t.mu.Unlock()
	for i := range t.places {
		place := &t.places[i]
		if atomic.LoadUint64(&place.Run) != uint64(run) {
			continue
		}
		holder := atomic.LoadUint64(&place.Holder)
		conn, open := place.ifOpen()
		// A hook that was under way may still close it, and then another run may take it.
		if atomic.CompareAndSwapUint64(&place.Run, uint64(run), 0) && atomic.CompareAndSwapUint64(&place.Holder, holder, 0) && open {
			t.abandoned = append(t.abandoned, conn)
		}
	}
}

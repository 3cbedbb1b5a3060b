package workload

import (
	"sync"
	"time"
)

// sandboxLinger is how long a sandbox stays open after a run, so that the next of several in a row need not load its policy.
const sandboxLinger = 5 * time.Second

// A sandboxPool keeps each sandbox open for as long as something uses it. The zero value is ready, and safe for concurrent use.
type sandboxPool struct {
	// mu is held over no opening and no closing, so one sandbox never waits for another.
	mu      sync.Mutex
	entries map[string]*poolEntry
	// stopped is closed once nothing may linger. It is nil until it is first needed.
	stopped   chan struct{}
	lingering sync.WaitGroup
}

type poolEntry struct {
	open   func() (*sandbox, error) // does its work once
	users  int
	closed chan struct{}
}

// A lease is one use of a sandbox.
type lease struct {
	*sandbox
	// release ends it. It may be called more than once.
	release func()
}

// acquire returns a lease on a sandbox, and calls open if nothing uses it yet.
func (p *sandboxPool) acquire(id string, open func() (*sandbox, error)) (lease, error) {
	entry := p.addUser(id, open)
	release := sync.OnceFunc(func() { p.removeUser(id, entry) })
	s, err := entry.open()
	if err != nil {
		release()
	}
	return lease{s, release}, err
}

// addUser waits for a sandbox that is being closed, since that removes its routes from the kernel.
func (p *sandboxPool) addUser(id string, open func() (*sandbox, error)) *poolEntry {
	p.mu.Lock()
	defer p.mu.Unlock()
	for p.entries[id] != nil && p.entries[id].users == 0 {
		closed := p.entries[id].closed
		p.mu.Unlock()
		<-closed
		p.mu.Lock()
	}
	if p.entries == nil {
		p.entries = map[string]*poolEntry{}
	}
	if p.entries[id] == nil {
		p.entries[id] = &poolEntry{open: sync.OnceValues(open), closed: make(chan struct{})}
	}
	p.entries[id].users++
	return p.entries[id]
}

func (p *sandboxPool) removeUser(id string, entry *poolEntry) {
	p.mu.Lock()
	entry.users--
	isUnused := entry.users == 0
	p.mu.Unlock()
	if !isUnused {
		return
	}
	if s, err := entry.open(); err == nil {
		s.close()
	}
	p.mu.Lock()
	defer p.mu.Unlock()
	delete(p.entries, id)
	close(entry.closed)
}

// linger calls release after sandboxLinger, or as soon as the sandbox is deleted or the pool stops lingering.
func (p *sandboxPool) linger(release func(), deleted <-chan struct{}) {
	p.mu.Lock()
	stopped := p.stoppedLocked()
	lingers := !isClosed(stopped)
	if lingers {
		p.lingering.Go(func() {
			defer release()
			select {
			case <-time.After(sandboxLinger):
			case <-deleted:
			case <-stopped:
			}
		})
	}
	p.mu.Unlock()
	if !lingers {
		release()
	}
}

// stopLingering returns once the sandboxes that only lingered are closed.
func (p *sandboxPool) stopLingering() {
	p.mu.Lock()
	if stopped := p.stoppedLocked(); !isClosed(stopped) {
		close(stopped)
	}
	p.mu.Unlock()
	p.lingering.Wait()
}

func (p *sandboxPool) stoppedLocked() chan struct{} {
	if p.stopped == nil {
		p.stopped = make(chan struct{})
	}
	return p.stopped
}

func isClosed(c <-chan struct{}) bool {
	select {
	case <-c:
		return true
	default:
		return false
	}
}

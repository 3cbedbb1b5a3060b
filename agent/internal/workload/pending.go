package workload

import (
	"os"
	"sync"
	"time"

	"github.com/openshell/openshell/internal/supervisor"
)

// A pendingRun is a run's id, cgroups and folder, with a supervisor that is starting up. It has nothing of a caller or a sandbox yet.
type pendingRun struct {
	id  string
	env *shared
	// started waits until supervisor is set.
	started    func() error
	supervisor *supervisor.Pending
}

// newPendingRun returns at once.
func newPendingRun(env *shared) *pendingRun {
	s := &pendingRun{id: newRunID(), env: env}
	s.started = sync.OnceValue(s.start)
	go s.started() //nolint:errcheck // its user asks again
	return s
}

func (s *pendingRun) start() (err error) {
	layout := s.env.layout
	own, command, folder := layout.supervisors().Child(s.id), layout.commands().Child(s.id), layout.runFolder(s.id)
	if err := command.Create(); err != nil {
		return err
	}
	if err := own.Create(); err != nil {
		return err
	}
	if err := makeFolder(folder, 0o711); err != nil {
		return err
	}
	s.supervisor, err = supervisor.Start(s.env.views.Staging(), folder, own, command)
	return err
}

func (s *pendingRun) isAlive() bool {
	return s.started() == nil && supervisor.Alive(s.env.layout.runFolder(s.id))
}

// close ends the supervisor, unless that has its plan.
func (s *pendingRun) close() {
	if s.started() == nil {
		s.supervisor.Close()
	}
}

// remove undoes start.
func (s *pendingRun) remove() {
	s.close()
	s.env.warn("run not ended", s.env.layout.endRun(s.id))
	os.RemoveAll(s.env.layout.runFolder(s.id))
}

// spareDelay is how long after a start the next spare is made, if the run has not ended by then. At once it would slow that start.
const spareDelay = 100 * time.Millisecond

// A spareRun keeps one pending run ready for the next caller, because a supervisor and its
// exec stage take longer to start up than all else that the agent does for a run.
type spareRun struct {
	env *shared

	mu       sync.Mutex
	pending  *pendingRun
	next     *time.Timer
	isClosed bool
}

// replenish starts a pending run, unless one is ready.
func (s *spareRun) replenish() {
	s.mu.Lock()
	defer s.mu.Unlock()
	if s.pending == nil && !s.isClosed {
		s.pending = newPendingRun(s.env)
	}
}

// take returns the spare pending run, or a new one if that is gone or has died.
func (s *spareRun) take() *pendingRun {
	s.mu.Lock()
	pending := s.pending
	s.pending = nil
	if s.next != nil { // an earlier start's would fall into this one
		s.next.Stop()
	}
	s.next = time.AfterFunc(spareDelay, s.replenish)
	s.mu.Unlock()
	if pending == nil {
		return newPendingRun(s.env)
	}
	if !pending.isAlive() {
		pending.remove()
		return newPendingRun(s.env)
	}
	return pending
}

// close may be called more than once.
func (s *spareRun) close() {
	s.mu.Lock()
	defer s.mu.Unlock()
	s.isClosed = true
	if s.pending != nil {
		s.pending.remove()
		s.pending = nil
	}
}

package workload

import (
	"os"
	"path/filepath"
	"sync"
	"syscall"
	"time"

	"golang.org/x/sys/unix"

	"github.com/openshell/openshell/internal/prestart"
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

// close ends the supervisor, unless that has its spec.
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

// spareTimeout is how long a supervisor waits for a run that package prestart has announced.
const spareTimeout = 2 * time.Second

// A prestarter starts one supervisor ahead for an announced run. Any user can announce
// one, and that costs the agent no more than one supervisor in each spareTimeout.
type prestarter struct {
	env  *shared
	fifo *os.File
	raw  syscall.RawConn

	// mu is held over each read of the FIFO, so that no supervisor is started for a run that has begun already.
	mu       sync.Mutex
	spare    *pendingRun
	isClosed bool
}

func openPrestarter(env *shared) (*prestarter, error) {
	path := filepath.Join(env.Instance.Runtime, prestart.FIFOName)
	if err := removeIfThere(path); err != nil {
		return nil, err
	}
	if err := unix.Mkfifo(path, 0); err != nil {
		return nil, err
	}
	if err := os.Chmod(path, 0o622); err != nil {
		return nil, err
	}
	fifo, err := os.OpenFile(path, os.O_RDWR|unix.O_NONBLOCK, 0)
	if err != nil {
		return nil, err
	}
	p := &prestarter{env: env, fifo: fifo}
	if p.raw, err = fifo.SyscallConn(); err != nil {
		fifo.Close()
		return nil, err
	}
	env.work.Go(p.listen)
	return p, nil
}

// listen returns when the FIFO is closed.
func (p *prestarter) listen() {
	const pause = time.Millisecond // so that a flood of bytes takes little of the agent's time
	for p.raw.Read(p.startIfAnnounced) == nil {
		time.Sleep(pause)
	}
}

func wasAnnounced(fifo uintptr) bool {
	var announcements [512]byte
	n, _ := unix.Read(int(fifo), announcements[:])
	return n > 0
}

func (p *prestarter) startIfAnnounced(fifo uintptr) bool {
	p.mu.Lock()
	defer p.mu.Unlock()
	if !wasAnnounced(fifo) {
		return false
	}
	if p.spare == nil && !p.isClosed {
		spare := newPendingRun(p.env)
		p.spare = spare
		time.AfterFunc(spareTimeout, func() { p.removeSpare(spare) })
	}
	return true
}

// take returns the spare pending run, or else a new one.
func (p *prestarter) take() *pendingRun {
	p.mu.Lock()
	defer p.mu.Unlock()
	if spare := p.spare; spare != nil {
		p.spare = nil
		return spare
	}
	_ = p.raw.Control(func(fifo uintptr) { wasAnnounced(fifo) })
	return newPendingRun(p.env)
}

// removeSpare removes a pending run if that is still the spare one. It holds the lock meanwhile, so that close waits for it.
func (p *prestarter) removeSpare(s *pendingRun) {
	p.mu.Lock()
	defer p.mu.Unlock()
	if s != nil && s == p.spare {
		p.spare = nil
		s.remove()
	}
}

// close may be called more than once.
func (p *prestarter) close() {
	p.mu.Lock()
	spare := p.spare
	p.isClosed = true
	p.mu.Unlock()
	p.removeSpare(spare)
	p.fifo.Close()
	os.Remove(p.fifo.Name())
}

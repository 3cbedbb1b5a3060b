package workload

import (
	"sync"
	"time"

	"google.golang.org/grpc/codes"
	"google.golang.org/grpc/status"

	"github.com/openshell/openshell/agent/internal/caller"
	"github.com/openshell/openshell/internal/peer"
)

// preparedTimeout is how long a launch waits for the caller that has announced it.
const preparedTimeout = 2 * time.Second

// A preparer is the process that a launch is for, under the ids with which it has called.
type preparer struct {
	peer.Process
	uid, gid uint32
}

// preparation returns a launch that is being made in the background.
type preparation func() (*launch, error)

// Prepare starts the supervisor for a caller that is about to call Start. That
// takes as long as the rest of a start, and meanwhile the caller opens its sandbox.
func (m *Manager) Prepare(from peer.Peer) {
	key := preparer{from.Process, from.UID, from.GID}
	prepare := preparation(sync.OnceValues(func() (*launch, error) { return m.newLaunch(from) }))
	if _, isKnown := m.prepared.LoadOrStore(key, prepare); isKnown {
		return
	}
	go prepare() //nolint:errcheck // Start asks again
	time.AfterFunc(preparedTimeout, func() { m.discardPrepared(key) })
}

func (m *Manager) discardPrepared(key preparer) {
	prepare, isUnused := m.prepared.LoadAndDelete(key)
	if !isUnused {
		return
	}
	if l, err := prepare.(preparation)(); err == nil {
		l.undo()
		l.close()
	}
}

// takeLaunch returns the launch that a caller has prepared, or else a new one. Close it in the end.
func (m *Manager) takeLaunch(from peer.Peer) (*launch, error) {
	if prepare, isPrepared := m.prepared.LoadAndDelete(preparer{from.Process, from.UID, from.GID}); isPrepared {
		return prepare.(preparation)()
	}
	return m.newLaunch(from)
}

// newLaunch returns one whose supervisor is starting. Until it is closed, the manager does not stop.
func (m *Manager) newLaunch(from peer.Peer) (*launch, error) {
	inherited, err := caller.Inspect(from, m.env.layout.hierarchy)
	if err != nil {
		return nil, status.Error(codes.FailedPrecondition, err.Error())
	}
	done, err := m.beginStart()
	if err != nil {
		inherited.Close()
		return nil, err
	}
	l := &launch{id: newRunID(), env: m.env, features: m.features, caller: inherited}
	l.started = sync.OnceValue(l.startSupervisor)
	go l.started() //nolint:errcheck // start asks again
	l.close = func() {
		l.closeSupervisor()
		done()
		inherited.Close()
	}
	return l, nil
}

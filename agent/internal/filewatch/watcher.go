// Package filewatch tells what the host writes from what runs write, in folders that both can change.
// It also reads such files, which may be anything that a run has put there.
package filewatch

import (
	"encoding/binary"
	"errors"
	"fmt"
	"os"
	"slices"
	"sync"
	"time"

	"golang.org/x/sys/unix"

	"github.com/openshell/openshell/internal/project"
)

// How long events gather after some have been read, so that a busy writer wakes the agent seldom.
const (
	writesPause  = 5 * time.Millisecond
	changesPause = time.Millisecond
)

// Watcher holds the agent's one fanotify group and one inotify instance for this, since a user may have few.
// It is safe for concurrent use. A nil Watcher sees nothing, and so credits nothing to the host.
type Watcher struct {
	fanotify, inotify, stop int
	readers                 sync.WaitGroup

	// mu is held while events are read and handed out.
	mu            sync.Mutex
	subscriptions []*Subscription
	ledger        *ledger
	mounts        mountJudge
	isClosed      bool
	// tracers counts the calls of TraceInnerWrites that have not been stopped.
	tracers int
}

// New starts a watcher. If a kernel interface is refused, it returns that error and a watcher that does without it.
func New() (*Watcher, error) {
	stop, err := unix.Eventfd(0, unix.EFD_CLOEXEC)
	if err != nil {
		return nil, err
	}
	w := &Watcher{stop: stop, ledger: newLedger()}
	var fanotifyErr, inotifyErr error
	w.fanotify, fanotifyErr = unix.FanotifyInit(unix.FAN_CLASS_NOTIF|unix.FAN_CLOEXEC|unix.FAN_NONBLOCK,
		unix.O_RDONLY|unix.O_NONBLOCK|unix.O_LARGEFILE|unix.O_CLOEXEC)
	if fanotifyErr == nil {
		w.readers.Go(func() { w.follow(w.fanotify, writesPause, w.readWrites) })
	}
	w.inotify, inotifyErr = unix.InotifyInit1(unix.IN_CLOEXEC | unix.IN_NONBLOCK)
	if inotifyErr == nil {
		w.readers.Go(func() { w.follow(w.inotify, changesPause, w.readChanges) })
	}
	return w, errors.Join(os.NewSyscallError("fanotify_init", fanotifyErr), os.NewSyscallError("inotify_init", inotifyErr))
}

// Close stops the watcher. Close its subscriptions first.
func (w *Watcher) Close() {
	if w == nil {
		return
	}
	_, _ = unix.Write(w.stop, binary.NativeEndian.AppendUint64(nil, 1)) // the counter cannot be full
	w.readers.Wait()
	w.mu.Lock()
	defer w.mu.Unlock()
	w.isClosed = true
	for _, fd := range []int{w.fanotify, w.inotify, w.stop} {
		unix.Close(fd)
	}
}

// follow calls read whenever fd has events. It polls by itself, as the runtime's poller would wake for each one.
func (w *Watcher) follow(fd int, pause time.Duration, read func()) {
	for {
		fds := []unix.PollFd{{Fd: int32(w.stop), Events: unix.POLLIN}, {Fd: int32(fd), Events: unix.POLLIN}}
		_, _ = unix.Poll(fds, -1) // after EINTR there is just nothing to read
		if fds[0].Revents != 0 {
			return
		}
		w.mu.Lock()
		read()
		w.mu.Unlock()
		time.Sleep(pause)
	}
}

// Handler takes a subscription's events. Its methods must return at once, and not call the watcher.
type Handler interface {
	// Written is called when a file in a covered folder has been closed after writing.
	Written(path string, byHost bool)
	// Changed is called for an entry of a watched folder. Both are empty if events of either kind were lost.
	Changed(folder, name string)
}

// Subscription is one handler's interest in some folders. Those of a nil Watcher do nothing.
type Subscription struct {
	watcher *Watcher
	handler Handler
	// The watcher's mutex guards these.
	covered []coveredFolder
	watches map[int32]string
}

type coveredFolder struct {
	path string
	// file keeps the host's mount, so that its id passes to no other.
	file  *os.File
	mount uint64
}

// Subscribe returns a subscription with no folders yet.
func (w *Watcher) Subscribe(handler Handler) *Subscription {
	if w == nil {
		return nil
	}
	s := &Subscription{watcher: w, handler: handler, watches: map[int32]string{}}
	w.mu.Lock()
	defer w.mu.Unlock()
	w.subscriptions = append(w.subscriptions, s)
	return s
}

// Cover notes who writes the files at any depth in a folder. The calling thread must see the host's mounts.
func (s *Subscription) Cover(folder string) error {
	if s == nil {
		return nil
	}
	file, err := Open(folder, unix.O_PATH|unix.O_DIRECTORY)
	if err != nil {
		return err
	}
	w := s.watcher
	w.mu.Lock()
	defer w.mu.Unlock()
	_, mount, err := statx(int(file.Fd()), "")
	if err == nil {
		err = unix.FanotifyMark(w.fanotify, unix.FAN_MARK_ADD|unix.FAN_MARK_FILESYSTEM, unix.FAN_CLOSE_WRITE, int(file.Fd()), ".")
	}
	if err != nil {
		file.Close()
		return fmt.Errorf("watch the writes in %s: %w", folder, err)
	}
	s.covered = append(s.covered, coveredFolder{folder, file, mount})
	return nil
}

func (s *Subscription) covers(path string) bool {
	return slices.ContainsFunc(s.covered, func(c coveredFolder) bool { return project.Holds(c.path, path) })
}

// Close ends the subscription. Its handler is not called afterwards.
func (s *Subscription) Close() {
	if s == nil {
		return
	}
	w := s.watcher
	w.mu.Lock()
	defer w.mu.Unlock()
	w.subscriptions = slices.DeleteFunc(w.subscriptions, func(other *Subscription) bool { return other == s })
	for watch := range s.watches {
		if !slices.ContainsFunc(w.subscriptions, func(other *Subscription) bool { return other.watches[watch] != "" }) {
			_, _ = unix.InotifyRmWatch(w.inotify, uint32(watch)) // its folder may be gone
		}
	}
	for _, folder := range s.covered {
		folder.file.Close()
	}
	s.covered, s.watches = nil, nil
	// Marks go all at once, since folders with different device numbers may share one.
	if !slices.ContainsFunc(w.subscriptions, func(other *Subscription) bool { return len(other.covered) > 0 }) {
		_ = unix.FanotifyMark(w.fanotify, unix.FAN_MARK_FLUSH|unix.FAN_MARK_FILESYSTEM, 0, unix.AT_FDCWD, "")
	}
}

func (w *Watcher) tellOfLoss() {
	for _, s := range w.subscriptions {
		s.handler.Changed("", "")
	}
}

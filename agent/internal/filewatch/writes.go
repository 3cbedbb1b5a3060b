package filewatch

import (
	"cmp"
	"fmt"
	"os"
	"slices"
	"strings"
	"time"
	"unsafe"

	"golang.org/x/sys/unix"

	"github.com/openshell/openshell/internal/instance"
)

// readWrites reads the events that are queued now, and no later ones.
func (w *Watcher) readWrites() {
	const eventBytes = int(unsafe.Sizeof(unix.FanotifyEventMetadata{}))
	queued, err := unix.IoctlGetInt(w.fanotify, unix.TIOCINQ)
	if err != nil || queued == 0 {
		return
	}
	descriptors, err := os.Open("/proc/self/fd")
	if err != nil {
		w.noteLoss()
		return
	}
	defer descriptors.Close()
	var events [64]unix.FanotifyEventMetadata
	for left := queued / eventBytes; left > 0; {
		wanted := min(left, len(events))
		n, _ := unix.Read(w.fanotify, unsafe.Slice((*byte)(unsafe.Pointer(&events)), wanted*eventBytes))
		got := max(n, 0) / eventBytes
		for _, event := range events[:got] {
			if event.Fd < 0 { // the queue has overflowed
				w.noteLoss()
				continue
			}
			w.noteWrite(int(descriptors.Fd()), int(event.Fd), int(event.Pid))
			unix.Close(int(event.Fd))
		}
		left -= got
		// The kernel drops an event whose file it cannot open, which a run can bring about with a lease.
		if got < wanted {
			w.noteLoss()
			left--
		}
	}
}

func (w *Watcher) noteLoss() {
	w.ledger.forgetHost()
	w.tellOfLoss()
}

func (w *Watcher) noteWrite(descriptors, fd, pid int) {
	if pid == ownPID {
		return
	}
	stamp, mount, err := statx(fd, "")
	if err != nil {
		w.noteLoss()
		return
	}
	path := pathOfDescriptor(descriptors, fd)
	if w.tracers > 0 {
		path = cmp.Or(w.pathOnHost(descriptors, fd, stamp.ID, mount), path)
	}
	isCovered, byHost := false, false
	for _, s := range w.subscriptions {
		isCovered = isCovered || s.covers(path)
		byHost = byHost || slices.ContainsFunc(s.covered, func(c coveredFolder) bool { return c.mount == mount })
	}
	if isCovered {
		byHost = w.mounts.isHosts(mount, pid, byHost)
	}
	w.ledger.note(path, stamp, byHost, isCovered)
	for _, s := range w.subscriptions {
		if isCovered && s.covers(path) {
			s.handler.Written(path, byHost)
		}
	}
}

var ownPID = os.Getpid()

// A mountJudge tells the host's writes by the mount that they went through. Each run has mounts of
// its own, and an event names its mount for good, whereas a short-lived writer's pid soon means nothing.
type mountJudge struct {
	// ofRuns are mounts that runs have lately written through.
	ofRuns map[uint64]bool
	since  time.Time
}

// isHosts judges a write by pid. isKnown says that the mount is the host's, as the run's caller sees it.
func (j *mountJudge) isHosts(mount uint64, pid int, isKnown bool) bool {
	if time.Since(j.since) > time.Second { // ids are used again
		j.ofRuns, j.since = map[uint64]bool{}, time.Now()
	}
	if !isKnown && j.ofRuns[mount] {
		return false
	}
	cgroups, err := os.ReadFile(fmt.Sprintf("/proc/%d/cgroup", pid))
	if err != nil {
		return isKnown
	}
	if instance.OwnsCgroup(strings.ReplaceAll(string(cgroups), "\n", "/")) {
		j.ofRuns[mount] = !isKnown
		return false
	}
	if isKnown {
		return true
	}
	// An editor may have a mount namespace of its own. The mount must be in it, since
	// a run can have a process of the host close a file, by sending it the descriptor.
	table, _ := os.ReadFile(fmt.Sprintf("/proc/%d/mountinfo", pid))
	return strings.Contains("\n"+string(table), fmt.Sprintf("\n%d ", mount))
}

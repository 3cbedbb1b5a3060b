package fileview

import (
	"encoding/binary"
	"errors"
	"fmt"
	"os"
	"path/filepath"
	"strings"

	"golang.org/x/sys/unix"
)

// An openWatcher hears of each process that opens a stub. The process waits meanwhile, so that it can still be named.
// If the agent dies, the kernel lets it go on.
type openWatcher struct {
	group  *os.File
	fd     int
	opened func(pid int, path string)
}

func newOpenWatcher(opened func(pid int, path string)) (*openWatcher, error) {
	const flags = unix.FAN_CLASS_CONTENT | unix.FAN_CLOEXEC | unix.FAN_NONBLOCK | unix.FAN_UNLIMITED_MARKS | unix.FAN_UNLIMITED_QUEUE
	fd, err := unix.FanotifyInit(flags, unix.O_RDONLY|unix.O_NONBLOCK|unix.O_CLOEXEC)
	if err != nil {
		return nil, os.NewSyscallError("fanotify_init", err)
	}
	w := &openWatcher{os.NewFile(uintptr(fd), "fanotify"), fd, opened}
	// A kernel may have fanotify without the events that wait. It refuses those before it looks at the path.
	if err := unix.FanotifyMark(fd, unix.FAN_MARK_ADD, unix.FAN_OPEN_PERM, -1, ""); errors.Is(err, unix.EINVAL) {
		w.close()
		return nil, errors.New("fanotify has no permission events")
	}
	go w.serve()
	return w, nil
}

// watch marks a stub, unless a run has put something else at its path. The mark goes with the stub's file system.
func (w *openWatcher) watch(path string) {
	folder, err := openWithoutLinks(filepath.Dir(path), unix.O_PATH|unix.O_DIRECTORY)
	if err != nil {
		return
	}
	defer folder.Close()
	var stat unix.Stat_t
	name := filepath.Base(path)
	if unix.Fstatat(int(folder.Fd()), name, &stat, unix.AT_SYMLINK_NOFOLLOW) == nil && isStub(&stat) {
		_ = unix.FanotifyMark(w.fd, unix.FAN_MARK_ADD|unix.FAN_MARK_DONT_FOLLOW, unix.FAN_OPEN_PERM, int(folder.Fd()), name) // it stays hidden anyway
	}
}

func isStub(stat *unix.Stat_t) bool {
	return stat.Mode&unix.S_IFMT == unix.S_IFREG && stat.Mtim.Nano() == stubTime.UnixNano()
}

func (w *openWatcher) serve() {
	buffer := make([]byte, 4096)
	for {
		n, err := w.group.Read(buffer)
		if errors.Is(err, os.ErrClosed) {
			return
		}
		for events := buffer[:n]; len(events) > 0; {
			var event unix.FanotifyEventMetadata
			if _, err := binary.Decode(events, binary.NativeEndian, &event); err != nil {
				break
			}
			events = events[event.Event_len:]
			if event.Fd >= 0 {
				w.answer(event)
			}
		}
	}
}

func (w *openWatcher) answer(event unix.FanotifyEventMetadata) {
	defer unix.Close(int(event.Fd))
	var stat unix.Stat_t
	if unix.Fstat(int(event.Fd), &stat) == nil && isStub(&stat) {
		// Both are paths from the root of the process's mount namespace.
		path, _ := os.Readlink(fmt.Sprint("/proc/self/fd/", event.Fd))
		root, _ := os.Readlink(fmt.Sprintf("/proc/%d/root", event.Pid))
		w.opened(int(event.Pid), filepath.Join("/", strings.TrimPrefix(path, root)))
	}
	_ = binary.Write(w.group, binary.NativeEndian, unix.FanotifyResponse{Fd: event.Fd, Response: unix.FAN_ALLOW}) // fails if the process was killed
}

func (w *openWatcher) close() { w.group.Close() }

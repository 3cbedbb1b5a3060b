package filewatch

import (
	"bytes"
	"unsafe"

	"golang.org/x/sys/unix"
)

// maxWatches bounds one subscription's share of the user's inotify watches.
const maxWatches = 1024

// Watch tells the handler of each entry that appears or is written in a folder, whoever does it.
// It may do nothing, so callers also look by the clock.
func (s *Subscription) Watch(folder string) {
	if s == nil {
		return
	}
	const mask = unix.IN_CREATE | unix.IN_MOVED_TO | unix.IN_CLOSE_WRITE | unix.IN_MOVE_SELF | unix.IN_ONLYDIR | unix.IN_DONT_FOLLOW
	w := s.watcher
	w.mu.Lock()
	defer w.mu.Unlock()
	if s.watches == nil || len(s.watches) >= maxWatches {
		return
	}
	if watch, err := unix.InotifyAddWatch(w.inotify, folder, mask); err == nil {
		s.watches[int32(watch)] = folder
	}
}

func (w *Watcher) readChanges() {
	var buffer [32 << 10]byte
	n, err := unix.Read(w.inotify, buffer[:])
	for at := 0; err == nil && at < n; {
		var event unix.InotifyEvent
		at += copy(unsafe.Slice((*byte)(unsafe.Pointer(&event)), unix.SizeofInotifyEvent), buffer[at:])
		name := string(bytes.TrimRight(buffer[at:at+int(event.Len)], "\x00"))
		at += int(event.Len)
		if event.Mask&unix.IN_Q_OVERFLOW != 0 {
			w.tellOfLoss()
		}
		for _, s := range w.subscriptions {
			if folder := s.watches[event.Wd]; folder != "" {
				s.handler.Changed(folder, name)
			}
			if event.Mask&unix.IN_IGNORED != 0 {
				delete(s.watches, event.Wd)
			}
		}
	}
}

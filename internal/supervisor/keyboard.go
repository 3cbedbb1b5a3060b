package supervisor

import (
	"bytes"
	"os"
	"sync"
	"time"
	"unicode/utf8"
	"unsafe"

	"golang.org/x/sys/unix"
)

// maxUnread is as much input as a terminal holds.
const maxUnread = 4095

// A keyboard passes keys from the caller's terminal to the run's, and gives back those that were never read.
//
// To give keys back is to type them, which most kernels allow only root. So it is the supervisor
// that reads them, and it gives back only keys that it has read from that same terminal, in their order.
// Neither the command nor the caller can have it type anything else.
type keyboard struct {
	outer, master, terminal *os.File
	// requests are the caller's messages about keys. It sends a few at most before it waits for an answer.
	requests chan Control
	// shown are the latest keys that the caller was shown, from the last one that it has passed on.
	shown []byte

	// turn has a value while keys are being passed on, and for good once the keyboard is closed. It guards typed and shown.
	turn  chan struct{}
	typed []byte // the latest keys

	mu      sync.Mutex
	pressed map[unix.Signal]bool
}

func newKeyboard(outer, master, terminal *os.File) *keyboard {
	return &keyboard{
		outer: outer, master: master, terminal: terminal,
		requests: make(chan Control, 64), turn: make(chan struct{}, 1), pressed: map[unix.Signal]bool{},
	}
}

// request queues a message of the caller's, unless that sends too many.
func (k *keyboard) request(message Control) {
	select {
	case k.requests <- message:
	default:
	}
}

// serve carries out the requests, and answers those that read. It notifies interrupted of a key that sends a signal.
func (k *keyboard) serve(answer func(Event), interrupted chan<- struct{}) {
	buffer := make([]byte, maxUnread)
	for request := range k.requests {
		k.turn <- struct{}{}
		var shown []byte
		switch {
		case request.ShowKeys:
			shown = readWaiting(k.outer, buffer)
			k.shown = latest(append(k.shown, shown...))
		case request.ReadKeys:
			k.pass(readWaiting(k.outer, buffer), interrupted)
		default:
			if rest, found := cutSubsequence(k.shown, request.PassKeys); found {
				k.shown = rest
				k.pass(request.PassKeys, interrupted)
			}
		}
		if request.ShowKeys || request.ReadKeys {
			answer(Event{KeysRead: true, Keys: shown}) // within the turn, so that it comes before the run's end
		}
		<-k.turn
	}
}

func (k *keyboard) pass(keys []byte, interrupted chan<- struct{}) {
	k.typed = latest(append(k.typed, keys...))
	if k.noteSignals(keys) {
		notify(interrupted)
	}
	_, _ = k.master.Write(keys) // it fails only once the run is over
}

// latest keeps as many keys as a terminal holds, with room for keys that erase others.
func latest(keys []byte) []byte { return keys[max(0, len(keys)-2*maxUnread):] }

// cutSubsequence reports whether all holds the picked bytes in their order, and returns what comes after them.
func cutSubsequence(all, picked []byte) (rest []byte, found bool) {
	for _, key := range picked {
		at := bytes.IndexByte(all, key)
		if at < 0 {
			return nil, false
		}
		all = all[at+1:]
	}
	return all, true
}

func hasInput(terminal *os.File) bool {
	ready, _ := unix.Poll([]unix.PollFd{{Fd: int32(terminal.Fd()), Events: unix.POLLIN}}, 0)
	return ready > 0
}

// readWaiting returns what a terminal has for a reader now.
func readWaiting(terminal *os.File, buffer []byte) []byte {
	if !hasInput(terminal) {
		return nil
	}
	n, _ := unix.Read(int(terminal.Fd()), buffer)
	return buffer[:max(0, n)]
}

// noteSignals reports whether the run's terminal will turn one of the keys into SIGINT or SIGQUIT.
func (k *keyboard) noteSignals(keys []byte) (found bool) {
	modes, err := unix.IoctlGetTermios(int(k.master.Fd()), unix.TCGETS)
	if err != nil || modes.Lflag&unix.ISIG == 0 {
		return false
	}
	k.mu.Lock()
	defer k.mu.Unlock()
	for signal, key := range map[unix.Signal]byte{unix.SIGINT: modes.Cc[unix.VINTR], unix.SIGQUIT: modes.Cc[unix.VQUIT]} {
		if key != 0 && bytes.IndexByte(keys, key) >= 0 {
			k.pressed[signal], found = true, true
		}
	}
	return found
}

// keyThatEnded returns the signal of a key that was pressed, if the command died of it or exited as if it had.
func (k *keyboard) keyThatEnded(status unix.WaitStatus) unix.Signal {
	const signalBase = 128
	signal := status.Signal()
	if status.Exited() {
		signal = unix.Signal(status.ExitStatus() - signalBase)
	}
	k.mu.Lock()
	defer k.mu.Unlock()
	if k.pressed[signal] {
		return signal
	}
	return 0
}

// takeUnread closes the keyboard, and returns the keys that the run's terminal still holds.
func (k *keyboard) takeUnread() []byte {
	select {
	case k.turn <- struct{}{}:
	case <-time.After(time.Second): // more was typed than the terminal holds
		return nil
	}
	modes, err := unix.IoctlGetTermios(int(k.terminal.Fd()), unix.TCGETS)
	if err != nil || len(k.typed) == 0 {
		return nil
	}
	// While it is this process's controlling terminal, only its foreground may read it.
	if unix.IoctlSetInt(int(k.terminal.Fd()), unix.TIOCNOTTY, 0) != nil {
		return nil
	}
	whole := *modes // so that a line with no end can be read too
	whole.Lflag &^= unix.ICANON
	whole.Cc[unix.VMIN], whole.Cc[unix.VTIME] = 0, 0
	if unix.IoctlSetTermios(int(k.master.Fd()), unix.TCSETS, &whole) != nil {
		return nil
	}
	unread := readWaiting(k.terminal, make([]byte, maxUnread))
	if len(unread) == maxUnread || !wasTyped(unread, k.typed, modes) { // a part of a line is worse than none
		return nil
	}
	return unread
}

// wasTyped reports whether some input is how the typed keys end, with or without the editing of lines.
func wasTyped(input, typed []byte, modes *unix.Termios) bool {
	asLines := func(keys []byte) []byte { return bytes.ReplaceAll(keys, []byte("\r"), []byte("\n")) }
	input, typed = asLines(input), asLines(typed)
	return bytes.HasSuffix(typed, input) || bytes.HasSuffix(applyErasing(typed, modes), input)
}

// applyErasing carries out the keys that erase a character, a word or a line.
func applyErasing(typed []byte, modes *unix.Termios) []byte {
	var lines, line []byte
	for _, key := range typed {
		switch key {
		case '\n':
			lines = append(append(lines, line...), key)
			line = nil
		case modes.Cc[unix.VERASE]:
			_, size := utf8.DecodeLastRune(line)
			if modes.Iflag&unix.IUTF8 == 0 {
				size = min(size, 1)
			}
			line = line[:len(line)-size]
		case modes.Cc[unix.VWERASE]:
			line = bytes.TrimRightFunc(line, func(r rune) bool { return !isWordCharacter(r) })
			line = bytes.TrimRightFunc(line, isWordCharacter)
		case modes.Cc[unix.VKILL]:
			line = nil
		default:
			line = append(line, key)
		}
	}
	return append(lines, line...)
}

func isWordCharacter(r rune) bool {
	return r == '_' || r >= utf8.RuneSelf || ('0' <= r && r <= '9') || ('a' <= r|0x20 && r|0x20 <= 'z')
}

// giveBack types keys into the caller's terminal, ahead of those that have come since. The terminal
// is raw, and is left reading lines, because a change of that mode would join them into one.
func (k *keyboard) giveBack(keys []byte) {
	outer := int(k.outer.Fd())
	modes, err := unix.IoctlGetTermios(outer, unix.TCGETS)
	if err != nil {
		return
	}
	keys = append(keys, readWaiting(k.outer, make([]byte, maxUnread))...)
	modes.Iflag |= unix.ICRNL
	modes.Lflag |= unix.ICANON
	modes.Lflag &^= unix.ECHO | unix.ECHONL | unix.ISIG
	if len(keys) > maxUnread || unix.IoctlSetTermios(outer, unix.TCSETS, modes) != nil {
		return
	}
	for i := range keys {
		_, _, errno := unix.Syscall(unix.SYS_IOCTL, uintptr(outer), unix.TIOCSTI, uintptr(unsafe.Pointer(&keys[i])))
		if errno != 0 {
			return
		}
	}
}

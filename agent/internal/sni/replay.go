package sni

import (
	"bufio"
	"errors"
	"io"
	"slices"
	"sync"
)

// MaxHeldBytes bounds a ClientHello, or a request's line and headers.
const MaxHeldBytes = 128 << 10

var errTooLong = errors.New("it is too long")

// What a buffer does with the bytes that have been parsed, when it must wait for more.
type mode int

const (
	// Sends them on, since the server may owe an answer to them, and keeps them for rewind.
	sniffing mode = iota
	// Keeps them back.
	holding
	// Sends them on, and forgets them.
	streaming
)

// A replayBuffer sends on the very bytes that a parser has read, and only when told to.
type replayBuffer struct {
	*bufio.Reader // what parsers read from
	from          io.Reader
	to            io.Writer
	mode          mode
	failure       error // of from or to, as opposed to a parser's

	recorded   []byte // since the start of the message
	read, sent int

	// isEager means that nothing is kept back while the buffer waits. In place of that, checkStart
	// judges what would have been held, unless it is nil. checked counts the bytes that it has read.
	isEager    bool
	checkStart func(start []byte) error
	checked    int
}

func newReplayBuffer(to io.Writer, from io.Reader) *replayBuffer {
	t := replayBuffers.Get().(*replayBuffer)
	t.from, t.to = from, to
	t.Reset(readerFunc(t.play))
	return t
}

const firstRoom = 2 << 10

var replayBuffers = sync.Pool{New: func() any { return &replayBuffer{Reader: bufio.NewReader(nil)} }}

func (t *replayBuffer) release() {
	if cap(t.recorded) <= 2*firstRoom {
		*t = replayBuffer{Reader: t.Reader, recorded: t.recorded[:0]}
		replayBuffers.Put(t)
	}
}

type readerFunc func([]byte) (int, error)

func (f readerFunc) Read(p []byte) (int, error) { return f(p) }

func (t *replayBuffer) play(p []byte) (int, error) {
	if t.read == len(t.recorded) {
		if err := t.recordMore(); err != nil {
			return 0, err
		}
	}
	n := copy(p, t.recorded[t.read:])
	t.read += n
	return n, nil
}

func (t *replayBuffer) recordMore() error {
	room := firstRoom
	switch t.mode {
	case sniffing:
		t.send(t.parsed())
	case streaming:
		t.cut()
		room = 32 << 10
	}
	if t.isEager {
		t.sendStart()
	}
	if t.failure != nil {
		return t.failure
	}
	if len(t.recorded) >= MaxHeldBytes {
		return errTooLong
	}
	if cap(t.recorded)-len(t.recorded) < room/2 {
		t.recorded = slices.Grow(t.recorded, room)
	}
	n, err := io.ReadAtLeast(t.from, t.recorded[len(t.recorded):min(cap(t.recorded), MaxHeldBytes)], 1)
	t.recorded = t.recorded[:len(t.recorded)+n]
	if !errors.Is(err, io.EOF) {
		t.failure = err
	}
	return err
}

// sendStart sends all that has been recorded, unless it already names another host.
func (t *replayBuffer) sendStart() {
	// The start is read anew as it grows. This much lets a message of 5 KiB arrive byte by byte.
	const maxCheckedBytes = 16 << 20
	if t.checkStart != nil && t.failure == nil {
		t.checked += len(t.recorded)
		t.failure = t.checkStart(t.recorded)
		if t.checked > maxCheckedBytes {
			t.failure = errTooLong
		}
	}
	t.send(len(t.recorded))
}

func (t *replayBuffer) parsed() int { return t.read - t.Buffered() }

func (t *replayBuffer) send(upTo int) {
	if upTo > t.sent && t.failure == nil {
		_, t.failure = t.to.Write(t.recorded[t.sent:upTo])
		t.sent = upTo
	}
}

// cut sends what has been parsed, and starts the next message after it.
func (t *replayBuffer) cut() {
	end := t.parsed()
	t.send(end)
	t.recorded = t.recorded[:copy(t.recorded, t.recorded[end:])]
	t.read, t.sent = t.read-end, max(t.sent-end, 0)
}

// rewind goes back to the start of the message, and holds back what follows.
func (t *replayBuffer) rewind() {
	t.mode, t.read = holding, 0
	t.Reset(readerFunc(t.play))
}

// flush sends all that has been read from the client.
func (t *replayBuffer) flush() error {
	t.send(len(t.recorded))
	return t.failure
}

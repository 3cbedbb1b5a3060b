package proxy

import (
	"bufio"
	"bytes"
	"context"
	"errors"
	"io"
	"net/http"
	"time"

	"github.com/openshell/openshell/agent/internal/http1"
	"github.com/openshell/openshell/internal/l7"
)

// The types here are the bodies that are read before their request is judged. Each is an [l7.Body].

const (
	// maxHeldBytes bounds the content of the messages that one run has waiting for a verdict. More wait to be read.
	maxHeldBytes = 64 << 20
	// bodyTimeout is for a message that must be judged, and peekTimeout for one that may be a stream.
	bodyTimeout = 2 * time.Minute
	peekTimeout = 500 * time.Millisecond
	// Of a message that is too large, only so much is looked at, and only if it comes at once.
	startBytes   = 1 << 10
	startTimeout = 100 * time.Millisecond
)

var (
	errBrokenBody = errors.New("its body broke off, or did not arrive in time")
	errBusy       = errors.New("the run has too many other messages waiting to be judged")
)

// A reservation is a message's share of maxHeldBytes. The zero value has none.
type reservation struct {
	client *client
	bytes  int64
}

// grow waits until the share is that of a body, whose length is negative if it is unknown.
func (r *reservation) grow(length int64, limit int, timeout time.Duration) error {
	if length < 0 {
		length = int64(limit)
	}
	if length <= r.bytes {
		return nil
	}
	ctx, cancel := context.WithTimeout(r.client.ctx, timeout)
	defer cancel()
	if r.client.session.held.Acquire(ctx, length-r.bytes) != nil {
		return errBusy
	}
	r.bytes = length
	return nil
}

func (r *reservation) release() {
	if r.bytes > 0 {
		r.client.session.held.Release(r.bytes)
		r.bytes = 0
	}
}

// A boundedBuffer takes up to a limit, and then fails with [l7.ErrTooLarge].
type boundedBuffer struct {
	content []byte
	limit   int
}

func (b *boundedBuffer) Write(p []byte) (int, error) {
	n := min(len(p), b.limit-len(b.content))
	b.content = append(b.content, p[:n]...)
	if n < len(p) {
		return n, l7.ErrTooLarge
	}
	return n, nil
}

// asFlaw returns an error of reading in words that are fit for the client and the log.
func asFlaw(err error) error {
	if _, isMalformed := errors.AsType[*http1.Malformed](err); err == nil || isMalformed || errors.Is(err, l7.ErrTooLarge) || errors.Is(err, errUnreadableFrames) {
		return err
	}
	return errBrokenBody
}

// peek waits for some bytes, which must fit the connection's buffer, and leaves them there.
func (h *http1Conn) peek(n int, timeout time.Duration) ([]byte, error) {
	if h.from.Buffered() < n {
		_ = h.near.SetReadDeadline(time.Now().Add(timeout))
		defer h.near.SetReadDeadline(time.Time{}) //nolint:errcheck // a closed connection fails its next read
	}
	return h.from.Peek(n)
}

// lookAhead has read take some content from the connection, and then puts back every byte, so that it can be sent on as it came.
func (h *http1Conn) lookAhead(limit int, timeout time.Duration, read func(content io.Writer, from *bufio.Reader) error) ([]byte, error) {
	const framingBytes = 128 << 10
	unread := h.unread()
	taken := &boundedBuffer{unread, len(unread) + 2*limit + framingBytes}
	h.from.Reset(io.MultiReader(bytes.NewReader(unread), &tap{h.near, taken}))
	_ = h.near.SetReadDeadline(time.Now().Add(timeout))
	content := &boundedBuffer{limit: limit}
	err := read(content, h.from)
	_ = h.near.SetReadDeadline(time.Time{})

	early := bytes.NewReader(taken.content)
	h.from.Reset(io.MultiReader(early, h.near))
	h.unread = func() []byte { return takeUnread(h.from, early) }
	return content.content, asFlaw(err)
}

// A tap keeps all that is read through it, and reads no more than it can keep.
type tap struct {
	from  io.Reader
	taken *boundedBuffer
}

func (t *tap) Read(p []byte) (int, error) {
	room := t.taken.limit - len(t.taken.content)
	if room == 0 {
		return 0, l7.ErrTooLarge
	}
	n, err := t.from.Read(p[:min(len(p), room)])
	t.taken.content = append(t.taken.content, p[:n]...)
	return n, err
}

// An http1Body is that of the request whose head has just been read.
type http1Body struct {
	reservation
	conn    *http1Conn
	request *http1.Request
}

func (b *http1Body) awaitsContinue() bool { return b.request.Header.Lists("Expect", "100-continue") }

func (b *http1Body) Peek(limit int) ([]byte, error) {
	if b.request.Length() > int64(limit) {
		return nil, l7.ErrTooLarge
	}
	if b.awaitsContinue() && b.conn.from.Buffered() == 0 {
		return nil, errBrokenBody
	}
	return b.read(limit, peekTimeout)
}

func (b *http1Body) Read(limit int) ([]byte, error) {
	h := b.conn
	if b.request.Length() > int64(limit) {
		start, _ := h.peek(min(startBytes, limit), startTimeout)
		return start, l7.ErrTooLarge
	}
	if b.awaitsContinue() { // the server is not asked until the body has been judged
		b.request.Header = b.request.Header.Without("Expect")
		if h.origin.isIdle() && b.request.Version != "HTTP/1.0" {
			_, _ = io.WriteString(h.near, "HTTP/1.1 100 Continue\r\n\r\n") // if this fails, so does the read
		}
	}
	return b.read(limit, bodyTimeout)
}

func (b *http1Body) read(limit int, timeout time.Duration) ([]byte, error) {
	h, length := b.conn, b.request.Length()
	if length >= 0 && length <= int64(h.from.Size()) {
		content, err := h.peek(int(length), timeout)
		return content, asFlaw(err)
	}
	if err := b.grow(length, limit, timeout); err != nil {
		return nil, err
	}
	return h.lookAhead(limit, timeout, b.request.ReadBody)
}

// A handledBody is that of a request that net/http has read. It stands in for the request's own.
type handledBody struct {
	reservation
	request    *http.Request
	controller *http.ResponseController
	source     io.ReadCloser
	taken      bytes.Buffer
}

// Peek takes only a body of known length, because here a read that has timed out cannot go on.
func (b *handledBody) Peek(limit int) ([]byte, error) {
	if length := b.request.ContentLength; length < 0 || length > int64(limit) || b.request.Header.Get("Expect") != "" {
		return nil, l7.ErrTooLarge
	}
	return b.Read(limit)
}

func (b *handledBody) Read(limit int) ([]byte, error) {
	length := b.request.ContentLength
	if length > int64(limit) {
		if b.request.Header.Get("Expect") == "" {
			_ = b.take(startBytes, startTimeout) // the size is the flaw
		}
		return b.taken.Bytes(), l7.ErrTooLarge
	}
	if err := b.grow(length, limit, bodyTimeout); err != nil {
		return nil, err
	}
	b.request.Header.Del("Expect") // net/http answers it
	if err := b.take(limit+1, bodyTimeout); err != nil {
		return nil, asFlaw(err)
	}
	return l7.Bytes(b.taken.Bytes()).Read(limit)
}

// take reads until it has some bytes in all, or the body ends.
func (b *handledBody) take(n int, timeout time.Duration) error {
	_ = b.controller.SetReadDeadline(time.Now().Add(timeout))
	defer b.controller.SetReadDeadline(time.Time{}) //nolint:errcheck // a closed stream fails its next read
	_, err := b.taken.ReadFrom(io.LimitReader(b.source, int64(n-b.taken.Len())))
	return err
}

// discardRest lets the client finish a body that has been read in part. Some drop an answer that comes sooner.
func (b *handledBody) discardRest() {
	if b.taken.Len() > 0 {
		_ = b.controller.SetReadDeadline(time.Now().Add(peekTimeout))
		_, _ = io.Copy(io.Discard, b.source) // the request is refused either way
	}
}

// whole returns the body from its start, for the server.
func (b *handledBody) whole() io.ReadCloser {
	if b.taken.Len() == 0 {
		return b.source
	}
	rest := io.MultiReader(bytes.NewReader(b.taken.Bytes()), b.source)
	b.taken = bytes.Buffer{}
	return readCloser{rest, b.source}
}

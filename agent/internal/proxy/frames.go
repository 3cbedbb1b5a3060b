package proxy

import (
	"bufio"
	"bytes"
	"errors"
	"io"
	"time"

	"github.com/gobwas/ws"

	"github.com/openshell/openshell/agent/internal/secrets"
	"github.com/openshell/openshell/internal/l7"
)

var errUnreadableFrames = errors.New("it is not plain text in valid WebSocket frames")

// peekFrame returns the header of the next WebSocket frame, and its size in bytes. It leaves it unread.
func peekFrame(from *bufio.Reader) (_ ws.Header, size int, _ error) {
	const maskBit, twoByteLength, eightByteLength = 0x80, 126, 127
	start, err := from.Peek(ws.MinHeaderSize)
	if err != nil {
		return ws.Header{}, 0, err
	}
	size = ws.MinHeaderSize
	switch start[1] &^ maskBit {
	case twoByteLength:
		size += 2
	case eightByteLength:
		size += 8
	}
	if start[1]&maskBit != 0 {
		size += len(ws.Header{}.Mask)
	}
	whole, err := from.Peek(size)
	if err != nil {
		return ws.Header{}, 0, err
	}
	header, err := ws.ReadHeader(bytes.NewReader(whole))
	return header, size, err
}

// copyMessage copies one control frame, or the frames of one message, as they arrive. check may be nil.
func copyMessage(to io.Writer, from *bufio.Reader, check func(header ws.Header, isInMessage bool) error) error {
	for isInMessage := false; ; {
		header, size, err := peekFrame(from)
		if err == nil && check != nil {
			err = check(header, isInMessage)
		}
		if err != nil {
			return err
		}
		if err := copyBytes(to, from, uint64(size)+uint64(header.Length)); err != nil {
			return err
		}
		if !header.OpCode.IsControl() {
			isInMessage = !header.Fin
		}
		if !isInMessage {
			return nil
		}
	}
}

// scrubMessage is copyMessage for a server's frames, from which it takes the secrets. It may split a message in other places.
func scrubMessage(to io.Writer, from *bufio.Reader, x *secrets.Exchange) error {
	scrubber := x.NewScrubber()
	for isInMessage := false; ; {
		header, size, err := peekFrame(from)
		if err != nil {
			return err
		}
		if ws.CheckHeader(header, stateOf(isInMessage)&ws.StateFragmented|ws.StateClientSide) != nil {
			return errUnreadableFrames
		}
		_, _ = from.Discard(size) // peekFrame has buffered it
		if header.OpCode.IsControl() {
			err = scrubFrame(to, from, header, x.NewScrubber())
		} else {
			err, isInMessage = scrubFrame(to, from, header, scrubber), !header.Fin
		}
		if err != nil || !isInMessage {
			return err
		}
	}
}

// scrubFrame passes on the payload of one frame, in a frame for each buffer that it fills.
func scrubFrame(to io.Writer, from io.Reader, header ws.Header, scrubber *secrets.Scrubber) error {
	for code, left := header.OpCode, header.Length; ; code = ws.OpContinuation {
		piece := make([]byte, min(left, int64(len(buffer{}))))
		if _, err := io.ReadFull(from, piece); err != nil {
			return err
		}
		left -= int64(len(piece))
		isLast := header.Fin && left == 0
		if _, err := to.Write(ws.MustCompileFrame(ws.NewFrame(code, isLast, scrubber.Next(piece, isLast)))); err != nil || left == 0 {
			return err
		}
	}
}

// copyBytes copies n bytes as they arrive, with no buffer but the reader's.
func copyBytes(to io.Writer, from *bufio.Reader, n uint64) error {
	for n > 0 {
		if _, err := from.Peek(1); err != nil {
			return err
		}
		part, _ := from.Peek(int(min(n, uint64(from.Buffered()))))
		_, _ = from.Discard(len(part)) // they are in the buffer, and stay there until the next read
		if _, err := to.Write(part); err != nil {
			return err
		}
		n -= uint64(len(part))
	}
	return nil
}

// A frameBody is the [l7.Body] of the message whose first frame is next on a WebSocket.
type frameBody struct {
	reservation
	socket *webSocket
}

func (b *frameBody) Peek(limit int) ([]byte, error) { return b.read(limit, peekTimeout) }
func (b *frameBody) Read(limit int) ([]byte, error) { return b.read(limit, bodyTimeout) }

func (b *frameBody) read(limit int, timeout time.Duration) ([]byte, error) {
	h := b.socket.http1Conn
	first, size, err := peekFrame(h.from)
	switch {
	case err != nil:
		return nil, asFlaw(err)
	case first.OpCode != ws.OpText || first.Rsv != 0:
		return nil, errUnreadableFrames
	case first.Length > int64(limit):
		return nil, l7.ErrTooLarge
	case first.Fin && size+int(first.Length) <= h.from.Size():
		frame, err := h.peek(size+int(first.Length), timeout)
		text := bytes.Clone(frame[size:])
		ws.Cipher(text, first.Mask, 0)
		return text, asFlaw(err)
	}
	if err := b.grow(-1, limit, timeout); err != nil {
		return nil, err
	}
	return h.lookAhead(limit, timeout, readText)
}

// readText writes the unmasked content of one message.
func readText(content io.Writer, from *bufio.Reader) error {
	for isInMessage := false; ; isInMessage = true {
		header, size, err := peekFrame(from)
		if err != nil {
			return err
		}
		if header.Rsv != 0 || ws.CheckHeader(header, stateOf(isInMessage)) != nil {
			return errUnreadableFrames
		}
		_, _ = from.Discard(size) // peekFrame has buffered it
		to := io.Writer(&unmasker{content, header.Mask, 0})
		if header.OpCode.IsControl() {
			to = io.Discard
		}
		if err := copyBytes(to, from, uint64(header.Length)); err != nil {
			return err
		}
		if header.Fin && !header.OpCode.IsControl() {
			return nil
		}
	}
}

// An unmasker takes the mask off the payload of one frame. It changes the bytes that it is given.
type unmasker struct {
	to     io.Writer
	mask   [4]byte
	offset int
}

func (u *unmasker) Write(p []byte) (int, error) {
	ws.Cipher(p, u.mask, u.offset)
	u.offset += len(p)
	return u.to.Write(p)
}

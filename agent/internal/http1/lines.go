package http1

import (
	"bufio"
	"bytes"
	"errors"
	"io"
	"net/http"
	"strings"

	"golang.org/x/net/http/httpguts"
)

// A lineReader reads the lines of a request, and takes only those that every server reads alike.
type lineReader struct {
	from *bufio.Reader
	// room is how many more bytes it may read.
	room int
	// beforeWait is called before a read that may block, unless it is nil.
	beforeWait func() error
	needsCRLF  bool
}

// next returns a line without its end.
func (l *lineReader) next() (string, error) {
	var line []byte
	for !bytes.HasSuffix(line, []byte("\n")) {
		if l.from.Buffered() == 0 && l.beforeWait != nil {
			if err := l.beforeWait(); err != nil {
				return "", err
			}
		}
		part, err := takeUpToNewline(l.from)
		if errors.Is(err, io.EOF) && len(line) > 0 {
			return "", io.ErrUnexpectedEOF
		} else if err != nil {
			return "", err
		}
		l.room -= len(part)
		if l.room < 0 {
			return "", &Malformed{http.StatusRequestHeaderFieldsTooLarge, "its headers, or a chunk's, are over the limit"}
		}
		line = append(line, part...)
	}
	text, hasCR := strings.CutSuffix(string(line[:len(line)-1]), "\r")
	if strings.ContainsAny(text, "\r\x00") || (l.needsCRLF && !hasCR) {
		return "", badRequest("it has a line with a stray CR, LF or NUL")
	}
	return text, nil
}

// header reads up to and with the next empty line.
func (l *lineReader) header() (Header, error) {
	var header Header
	for {
		line, err := l.next()
		switch {
		case errors.Is(err, io.EOF):
			return nil, io.ErrUnexpectedEOF
		case err != nil:
			return nil, err
		case line == "":
			return header, nil
		}
		if name, _, hasColon := strings.Cut(line, ":"); !hasColon || !httpguts.ValidHeaderFieldName(name) {
			return nil, badRequest("it has a header that is not a name, a colon and a value")
		}
		header = append(header, line)
	}
}

// takeUpToNewline waits for one byte, and returns what has arrived of the current line. The next read overwrites that.
func takeUpToNewline(from *bufio.Reader) ([]byte, error) {
	if _, err := from.Peek(1); err != nil {
		return nil, err
	}
	part, _ := from.Peek(from.Buffered())
	if at := bytes.IndexByte(part, '\n'); at >= 0 {
		part = part[:at+1]
	}
	_, err := from.Discard(len(part))
	return part, err
}

// A copier passes on what has been read in as few writes as it can, but never keeps any of it while it waits for more.
type copier struct {
	to      io.Writer
	from    *bufio.Reader
	pending []byte
	// content is nil, or also gets the bytes of a body, without their framing.
	content io.Writer
}

func (c *copier) flush() error {
	if len(c.pending) == 0 {
		return nil
	}
	_, err := c.to.Write(c.pending)
	c.pending = c.pending[:0]
	return err
}

// copyBytes returns io.EOF if the stream has fewer than n.
func (c *copier) copyBytes(n int64) error {
	for n > 0 {
		if c.from.Buffered() == 0 {
			if err := c.flush(); err != nil {
				return err
			}
		}
		if _, err := c.from.Peek(1); err != nil {
			return err
		}
		part, _ := c.from.Peek(int(min(n, int64(c.from.Buffered()))))
		if c.content != nil {
			if _, err := c.content.Write(part); err != nil {
				return err
			}
		}
		c.pending = append(c.pending, part...)
		_, _ = c.from.Discard(len(part)) // they are in the buffer
		n -= int64(len(part))
	}
	return nil
}

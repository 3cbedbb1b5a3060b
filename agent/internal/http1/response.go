package http1

import (
	"bufio"
	"bytes"
	"errors"
	"io"
	"net/http"
	"regexp"
	"strings"
)

// After says what follows a response on its connection.
type After int

const (
	// Rest means that all further bytes belong to this response, or that its end cannot be told.
	Rest After = iota
	// NextResponse means that the connection can take another request.
	NextResponse
	// Close means that the server has said that it closes the connection.
	Close
	// OtherProtocol means that the server has switched protocols.
	OtherProtocol
)

const maxResponseHeadBytes = 1 << 20

var (
	statusLine    = regexp.MustCompile(`^(HTTP/1\.[01]) (\d)(\d\d)\b`)
	errUnreadable = errors.New("the response is malformed")
)

// CopyResponse copies the response to one request, with its informational responses, byte for byte and
// as the bytes arrive. A malformed one is for the client to judge, and gives [Rest]. The error is the
// reader's, io.EOF too, or the writer's.
func CopyResponse(to io.Writer, from *bufio.Reader, method string) (After, error) {
	c := &copier{to: to, from: from}
	after, err := copyResponse(c, method)
	if flushErr := c.flush(); flushErr != nil {
		return Rest, flushErr
	}
	if errors.Is(err, errUnreadable) {
		return Rest, nil
	}
	return after, err
}

func copyResponse(c *copier, method string) (After, error) {
	for {
		first, err := c.copyLine(maxResponseHeadBytes)
		if err != nil {
			return Rest, err
		}
		parts := statusLine.FindStringSubmatch(first)
		if parts == nil {
			return Rest, errUnreadable
		}
		header, err := c.copyHeader()
		if err != nil {
			return Rest, err
		}
		version, class, status := parts[1], parts[2], parts[2]+parts[3]
		switch {
		case status == "101":
			return OtherProtocol, nil
		case class == "1":
			continue
		case class == "2" && method == http.MethodConnect:
			return Rest, nil
		case method != http.MethodHead && status != "204" && status != "304":
			if err := copyResponseBody(c, header); err != nil {
				return Rest, err
			}
		}
		if closes(version, header) {
			return Close, nil
		}
		return NextResponse, nil
	}
}

func copyResponseBody(c *copier, header Header) error {
	if codings := header.Values("Transfer-Encoding"); len(codings) > 0 {
		if !strings.HasSuffix(strings.ToLower(codings[len(codings)-1]), "chunked") {
			return errUnreadable
		}
		return copyResponseChunks(c)
	}
	length, isGiven, err := contentLength(header)
	if !isGiven || err != nil {
		return errUnreadable
	}
	return c.copyBytes(length)
}

func copyResponseChunks(c *copier) error {
	for {
		line, err := c.copyLine(maxResponseHeadBytes)
		if err != nil {
			return err
		}
		size, ok := chunkSize(line)
		if !ok {
			return errUnreadable
		}
		if size == 0 {
			_, err := c.copyHeader()
			return err
		}
		if err := c.copyBytes(size); err != nil {
			return err
		}
		if _, err := c.copyLine(len("\r\n")); err != nil {
			return err
		}
	}
}

// copyLine copies a line of a response, and returns it without its end.
func (c *copier) copyLine(limit int) (string, error) {
	var line []byte
	for !bytes.HasSuffix(line, []byte("\n")) {
		if c.from.Buffered() == 0 {
			if err := c.flush(); err != nil {
				return "", err
			}
		}
		part, err := takeUpToNewline(c.from)
		if err != nil {
			return "", err
		}
		c.pending, line = append(c.pending, part...), append(line, part...)
		if len(line) > limit {
			return "", errUnreadable
		}
	}
	return strings.TrimRight(string(line), "\r\n"), nil
}

func (c *copier) copyHeader() (Header, error) {
	var header Header
	for room := maxResponseHeadBytes; ; {
		line, err := c.copyLine(room)
		if err != nil || line == "" {
			return header, err
		}
		header, room = append(header, line), room-len(line)
	}
}

package http1

import (
	"bufio"
	"errors"
	"fmt"
	"io"
	"net/http"
	"net/http/httputil"
	"strconv"
	"strings"
)

// Response is one that is being filtered.
type Response struct {
	Status int
	Header Header
	// Body is without its framing, and nil if there is none. Length is negative if it is unknown.
	Body   io.Reader
	Length int64
}

// Filter changes responses.
type Filter interface {
	// Filter may replace a response's body and length. After an error, nothing of the response is written.
	Filter(*Response) error
	// ScrubText returns what is written for a head, or for trailers.
	ScrubText(string) string
}

// FilterResponse is like [CopyResponse], but passes the response through a filter. A malformed one is an error.
// After a body that ends with its connection, the error is io.EOF.
func FilterResponse(to io.Writer, from *bufio.Reader, method string, filter Filter, buffer []byte) (After, error) {
	for {
		first, header, err := readHead(from)
		if err != nil {
			return Rest, err
		}
		parts := statusLine.FindStringSubmatch(first)
		if parts == nil {
			return Rest, errUnreadable
		}
		status, _ := strconv.Atoi(parts[2] + parts[3]) // they are digits
		w := &responseWriter{to: to, from: from, filter: filter, version: parts[1], first: first, buffer: buffer}
		hasBody := status >= http.StatusOK && method != http.MethodHead && status != http.StatusNoContent && status != http.StatusNotModified
		err = w.pass(&Response{Status: status, Header: header}, hasBody)
		switch {
		case err != nil:
			return Rest, err
		case status == http.StatusSwitchingProtocols:
			return OtherProtocol, nil
		case status < http.StatusOK:
		case w.endsWithConnection:
			return Rest, io.EOF
		case closes(w.version, header):
			return Close, nil
		default:
			return NextResponse, nil
		}
	}
}

func readHead(from *bufio.Reader) (first string, header Header, err error) {
	c := &copier{to: io.Discard, from: from}
	if first, err = c.copyLine(maxResponseHeadBytes); err != nil {
		return "", nil, err
	}
	header, err = c.copyHeader()
	return first, header, err
}

// A responseWriter passes on one response.
type responseWriter struct {
	to             io.Writer
	from           *bufio.Reader
	filter         Filter
	version, first string
	buffer         []byte

	wasChunked, endsWithConnection bool
}

func (w *responseWriter) pass(r *Response, hasBody bool) error {
	if hasBody {
		if err := w.findBody(r); err != nil {
			return err
		}
	}
	length := r.Length
	if err := w.filter.Filter(r); err != nil {
		return err
	}
	isChunked := w.wasChunked
	switch {
	case w.wasChunked || w.endsWithConnection || r.Length == length:
	case r.Length >= 0:
		r.Header = r.Header.With("Content-Length", strconv.FormatInt(r.Length, 10))
	case w.version == "HTTP/1.0":
		r.Header, w.endsWithConnection = r.Header.Without("Content-Length"), true
	default:
		r.Header, isChunked = r.Header.Without("Content-Length").With("Transfer-Encoding", "chunked"), true
	}
	head := []byte(w.filter.ScrubText(string(appendHeader(appendLine(nil, w.first), r.Header))))
	if r.Body == nil {
		_, err := w.to.Write(head)
		return err
	}
	return w.writeBody(head, r, isChunked)
}

func (w *responseWriter) findBody(r *Response) error {
	length, isGiven, err := contentLength(r.Header)
	switch codings := strings.Join(r.Header.Values("Transfer-Encoding"), ","); {
	case strings.EqualFold(codings, "chunked"):
		r.Body, r.Length, w.wasChunked = httputil.NewChunkedReader(w.from), -1, true
	case codings != "" || err != nil:
		return errUnreadable
	case !isGiven:
		r.Body, r.Length, w.endsWithConnection = w.from, -1, true
	case length > 0:
		r.Body, r.Length = &exactReader{w.from, length}, length
	}
	return nil
}

// writeBody writes the head with the body's first piece, if that has arrived with it.
func (w *responseWriter) writeBody(pending []byte, r *Response, isChunked bool) error {
	if r.Length < 0 || w.from.Buffered() == 0 {
		if _, err := w.to.Write(pending); err != nil {
			return err
		}
		pending = pending[:0]
	}
	for {
		n, err := r.Body.Read(w.buffer)
		piece := w.buffer[:n]
		if isChunked && n > 0 {
			piece = appendLine(append(fmt.Appendf(pending, "%x\r\n", n), piece...), "")
		} else if len(pending) > 0 {
			piece = append(pending, piece...)
		}
		if len(piece) > 0 {
			if _, err := w.to.Write(piece); err != nil {
				return err
			}
		}
		if isChunked && n > 0 { // its room serves the next chunk
			pending = piece
		}
		pending = pending[:0]
		switch {
		case errors.Is(err, io.EOF) && isChunked:
			return w.writeLastChunk()
		case errors.Is(err, io.EOF):
			return nil
		case err != nil:
			return err
		}
	}
}

func (w *responseWriter) writeLastChunk() (err error) {
	var trailers Header
	if w.wasChunked {
		if trailers, err = (&copier{to: io.Discard, from: w.from}).copyHeader(); err != nil {
			return err
		}
	}
	_, err = io.WriteString(w.to, w.filter.ScrubText(string(appendHeader([]byte("0\r\n"), trailers))))
	return err
}

// An exactReader gives a number of bytes. It says io.EOF with the last of them, and io.ErrUnexpectedEOF if there are fewer.
type exactReader struct {
	from io.Reader
	left int64
}

func (r *exactReader) Read(p []byte) (int, error) {
	if r.left == 0 {
		return 0, io.EOF
	}
	n, err := r.from.Read(p[:min(int64(len(p)), r.left)])
	switch r.left -= int64(n); {
	case r.left == 0:
		return n, io.EOF
	case errors.Is(err, io.EOF):
		return n, io.ErrUnexpectedEOF
	}
	return n, err
}

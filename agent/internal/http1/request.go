// Package http1 finds where HTTP/1 messages begin and end, and copies them as they were sent.
// net/http would respell targets and headers, and refuse some that servers take.
package http1

import (
	"bufio"
	"errors"
	"io"
	"net/http"
	"regexp"
	"slices"
	"strconv"
	"strings"

	"golang.org/x/net/http/httpguts"
)

// MaxHeadBytes is the usual bound on a request's line and headers, and the bound on its trailers.
const MaxHeadBytes = 64 << 10

// Malformed is a request that is not passed on, because servers may disagree on what it says or where it ends.
type Malformed struct {
	// Status is the answer that it is owed.
	Status int
	// Why quotes nothing of the request.
	Why string
}

func (m *Malformed) Error() string { return m.Why }

func badRequest(why string) *Malformed { return &Malformed{http.StatusBadRequest, why} }

// Request is the line and the headers of a request.
type Request struct {
	Method, Target, Version string
	Header                  Header
	// HadTwoLengths means that a Content-Length beside Transfer-Encoding has been taken out of Header.
	HadTwoLengths bool
	// length is that of the body, or chunked.
	length int64
}

const chunked = -1

// Header is the lines of a message's header, in their order and their spelling.
type Header []string

// SplitField returns the name and the value in a line of a header.
func SplitField(line string) (name, value string) {
	name, value, _ = strings.Cut(line, ":")
	return name, strings.Trim(value, " \t")
}

// All yields each name with its value.
func (h Header) All(yield func(name, value string) bool) {
	for _, line := range h {
		if !yield(SplitField(line)) {
			return
		}
	}
}

// Values returns the value of each line with a name.
func (h Header) Values(name string) []string {
	var values []string
	for other, value := range h.All {
		if strings.EqualFold(other, name) {
			values = append(values, value)
		}
	}
	return values
}

// Get returns the first value of a name, or "".
func (h Header) Get(name string) string {
	if values := h.Values(name); len(values) > 0 {
		return values[0]
	}
	return ""
}

// Lists reports whether a token is among the comma-separated values of a name.
func (h Header) Lists(name, token string) bool {
	return httpguts.HeaderValuesContainsToken(h.Values(name), token)
}

// Without returns the header less the lines with a name.
func (h Header) Without(name string) Header {
	return slices.DeleteFunc(slices.Clone(h), func(line string) bool {
		other, _ := SplitField(line)
		return strings.EqualFold(other, name)
	})
}

// With returns the header with one line for a name, in place of any that it had.
func (h Header) With(name, value string) Header { return append(h.Without(name), name+": "+value) }

// ReadRequest reads up to the start of a request's body. Its error is io.EOF if the stream
// ends before a request, a [*Malformed], or else the reader's.
func ReadRequest(from *bufio.Reader, maxHeadBytes int) (*Request, error) {
	lines := lineReader{from: from, room: maxHeadBytes}
	first, err := lines.next()
	for err == nil && first == "" { // RFC 9112, section 2.2
		first, err = lines.next()
	}
	if err != nil {
		return nil, err
	}
	r, err := parseRequestLine(first)
	if err != nil {
		return nil, err
	}
	if r.Header, err = lines.header(); err != nil {
		return nil, err
	}
	if len(r.Header.Values("Host")) > 1 {
		return nil, badRequest("it has more than one Host header")
	}
	if err := r.findLength(); err != nil {
		return nil, err
	}
	return r, nil
}

func parseRequestLine(line string) (*Request, error) {
	parts := strings.Split(line, " ")
	hasControl := strings.ContainsFunc(line, func(r rune) bool { return r < ' ' || r == 0x7f })
	if len(parts) != 3 || hasControl || !httpguts.ValidHeaderFieldName(parts[0]) || parts[1] == "" {
		return nil, badRequest("its first line is not a method, a target and a version")
	}
	if parts[2] != "HTTP/1.1" && parts[2] != "HTTP/1.0" {
		return nil, badRequest("its version is neither HTTP/1.1 nor HTTP/1.0")
	}
	return &Request{Method: parts[0], Target: parts[1], Version: parts[2]}, nil
}

// findLength follows RFC 9112, section 6.
func (r *Request) findLength() error {
	for _, name := range []string{"Content-Length", "Transfer-Encoding", "Host"} {
		if r.Header.Lists("Connection", name) { // a proxy on the way would drop that header
			return badRequest("its Connection header names " + name)
		}
	}
	switch codings := r.Header.Values("Transfer-Encoding"); {
	case len(codings) == 0:
	case r.Version == "HTTP/1.0":
		return badRequest("it has a Transfer-Encoding, which HTTP/1.0 lacks")
	case len(codings) > 1 || !strings.EqualFold(codings[0], "chunked"):
		return &Malformed{http.StatusNotImplemented, "its Transfer-Encoding is not just chunked"}
	default:
		r.HadTwoLengths = len(r.Header.Values("Content-Length")) > 0
		r.Header, r.length = r.Header.Without("Content-Length"), chunked
		return nil
	}
	length, _, err := contentLength(r.Header)
	r.length = length
	return err
}

func contentLength(header Header) (length int64, isGiven bool, err error) {
	values := slices.Compact(header.Values("Content-Length"))
	if len(values) == 0 {
		return 0, false, nil
	}
	parsed, err := strconv.ParseUint(values[0], 10, 63)
	if err != nil || len(values) > 1 {
		return 0, true, badRequest("its Content-Length is not one number")
	}
	return int64(parsed), true, nil
}

var wholeURL = regexp.MustCompile(`^([a-zA-Z]+)://([^/?#\\]+)/?`)

// SplitTarget takes a request's target apart. scheme and authority are empty unless it is a whole URL.
func SplitTarget(target string) (scheme, authority, rest string) {
	parts := wholeURL.FindStringSubmatch(target)
	if parts == nil {
		return "", "", target
	}
	return strings.ToLower(parts[1]), parts[2], "/" + target[len(parts[0]):]
}

// Closes reports whether the client wants the connection closed after the response.
func (r *Request) Closes() bool { return closes(r.Version, r.Header) }

func closes(version string, header Header) bool {
	return header.Lists("Connection", "close") || (version == "HTTP/1.0" && !header.Lists("Connection", "keep-alive"))
}

// Head returns the request's line and headers. Each line ends in CRLF, also one that was sent with LF alone.
func (r *Request) Head() []byte {
	head := appendLine(make([]byte, 0, 512), r.Method+" "+r.Target+" "+r.Version)
	return appendHeader(head, r.Header)
}

func appendHeader(out []byte, header Header) []byte {
	for _, line := range header {
		out = appendLine(out, line)
	}
	return appendLine(out, "")
}

func appendLine(out []byte, line string) []byte { return append(append(out, line...), "\r\n"...) }

// Forward writes the request's head, and copies its body. Nothing of a malformed chunk's
// framing is written. If the body ends early, the error is io.ErrUnexpectedEOF.
func (r *Request) Forward(to io.Writer, from *bufio.Reader) error {
	return r.copyBody(&copier{to: to, from: from, pending: r.Head()})
}

// Length returns that of the body. It is negative if the body comes in chunks.
func (r *Request) Length() int64 { return r.length }

// ReadBody writes the body without its framing, which it checks as Forward does.
func (r *Request) ReadBody(content io.Writer, from *bufio.Reader) error {
	return r.copyBody(&copier{to: io.Discard, from: from, content: content})
}

// ForwardWith is like Forward, but sends other content in place of the body, which it drops.
func (r *Request) ForwardWith(to io.Writer, from *bufio.Reader, content []byte) error {
	if err := r.ReadBody(io.Discard, from); err != nil {
		return err
	}
	r.Header = r.Header.Without("Transfer-Encoding").Without("Trailer").With("Content-Length", strconv.Itoa(len(content)))
	_, err := to.Write(append(r.Head(), content...))
	return err
}

func (r *Request) copyBody(c *copier) error {
	var err error
	if r.length == chunked {
		err = copyRequestChunks(c)
	} else {
		err = c.copyBytes(r.length)
	}
	if flushErr := c.flush(); flushErr != nil {
		return flushErr
	}
	if errors.Is(err, io.EOF) {
		return io.ErrUnexpectedEOF
	}
	return err
}

func copyRequestChunks(c *copier) error {
	const maxSizeLineBytes = 4 << 10
	for {
		lines := lineReader{from: c.from, room: maxSizeLineBytes, beforeWait: c.flush, needsCRLF: true}
		line, err := lines.next()
		if err != nil {
			return err
		}
		size, ok := chunkSize(line)
		if !ok {
			return badRequest("a chunk's size is not a hexadecimal number")
		}
		c.pending = appendLine(c.pending, line)
		if size == 0 {
			lines.room, lines.needsCRLF = MaxHeadBytes, false
			trailers, err := lines.header()
			if err == nil {
				c.pending = appendHeader(c.pending, trailers)
			}
			return err
		}
		if err := c.copyBytes(size); err != nil {
			return err
		}
		if line, err = lines.next(); err != nil {
			return err
		}
		if line != "" {
			return badRequest("a chunk is longer than its size")
		}
		c.pending = appendLine(c.pending, "")
	}
}

func chunkSize(line string) (size int64, ok bool) {
	digits, _, _ := strings.Cut(line, ";")
	digits = strings.TrimRight(digits, " \t")
	parsed, err := strconv.ParseUint(digits, 16, 63)
	return int64(parsed), err == nil && len(digits) <= 16
}

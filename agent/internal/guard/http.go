package guard

import (
	"cmp"
	"errors"
	"io"
	"net/http"
	"net/textproto"

	"golang.org/x/net/http/httpguts"
	"golang.org/x/net/http2"
	"golang.org/x/net/http2/hpack"
)

func passRequest(t *tape, name string) error {
	unreadable := &Violation{Protocol: HTTP1}
	// ReadRequest drops the headers that a server might prefer to the ones that it goes by.
	rewindToRequest(t)
	lines := textproto.NewReader(t.Reader)
	_, lineErr := lines.ReadLine()
	header, headerErr := lines.ReadMIMEHeader()
	rewindToRequest(t)
	request, err := http.ReadRequest(t.Reader)
	if cmp.Or(lineErr, headerErr, err) != nil || !isUnambiguous(request, header) {
		return unreadable
	}
	if err := cmp.Or(checkAuthority(HTTP1, request.Host, name), checkAuthority(HTTP1, header.Get("Host"), name)); err != nil {
		return err
	}
	t.mode = streaming
	// A body that is cut short is the server's to judge, unless more is hidden behind it.
	if _, err := io.Copy(io.Discard, request.Body); err != nil && (!errors.Is(err, io.ErrUnexpectedEOF) || t.Buffered() > 0) {
		return unreadable
	}
	return nil
}

// rewindToRequest skips the empty lines that may come before one (RFC 9112, 2.2).
func rewindToRequest(t *tape) {
	t.rewind()
	for {
		if next, _ := t.Peek(1); len(next) == 0 || (next[0] != '\r' && next[0] != '\n') {
			return
		}
		_, _ = t.Discard(1)
	}
}

// isUnambiguous reports whether every server would find the same host and the same end.
func isUnambiguous(request *http.Request, header textproto.MIMEHeader) bool {
	for key := range header {
		if !httpguts.ValidHeaderFieldName(key) {
			return false
		}
	}
	_, hasEncoding := header["Transfer-Encoding"]
	_, hasLength := header["Content-Length"]
	return request.URL.Opaque == "" && (!hasEncoding || (!hasLength && request.ProtoAtLeast(1, 1)))
}

func passFrames(t *tape, name string) error {
	const frameHeaderBytes, firstTableBytes, maxTableBytes = 9, 4096, 64 << 10
	unreadable := &Violation{Protocol: HTTP2}
	t.mode = holding
	if _, err := t.Discard(len("\r\nSM\r\n\r\n")); err != nil {
		return unreadable
	}
	framer := http2.NewFramer(nil, t)
	framer.ReadMetaHeaders, framer.MaxHeaderListSize = hpack.NewDecoder(firstTableBytes, nil), MaxHeldBytes
	framer.ReadMetaHeaders.SetAllowedMaxDynamicTableSize(maxTableBytes)
	framer.SetMaxReadFrameSize(MaxHeldBytes)
	for {
		t.mode = streaming
		head, err := t.Peek(frameHeaderBytes)
		if err != nil {
			return t.flush()
		}
		if http2.FrameType(head[3]) != http2.FrameHeaders {
			_, _ = t.Discard(frameHeaderBytes + int(head[0])<<16 + int(head[1])<<8 + int(head[2])) // the next Peek fails too
			continue
		}
		t.cut()
		t.mode = holding
		frame, _ := framer.ReadFrame()
		headers, ok := frame.(*http2.MetaHeadersFrame)
		if !ok || headers == nil || headers.Truncated {
			return unreadable
		}
		for _, field := range headers.Fields {
			if field.Name == ":authority" || field.Name == "host" {
				if err := checkAuthority(HTTP2, field.Value, name); err != nil {
					return err
				}
			}
		}
	}
}

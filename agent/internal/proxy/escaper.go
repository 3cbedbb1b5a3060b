package proxy

import (
	"bufio"
	"bytes"
	"errors"
	"io"
	"strings"

	"golang.org/x/net/http2"
	"golang.org/x/net/http2/hpack"

	"github.com/openshell/openshell/agent/internal/http1"
)

// A pathEscaper reads a client's HTTP/2 frames, and escapes each % in a request's :path. net/http would
// refuse a path such as /100%, which servers take. unescapePath gives the path as it was sent.
type pathEscaper struct {
	from *bufio.Reader
	// unchanged is how many of the next bytes are read as they are.
	unchanged int
	// rewritten holds the frames that stand in for the last header block.
	rewritten, block bytes.Buffer
	framer           *http2.Framer
	encoder          *hpack.Encoder
}

const frameHeaderBytes, maxFrameBytes = 9, 16 << 10

func newPathEscaper(from *bufio.Reader) *pathEscaper {
	const tableBytes = 4096 // HPACK's default, which net/http keeps
	e := &pathEscaper{from: from, unchanged: len(http2.ClientPreface)}
	e.framer, e.encoder = http2.NewFramer(&e.rewritten, from), hpack.NewEncoder(&e.block)
	e.framer.ReadMetaHeaders, e.framer.MaxHeaderListSize = hpack.NewDecoder(tableBytes, nil), http1.MaxHeadBytes
	e.framer.SetMaxReadFrameSize(http1.MaxHeadBytes)
	return e
}

func unescapePath(path string) string { return strings.ReplaceAll(path, "%25", "%") }

func (e *pathEscaper) Read(p []byte) (int, error) {
	if e.unchanged == 0 && e.rewritten.Len() == 0 {
		if err := e.beginFrame(); err != nil {
			return 0, err
		}
	}
	if e.rewritten.Len() > 0 {
		return e.rewritten.Read(p)
	}
	n, err := e.from.Read(p[:min(len(p), e.unchanged)])
	e.unchanged -= n
	return n, err
}

func (e *pathEscaper) beginFrame() error {
	header, err := e.from.Peek(frameHeaderBytes)
	if errors.Is(err, io.EOF) && len(header) > 0 {
		return io.ErrUnexpectedEOF
	} else if err != nil {
		return err
	}
	if http2.FrameType(header[3]) != http2.FrameHeaders {
		e.unchanged = frameHeaderBytes + int(header[0])<<16 + int(header[1])<<8 + int(header[2])
		return nil
	}
	frame, err := e.framer.ReadFrame()
	if err != nil {
		return err
	}
	headers, ok := frame.(*http2.MetaHeadersFrame)
	if !ok || headers.Truncated {
		return errors.New("a request's headers are over the limit")
	}
	return e.rewrite(headers)
}

func (e *pathEscaper) rewrite(headers *http2.MetaHeadersFrame) error {
	for _, field := range headers.Fields {
		if field.Name == ":path" {
			field.Value = strings.ReplaceAll(field.Value, "%", "%25")
		}
		if err := e.encoder.WriteField(field); err != nil {
			return err
		}
	}
	first := e.block.Next(maxFrameBytes)
	err := e.framer.WriteHeaders(http2.HeadersFrameParam{
		StreamID: headers.StreamID, BlockFragment: first, EndStream: headers.StreamEnded(), EndHeaders: e.block.Len() == 0,
	})
	for err == nil && e.block.Len() > 0 {
		fragment := e.block.Next(maxFrameBytes)
		err = e.framer.WriteContinuation(headers.StreamID, e.block.Len() == 0, fragment)
	}
	return err
}

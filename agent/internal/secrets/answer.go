package secrets

import (
	"bytes"
	"compress/gzip"
	"compress/zlib"
	"encoding/binary"
	"errors"
	"io"
	"net/http"
	"slices"
	"strings"

	"github.com/openshell/openshell/agent/internal/http1"
)

// maxCheckedBytes bounds a compressed body that is read whole, so that it can go on as it came if it has no secret.
const maxCheckedBytes = 1 << 20

var searchableCodings = []string{"identity", "gzip", "x-gzip", "deflate"}

// Answer is a server's response.
type Answer = http1.Response

// acceptOnlySearchable keeps the server from compressing its answer in a way that is not read here.
func (x *Exchange) acceptOnlySearchable() {
	const name = "Accept-Encoding"
	offers := strings.Split(strings.Join(x.Header.Values(name), ","), ",")
	kept := slices.DeleteFunc(slices.Clone(offers), func(offer string) bool {
		coding, _, _ := strings.Cut(strings.ToLower(strings.TrimSpace(offer)), ";")
		return coding != "" && !slices.Contains(searchableCodings, strings.TrimSpace(coding))
	})
	if len(kept) == 0 {
		kept = []string{"identity"}
	}
	if !slices.Equal(kept, offers) {
		x.Header = x.Header.With(name, strings.TrimSpace(strings.Join(kept, ",")))
	}
	x.Header = x.Header.Without("Sec-WebSocket-Extensions")
}

// Filter gives an answer's body placeholders for the secrets in it. Its head and trailers need [Exchange.ScrubText].
// After an error, nothing of the answer may be passed on.
func (x *Exchange) Filter(answer *Answer) error {
	if answer.Status == http.StatusUnauthorized {
		for _, s := range x.used {
			s.wasRefused()
		}
	}
	if answer.Body == nil {
		return nil
	}
	coding := strings.ToLower(strings.Join(answer.Header.Values("Content-Encoding"), ","))
	if x.grant != nil && answer.Status/100 == 2 {
		if err := x.keepTokens(answer); err != nil {
			return err
		}
	}
	// An object of AWS has its coding from whoever stored it, and a checksum of those bytes. Nor was the secret key sent.
	if coding == "" || coding == "identity" || x.isSigned || answer.Status == http.StatusPartialContent {
		reader := &scrubbedReader{scrubber: x.NewScrubber(), from: answer.Body}
		if strings.HasPrefix(answer.Header.Get("Content-Type"), "application/grpc") {
			reader.isAtBoundary = new(grpcFraming).endsMessage
		}
		answer.Body = reader
		return nil
	}
	if !slices.Contains(searchableCodings, coding) {
		return &Error{errors.New("its answer is compressed in a way that cannot be searched for secrets")}
	}
	return x.filterCompressed(answer, coding)
}

func (x *Exchange) filterCompressed(answer *Answer, coding string) error {
	if answer.Length >= 0 && answer.Length <= maxCheckedBytes {
		whole, err := io.ReadAll(answer.Body)
		if err != nil {
			return err
		}
		scrubber := x.NewScrubber()
		// If it is not compressed as it says, a client can inflate no more of it than was searched.
		_, err = io.Copy(io.Discard, scrubber.Reader(&inflater{coding: coding, from: bytes.NewReader(whole)}))
		if errors.Is(err, zlib.ErrHeader) { // some clients take deflate without this header
			return &Error{errors.New("its answer is compressed in a way that cannot be searched for secrets")}
		}
		if answer.Body = bytes.NewReader(whole); !scrubber.hasFound {
			answer.Body = x.NewScrubber().Reader(answer.Body)
			return nil
		}
	}
	answer.Body, answer.Length = newDeflater(coding, x.NewScrubber().Reader(&inflater{coding: coding, from: answer.Body})), -1
	return nil
}

// An inflater reads nothing before it is read, so that the answer's head need not wait for its body.
type inflater struct {
	coding   string
	from     io.Reader
	inflated io.Reader
}

func (i *inflater) Read(p []byte) (_ int, err error) {
	if i.inflated != nil {
		return i.inflated.Read(p)
	}
	var inflated io.Reader
	if i.coding == "deflate" {
		inflated, err = zlib.NewReader(i.from)
	} else {
		inflated, err = gzip.NewReader(i.from)
	}
	if err != nil {
		return 0, err
	}
	i.inflated = inflated
	return inflated.Read(p)
}

// A deflater gives a stream its coding back, piece by piece. It only frames the bytes, as they do not leave the machine.
type deflater struct {
	from   io.Reader
	coded  bytes.Buffer
	writer interface {
		io.WriteCloser
		Flush() error
	}
	err error
}

func newDeflater(coding string, from io.Reader) *deflater {
	d := &deflater{from: from}
	if coding == "deflate" {
		d.writer, _ = zlib.NewWriterLevel(&d.coded, zlib.NoCompression) // the level is valid
	} else {
		d.writer, _ = gzip.NewWriterLevel(&d.coded, gzip.NoCompression)
	}
	return d
}

func (d *deflater) Read(p []byte) (int, error) {
	for d.coded.Len() == 0 && d.err == nil && len(p) > 0 {
		var n int
		n, d.err = d.from.Read(p)
		_, _ = d.writer.Write(p[:n]) // a buffer takes everything
		if errors.Is(d.err, io.EOF) {
			d.writer.Close()
		} else {
			_ = d.writer.Flush()
		}
	}
	if d.coded.Len() == 0 {
		return 0, d.err
	}
	return d.coded.Read(p)
}

// grpcFraming follows the messages of a gRPC stream, whose client may wait for the last byte of one.
type grpcFraming struct {
	prefix []byte
	left   uint32
}

func (g *grpcFraming) endsMessage(piece []byte) bool {
	const prefixBytes = 5
	for len(piece) > 0 {
		if g.left > 0 {
			n := uint32(min(uint64(g.left), uint64(len(piece))))
			g.left, piece = g.left-n, piece[n:]
			continue
		}
		g.prefix, piece = append(g.prefix, piece[0]), piece[1:]
		if len(g.prefix) == prefixBytes {
			g.left, g.prefix = binary.BigEndian.Uint32(g.prefix[1:]), g.prefix[:0]
		}
	}
	return g.left == 0 && len(g.prefix) == 0
}

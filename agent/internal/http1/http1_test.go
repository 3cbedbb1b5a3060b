package http1

import (
	"bufio"
	"bytes"
	"errors"
	"io"
	"net/http"
	"strings"
	"testing"
	"testing/iotest"
)

const (
	post        = "POST /a HTTP/1.1\r\nHost: a\r\n"
	postChunked = post + "Transfer-Encoding: chunked\r\n\r\n"
	next        = "NEXT"
)

// readers give a text at once, and byte by byte.
func readers(text string) []*bufio.Reader {
	return []*bufio.Reader{bufio.NewReader(strings.NewReader(text)), bufio.NewReader(iotest.OneByteReader(strings.NewReader(text)))}
}

func forward(from *bufio.Reader) (string, error) {
	request, err := ReadRequest(from, MaxHeadBytes)
	if err != nil {
		return "", err
	}
	var sent strings.Builder
	err = request.Forward(&sent, from)
	return sent.String(), err
}

// wellFormed has what is sent, and what arrives if that differs.
var wellFormed = map[string]string{
	"get /100%/é;a%3bb?%zz HTTP/1.0\r\nx-b:1\r\nX-A:  2 \r\nx-b:\r\n\r\n":         "",
	post + "Content-Length: 3\r\ncontent-length: 3\r\n\r\nabc":                    "",
	post + "Content-Length: 70000\r\n\r\n" + strings.Repeat("x", 70000):           "",
	postChunked + "3;a=\"b\"\r\nabc\r\n00A \r\n0123456789\r\n0\r\nSum: 7\r\n\r\n": "",
	"\r\nGET / HTTP/1.1\nA: b\n\n":                                                "GET / HTTP/1.1\r\nA: b\r\n\r\n",
	post + "Content-Length: 9\r\nTransfer-Encoding: chunked\r\n\r\n0\r\n\r\n":     postChunked + "0\r\n\r\n",
}

func TestARequestGoesOnAsItWasSent(t *testing.T) {
	for sent, want := range wellFormed {
		if want == "" {
			want = sent
		}
		for _, from := range readers(sent + next) {
			got, err := forward(from)
			if rest, _ := io.ReadAll(from); err != nil || got != want || string(rest) != next {
				t.Errorf("%.80q: %.80q arrived, %.20q is left, error %v", sent, got, rest, err)
			}
		}
	}
}

var malformed = map[string]int{
	"GET /a b HTTP/1.1\r\n\r\n":                                      400,
	"GET\t/ HTTP/1.1\r\n\r\n":                                        400,
	"GET / HTTP/2.0\r\n\r\n":                                         400,
	post + "Host: b\r\n\r\n":                                         400,
	post + "Content-Length : 1\r\n\r\n":                              400,
	post + "A: b\r\n Content-Length: 1\r\n\r\n":                      400,
	post + "A: b\rContent-Length: 1\r\n\r\n":                         400,
	post + "Content-Length: +1\r\n\r\n":                              400,
	post + "Content-Length: 1\r\nContent-Length: 2\r\n\r\n":          400,
	post + "Content-Length: 1\r\nConnection: content-length\r\n\r\n": 400,
	"POST / HTTP/1.0\r\nTransfer-Encoding: chunked\r\n\r\n":          400,
	post + "Transfer-Encoding: chunked, identity\r\n\r\n":            501,
	post + "A: " + strings.Repeat("b", MaxHeadBytes):                 431,
	postChunked + "1\nx\r\n":                                         400,
	postChunked + "1;a\nb\r\nx\r\n":                                  400,
	postChunked + "0x1\r\nx\r\n":                                     400,
	postChunked + "10000000000000001\r\nx\r\n":                       400,
	postChunked + "1\r\nxyz\r\n":                                     400,
	postChunked + "0\r\nGET /smuggled HTTP/1.1\r\n\r\n":              400,
}

func TestARequestThatServersDisagreeOnIsRefused(t *testing.T) {
	for sent, status := range malformed {
		for _, from := range readers(sent) {
			got, err := forward(from)
			if flaw, ok := errors.AsType[*Malformed](err); !ok || flaw.Status != status || strings.Contains(got, "smuggled") {
				t.Errorf("%.80q: %q arrived, error %v", sent, got, err)
			}
		}
	}
}

func TestARequestThatIsCutShortSaysSo(t *testing.T) {
	for _, sent := range []string{"GET", post, post + "Content-Length: 2\r\n\r\nx", postChunked, postChunked + "2\r\nx", postChunked + "0\r\n"} {
		if _, err := forward(readers(sent)[0]); !errors.Is(err, io.ErrUnexpectedEOF) {
			t.Errorf("%q: error %v", sent, err)
		}
	}
}

// What is forwarded must end where net/http finds its end.
func FuzzForward(f *testing.F) {
	for sent := range wellFormed {
		f.Add(sent[:min(len(sent), 200)])
	}
	for sent := range malformed {
		f.Add(sent[:min(len(sent), 200)])
	}
	f.Fuzz(func(t *testing.T, sent string) {
		got, err := forward(readers(sent)[0])
		if err != nil {
			return
		}
		arrived := readers(got + next)[0]
		request, err := http.ReadRequest(arrived)
		if err != nil {
			return
		}
		if _, err := io.Copy(io.Discard, request.Body); err != nil {
			return
		}
		if rest, _ := io.ReadAll(arrived); string(rest) != next {
			t.Fatalf("of %q, a server leaves %q", got, rest)
		}
	})
}

func TestSplitTarget(t *testing.T) {
	for target, want := range map[string]string{
		"HTTP://a:80/b?c": "http a:80 /b?c", "http://a?b": "http a /?b", "http://a//b": "http a //b", `http://a\b/c`: `http a /\b/c`,
		"/a?http://b/c": "  /a?http://b/c", "a?b=http://c/d": "  a?b=http://c/d", "http:///a/b": "  http:///a/b",
	} {
		if scheme, authority, rest := SplitTarget(target); scheme+" "+authority+" "+rest != want {
			t.Errorf("%s: got %q, %q and %q", target, scheme, authority, rest)
		}
	}
}

func TestAResponseIsCopiedUpToItsEnd(t *testing.T) {
	const ok = "HTTP/1.1 200 Fine, thanks\r\n"
	for _, c := range []struct {
		method, response string
		after            After
	}{
		{"GET", ok + "content-LENGTH:2\n\nab", NextResponse},
		{"GET", "HTTP/1.1 100 Go\r\n\r\nHTTP/1.1 103\r\nLink: a\r\n\r\nHTTP/1.1 204\r\n\r\n", NextResponse},
		{"GET", ok + "Transfer-Encoding: gzip, Chunked\r\n\r\n2;x\r\nab\r\n0\r\nSum: 1\r\n\r\n", NextResponse},
		{"HEAD", ok + "Content-Length: 9\r\n\r\n", NextResponse},
		{"GET", "HTTP/1.1 304 Same\r\nContent-Length: 9\r\nConnection: close\r\n\r\n", Close},
		{"GET", "HTTP/1.0 200 OK\r\nContent-Length: 0\r\n\r\n", Close},
		{"GET", "HTTP/1.1 101 Go\r\n\r\n", OtherProtocol},
		{"GET", ok + "\r\n", Rest},
		{"GET", ok + "Content-Length: x\r\n\r\n", Rest},
		{"GET", "SSH-2.0\r\n", Rest},
	} {
		for _, from := range readers(c.response + next) {
			var got bytes.Buffer
			if after, err := CopyResponse(&got, from, c.method); after != c.after || err != nil || got.String() != c.response {
				t.Errorf("%q: copied %q, then %d, error %v", c.response, &got, after, err)
			}
		}
	}
}

func TestAllOfACutResponseIsCopied(t *testing.T) {
	const whole = "HTTP/1.1 200 OK\r\nTransfer-Encoding: chunked\r\n\r\n2\r\nab\r\n0\r\nSum: 1\r\n\r\n"
	for end := range len(whole) {
		var got bytes.Buffer
		from := bufio.NewReader(io.MultiReader(strings.NewReader(whole[:end]), iotest.ErrReader(io.ErrClosedPipe)))
		if _, err := CopyResponse(&got, from, http.MethodGet); !errors.Is(err, io.ErrClosedPipe) || got.String() != whole[:end] {
			t.Errorf("of %q, copied %q, error %v", whole[:end], &got, err)
		}
	}
}

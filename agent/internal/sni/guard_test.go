package sni

import (
	"bufio"
	"bytes"
	"crypto/tls"
	"errors"
	"io"
	"net"
	"net/http"
	"regexp"
	"strings"
	"testing"
	"testing/iotest"

	"golang.org/x/net/http2"
	"golang.org/x/net/http2/hpack"
)

const granted = "a.example.com"

func hello(name string) string {
	client, server := net.Pipe()
	defer server.Close()
	go tls.Client(client, &tls.Config{ServerName: name, InsecureSkipVerify: true}).Handshake() //nolint:errcheck // it gets no answer
	record := make([]byte, 1<<14)
	n, _ := server.Read(record)
	return string(record[:n])
}

// inRecords splits a hello over records of seven bytes.
func inRecords(hello string) (split string) {
	for rest := hello[5:]; rest != ""; rest = rest[min(7, len(rest)):] {
		split += "\x16\x03\x01\x00" + string(rune(min(7, len(rest)))) + rest[:min(7, len(rest))]
	}
	return split
}

func frames(authorities ...string) string {
	wire, block := bytes.NewBufferString(http2.ClientPreface), &bytes.Buffer{}
	framer, encoder := http2.NewFramer(wire, nil), hpack.NewEncoder(block)
	_ = framer.WriteSettings()
	for i, authority := range authorities {
		block.Reset()
		_ = encoder.WriteField(hpack.HeaderField{Name: ":authority", Value: authority})
		_ = encoder.WriteField(hpack.HeaderField{Name: ":method", Value: "POST"})
		id := uint32(2*i + 1)
		_ = framer.WriteHeaders(http2.HeadersFrameParam{StreamID: id, BlockFragment: block.Bytes()[:1]})
		_ = framer.WriteContinuation(id, true, block.Bytes()[1:])
		_ = framer.WriteData(id, true, make([]byte, 9000))
	}
	return wire.String()
}

const (
	good     = "GET / HTTP/1.1\r\nHost: a.example.com\r\n\r\n"
	bad      = "GET / HTTP/1.1\r\nHost: b.example.com\r\n\r\n"
	post     = "POST / HTTP/1.1\r\nHost: a.example.com\r\n"
	chunked  = post + "Transfer-Encoding: chunked\r\n\r\n"
	postgres = "\x00\x00\x00\x08\x04\xd2\x16\x2f"
)

var passes = map[string]string{
	"nothing":                      "",
	"one byte":                     "p",
	"ssh":                          "SSH-2.0-OpenSSH_9.2\r\n\x00\x00\x05",
	"redis":                        "GET key\r\n*1\r\n$4\r\nPING\r\n",
	"a length that looks like TLS": "\x16\x03\x00\x00\x01\x00\x00\x00" + strings.Repeat("\x00", 782),
	"a long line of text":          "DATA " + strings.Repeat("x", 2*MaxHeldBytes),
	"TLS":                          hello(granted) + "\x17\x03\x03 and so on",
	"TLS in upper case":            hello("A.example.com"),
	"TLS in many records":          inRecords(hello(granted)),
	"TLS without a name":           hello(""),
	"TLS after Postgres's request": postgres + hello(granted),
	"requests":                     good + "\r\n" + good,
	"a bad escape":                 "GET /100% HTTP/1.1\r\nHost: a.example.com\r\n\r\n",
	"a port and a dot":             "GET / HTTP/1.1\r\nHost: A.example.com.:8080\r\n\r\n",
	"HTTP/1.0 without a host":      "GET / HTTP/1.0\n\n",
	"a request as a body":          post + "Content-Length: 39\r\n\r\n" + bad + good,
	"a request as a chunk":         chunked + "27\r\n" + bad + "\r\n0\r\nX: y\r\n\r\n" + good,
	"a long body":                  post + "Content-Length: 300000\r\n\r\n" + strings.Repeat("x", 300000) + good,
	"a body that is cut short":     post + "Content-Length: 9\r\n\r\nabc",
	"a WebSocket":                  post + "Upgrade: websocket\r\n\r\n\x81\x02hi",
	"HTTP/2":                       frames(granted, granted+":80", granted),
}

var refused = map[string]string{
	"TLS":                          hello("b.example.com"),
	"TLS in many records":          inRecords(hello("b.example.com")),
	"TLS after a warning":          "\x15\x03\x01\x00\x02\x01\x5a" + hello("b.example.com"),
	"TLS after an empty record":    "\x16\x03\x01\x00\x00" + hello("b.example.com"),
	"TLS with an odd version":      "\x16\x02" + hello("b.example.com")[2:],
	"TLS after Postgres's request": postgres + hello("b.example.com"),
	"a request":                    bad,
	"the second request":           good + bad,
	"after a body":                 post + "Content-Length: 1\r\n\r\nx" + bad,
	"after chunks":                 chunked + "1\r\nx\r\n0\r\n\r\n" + bad,
	"after a bare trailer":         chunked + "0\r\nX: y\n\nGET / HTTP/1.1\nHost: b.example.com\n\n",
	"after an upgrade":             post + "Upgrade: h2c\r\n\r\n" + frames("b.example.com"),
	"after empty lines":            "\r\n\r\n" + bad,
	"after too many empty lines":   strings.Repeat("\r\n", MaxHeldBytes) + bad,
	"a long target":                "GET /" + strings.Repeat("x", MaxHeldBytes) + " HTTP/1.1\r\nHost: b.example.com\r\n\r\n",
	"a loose request line":         "get\t/  http/1.1\r\nHost: b.example.com\r\n\r\n",
	"another host in the target":   "GET http://b.example.com/ HTTP/1.1\r\nHost: a.example.com\r\n\r\n",
	"another host beside a target": "GET http://a.example.com/ HTTP/1.1\r\nHost: b.example.com\r\n\r\n",
	"a target that is no path":     "GET http:b.example.com/ HTTP/1.1\r\nHost: a.example.com\r\n\r\n",
	"HTTP/0.9":                     "GET http://b.example.com/\r\n",
	"two hosts":                    post + "Host: b.example.com\r\n\r\n",
	"a space before the colon":     post + "Host : b.example.com\r\n\r\n",
	"a user in the host":           "GET / HTTP/1.1\r\nHost: a.example.com:x@b.example.com\r\n\r\n",
	"a length and chunks":          post + "Content-Length: 0\r\nTransfer-Encoding: chunked\r\n\r\n27\r\n" + bad,
	"a tunnel":                     "CONNECT b.example.com:443 HTTP/1.1\r\n\r\n",
	"HTTP/2":                       frames(granted, "b.example.com"),
}

// relay is what the proxy does with Pass.
func relay(client io.Reader) (string, error) {
	var server bytes.Buffer
	err := Pass(&server, client, granted)
	if err == nil {
		_, err = io.Copy(&server, client)
	}
	return server.String(), err
}

var readers = map[string]func(string) io.Reader{
	"at once":      func(sent string) io.Reader { return strings.NewReader(sent) },
	"byte by byte": func(sent string) io.Reader { return iotest.OneByteReader(strings.NewReader(sent)) },
}

func TestWhatNamesNoOtherHostPassesUnchanged(t *testing.T) {
	for name, sent := range passes {
		for how, reader := range readers {
			if got, err := relay(reader(sent)); err != nil || got != sent {
				t.Errorf("%s, %s: %d of %d bytes arrived, error %v", name, how, len(got), len(sent), err)
			}
		}
	}
}

func TestWhatNamesAnotherHostNeverArrivesWhole(t *testing.T) {
	for name, sent := range refused {
		for how, reader := range readers {
			got, err := relay(reader(sent))
			if _, ok := errors.AsType[*Violation](err); !ok || len(got) == len(sent) || strings.Contains(got, "Host: b.example") {
				t.Errorf("%s, %s: %.200q arrived, error %v", name, how, got, err)
			}
		}
	}
}

func TestWhatMayNeedAnAnswerIsNotHeldBack(t *testing.T) {
	for _, sent := range []string{"p", "PING", "GET ", "\x16", "\x00\x00", postgres, good, post + "Expect: 100-continue\r\nContent-Length: 5\r\n\r\n", frames(granted)} {
		var server bytes.Buffer
		arrived := "the client was not read to its end"
		waiting := readerFunc(func([]byte) (int, error) {
			arrived = server.String()
			return 0, io.ErrClosedPipe
		})
		if err := Pass(&server, io.MultiReader(strings.NewReader(sent), waiting), granted); !errors.Is(err, io.ErrClosedPipe) || arrived != sent {
			t.Errorf("while the client waited after %.60q, the server had %.60q; error %v", sent, arrived, err)
		}
	}
}

// relayEagerly fails the test if the guard waits for a byte before it has passed the one before.
func relayEagerly(t *testing.T, sent string) (string, error) {
	var server bytes.Buffer
	client := strings.NewReader(sent)
	err := PassEagerly(&server, readerFunc(func(p []byte) (int, error) {
		if read := len(sent) - client.Len(); server.Len() != read {
			t.Fatalf("the guard waits, but has passed only %d of %d bytes of %.60q", server.Len(), read, sent)
		}
		return client.Read(p[:min(len(p), 1+len(sent)/5000*100)])
	}), granted)
	if err == nil {
		_, err = io.Copy(&server, client)
	}
	return server.String(), err
}

func TestEagerlyNothingIsHeldAndNoOtherNameArrivesWhole(t *testing.T) {
	for name, sent := range passes {
		if got, err := relayEagerly(t, sent); err != nil || got != sent {
			t.Errorf("%s: %d of %d bytes arrived, error %v", name, len(got), len(sent), err)
		}
	}
	for name, sent := range refused {
		got, err := relayEagerly(t, sent)
		// With a bare Host line, a server still waits for its end. A name in a hello has no end but its length.
		isWhole := regexp.MustCompile(`b\.example\.com[^\n]*\n`).MatchString(got) || (strings.HasPrefix(name, "TLS") && strings.Contains(got, "b.example.com"))
		if _, ok := errors.AsType[*Violation](err); !ok || len(got) == len(sent) || isWhole {
			t.Errorf("%s: %.200q arrived, error %v", name, got, err)
		}
	}
}

func FuzzPass(f *testing.F) {
	for _, samples := range []map[string]string{passes, refused} {
		for _, sent := range samples {
			if len(sent) < 5000 {
				f.Add(sent)
			}
		}
	}
	f.Fuzz(func(t *testing.T, sent string) {
		for how, reader := range readers {
			got, err := relay(reader(sent))
			if !strings.HasPrefix(sent, got) || (err == nil && got != sent) {
				t.Fatalf("%s: %q arrived, error %v", how, got, err)
			}
			// What Go's own server would make of it.
			for arrived := bufio.NewReader(strings.NewReader(got)); ; {
				request, err := http.ReadRequest(arrived)
				if err != nil || request.Method == "PRI" {
					break
				}
				if checkAuthority(HTTP1, request.Host, granted) != nil {
					t.Fatalf("%s: a request for %q arrived", how, request.Host)
				}
				if _, err := io.Copy(io.Discard, request.Body); err != nil {
					break
				}
			}
		}
	})
}

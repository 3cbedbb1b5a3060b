package e2e

import (
	"bytes"
	"crypto/tls"
	"fmt"
	"math/rand/v2"
	"net"
	"slices"
	"strings"

	"golang.org/x/net/http2"
	"golang.org/x/net/http2/hpack"
)

// A dialogue is the scripts of a client and its server. Outside a sandbox, each always sees the same.
type dialogue struct{ client, server []step }

// ask has the client send some parts, each in packets of its own, and the server read them.
func (d *dialogue) ask(how action, parts ...[]byte) {
	for i, part := range parts {
		if i > 0 {
			d.client = append(d.client, step{Do: dawdle})
		}
		d.client = append(d.client, step{Do: how, Bytes: part})
	}
	d.server = append(d.server, step{Do: read, Count: len(slices.Concat(parts...))})
}

func (d *dialogue) answer(answer []byte) {
	d.server = append(d.server, step{Do: send, Bytes: answer})
	d.client = append(d.client, step{Do: read, Count: len(answer)})
}

// A generator makes dialogues. The same seed gives the same ones.
type generator struct{ *rand.Rand }

func newGenerator(seed int) generator { return generator{rand.New(rand.NewPCG(1, uint64(seed)))} }

func oneOf[T any](g generator, choices ...T) T { return choices[g.IntN(len(choices))] }

// noise returns bytes that begin like no protocol that names a host.
func (g generator) noise(size int) []byte {
	noise := make([]byte, size)
	for i := range noise {
		noise[i] = byte(g.Uint32()) | 0x80
	}
	return noise
}

func (g generator) split(whole []byte) [][]byte {
	at := g.IntN(len(whole))
	return slices.DeleteFunc([][]byte{whole[:at], whole[at:]}, func(part []byte) bool { return len(part) == 0 })
}

func clientHello(name string, paddingBytes int) []byte {
	ours, theirs := net.Pipe()
	defer theirs.Close()
	protocols := slices.Repeat([]string{strings.Repeat("p", 200)}, paddingBytes/200)
	go tls.Client(ours, &tls.Config{ServerName: name, NextProtos: protocols}).Handshake() //nolint:errcheck // it ends with the pipe
	hello := make([]byte, 1<<15)
	return hello[:must(theirs.Read(hello))]
}

func http2Opening(name string) []byte {
	wire, block := bytes.NewBufferString(http2.ClientPreface), &bytes.Buffer{}
	check(hpack.NewEncoder(block).WriteField(hpack.HeaderField{Name: ":authority", Value: name}))
	check(http2.NewFramer(wire, nil).WriteHeaders(http2.HeadersFrameParam{StreamID: 1, BlockFragment: block.Bytes(), EndHeaders: true}))
	return wire.Bytes()
}

// openings are first bytes that name no other host, among them all that the kernel cannot judge by itself.
func (g generator) openings(name string) [][]byte {
	hello := clientHello(name, 0)
	return [][]byte{
		g.noise(1), g.noise(200_000), []byte("PING"), []byte("get http_cache:home\r\n"), []byte(strings.Repeat("word", 100) + "\n"),
		append([]byte("\x15\x01\x00\x00"), g.noise(273)...), append([]byte("\x16\x00\x00\x00"), g.noise(18)...), []byte("\x00\x00"),
		hello, clientHello(name, 12_000), slices.Concat([]byte("\x00\x00\x00\x08\x04\xd2\x16/"), hello),
		[]byte("GET / HTTP/1.1\r\nHost: " + name + "\r\n\r\n"),
		append([]byte("PUT / HTTP/1.1\r\nHost: "+name+"\r\nContent-Length: 300000\r\n\r\n"), g.noise(300_000)...),
		http2Opening(name),
	}
}

// stream returns a dialogue in any protocol. The seed picks its opening in turn.
func (g generator) stream(name string, seed int) (d dialogue) {
	if g.IntN(4) == 0 {
		d.answer([]byte("220 ready\r\n"))
	}
	openings := g.openings(name)
	opening := openings[seed%len(openings)]
	switch round := seed / len(openings) % 3; round {
	case 0:
		d.ask(send, opening)
	case 1:
		d.ask(send, g.split(opening)...)
	case 2:
		d.ask(sendfile, opening)
	}
	d.server = append(d.server, step{Do: dawdle})
	d.answer(g.noise(oneOf(g, 1, 1000, 500_000)))
	ender, other := &d.client, &d.server
	last := g.noise(oneOf(g, 0, 10, 20_000))
	if g.IntN(2) == 0 {
		ender, other = other, ender
	} else if bytes.HasPrefix(opening, []byte("PRI")) {
		last = nil // they would be a part of a frame
	}
	*ender = append(*ender, step{Do: send, Bytes: last})
	*other = append(*other, step{Do: oneOf(g, dawdle, nothing)}, step{Do: drain})
	switch g.IntN(3) {
	case 0:
		*ender = append(*ender, step{Do: reset})
	case 1:
		*ender = append(*ender, step{Do: shutdown}, step{Do: drain})
		if ender == &d.client {
			*other = append(*other, step{Do: send, Bytes: g.noise(100_000)})
		}
	}
	return d
}

// target returns a path and a query that clients send, and that a proxy may be tempted to respell.
func (g generator) target() string {
	target := ""
	for range 1 + g.IntN(3) {
		target += "/" + oneOf(g, "files", "report%3Bold.txt", "a%2Bb", "a+b", "100%", "%zz", "caf%c3%a9", "café", "%7Euser", "a;v=1", "",
			"..", ".", "@scope%2fname", "a%20b", "[1]", `"q"`, "a|b", `a\b`, "%25", "%2525", "a%0Ab", "*")
	}
	return target + oneOf(g, "", "", "?", "?a=1;b=2", "?q=%zz&q=a+b", "?/../x", "?é")
}

func (g generator) headers() (lines []string) {
	for range g.IntN(5) {
		lines = append(lines, oneOf(g, "x-lower: a", "X-UPPER: b", "SOAPAction: \"c\"", "Cookie: a=1", "X_Under: d", "Pragma: no-cache", "X-Two: 1", "X-Two: 2",
			"Accept-Encoding: br", "X-Forwarded-For: me", "Via: 1.0 other", "X-Long: "+strings.Repeat("l", 9000), "X-Latin: é", "Authorization: Bearer  x"))
	}
	return lines
}

// message returns an HTTP/1 message with a body in one of its framings.
func (g generator) message(firstLine string, headers ...string) []byte {
	body := g.noise(oneOf(g, 1, 1000, 20_000))
	headers = slices.Concat([]string{firstLine}, headers, g.headers(), []string{oneOf(g, "Keep-Alive: timeout=5", "x-empty:", "TE:trailers")})
	head := strings.Join(headers, "\r\n")
	if g.IntN(2) == 0 {
		return fmt.Appendf(nil, "%s\r\ncontent-length: %d\r\n\r\n%s", head, len(body), body)
	}
	return fmt.Appendf(nil, "%s\r\nTransfer-Encoding: chunked\r\n\r\n%X;x=y\r\n%s\r\n1\r\nz\r\n0\r\nSum: 7\r\n\r\n", head, len(body), body)
}

// http1 returns a dialogue of some requests. Mostly one side dies in the last, at any byte.
func (g generator) http1(authority string) (d dialogue) {
	request := func() []byte {
		return g.message(oneOf(g, "GET", "POST", "DELETE", "purge")+" "+g.target()+" HTTP/1.1", "host: "+authority)
	}
	response := func() []byte {
		early := oneOf(g, "", "", "HTTP/1.1 100 Continue\r\n\r\n", "HTTP/1.1 103 Hints\r\nLink: </a>\r\n\r\n")
		return g.message(early + oneOf(g, "HTTP/1.1 200 OK", "HTTP/1.1 418 Short and stout", "HTTP/1.1 502"))
	}
	for range 1 + g.IntN(2) {
		d.ask(send, request())
		d.server = append(d.server, step{Do: oneOf(g, dawdle, nothing)})
		d.answer(response())
	}
	death := step{Do: oneOf(g, reset, dropTLS, nothing)} // with nothing, it closes in good order
	whole := response()
	switch last := request(); g.IntN(6) {
	case 0: // the client leaves between two requests
		d.server = append(d.server, step{Do: drain})
	case 1: // the client dies in a body
		d.ask(send, last[:bodyStart(last)])
		d.answer([]byte("HTTP/1.1 100 Continue\r\n\r\n"))
		d.client, d.server = append(d.client, death), append(d.server, step{Do: drain})
	case 2: // the server is silent, and the client gives up
		d.ask(send, last)
		d.client, d.server = append(d.client, step{Do: listen}), append(d.server, step{Do: drain})
	case 3: // the answer ends with its connection, or is no HTTP
		d.ask(send, last)
		answer := oneOf(g, "HTTP/1.0 200 OK\r\n\r\n", "HTTP/1.1 200 OK\r\nContent-Length: many\r\n\r\n", "no HTTP")
		d.client, d.server = append(d.client, step{Do: drain}), append(d.server, step{Do: send, Bytes: append([]byte(answer), g.noise(5000)...)}, death)
	default: // the server dies in its answer
		d.ask(send, last)
		cut := oneOf(g, 0, g.IntN(40), g.IntN(len(whole)), len(whole)-1)
		d.client, d.server = append(d.client, step{Do: drain}), append(d.server, step{Do: send, Bytes: whole[:cut]}, death)
	}
	return d
}

// bodyStart returns where the content of a generated message begins, after any chunk's size.
func bodyStart(message []byte) int {
	start := bytes.Index(message, []byte("\r\n\r\n")) + 4
	if bytes.Contains(message[:start], []byte("chunked")) {
		start += bytes.IndexByte(message[start:], '\n') + 1
	}
	return start
}

package e2e

import (
	"bufio"
	"context"
	"fmt"
	"io"
	"net/http"
	"os"
	"strings"
	"testing"

	"github.com/gobwas/ws"
	"github.com/gobwas/ws/wsutil"
)

// talk is a WebSocket client. Each line on stdin is a kind of frame and its text, and it prints the next frame that it gets.
func talk(url, protocol string) {
	lines := bufio.NewScanner(os.Stdin)
	lines.Buffer(nil, 1<<20)
	lines.Scan()
	fmt.Println(2)
	dialer := ws.Dialer{Protocols: strings.Fields(protocol), Header: ws.HandshakeHeaderString("Sec-WebSocket-Extensions: permessage-deflate\r\n")}
	conn, buffered, _, err := dialer.Dial(context.Background(), url)
	from := io.Reader(conn)
	if buffered != nil {
		from = buffered
	}
	send := func(code ws.OpCode, isLast bool, text string) {
		_ = ws.WriteFrame(conn, ws.MaskFrame(ws.NewFrame(code, isLast, []byte(text)))) // the read tells what became of it
	}
	for lines.Scan() {
		if err != nil {
			fmt.Println(err)
			continue
		}
		switch kind, text, _ := strings.Cut(lines.Text(), " "); kind {
		case "split":
			send(ws.OpText, false, text[:len(text)/2])
			send(ws.OpPong, true, "")
			send(ws.OpContinuation, true, text[len(text)/2:])
		case "listen":
		default:
			send(map[string]ws.OpCode{"text": ws.OpText, "binary": ws.OpBinary, "ping": ws.OpPing, "stray": ws.OpContinuation}[kind], true, text)
		}
		var frame ws.Frame
		if frame.Header, err = ws.ReadHeader(from); err == nil {
			frame.Payload = make([]byte, frame.Header.Length)
			_, err = io.ReadFull(from, frame.Payload)
		}
		switch {
		case err != nil:
			fmt.Println(err)
		case frame.Header.OpCode == ws.OpClose:
			fmt.Println(ws.ParseCloseFrameData(frame.Payload))
		default:
			fmt.Printf("%s\n", frame.Payload)
		}
	}
}

// serveWebSocket greets, and then echoes. At the message "die" it breaks off in the middle of a frame.
func serveWebSocket() {
	outside.route("/ws", func(w http.ResponseWriter, r *http.Request) {
		outside.note("offered %s", r.Header.Get("Sec-WebSocket-Extensions"))
		conn, _, _, err := ws.HTTPUpgrader{Protocol: func(string) bool { return true }}.Upgrade(r, w)
		if err != nil {
			return
		}
		defer conn.Close()
		for text := []byte("hello"); err == nil; {
			if string(text) == "die" {
				_, _ = conn.Write([]byte("\x81\x05di"))
				return
			}
			_ = wsutil.WriteServerText(conn, text)
			if text, _, err = wsutil.ReadClientData(conn); err == nil {
				outside.note("heard %.100s", text)
			}
		}
	})
}

func (l *lab) webSocketClient(url, protocol string, flags ...string) *probe {
	return l.startProbe(l.command(l.Context(), program, l.runArgs(append(flags, "--", l.goClient(), "talk", url, protocol)...)...))
}

func TestReadOnlyLetsNoWebSocketMessageOut(t *testing.T) {
	l := newLab(t)
	serveWebSocket()
	l.setRules(allow(atAPI+"access: read-only", "/**"))
	l.webSocketClient("ws://api.example.com/ws", "").hears("text hi", "403")
	l.setRules(allow(atAPI+"protocol: websocket, access: read-only", "/**"))
	for line, answer := range map[string]string{"text hi": "1008 denied by the openshell sandbox", "binary hi": "1008", "split hi": "1008", "stray hi": "1002"} {
		p := l.webSocketClient("ws://api.example.com/ws", "")
		p.gets("listen", "hello")
		p.gets("ping there", "there")
		p.hears(line, answer)
	}
	l.unreached("heard")

	sending := l.operation("wants WebSocket messages at api.example.com:80/ws")
	l.hasProposals(1)
	held := l.webSocketClient("ws://api.example.com/ws", "", "--ask")
	held.gets("listen", "hello")
	held.start("text held")
	l.approve(l.proposal("held=1;"))
	l.expect(held.answer() == "held", "the message failed after its approval")
	l.reject(sending)
	held.hears("text more", "1008")
	l.unreached("more")
}

func TestAnAllowedWebSocketWorksAsItDoesOutside(t *testing.T) {
	l := newLab(t)
	serveWebSocket()
	l.setRules(allow(atAPI+"protocol: websocket, access: read-write", "/**"))
	for _, url := range []string{"ws://api.example.com/ws", "wss://api.example.com/ws"} {
		inside, bare := l.webSocketClient(url, ""), l.startProbe(l.command(l.Context(), l.goClient(), "talk", url, ""))
		for _, line := range []string{"listen", "text ", "binary \x01", "split " + strings.Repeat("x", 300_000), "ping p", "text die"} {
			got, want := inside.try("%s", line), bare.try("%s", line)
			l.expect(got == want, "%.20s: got %.100q, and outside %.100q", line, got, want)
		}
	}
	l.expect(len(outside.saw("offered permessage-deflate")) == 4, "the server saw %q", outside.saw("offered"))
}

func TestARawWebSocketIsCutOnceItMayNotWrite(t *testing.T) {
	l := newLab(t)
	serveWebSocket()
	l.setRules(allow(atAPI+"rules: [{allow: {method: GET, path: /ws}}]", "/**"))
	p := l.webSocketClient("wss://api.example.com/ws", "")
	p.gets("listen", "hello")
	l.setRules(allow(atAPI+"protocol: websocket, access: read-write", "/**"))
	p.gets("text one", "one")
	l.setRules(allow(atAPI+"protocol: websocket, access: read-only", "/**"))
	p.hears("listen", "reset")
}

func TestSubscriptionsAreJudgedAndProposed(t *testing.T) {
	l := newLab(t)
	serveWebSocket()
	subscribe := func(field string) string {
		return `{"type":"subscribe","id":"7","payload":{"query":"subscription{` + field + `}"}}`
	}
	l.setRules(allow(atAPI+"protocol: graphql, access: read-only", "/**"))
	p := l.webSocketClient("wss://api.example.com/ws", "graphql-transport-ws")
	p.gets("listen", "hello")
	p.gets(`text {"type":"connection_init"}`, `{"type":"connection_init"}`)
	p.hears("split "+subscribe("ticks"), `{"type":"error","id":"7","payload":[{"message":"openshell:`, "the subscription ticks")
	l.unreached("ticks")
	l.unreached("deflate")
	ticks := l.operation("the subscription ticks")
	l.approve(ticks)
	p.gets("split "+subscribe("ticks"), subscribe("ticks"))
	l.reject(ticks)
	p.hears("listen", "reset")

	for line, answer := range map[string]string{"binary {}": "1008", "text " + strings.Repeat("x", 70_000): "1009", "split " + strings.Repeat("x", 70_000): "1009"} {
		p = l.webSocketClient("wss://api.example.com/ws", "graphql-transport-ws")
		p.gets("listen", "hello")
		p.hears(line, answer)
	}

	l.setRules(allow(atAPI+"protocol: rest, enforcement: audit", "/**"))
	p = l.webSocketClient("wss://api.example.com/ws", "graphql-transport-ws")
	p.gets("listen", "hello")
	p.gets("text "+subscribe("news"), subscribe("news"))
	l.operation("the subscription news")
	l.hasProposals(2)
}

package proxy

import (
	"bytes"
	"io"
	"slices"
	"testing"
	"testing/iotest"

	"github.com/gobwas/ws"
	"github.com/gobwas/ws/wsutil"
)

func clientFrame(code ws.OpCode, isLast bool, payload string) []byte {
	return ws.MustCompileFrame(ws.MaskFrameWith(ws.NewFrame(code, isLast, []byte(payload)), [4]byte{1, 2, 3, 4}))
}

// FuzzFrames checks that the text which is judged is the text that a server gets from the bytes that are passed on.
func FuzzFrames(f *testing.F) {
	next := clientFrame(ws.OpText, true, "next")
	f.Add(slices.Concat(clientFrame(ws.OpText, true, "hello"), next))
	f.Add(slices.Concat(clientFrame(ws.OpText, true, string(make([]byte, 300))), next))
	f.Add(slices.Concat(clientFrame(ws.OpText, false, "hel"), clientFrame(ws.OpPing, true, "?"), clientFrame(ws.OpContinuation, true, "lo"), next))
	f.Add(slices.Concat(clientFrame(ws.OpText, false, "hel"), next))
	f.Add([]byte("\x81\xff\xff\xff\xff\xff\xff\xff\xff\xff\x00\x00\x00\x00"))
	f.Fuzz(func(t *testing.T, sent []byte) {
		var judged, passed bytes.Buffer
		err := copyMessage(&passed, newReader(iotest.OneByteReader(bytes.NewReader(sent))), nil)
		if !bytes.HasPrefix(sent, passed.Bytes()) {
			t.Fatalf("passed on %q", passed.Bytes())
		}
		first, _, _ := peekFrame(newReader(bytes.NewReader(sent)))
		if first.OpCode != ws.OpText || readText(&judged, newReader(bytes.NewReader(sent))) != nil {
			return
		}
		server := wsutil.NewServerSideReader(&passed)
		if _, nextErr := server.NextFrame(); err != nil || nextErr != nil {
			t.Fatalf("it was judged, but gives %v and %v", err, nextErr)
		}
		if got, err := io.ReadAll(server); err != nil || !bytes.Equal(got, judged.Bytes()) || passed.Len() > 0 {
			t.Fatalf("judged %q, but a server gets %q and then %q: %v", judged.Bytes(), got, passed.Bytes(), err)
		}
	})
}

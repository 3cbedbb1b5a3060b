package tty

import (
	"strings"
	"testing"
)

func followed(output string) *modes {
	m := newModes()
	for i := range len(output) {
		m.follow([]byte(output[i : i+1]))
	}
	return m
}

func TestModesAreUndoneAndDoneAgain(t *testing.T) {
	for _, c := range []struct{ output, undo, redo string }{
		{"plain é\x1b[1m\x1b[m\x1b[?25l\x1b[?25h\x1b]11;?\a\x1b]0;title\a", "", ""},
		{"\x1b[?1000;1006h\x1b[?25l", "\x1b[?25h\x1b[?1000l\x1b[?1006l", "\x1b[?25l\x1b[?1000h\x1b[?1006h"},
		{"\x1b[>1u\x1b[>3u\x1b[<u\x1b[>4;2m", "\x1b[>4m\x1b[<1u", "\x1b[>1u\x1b[>4;2m"},
		{"\x1b[=5u\x1b[?1049h\x1b[>1u", "\x1b[<1u" + leaveAlternate + plainText + "\x1b[=0;1u", "\x1b[=5;1u" + enterAlternate + "\x1b[>1u"},
		{"\x1b[8m\x1b(0\x1b[2;5r\x1b[3", "", "\x1b7\x1b[2;5r\x1b8\x1b(0\x1b[8m\x1b[3"},
		{"\x1b]0;never ended\x1b]10;#000\a", ownColours, ""},
		{"\x1b[?1049h\x1b[?1000h\x1bc", "", ""},
	} {
		m := followed(c.output)
		if undo := strings.TrimPrefix(m.undo(), plainText); undo != c.undo || m.redo() != c.redo {
			t.Errorf("%q is undone by %q, and done again by %q", c.output, undo, m.redo())
		}
	}
}

func FuzzModesStayBounded(f *testing.F) {
	f.Add(strings.Repeat("\x1b[>1u\x1b[1m", 1000) + "\x1b]" + strings.Repeat("x", 10_000))
	f.Add("\x1b[<-5u\x1b[<99999999999999999999u\x1b[u\x1b[\x18\x1bP\x1b\x1b\x9b\xc2")
	f.Fuzz(func(t *testing.T, output string) {
		if m := followed(output); len(m.undo()+m.redo()) > 40*maxTokenBytes || len(m.scanner.pending) > maxTokenBytes {
			t.Errorf("it keeps %d bytes", len(m.redo()))
		}
	})
}

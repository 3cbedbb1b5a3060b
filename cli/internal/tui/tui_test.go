package tui

import (
	"fmt"
	"slices"
	"strings"
	"testing"
	"unicode"

	tea "charm.land/bubbletea/v2"
	"github.com/charmbracelet/x/ansi"

	openshellv1 "github.com/openshell/openshell/proto/openshell/v1"
)

// chunksFor returns pending chunks, newest first.
func chunksFor(count int) (chunks []*openshellv1.PolicyChunk) {
	for i := count; i > 0; i-- {
		chunks = append(chunks, &openshellv1.PolicyChunk{Id: fmt.Sprint(i), Status: "pending", Host: fmt.Sprintf("h%d.test", i), Port: 443, Binary: "/usr/bin/curl"})
	}
	return chunks
}

func showing(t testing.TB, chunks []*openshellv1.PolicyChunk) *model {
	m := newModel(t.Context(), Options{Sandbox: "app", Theme: "dark"})
	m.view = rulesView
	m.push(chunks)
	return m
}

func (m *model) push(chunks []*openshellv1.PolicyChunk) {
	m.Update(snapshot{place: m.place, chunks: chunks})
}

func (m *model) typeKeys(keys string) (last tea.Cmd) {
	for _, key := range keys {
		press := tea.KeyPressMsg{Code: key, Text: string(key)}
		if key == '\r' {
			press = tea.KeyPressMsg{Code: tea.KeyEnter}
		}
		_, last = m.Update(press)
	}
	return last
}

func (m *model) lines() []string { return strings.Split(ansi.Strip(m.View().Content), "\n") }

func (m *model) cursorLine() (int, string) {
	lines := m.lines()
	if at := slices.IndexFunc(lines, func(line string) bool { return strings.HasPrefix(line, cursorMark) }); at >= 0 {
		return at, lines[at]
	}
	return -1, ""
}

func TestAPushNeverMovesTheSelection(t *testing.T) {
	m := showing(t, chunksFor(100))
	m.typeKeys(strings.Repeat("j", 30))
	at, line := m.cursorLine()
	more := chunksFor(140)
	more[50].Status, more[120].HeldConnections = "approved", 3
	m.push(slices.Delete(more, 55, 57))
	if nowAt, nowLine := m.cursorLine(); nowAt != at || nowLine != line || !strings.Contains(line, "h70.test") {
		t.Errorf("it was %q on line %d, and is %q on line %d", line, at, nowLine, nowAt)
	}
}

func TestNoKeyLandsOnTheRowThatTakesAnothersPlace(t *testing.T) {
	m := showing(t, chunksFor(3))
	m.push(chunksFor(2))
	if _, line := m.cursorLine(); line != "" || m.typeKeys("a") != nil || m.typeKeys("x") != nil {
		t.Errorf("a key acts on %q", line)
	}
	if m.typeKeys("ja") == nil || m.seen.GetId() != "2" {
		t.Errorf("after a move, the selection is %v", m.seen)
	}
}

func TestAGroupIsApprovedAsItWasWhenAsked(t *testing.T) {
	chunks := chunksFor(5)
	for _, chunk := range chunks[:4] {
		chunk.GroupId, chunk.GroupTitle = "abc", "pip installing"
	}
	chunks[1].Origin, chunks[2].Status = "suggested", "rejected"
	m := showing(t, chunks[1:])
	if screen := strings.Join(m.lines(), "\n"); !strings.Contains(screen, "b approve group") || !strings.Contains(screen, "suggested") || !strings.Contains(screen, "pip installing") {
		t.Errorf("the group does not show:\n%s", screen)
	}
	m.typeKeys("b")
	m.push(chunks)
	if len(m.popup.chunks) != 2 || m.popup.chunks[0].GetId() != "4" || m.popup.chunks[1].GetId() != "2" {
		t.Errorf("a yes would approve %v", m.popup.chunks)
	}
}

func TestPastedTextDecidesNothing(t *testing.T) {
	m := showing(t, chunksFor(3))
	if _, cmd := m.Update(tea.PasteMsg{Content: "a"}); cmd != nil || m.typeKeys("/axAq") != nil {
		t.Error("text acted as keys")
	}
}

func TestEveryScreenFitsAndIsPrintable(t *testing.T) {
	hostile := strings.Repeat("\x1b[2J\u202e\n\t界", 100)
	chunks := chunksFor(50)
	chunks[0].Binary, chunks[0].Rationale, chunks[0].SecurityNotes, chunks[0].Ancestors = hostile, hostile, hostile, []string{hostile}
	chunks[0].Host, chunks[0].TotalHits = "pypi.org."+strings.Repeat("x", 60)+".evil.test", new(int64(1<<62))
	for _, size := range [][2]int{{80, 24}, {200, 60}, {40, 10}, {5, 5}} {
		for _, keys := range []string{"", "\r", "\rG", "A", "?", "/h1", "/nothing", "G"} {
			m := showing(t, chunks)
			m.Update(tea.WindowSizeMsg{Width: size[0], Height: size[1]})
			m.typeKeys(keys)
			lines := m.lines()
			unfit := func(line string) bool {
				return ansi.StringWidth(line) > size[0] || strings.ContainsFunc(line, func(r rune) bool { return !unicode.IsPrint(r) })
			}
			footer := lines[len(lines)-1]
			if len(lines) != size[1] || slices.ContainsFunc(lines, unfit) || strings.Contains(m.View().Content, "\x1b[2J") || (size[0] >= 80 && strings.Contains(footer, "…")) {
				t.Errorf("%v after %q:\n%s", size, keys, strings.Join(lines, "\n"))
			}
		}
	}
	if _, line := showing(t, chunks).cursorLine(); !strings.Contains(line, ".evil.test:443") {
		t.Errorf("the row hides whose host it is: %q", line)
	}
}

func BenchmarkScreen(b *testing.B) {
	for _, count := range []int{50, 5000} {
		chunks := chunksFor(count)
		m := showing(b, chunks)
		b.Run(fmt.Sprint("key/", count), func(b *testing.B) {
			for b.Loop() {
				m.typeKeys("j")
				m.View()
			}
		})
		b.Run(fmt.Sprint("push/", count), func(b *testing.B) {
			for b.Loop() {
				m.push(chunks)
				m.View()
			}
		})
	}
}

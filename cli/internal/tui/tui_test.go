package tui

import (
	"fmt"
	"slices"
	"strings"
	"testing"
	"unicode"

	tea "charm.land/bubbletea/v2"
	"github.com/charmbracelet/x/ansi"

	agentv1 "github.com/openshell/openshell/proto/openshell/agent/v1"
	openshellv1 "github.com/openshell/openshell/proto/openshell/v1"
)

// chunksFor returns pending proposals, newest first.
func proposalsFor(count int) (proposals []*openshellv1.PolicyChunk) {
	for i := count; i > 0; i-- {
		proposals = append(proposals, &openshellv1.PolicyChunk{Id: fmt.Sprint(i), Status: "pending", Host: fmt.Sprintf("h%d.test", i), Port: 443, Binary: "/usr/bin/curl"})
	}
	return proposals
}

func showing(t testing.TB, proposals []*openshellv1.PolicyChunk) *model {
	m := newModel(t.Context(), Options{Sandbox: "app", Theme: "dark"})
	m.view = rulesView
	m.push(proposals)
	return m
}

func (m *model) push(proposals []*openshellv1.PolicyChunk) {
	m.Update(snapshot{place: m.place, proposals: proposals})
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
	m := showing(t, proposalsFor(100))
	m.typeKeys(strings.Repeat("j", 30))
	at, line := m.cursorLine()
	more := proposalsFor(140)
	more[50].Status, more[120].HeldConnections = "approved", 3
	m.push(slices.Delete(more, 55, 57))
	if nowAt, nowLine := m.cursorLine(); nowAt != at || nowLine != line || !strings.Contains(line, "h70.test") {
		t.Errorf("it was %q on line %d, and is %q on line %d", line, at, nowLine, nowAt)
	}
}

func TestNoKeyLandsOnTheRowThatTakesAnothersPlace(t *testing.T) {
	m := showing(t, proposalsFor(3))
	m.push(proposalsFor(2))
	if _, line := m.cursorLine(); line != "" || m.typeKeys("a") != nil || m.typeKeys("x") != nil {
		t.Errorf("a key acts on %q", line)
	}
	if m.typeKeys("ja") == nil || m.seen.GetId() != "2" {
		t.Errorf("after a move, the selection is %v", m.seen)
	}
}

func TestAGroupIsApprovedAsItWasWhenAsked(t *testing.T) {
	proposals := proposalsFor(5)
	for _, proposal := range proposals[:4] {
		proposal.GroupId, proposal.GroupTitle = "abc", "pip installing"
	}
	proposals[1].Origin, proposals[2].Status = "suggested", "rejected"
	m := showing(t, proposals[1:])
	if screen := strings.Join(m.lines(), "\n"); !strings.Contains(screen, "b whole group") || !strings.Contains(screen, "suggested") || !strings.Contains(screen, "pip installing") {
		t.Errorf("the group does not show:\n%s", screen)
	}
	m.typeKeys("b")
	m.push(proposals)
	if len(m.popup.proposals) != 2 || m.popup.proposals[0].GetId() != "4" || m.popup.proposals[1].GetId() != "2" {
		t.Errorf("a yes would approve %v", m.popup.proposals)
	}
}

func TestPastedTextDecidesNothing(t *testing.T) {
	m := showing(t, proposalsFor(3))
	if _, cmd := m.Update(tea.PasteMsg{Content: "a"}); cmd != nil || m.typeKeys("/axAq") != nil {
		t.Error("text acted as keys")
	}
}

func TestEveryScreenFitsAndIsPrintable(t *testing.T) {
	hostile := strings.Repeat("\x1b[2J\u202e\n\t界", 100)
	proposals := proposalsFor(50)
	proposals[0].Binary, proposals[0].Rationale, proposals[0].SecurityNotes, proposals[0].Ancestors = hostile, hostile, hostile, []string{hostile}
	proposals[0].Host, proposals[0].TotalHits = "pypi.org."+strings.Repeat("x", 60)+".evil.test", new(int64(1<<62))
	for _, size := range [][2]int{{80, 24}, {200, 60}, {40, 10}, {5, 5}} {
		for _, keys := range []string{"", "\r", "\rG", "A", "?", "/h1", "/nothing", "G"} {
			m := showing(t, proposals)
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
	if _, line := showing(t, proposals).cursorLine(); !strings.Contains(line, ".evil.test:443") {
		t.Errorf("the row hides whose host it is: %q", line)
	}
}

func BenchmarkScreen(b *testing.B) {
	for _, count := range []int{50, 5000} {
		proposals := proposalsFor(count)
		m := showing(b, proposals)
		b.Run(fmt.Sprint("key/", count), func(b *testing.B) {
			for b.Loop() {
				m.typeKeys("j")
				m.View()
			}
		})
		b.Run(fmt.Sprint("push/", count), func(b *testing.B) {
			for b.Loop() {
				m.push(proposals)
				m.View()
			}
		})
	}
}

func TestAFileIsApprovedOnlyByItself(t *testing.T) {
	file := &openshellv1.PolicyChunk{
		Id: "f", Status: "pending", Kind: "file", Access: "write", Path: "/srv/" + strings.Repeat("long/", 20) + "out", Binary: "/usr/bin/cp",
	}
	m := showing(t, append([]*openshellv1.PolicyChunk{file}, proposalsFor(2)...))
	screen := func() string { return strings.Join(m.lines(), "\n") }
	if _, line := m.cursorLine(); !strings.Contains(line, "/out (write)") || !strings.Contains(line, " cp ") {
		t.Errorf("its row is %q", line)
	}
	m.typeKeys("A")
	if slices.Contains(m.popup.proposals, file) || len(m.popup.proposals) != 2 || !strings.Contains(screen(), "leaves 1 proposal for files") {
		t.Errorf("a yes would approve %v:\n%s", m.popup.proposals, screen())
	}
	m.typeKeys("n\r")
	if !strings.Contains(screen(), "Path") || !strings.Contains(screen(), "  write:") || strings.Contains(screen(), "inspect") {
		t.Errorf("its details are:\n%s", screen())
	}
	if m.typeKeys("i") != nil || m.typeKeys("a") == nil || m.typeKeys("x") == nil || m.seen != file {
		t.Error("it can be inspected, or cannot be decided")
	}
}

func TestADeniedFileShowsItsReasonInTheFeed(t *testing.T) {
	m := showing(t, nil)
	m.view = denialsView
	m.Update(denialNews{watch: t.Context(), denials: []*agentv1.Denial{
		{Kind: "socket", Access: "write", Path: "/run/\x1b[2J", Binary: "/usr/bin/docker", Reason: "it is the host's", Count: 1},
	}})
	if screen := strings.Join(m.lines(), "\n"); !strings.Contains(screen, `/run/\x1b[2J (socket)`) || !strings.Contains(screen, "it is the host's") {
		t.Errorf("got:\n%s", screen)
	}
}

func TestAPresetOfEveryKindIsOneGroupInItsOwnSandbox(t *testing.T) {
	proposals := append(proposalsFor(2),
		&openshellv1.PolicyChunk{Id: "c", Status: "pending", Kind: "capability", Capability: "nested"},
		&openshellv1.PolicyChunk{Id: "s", Status: "pending", Kind: "socket", Access: "write", Path: "/run/a.sock"})
	for _, proposal := range proposals {
		proposal.Origin, proposal.GroupId, proposal.GroupTitle = "preset", "abc", "Some Agent"
	}
	m := newModel(t.Context(), Options{Theme: "dark"})
	m.Update(snapshot{
		place: m.place, proposals: proposals, inbox: inbox{sandboxOf: map[string]string{"2": "blog", "1": "shop", "c": "shop", "s": "shop"}},
	})
	shows := func(parts ...string) {
		t.Helper()
		screen := strings.Join(m.lines(), "\n")
		if slices.ContainsFunc(parts, func(part string) bool { return !strings.Contains(screen, part) }) {
			t.Errorf("want %q in:\n%s", parts, screen)
		}
	}
	m.typeKeys("jj")
	shows("Inbox", "4 pending", "blog", "nested (capability)", "/run/a.sock (socket)", "b whole group", "q quit")
	m.typeKeys("\r")
	shows("Proposal in shop", "nested: true")
	if m.typeKeys("i") != nil {
		t.Error("a capability can be inspected")
	}
	m.typeKeys("\rb")
	shows("Approve all 3 pending proposals of Some Agent?")
	if m.typeKeys("e") == nil {
		t.Error("the group cannot be approved everywhere")
	}
}

package tui

import (
	"cmp"
	"fmt"
	"slices"
	"strings"

	tea "charm.land/bubbletea/v2"
	"github.com/charmbracelet/x/ansi"

	"github.com/openshell/openshell/internal/text"
)

const (
	// The title, the tabs, the message and the keys.
	frameHeight   = 4
	previewHeight = 2
)

func (m *model) bodyHeight() int { return max(m.height-frameHeight, 1) }

func (m *model) View() tea.View {
	body, position := m.drawBody(m.bodyHeight())
	lines := slices.Concat([]string{m.drawTitle(), m.spread(m.drawTabs(), m.theme[quiet].Render(position))},
		toHeight(body, m.bodyHeight()), []string{m.drawMessage(), m.drawKeys()})
	for i, line := range lines {
		lines[i] = ansi.Truncate(line, m.width, "…")
	}
	v := tea.NewView(strings.Join(lines, "\n"))
	v.AltScreen = true
	return v
}

func toHeight(lines []string, height int) []string {
	return append(lines, make([]string, height)...)[:height]
}

// spread drops the right part if there is no room for it.
func (m *model) spread(left, right string) string {
	if gap := m.width - ansi.StringWidth(left) - ansi.StringWidth(right); gap > 0 {
		return left + strings.Repeat(" ", gap) + right
	}
	return left
}

func (m *model) drawTitle() string {
	path, state := "openshell › ", ""
	if m.sandbox != "" {
		path += ansi.Truncate(text.Printable(m.sandbox), m.width/3, "…") + " › "
	}
	if s := m.current.GetStatus(); s != nil {
		state = fmt.Sprintf("%d pending · version %d", s.GetPendingChunks(), s.GetCurrentPolicyVersion())
	}
	if m.view == inboxView {
		state = m.inboxState()
	}
	return m.spread(path+m.theme[accent].Render(views[m.view].title), m.theme[quiet].Render(state))
}

func (m *model) drawTabs() (line string) {
	if m.view == sandboxesView || m.view == overviewView { // the footer has them
		return ""
	}
	if m.view == inboxView {
		return "r " + m.theme[quiet].Render("the selected sandbox") + "  s " + m.theme[quiet].Render("sandboxes")
	}
	for _, tab := range tabs {
		if tab.view == m.view {
			line += m.theme[accent].Render("["+tab.name+"]") + "  "
		} else {
			line += tab.key + " " + m.theme[quiet].Render(tab.name) + "  "
		}
	}
	return line + "w " + m.theme[quiet].Render("all sandboxes")
}

func (m *model) drawBody(height int) (lines []string, position string) {
	l := m.list()
	switch {
	case m.popup != nil:
		return m.drawPopup(height), ""
	case !m.loaded:
		return []string{"  Loading…"}, ""
	case l == nil:
		shown, below := m.page.window(m.width, height)
		if below > 0 {
			position = fmt.Sprintf("j: %d more", below)
		}
		return shown, position
	case len(l.all) == 0:
		return []string{"", "  " + views[m.view].whenEmpty}, ""
	case len(l.shown) == 0:
		return []string{"", "  Nothing matches the filter."}, ""
	}
	position = fmt.Sprintf("%d of %d", min(l.cursor+1, len(l.shown)), len(l.shown))
	if !m.view.listsProposals() || height < 4*previewHeight {
		return m.drawTable(views[m.view].columns, l, height), position
	}
	height -= previewHeight + 1
	lines = append(toHeight(m.drawTable(views[m.view].columns, l, height), height),
		m.theme[quiet].Render(strings.Repeat("─", m.width)))
	return append(lines, m.drawPreview()...), position
}

func (m *model) drawPreview() []string {
	style, lines := m.theme[quiet], strings.SplitN(ansi.Wrap(m.preview(), m.width, ""), "\n", previewHeight)
	if m.selectedProposal().GetSecurityNotes() != "" {
		style = m.theme[bad]
	}
	for i, line := range lines {
		lines[i] = style.Render(strings.ReplaceAll(line, "\n", " "))
	}
	return lines
}

func (m *model) drawMessage() string {
	switch l := m.list(); {
	case m.typing:
		return "/" + l.filter + m.theme[plain].Reverse(true).Render(" ")
	case m.gone:
		return m.theme[urgent].Render(" The gateway is gone, so this may be out of date. Reconnecting… ")
	case m.message.alarm:
		return m.theme[bad].Bold(true).Render(text.Printable(m.message.text))
	case m.message.text == "" && l != nil && l.filter != "":
		return m.theme[quiet].Render("filter: " + l.filter + " (Esc shows all)")
	}
	return text.Printable(m.message.text)
}

func (m *model) drawKeys() string {
	var parts []string
	for _, b := range m.bindings() {
		name := map[string]string{"enter": "Enter", "esc": "Esc"}[b.keys[0]]
		if b.label != "" {
			parts = append(parts, m.theme[accent].Render(cmp.Or(name, b.keys[0]))+" "+b.label)
		}
	}
	return strings.Join(parts, "  ")
}

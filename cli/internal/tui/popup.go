package tui

import (
	"fmt"
	"strings"

	"github.com/charmbracelet/x/ansi"

	"github.com/openshell/openshell/internal/text"
	openshellv1 "github.com/openshell/openshell/proto/openshell/v1"
)

type popupKind int

const (
	textPopup popupKind = iota
	proposalPopup
	questionPopup
)

type popup struct {
	page
	kind  popupKind
	title string
	// proposals are what a yes approves.
	proposals []*openshellv1.PolicyChunk
}

const help = `j k  ↓ ↑     move               r    rules
PgDn PgUp    move by a screen   p    the active policy
g G          first, last        h    history
Enter        open, details      l    recent denials
/            filter             Esc  back
q            quit               w    what waits in all sandboxes
                                s    the list of sandboxes

a    approve a pending or rejected proposal
e    approve it everywhere: in all of your sandboxes, now and later
t    approve it for one hour
i    approve it in audit mode, to see its requests and then narrow it
x    reject a pending proposal, or revoke an approved one
b    approve the pending proposals of its group, after a question
A    approve all pending network proposals in the list, after a question

!       the proposal has security notes
/       its rule inspects requests
+       it belongs to a group, with the others of its task or preset
HELD 3  three connections wait for your decision (run --ask)`

func (m *model) openHelp() { m.popup = &popup{title: "Keys", page: page{text: help}} }

func (m *model) openProposal(proposal *openshellv1.PolicyChunk) {
	m.seen, m.popup = proposal, &popup{kind: proposalPopup, title: "Proposal in " + text.Printable(m.sandboxOf(proposal)), page: page{text: proposalText(proposal)}}
}

func (m *model) drawPopup(height int) []string {
	const widest = 110
	width, frame := max(min(m.width, widest)-4, 10), m.theme[accent]
	edge := func(left, caption, right string) string {
		caption = ansi.Truncate(caption, width, "…")
		return frame.Render(left + "─" + caption + strings.Repeat("─", width+1-ansi.StringWidth(caption)) + right)
	}
	shown, below := m.popup.window(width, max(height-2, 1))
	lines := []string{edge("╭", " "+m.popup.title+" ", "╮")}
	for _, line := range shown {
		padding := strings.Repeat(" ", max(width-ansi.StringWidth(line), 0))
		if strings.HasPrefix(line, "Security ") || strings.HasPrefix(line, "! ") && m.popup.kind == questionPopup {
			line = m.theme[bad].Bold(true).Render(line)
		}
		lines = append(lines, frame.Render("│ ")+line+padding+frame.Render(" │"))
	}
	var more string
	if below > 0 {
		more = fmt.Sprintf(" j: %d more ", below)
	}
	return append(lines, edge("╰", more, "╯"))
}

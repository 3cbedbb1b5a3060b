package tui

import (
	"strings"

	"github.com/charmbracelet/x/ansi"

	"github.com/openshell/openshell/internal/text"
)

type cell struct {
	text string
	tone tone
}

type column struct {
	heading string
	// width is fixed. Columns with a share divide what is left.
	width, share int
	// keepEnd cuts from the left: it is the end of a host that says whose it is.
	keepEnd    bool
	alignRight bool
}

const cursorMark = "> "

func widths(columns []column, total int) []int {
	const widest = 170
	free, shares := min(total, widest)-len(cursorMark)-len(columns)+1, 0
	for _, c := range columns {
		free, shares = free-c.width, shares+c.share
	}
	result := make([]int, len(columns))
	for i, c := range columns {
		result[i] = max(c.width+free*c.share/shares, 1)
	}
	return result
}

func (c column) fit(printable string, width int) (fitted, padding string) {
	if over := ansi.StringWidth(printable) - width; over > 0 && c.keepEnd {
		printable = "…" + ansi.TruncateLeft(printable, over+1, "")
	}
	fitted = ansi.Truncate(printable, width, "…")
	return fitted, strings.Repeat(" ", max(width-ansi.StringWidth(fitted), 0))
}

func (m *model) drawRow(columns []column, cells []cell, selected bool) string {
	line := strings.Repeat(" ", len(cursorMark))
	if selected {
		line = m.theme[accent].Render(cursorMark)
	}
	for i, width := range widths(columns, m.width) {
		style := m.theme[cells[i].tone]
		if selected {
			style = style.Bold(true)
		}
		fitted, padding := columns[i].fit(text.Printable(cells[i].text), width)
		if columns[i].alignRight {
			line += padding + style.Render(fitted) + " "
		} else {
			line += style.Render(fitted) + padding + " "
		}
	}
	return strings.TrimRight(line, " ")
}

func (m *model) drawTable(columns []column, l *list, height int) []string {
	headings := make([]cell, len(columns))
	for i, c := range columns {
		headings[i] = cell{c.heading, quiet}
	}
	lines := []string{m.drawRow(columns, headings, false)}
	for _, r := range l.window(max(height-1, 1)) {
		lines = append(lines, m.drawRow(columns, r.cells(m.now), r.id == l.selectedID))
	}
	return lines
}

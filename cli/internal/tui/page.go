package tui

import (
	"strings"

	"github.com/charmbracelet/x/ansi"

	"github.com/openshell/openshell/cli/internal/present"
	"github.com/openshell/openshell/internal/text"
)

// A page is text that scrolls. Long lines are wrapped, so that nothing is hidden.
type page struct {
	text    string
	wrapped []string
	width   int
	top     int
}

// hang marks the column under which a line continues. Printable text has no tab of its own.
const hang = "\t"

func (p *page) setText(printable string) { p.text, p.wrapped = printable, nil }

func (p *page) lines(width int) []string {
	if p.wrapped != nil && p.width == width {
		return p.wrapped
	}
	p.wrapped, p.width = []string{}, width
	for line := range strings.SplitSeq(strings.TrimSuffix(p.text, "\n"), "\n") {
		label, value, hangs := strings.Cut(line, hang)
		if !hangs {
			label, value = "", line
		}
		if len(line) <= width {
			p.wrapped = append(p.wrapped, label+value)
			continue
		}
		for part := range strings.SplitSeq(ansi.Wrap(value, max(width-len(label), 1), ""), "\n") {
			p.wrapped, label = append(p.wrapped, label+part), strings.Repeat(" ", len(label))
		}
	}
	return p.wrapped
}

// window returns the lines in sight, and how many come after them.
func (p *page) window(width, height int) (shown []string, below int) {
	lines := p.lines(width)
	p.top = max(min(p.top, len(lines)-height), 0)
	end := min(p.top+height, len(lines))
	return lines[p.top:end:end], len(lines) - end
}

func (p *page) move(by int) { p.top = min(max(p.top+by, 0), len(p.wrapped)) }

func fieldLines(fields []present.Field) string {
	var width int
	for _, field := range fields {
		width = max(width, len(field.Label))
	}
	var b strings.Builder
	for _, field := range fields {
		if field.Value != "" {
			padding := strings.Repeat(" ", width+2-len(field.Label))
			b.WriteString(field.Label + padding + hang + text.Printable(field.Value) + "\n")
		}
	}
	return b.String()
}

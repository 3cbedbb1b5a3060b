package cli

import (
	"strings"
	"unicode/utf8"

	"github.com/openshell/openshell/internal/text"
)

// A table aligns printable cells in columns. Remarks go under their row, and widen no column.
type table struct {
	rows   []tableRow
	widths []int
}

type tableRow struct{ cells, remarks []string }

func newTable(headings ...string) *table {
	t := &table{}
	t.add(headings...)
	return t
}

func (t *table) add(cells ...string) {
	cells = listOf(cells, text.Printable)
	for i, cell := range cells {
		if i == len(t.widths) {
			t.widths = append(t.widths, 0)
		}
		t.widths[i] = max(t.widths[i], utf8.RuneCountInString(cell))
	}
	t.rows = append(t.rows, tableRow{cells: cells})
}

// field adds a label and its value, unless that is empty.
func (t *table) field(label, value string) {
	if value != "" {
		t.add(label+":", value)
	}
}

// remark adds a line under the last row.
func (t *table) remark(line string) {
	last := &t.rows[len(t.rows)-1]
	last.remarks = append(last.remarks, text.Printable(line))
}

func (t *table) String() string {
	const gap = 2
	var b strings.Builder
	for _, row := range t.rows {
		var line string
		for i, cell := range row.cells {
			line += cell + strings.Repeat(" ", t.widths[i]+gap-utf8.RuneCountInString(cell))
		}
		b.WriteString(strings.TrimRight(line, " ") + "\n")
		for _, remark := range row.remarks {
			b.WriteString(strings.Repeat(" ", t.widths[0]+gap) + remark + "\n")
		}
	}
	return b.String()
}

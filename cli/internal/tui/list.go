package tui

import (
	"slices"
	"strings"
	"time"

	"github.com/openshell/openshell/cli/internal/present"
	openshellv1 "github.com/openshell/openshell/proto/openshell/v1"
)

// A row is one line of a list. Its functions are called only while it is on the screen.
type row struct {
	id string
	// words are what the filter searches.
	words    string
	cells    func(now time.Time) []cell
	fields   func() []present.Field
	proposal *openshellv1.PolicyChunk
}

// A list keeps its selection on a row, not on a position. If that row goes,
// nothing is selected until the user moves, so that no key lands on another.
type list struct {
	all, shown []row
	filter     string
	selectedID string
	cursor     int // where the selection is, or was
	top        int
}

func (l *list) selected() *row {
	if l.cursor < len(l.shown) && l.shown[l.cursor].id == l.selectedID {
		return &l.shown[l.cursor]
	}
	return nil
}

func (l *list) replace(rows []row) {
	l.all, l.shown = rows, rows
	if wanted := strings.Fields(strings.ToLower(l.filter)); len(wanted) > 0 {
		l.shown = slices.DeleteFunc(slices.Clone(rows), func(r row) bool {
			words := strings.ToLower(r.words)
			return slices.ContainsFunc(wanted, func(word string) bool { return !strings.Contains(words, word) })
		})
	}
	at := slices.IndexFunc(l.shown, func(r row) bool { return r.id == l.selectedID })
	switch {
	case l.selectedID == "":
		l.move(0)
	case at >= 0 && l.top > 0: // at the top, new rows come into sight
		l.top, l.cursor = max(l.top+at-l.cursor, 0), at
	case at >= 0:
		l.cursor = at
	}
}

func (l *list) setFilter(filter string) {
	l.filter = filter
	l.replace(l.all)
	if l.selected() == nil {
		l.move(-len(l.all))
	}
}

func (l *list) move(by int) {
	if len(l.shown) == 0 {
		return
	}
	if by == 1 && l.selected() == nil { // the next row has moved up into the gap
		by = 0
	}
	l.cursor = min(max(l.cursor+by, 0), len(l.shown)-1)
	l.selectedID = l.shown[l.cursor].id
}

// window scrolls as little as keeps the cursor in sight, and returns the rows that are.
func (l *list) window(height int) []row {
	l.top = max(min(max(l.top, l.cursor-height+1), l.cursor, len(l.shown)-height), 0)
	return l.shown[l.top:min(l.top+height, len(l.shown))]
}

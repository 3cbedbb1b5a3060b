package tui

import (
	"cmp"
	"fmt"
	"slices"
	"strings"
	"time"

	"github.com/openshell/openshell/cli/internal/present"
	"github.com/openshell/openshell/internal/ruletext"
	"github.com/openshell/openshell/internal/text"
	"github.com/openshell/openshell/policy"
	openshellv1 "github.com/openshell/openshell/proto/openshell/v1"
)

func byUrgency(chunks []*openshellv1.PolicyChunk) []*openshellv1.PolicyChunk {
	rank := func(chunk *openshellv1.PolicyChunk) int {
		return slices.Index([]bool{chunk.GetHeldConnections() > 0, chunk.GetStatus() == present.Pending, true}, true)
	}
	return slices.SortedStableFunc(slices.Values(chunks),
		func(a, b *openshellv1.PolicyChunk) int { return rank(a) - rank(b) })
}

// showChunks keeps the rows in their order, whatever becomes of them. New ones come first.
func (m *model) showChunks(chunks []*openshellv1.PolicyChunk) {
	positions := make(map[string]int, len(m.rows.all))
	for i, r := range m.rows.all {
		positions[r.id] = i + 1
	}
	rows := make([]row, len(chunks))
	for i, chunk := range byUrgency(chunks) {
		rows[i] = row{
			id: chunk.GetId(), chunk: chunk, words: wordsOf(chunk),
			cells: func(now time.Time) []cell { return chunkCells(chunk, now) },
		}
	}
	slices.SortStableFunc(rows, func(a, b row) int { return positions[a.id] - positions[b.id] })
	m.rows.replace(rows)
	m.noteSelection()
	switch chunk := m.selectedChunk(); {
	case m.popup == nil || m.popup.kind != chunkPopup:
	case chunk == nil:
		m.popup, m.message = nil, message{"That proposal is no longer in the list.", true}
	default:
		m.popup.setText(chunkText(chunk))
	}
}

func (m *model) selectedChunk() *openshellv1.PolicyChunk {
	if r := m.rows.selected(); r != nil {
		return r.chunk
	}
	return nil
}

// noteSelection leaves seen alone while the same chunk is selected, so that a push cannot change what a key approves.
func (m *model) noteSelection() {
	if chunk := m.selectedChunk(); chunk.GetId() != m.seen.GetId() {
		m.seen = chunk
	}
}

func wordsOf(chunk *openshellv1.PolicyChunk) string {
	return strings.Join([]string{
		chunk.GetStatus(), badge(chunk).text, present.Chunk(chunk), chunk.GetId(), chunk.GetSecurityNotes(),
		present.Group(chunk), present.Origin(chunk),
	}, " ")
}

func badge(chunk *openshellv1.PolicyChunk) cell {
	switch {
	case chunk.GetHeldConnections() > 0:
		return cell{fmt.Sprint("HELD ", min(chunk.GetHeldConnections(), 999)), urgent}
	case chunk.GetStatus() == present.Approved && present.Requests(chunk) == "in audit mode":
		return cell{"auditing", good}
	case chunk.GetStatus() == present.Pending && present.Origin(chunk) != "denial":
		return cell{present.Origin(chunk), waiting}
	case chunk.GetExpired():
		return cell{"expired", quiet}
	}
	return cell{
		chunk.GetStatus(), map[string]tone{
			present.Pending: waiting, present.Approved: good, present.Rejected: bad,
		}[chunk.GetStatus()],
	}
}

func chunkCells(chunk *openshellv1.PolicyChunk, now time.Time) []cell {
	endpoint, program, note := present.Endpoint(chunk), shortName(chunk.GetBinary()), cell{}
	rule := chunk.GetProposedRule()
	if chunk.GetEdited() { // the row says what an approval would allow
		endpoint, program = firstOf(ruletext.Endpoints(rule)), firstOf(ruletext.Programs(rule))
	}
	if chunk.GetGroupId() != "" {
		note = cell{"+", accent}
	}
	if present.Requests(chunk) != "" {
		note = cell{"/", accent}
	}
	if chunk.GetSecurityNotes() != "" {
		note = cell{"!", urgent}
	}
	return []cell{
		badge(chunk), note, {endpoint, plain}, {program, plain}, {compact(present.Hits(chunk)), plain},
		{present.Ago(chunk.GetFirstSeenMs(), now), quiet}, {present.Ago(chunk.GetLastSeenMs(), now), quiet},
	}
}

func firstOf(items []string) string {
	if len(items) > 1 {
		return fmt.Sprintf("%s +%d", items[0], len(items)-1)
	}
	return strings.Join(items, "")
}

// chunkText puts the rule before the details that matter less.
func chunkText(chunk *openshellv1.PolicyChunk) string {
	fields := present.Fields(chunk)
	lines := strings.SplitAfter(fieldLines(fields), "\n")
	rest := slices.IndexFunc(fields, func(f present.Field) bool { return f.Label == "Hits" })
	rule, err := policy.EncodeYAML(chunk.GetProposedRule())
	if err != nil {
		rule = []byte(text.Printable(err.Error()) + "\n")
	}
	return strings.Join(lines[:rest], "") + "\n" + string(rule) + "\n" + strings.Join(lines[rest:], "")
}

// preview is the lines under the list: what the selected row leaves out.
func (m *model) preview() string {
	chunk := m.selectedChunk()
	remarks := present.Remarks(chunk)
	slices.Reverse(remarks) // security notes first
	return text.Printable(cmp.Or(strings.Join(remarks, " · "), chunk.GetRationale()))
}

package tui

import (
	"cmp"
	"fmt"
	"slices"
	"strings"
	"time"

	"github.com/openshell/openshell/cli/internal/present"
	"github.com/openshell/openshell/internal/apiconst"
	"github.com/openshell/openshell/internal/ruletext"
	"github.com/openshell/openshell/internal/text"
	"github.com/openshell/openshell/policy"
	openshellv1 "github.com/openshell/openshell/proto/openshell/v1"
)

func byUrgency(proposals []*openshellv1.PolicyChunk) []*openshellv1.PolicyChunk {
	rank := func(proposal *openshellv1.PolicyChunk) int {
		return slices.Index([]bool{proposal.GetHeldConnections() > 0, proposal.GetStatus() == apiconst.Pending, true}, true)
	}
	return slices.SortedStableFunc(slices.Values(proposals),
		func(a, b *openshellv1.PolicyChunk) int { return rank(a) - rank(b) })
}

// showProposals keeps the rows in their order, whatever becomes of them. New ones come first.
func (m *model) showProposals(proposals []*openshellv1.PolicyChunk) {
	positions := make(map[string]int, len(m.rows.all))
	for i, r := range m.rows.all {
		positions[r.id] = i + 1
	}
	rows := make([]row, len(proposals))
	for i, proposal := range byUrgency(proposals) {
		sandbox := m.inbox.sandboxOf[proposal.GetId()]
		rows[i] = row{
			id: proposal.GetId(), proposal: proposal, words: wordsOf(proposal) + " " + sandbox,
			cells: func(now time.Time) []cell { return proposalCells(proposal, sandbox, now) },
		}
	}
	slices.SortStableFunc(rows, func(a, b row) int { return positions[a.id] - positions[b.id] })
	m.rows.replace(rows)
	m.noteSelection()
	switch proposal := m.selectedProposal(); {
	case m.popup == nil || m.popup.kind != proposalPopup:
	case proposal == nil:
		m.popup, m.message = nil, message{"That proposal is no longer in the list.", true}
	default:
		m.popup.setText(proposalText(proposal))
	}
}

func (m *model) selectedProposal() *openshellv1.PolicyChunk {
	if r := m.rows.selected(); r != nil {
		return r.proposal
	}
	return nil
}

// noteSelection leaves seen alone while the same proposal is selected, so that a push cannot change what a key approves.
func (m *model) noteSelection() {
	if proposal := m.selectedProposal(); proposal.GetId() != m.seen.GetId() {
		m.seen = proposal
	}
}

func wordsOf(proposal *openshellv1.PolicyChunk) string {
	return strings.Join([]string{
		proposal.GetStatus(), badge(proposal).text, present.Proposal(proposal), proposal.GetId(), proposal.GetSecurityNotes(),
		present.Group(proposal), present.Origin(proposal),
	}, " ")
}

func badge(proposal *openshellv1.PolicyChunk) cell {
	switch {
	case proposal.GetHeldConnections() > 0:
		return cell{fmt.Sprint("HELD ", min(proposal.GetHeldConnections(), 999)), urgent}
	case proposal.GetStatus() == apiconst.Approved && present.Requests(proposal) == "in audit mode":
		return cell{"auditing", good}
	case proposal.GetStatus() == apiconst.Approved && proposal.GetEverywhere():
		return cell{"everywhere", good}
	case proposal.GetStatus() == apiconst.Pending && present.Origin(proposal) != apiconst.FromDenial:
		return cell{present.Origin(proposal), waiting}
	case proposal.GetExpired():
		return cell{"expired", quiet}
	}
	return cell{
		proposal.GetStatus(), map[string]tone{
			apiconst.Pending: waiting, apiconst.Approved: good, apiconst.Rejected: bad,
		}[proposal.GetStatus()],
	}
}

// proposalCells shows the sandbox, if one is given, in place of the first denial's time.
func proposalCells(proposal *openshellv1.PolicyChunk, sandbox string, now time.Time) []cell {
	endpoint, program, note := present.Endpoint(proposal), shortName(proposal.GetBinary()), cell{}
	rule := proposal.GetProposedRule()
	if proposal.GetEdited() { // the row says what an approval would allow
		endpoint, program = firstOf(ruletext.Endpoints(rule)), firstOf(ruletext.Programs(rule))
	}
	if name := present.OperationName(proposal); name != "" { // or the rows for one host would look alike
		endpoint += " " + name
	}
	if proposal.GetOrigin() == apiconst.FromPreset && present.HasRule(proposal) { // its programs are patterns
		program = firstOf(ruletext.Programs(rule))
	}
	if proposal.GetGroupId() != "" {
		note = cell{"+", accent}
	}
	if present.Requests(proposal) != "" {
		note = cell{"/", accent}
	}
	if proposal.GetSecurityNotes() != "" {
		note = cell{"!", urgent}
	}
	cells := []cell{badge(proposal), note, {endpoint, plain}, {program, plain}}
	hits, last := cell{compact(present.Hits(proposal)), plain}, cell{present.Ago(proposal.GetLastSeenMs(), now), quiet}
	if sandbox != "" {
		return append(cells, cell{sandbox, accent}, hits, last)
	}
	return append(cells, hits, cell{present.Ago(proposal.GetFirstSeenMs(), now), quiet}, last)
}

func firstOf(items []string) string {
	if len(items) > 1 {
		return fmt.Sprintf("%s +%d", items[0], len(items)-1)
	}
	return strings.Join(items, "")
}

// proposalText puts the rule before the details that matter less.
func proposalText(proposal *openshellv1.PolicyChunk) string {
	fields := present.Fields(proposal)
	for i, field := range fields {
		if field.Label == "Confidence" && !strings.Contains(field.Value, "safe") {
			fields[i].Value += " (how surely the rule is needed, not how safe it is)"
		}
	}
	lines := strings.SplitAfter(fieldLines(fields), "\n")
	rest := slices.IndexFunc(fields, func(f present.Field) bool { return f.Label == "Hits" })
	rule, err := ruleLines(proposal)
	if err != nil {
		rule = text.Printable(err.Error()) + "\n"
	}
	return strings.Join(lines[:rest], "") + "\n" + rule + "\n" + strings.Join(lines[rest:], "")
}

func ruleLines(proposal *openshellv1.PolicyChunk) (string, error) {
	if !present.HasRule(proposal) {
		return present.FileLines(proposal)
	}
	rule, err := policy.EncodeYAML(proposal.GetProposedRule())
	return string(rule), err
}

// preview is the lines under the list: what the selected row leaves out.
func (m *model) preview() string {
	proposal := m.selectedProposal()
	remarks := present.Remarks(proposal)
	slices.Reverse(remarks) // security notes first
	return text.Printable(cmp.Or(strings.Join(remarks, " · "), proposal.GetRationale()))
}

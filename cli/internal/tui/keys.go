package tui

import (
	"math"
	"slices"
	"unicode/utf8"

	tea "charm.land/bubbletea/v2"

	"github.com/openshell/openshell/cli/internal/present"
	"github.com/openshell/openshell/internal/apiconst"
	"github.com/openshell/openshell/internal/text"
)

// A binding is a key that applies now. The footer shows those with a label.
type binding struct {
	keys  []string
	label string
	act   func() tea.Cmd
}

func bind(label string, act func() tea.Cmd, keys ...string) binding { return binding{keys, label, act} }

func just(act func()) func() tea.Cmd {
	return func() tea.Cmd {
		act()
		return nil
	}
}

func (m *model) press(key tea.KeyPressMsg) tea.Cmd {
	defer m.noteSelection()
	if m.typing && key.Text != "" {
		m.typeIn(key.Text)
		return nil
	}
	for _, b := range m.bindings() {
		if slices.Contains(b.keys, key.String()) {
			m.message = message{}
			return b.act()
		}
	}
	return nil
}

func (m *model) typeIn(typed string) {
	const longest = 200
	if l := m.list(); m.typing && len(l.filter)+len(typed) <= longest {
		l.setFilter(l.filter + text.Printable(typed))
		m.noteSelection()
	}
}

func (m *model) bindings() []binding {
	quit := func() tea.Cmd { return tea.Quit }
	closePopup := just(func() { m.popup = nil })
	always := append(m.movement(), bind("", quit, "ctrl+c"))
	if m.InRun {
		always = append(always, bind("", quit, "ctrl+]"))
	} else {
		always = append(always, bind("", func() tea.Cmd { return tea.Suspend }, "ctrl+z"))
	}
	switch {
	case m.typing:
		return append(m.filterKeys(), always...)
	case m.popup != nil && m.popup.kind == questionPopup:
		all := func(c choice) func() tea.Cmd { return func() tea.Cmd { return m.decide(c, m.popup.proposals...) } }
		return append(always, bind("approve all", all(approve), "y", "Y", "enter"),
			bind("everywhere", all(approveEverywhere), "e"), bind("cancel", closePopup, "n", "N", "esc", "q"))
	case m.popup != nil && m.popup.kind == proposalPopup:
		always = append(m.decisionKeys(), always...)
		fallthrough
	case m.popup != nil:
		return append(always, bind("close", closePopup, "esc", "enter", "?"), bind("quit", quit, "q"))
	}
	return slices.Concat(m.decisionKeys(), m.listKeys(), m.viewKeys(), always, []binding{
		bind("help", just(m.openHelp), "?"), bind("quit", quit, "q"),
	})
}

func (m *model) movement() []binding {
	by := func(lines int) func() tea.Cmd {
		return just(func() {
			switch l := m.list(); {
			case m.popup != nil:
				m.popup.move(lines)
			case l != nil:
				l.move(lines)
			default:
				m.page.move(lines)
			}
		})
	}
	screen := max(m.bodyHeight()-2, 2)
	return []binding{
		bind("", by(1), "j", "down"), bind("", by(-1), "k", "up"), bind("", by(screen), "pgdown", "space"),
		bind("", by(-screen), "pgup"),
		bind("", by(math.MaxInt32), "G", "end"), bind("", by(-math.MaxInt32), "g", "home"),
	}
}

func (m *model) decisionKeys() (keys []binding) {
	proposal := m.selectedProposal()
	if proposal == nil || m.gone {
		return nil
	}
	verdict := func(c choice) func() tea.Cmd { return func() tea.Cmd { return m.decide(c, m.seen) } }
	if proposal.GetStatus() != apiconst.Approved {
		keys = append(keys, bind("approve", verdict(approve), "a"), bind("", verdict(approveForAnHour), "t"))
	}
	if proposal.GetStatus() != apiconst.Approved || !proposal.GetEverywhere() {
		keys = append(keys, bind("everywhere", verdict(approveEverywhere), "e"))
	}
	var inspectLabel string
	if m.popup != nil { // only there has the footer room for it
		inspectLabel = "inspect"
	}
	if present.HasRule(proposal) {
		keys = append(keys, bind(inspectLabel, verdict(inspect), "i"))
	}
	if label := map[string]string{apiconst.Pending: "reject", apiconst.Approved: "revoke"}[proposal.GetStatus()]; label != "" {
		keys = append(keys, bind(label, verdict(reject), "x"))
	}
	return keys
}

func (m *model) listKeys() (keys []binding) {
	l := m.list()
	if l == nil {
		return nil
	}
	label := "approve all"
	if m.view.listsProposals() && !m.gone && len(m.pendingInGroup()) > 1 { // the footer has room for one of the two
		keys, label = append(keys, bind("whole group", m.askToApproveGroup, "b")), ""
	}
	if m.view == rulesView && !m.gone && len(m.approvable()) > 0 {
		keys = append(keys, bind(label, m.askToApproveAll, "A"))
	}
	switch r := l.selected(); {
	case r == nil:
	case m.view == sandboxesView:
		open := func(v view) func() tea.Cmd { return func() tea.Cmd { return m.goTo(place{v, r.id}) } }
		keys = append(keys, bind("open", open(overviewView), "enter"), bind("rules", open(rulesView), "r"))
	case r.proposal != nil:
		keys = append(keys, bind("details", just(func() { m.openProposal(r.proposal) }), "enter"))
	default:
		keys = append(keys, bind("details", just(func() {
			m.popup = &popup{
				title: views[m.view].title, page: page{text: fieldLines(r.fields())},
			}
		}), "enter"))
	}
	if l.filter != "" {
		return append(keys, bind("", just(func() { m.typing = true }), "/"),
			bind("", just(func() { l.setFilter("") }), "esc"))
	}
	if m.view.listsProposals() { // the footer has no room for it
		return append(keys, bind("", just(func() { m.typing = len(l.all) > 0 }), "/"))
	}
	if len(l.all) > 0 {
		keys = append(keys, bind("filter", just(func() { m.typing = true }), "/"))
	}
	return keys
}

var tabs = []struct {
	view      view
	key, name string
}{{rulesView, "r", "rules"}, {policyView, "p", "policy"}, {historyView, "h", "history"}, {denialsView, "l", "denials"}}

func (m *model) viewKeys() (keys []binding) {
	to := func(p place) func() tea.Cmd { return func() tea.Cmd { return m.goTo(p) } }
	switch m.view {
	case sandboxesView:
		return []binding{bind("inbox", to(place{view: inboxView}), "w")}
	case inboxView:
		if proposal := m.selectedProposal(); proposal != nil {
			keys = append(keys, bind("", to(place{rulesView, m.sandboxOf(proposal)}), "r"))
		}
		return append(keys, bind("", to(place{}), "s", "esc"))
	}
	keys = []binding{bind("", to(place{view: inboxView}), "w"), bind("", to(place{}), "s")}
	back, label := place{overviewView, m.sandbox}, "back"
	for _, tab := range tabs {
		keys = append(keys, bind("", to(place{tab.view, m.sandbox}), tab.key))
		if m.view == overviewView {
			back, keys[len(keys)-1].label = place{}, tab.name
		}
	}
	if m.view == rulesView || m.rows.filter != "" { // there is no room, or Esc clears the filter
		label = ""
	}
	return append(keys, bind(label, to(back), "esc"))
}

func (m *model) filterKeys() []binding {
	l := m.list()
	_, last := utf8.DecodeLastRuneInString(l.filter)
	return []binding{
		bind("keep", just(func() { m.typing = false }), "enter"),
		bind("cancel", just(func() { m.typing = false; l.setFilter("") }), "esc"),
		bind("", just(func() { l.setFilter(l.filter[:len(l.filter)-last]) }), "backspace", "ctrl+h"),
		bind("", just(func() { l.setFilter("") }), "ctrl+u"),
	}
}

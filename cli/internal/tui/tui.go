// Package tui is `openshell term`.
package tui

import (
	"context"
	"io"
	"time"

	tea "charm.land/bubbletea/v2"

	"github.com/openshell/openshell/internal/client"
	agentv1 "github.com/openshell/openshell/proto/openshell/agent/v1"
	openshellv1 "github.com/openshell/openshell/proto/openshell/v1"
)

// Options are what a session needs.
type Options struct {
	Gateway *client.Gateway
	Agent   *client.Agent
	// Sandboxes lists them all.
	Sandboxes func(context.Context) ([]*openshellv1.Sandbox, error)
	// Explain gives an error as cause and remedy.
	Explain func(error) string
	// Sandbox is the name of the one whose proposals it starts on. Empty starts on what waits in any.
	Sandbox string
	// Theme is "auto", "dark" or "light".
	Theme string
	// InRun says that it is a part of `run`, which deals with signals and job control itself.
	InRun bool
}

// Run returns when the user quits.
func Run(ctx context.Context, in io.Reader, out io.Writer, options Options) error {
	ctx, cancel := context.WithCancel(ctx)
	defer cancel()
	m := newModel(ctx, options)
	settings := []tea.ProgramOption{tea.WithContext(ctx), tea.WithInput(in), tea.WithOutput(out)}
	if options.InRun {
		settings = append(settings, tea.WithoutSignalHandler())
	}
	program := tea.NewProgram(m, settings...)
	m.send = program.Send
	go m.watchGateway()
	_, err := program.Run()
	return err
}

type view int

const (
	sandboxesView view = iota
	overviewView
	rulesView
	policyView
	historyView
	denialsView
	inboxView
)

func (v view) listsProposals() bool { return v == rulesView || v == inboxView }

// A place is what is on the screen. An answer that was fetched for another place is dropped.
type place struct {
	view    view
	sandbox string
}

type model struct {
	Options
	ctx  context.Context
	send func(tea.Msg)

	width, height int
	theme         theme
	now           time.Time

	place
	sandboxes list // keeps its selection while another view is open
	rows      list
	page      page
	popup     *popup
	typing    bool // the filter

	current       *openshellv1.Sandbox
	inbox         inbox
	policyVersion uint32
	// seen is the selected proposal as it was when the user last chose or opened it.
	seen        *openshellv1.PolicyChunk
	denials     []*agentv1.Denial // oldest first
	denialsPast int               // how many came before those
	stopDenials context.CancelFunc

	loaded, loading, stale bool
	gone, showsHolds       bool
	message                message
}

// A message is the line above the keys.
type message struct {
	text  string
	alarm bool
}

type tick time.Time

func newModel(ctx context.Context, options Options) *model {
	m := &model{
		Options: options, ctx: ctx, theme: newTheme(options.Theme), now: time.Now(), width: 80, height: 24,
		stopDenials: func() {},
	}
	m.place = place{view: inboxView}
	if options.Sandbox != "" {
		m.place = place{rulesView, options.Sandbox}
	}
	return m
}

func nextTick() tea.Cmd {
	return tea.Tick(time.Second, func(now time.Time) tea.Msg { return tick(now) })
}

func (m *model) Init() tea.Cmd {
	if m.Theme == "auto" {
		return tea.Batch(nextTick(), tea.RequestBackgroundColor)
	}
	return nextTick()
}

func (m *model) Update(msg tea.Msg) (tea.Model, tea.Cmd) {
	switch msg := msg.(type) {
	case tea.KeyPressMsg:
		return m, m.press(msg)
	case tea.PasteMsg: // never keys: pasted text could approve
		m.typeIn(msg.Content)
	case tea.WindowSizeMsg:
		m.width, m.height = msg.Width, msg.Height
	case tea.BackgroundColorMsg:
		m.theme = newTheme(map[bool]string{true: "dark", false: "light"}[msg.IsDark()])
	case tick:
		m.now = time.Time(msg)
		if m.showsHolds && !m.gone { // nothing is pushed when a dead agent's holds run out
			return m, tea.Batch(nextTick(), m.load())
		}
		return m, nextTick()
	case gatewayChanged:
		m.gone = false
		return m, m.load()
	case gatewayGone:
		m.gone = true
	case snapshot:
		return m, m.take(msg)
	case denialNews:
		m.takeDenials(msg)
	case decision:
		return m, m.takeDecision(msg)
	case message:
		m.message = msg
	}
	return m, nil
}

func (m *model) goTo(to place) tea.Cmd {
	if to == m.place {
		return nil
	}
	if to.sandbox != m.sandbox {
		m.current = nil
	}
	m.stopDenials()
	m.inbox = inbox{}
	m.place, m.rows, m.page, m.popup, m.typing = to, list{}, page{}, nil, false
	m.seen, m.policyVersion, m.denials, m.loaded = nil, 0, nil, to.view == sandboxesView && len(m.sandboxes.all) > 0
	return m.load()
}

// list returns nil in a view that is text.
func (m *model) list() *list {
	switch m.view {
	case sandboxesView:
		return &m.sandboxes
	case overviewView, policyView:
		return nil
	}
	return &m.rows
}

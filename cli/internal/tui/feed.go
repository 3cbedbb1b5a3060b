package tui

import (
	"context"
	"slices"
	"time"

	tea "charm.land/bubbletea/v2"
	"google.golang.org/grpc/codes"
	"google.golang.org/grpc/status"

	"github.com/openshell/openshell/policy"
	agentv1 "github.com/openshell/openshell/proto/openshell/agent/v1"
	controlv1 "github.com/openshell/openshell/proto/openshell/control/v1"
	openshellv1 "github.com/openshell/openshell/proto/openshell/v1"
)

const (
	callTimeout    = 30 * time.Second
	reconnectPause = 250 * time.Millisecond
	// Under a flood of changes, the gateway is asked no more often than this.
	changePause = 100 * time.Millisecond
	denialsKept = 1000
)

type (
	gatewayChanged struct{}
	gatewayGone    struct{}
)

// A snapshot is what one place shows.
type snapshot struct {
	place
	sandboxes []*openshellv1.Sandbox
	current   *openshellv1.Sandbox
	proposals []*openshellv1.PolicyChunk
	history   []*openshellv1.DraftHistoryEntry
	inbox     inbox
	// policy is empty if its version is the one on the screen.
	policy  string
	version uint32
	err     error
}

func (m *model) watchGateway() {
	for ; m.ctx.Err() == nil; time.Sleep(reconnectPause) {
		stream, err := m.Gateway.WatchChanges(m.ctx, &controlv1.WatchChangesRequest{})
		for ; err == nil; time.Sleep(changePause) {
			if _, err = stream.Recv(); err == nil {
				m.send(gatewayChanged{})
			}
		}
		m.send(gatewayGone{})
	}
}

// load fetches the current place. Only one fetch is under way at a time, so none overtakes another.
func (m *model) load() tea.Cmd {
	m.stale = m.loading
	if m.loading {
		return nil
	}
	m.loading = true
	s := snapshot{place: m.place, version: m.policyVersion, inbox: m.inbox}
	return func() tea.Msg {
		ctx, cancel := context.WithTimeout(m.ctx, callTimeout)
		defer cancel()
		s.err = m.fill(ctx, &s)
		return s
	}
}

func (o Options) fill(ctx context.Context, s *snapshot) (err error) {
	if s.view == sandboxesView {
		s.sandboxes, err = o.Sandboxes(ctx)
		return err
	}
	if s.view == inboxView {
		return o.fillInbox(ctx, s)
	}
	found, err := o.Gateway.GetSandbox(ctx, &openshellv1.GetSandboxRequest{Name: s.sandbox})
	switch s.current = found.GetSandbox(); {
	case err != nil:
		return err
	case s.view == overviewView || s.view == rulesView:
		draft, err := o.Gateway.GetDraftPolicy(ctx, &openshellv1.GetDraftPolicyRequest{Name: s.sandbox})
		s.proposals = draft.GetChunks()
		return err
	case s.view == historyView:
		history, err := o.Gateway.GetDraftHistory(ctx, &openshellv1.GetDraftHistoryRequest{Name: s.sandbox})
		s.history = history.GetEntries()
		return err
	case s.view == policyView && s.version != s.current.GetStatus().GetCurrentPolicyVersion():
		latest, err := o.Gateway.GetSandboxPolicyStatus(ctx, &openshellv1.GetSandboxPolicyStatusRequest{Name: s.sandbox})
		if err != nil {
			return err
		}
		encoded, err := policy.EncodeYAML(latest.GetRevision().GetPolicy())
		s.policy, s.version = string(encoded), latest.GetRevision().GetVersion()
		return err
	}
	return nil
}

func (m *model) take(s snapshot) tea.Cmd {
	switch m.loading = false; {
	case s.place != m.place:
	case status.Code(s.err) == codes.NotFound:
		m.message = message{"Sandbox " + m.sandbox + " has been deleted.", true}
		return m.goTo(place{})
	case status.Code(s.err) == codes.Unavailable: // the watcher says so, and loads again
	case s.err != nil:
		m.message = message{m.Explain(s.err), true}
	default:
		m.show(s)
	}
	if m.stale {
		return m.load()
	}
	return nil
}

func (m *model) show(s snapshot) {
	first := !m.loaded
	m.current, m.loaded = s.current, true
	m.showsHolds = slices.ContainsFunc(s.proposals,
		func(proposal *openshellv1.PolicyChunk) bool { return proposal.GetHeldConnections() > 0 })
	switch s.view {
	case sandboxesView:
		m.sandboxes.replace(sandboxRows(s.sandboxes))
	case overviewView:
		m.page.setText(overview(s.current, s.proposals))
	case rulesView, inboxView:
		m.inbox = s.inbox
		m.showProposals(s.proposals)
	case historyView:
		m.rows.replace(historyRows(s.history))
	case policyView:
		if s.policy != "" {
			m.policyVersion = s.version
			m.page.setText(s.policy)
		}
	case denialsView:
		if first {
			var ctx context.Context
			ctx, m.stopDenials = context.WithCancel(m.ctx)
			go m.watchDenials(ctx, s.current.GetMetadata().GetId())
		}
	}
}

type denialNews struct {
	watch   context.Context
	denials []*agentv1.Denial
	// restart says that these replace all before them.
	restart bool
	err     error
}

func (m *model) watchDenials(ctx context.Context, sandboxID string) {
	for ; ctx.Err() == nil; time.Sleep(reconnectPause) {
		stream, err := m.Agent.WatchDenials(ctx, &agentv1.WatchDenialsRequest{SandboxId: sandboxID, Follow: true})
		for first := true; err == nil; first = false {
			var news *agentv1.WatchDenialsResponse
			if news, err = stream.Recv(); err == nil {
				m.send(denialNews{watch: ctx, denials: news.GetDenials(), restart: first})
			}
		}
		m.send(denialNews{watch: ctx, err: err})
	}
}

func (m *model) takeDenials(news denialNews) {
	switch {
	case news.watch.Err() != nil:
		return
	case news.err != nil:
		m.message = message{"Each host's agent keeps its denials, and none answers here. Reconnecting.", true}
		return
	case news.restart:
		m.denials, m.denialsPast, m.message = nil, m.denialsPast+len(m.denials), message{}
	}
	m.denials = append(m.denials, news.denials...)
	dropped := max(len(m.denials)-denialsKept, 0)
	m.denials, m.denialsPast = m.denials[dropped:], m.denialsPast+dropped
	m.rows.replace(denialRows(m.denials, m.denialsPast))
}

package tui

import (
	"context"
	"fmt"
	"strings"
	"time"

	tea "charm.land/bubbletea/v2"
	"google.golang.org/grpc/status"

	"github.com/openshell/openshell/cli/internal/present"
	"github.com/openshell/openshell/internal/apiconst"
	"github.com/openshell/openshell/internal/text"
	controlv1 "github.com/openshell/openshell/proto/openshell/control/v1"
	openshellv1 "github.com/openshell/openshell/proto/openshell/v1"
)

// A decision is the gateway's answer to a key.
type decision struct {
	sandbox string
	*controlv1.DecideChunksResponse
	// changed is the proposal whose rule was no longer the one shown.
	changed *openshellv1.PolicyChunk
	err     error
}

// A choice is what a key does with proposals.
type choice struct {
	verdict    controlv1.Verdict
	length     time.Duration
	everywhere bool
}

var (
	approve           = choice{verdict: controlv1.Verdict_VERDICT_APPROVE}
	approveForAnHour  = choice{verdict: controlv1.Verdict_VERDICT_APPROVE, length: time.Hour}
	approveEverywhere = choice{verdict: controlv1.Verdict_VERDICT_APPROVE, everywhere: true}
	inspect           = choice{verdict: controlv1.Verdict_VERDICT_INSPECT}
	reject            = choice{verdict: controlv1.Verdict_VERDICT_REJECT}
)

// decide takes one proposal or more, of one sandbox.
func (m *model) decide(c choice, proposals ...*openshellv1.PolicyChunk) tea.Cmd {
	sandbox := m.sandboxOf(proposals[0])
	if sandbox == "" { // an empty name could be taken for a default
		m.popup, m.message = nil, message{"That proposal is no longer in the list.", true}
		return nil
	}
	request := &controlv1.DecideChunksRequest{
		Name: sandbox, Verdict: c.verdict, DurationMs: c.length.Milliseconds(), Everywhere: c.everywhere,
	}
	for _, proposal := range proposals {
		request.Chunks = append(request.Chunks, present.AsShown(proposal))
	}
	m.popup, m.message = nil, message{text: "Deciding…"}
	return func() tea.Msg {
		ctx, cancel := context.WithTimeout(m.ctx, callTimeout)
		defer cancel()
		d := decision{sandbox: request.GetName()}
		d.DecideChunksResponse, d.err = m.Gateway.DecideChunks(ctx, request)
		for _, detail := range status.Convert(d.err).Details() {
			if stale, ok := detail.(*openshellv1.DraftChunkApproval); ok {
				latest, _ := m.Gateway.GetChunk(ctx,
					&controlv1.GetChunkRequest{Name: d.sandbox, ChunkId: stale.GetChunkId()}) // d.err says enough
				d.changed = latest.GetChunk()
			}
		}
		return d
	}
}

func (m *model) takeDecision(d decision) tea.Cmd {
	rollout := d.GetRollout()
	switch {
	case d.changed != nil:
		m.message = message{"Not approved: the rule has changed since you saw it. Look at it again.", true}
		if m.popup == nil && m.selectedProposal().GetId() == d.changed.GetId() {
			m.openProposal(d.changed)
		}
	case d.err != nil:
		m.message = message{"Failed: " + m.Explain(d.err), true}
	case rollout.GetLoadError() != "":
		m.message = message{"Stored, but not in force: " + rollout.GetLoadError(), true}
	case len(rollout.GetSilentAgents()) > 0:
		m.message = message{"Stored, but no answer from agent " + strings.Join(rollout.GetSilentAgents(), ", "), true}
	case len(rollout.GetAbsentAgents()) > 0:
		m.message = message{
			"Stored, but not loaded on hosts that lost the gateway: " + text.Abridged(rollout.GetAbsentAgents()), true,
		}
	case d.GetDecided()[0].GetStillAllowedBy() != "":
		m.message = message{"Rejected, but still allowed by " + present.StillAllowedBy(d.GetDecided()[0]), true}
	default:
		first := d.GetDecided()[0]
		what := present.Proposal(first.GetChunk())
		if len(d.GetDecided()) > 1 {
			what = text.Count(len(d.GetDecided()), "proposal")
		}
		if first.GetChunk().GetEverywhere() && first.GetChunk().GetStatus() == apiconst.Approved {
			what = "everywhere: " + what
		}
		m.message = message{text: fmt.Sprintf("%s %s; policy version %d", present.Verb(first), what, rollout.GetVersion())}
		return m.awaitFollowUps(d)
	}
	return nil
}

func (m *model) awaitFollowUps(d decision) tea.Cmd {
	request := &controlv1.AwaitFollowUpsRequest{Name: d.sandbox}
	for _, decided := range d.GetDecided() {
		if decided.GetChunk().GetStatus() == apiconst.Approved {
			request.ChunkIds = append(request.ChunkIds, decided.GetChunk().GetId())
		}
	}
	if len(request.ChunkIds) == 0 {
		return nil
	}
	return func() tea.Msg {
		found, _ := m.Gateway.AwaitFollowUps(m.ctx, request) // they reach the list anyway
		if len(found.GetFollowUps()) == 0 {
			return nil
		}
		return message{
			"Still blocked, until its follow-up is approved too: " + present.Proposal(found.GetFollowUps()[0]), true,
		}
	}
}

// approvable returns the pending proposals that the filter shows.
func (m *model) approvable() (proposals []*openshellv1.PolicyChunk) {
	for _, r := range m.rows.shown {
		if r.proposal.GetStatus() == apiconst.Pending && !present.NeedsOwnApproval(r.proposal) {
			proposals = append(proposals, r.proposal)
		}
	}
	return proposals
}

// pendingInGroup returns those of the selected proposal's group, whatever the filter shows.
func (m *model) pendingInGroup() (proposals []*openshellv1.PolicyChunk) {
	selected := m.selectedProposal()
	for _, r := range m.rows.all {
		id := r.proposal.GetGroupId()
		isInGroup := id != "" && id == selected.GetGroupId() && m.sandboxOf(r.proposal) == m.sandboxOf(selected)
		if isInGroup && r.proposal.GetStatus() == apiconst.Pending {
			proposals = append(proposals, r.proposal)
		}
	}
	return proposals
}

func (m *model) askToApproveGroup() tea.Cmd {
	return m.askToApprove(m.pendingInGroup(), " of "+text.Printable(m.selectedProposal().GetGroupTitle()))
}

func (m *model) askToApproveAll() tea.Cmd {
	var which string
	if m.rows.filter != "" {
		which = " that the filter shows"
	}
	files := 0
	for _, r := range m.rows.shown {
		if r.proposal.GetStatus() == apiconst.Pending && !present.HasRule(r.proposal) {
			files++
		}
	}
	m.askToApprove(m.approvable(), which)
	if files > 0 {
		left := "This leaves " + text.Count(files, "proposal") + " for files, sockets or capabilities, which are approved one by one.\n\n"
		m.popup.setText(left + m.popup.text)
	}
	return nil
}

// askToApprove fixes the list, so that what arrives during the question is not approved.
func (m *model) askToApprove(proposals []*openshellv1.PolicyChunk, which string) tea.Cmd {
	var flagged, others strings.Builder
	withNotes := 0
	for _, proposal := range proposals {
		line := hang + text.Printable(present.Proposal(proposal)) + "\n"
		if proposal.GetSecurityNotes() == "" {
			others.WriteString("  " + line)
		} else {
			withNotes++
			flagged.WriteString("! " + line + "    " + hang + text.Printable(proposal.GetSecurityNotes()) + "\n")
		}
	}
	question := "Approve all " + text.Count(len(proposals), "pending proposal") + which
	if withNotes > 0 {
		question += fmt.Sprintf(", %d with security notes", withNotes)
	}
	m.popup = &popup{
		kind: questionPopup, title: question + "?", page: page{text: flagged.String() + others.String()}, proposals: proposals,
	}
	return nil
}

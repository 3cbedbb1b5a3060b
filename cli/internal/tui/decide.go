package tui

import (
	"context"
	"fmt"
	"strings"
	"time"

	tea "charm.land/bubbletea/v2"
	"google.golang.org/grpc/status"

	"github.com/openshell/openshell/cli/internal/present"
	"github.com/openshell/openshell/internal/text"
	controlv1 "github.com/openshell/openshell/proto/openshell/control/v1"
	openshellv1 "github.com/openshell/openshell/proto/openshell/v1"
)

// A decision is the gateway's answer to a key.
type decision struct {
	sandbox string
	*controlv1.DecideChunksResponse
	// changed is the chunk whose rule was no longer the one shown.
	changed *openshellv1.PolicyChunk
	err     error
}

func (m *model) decide(verdict controlv1.Verdict, length time.Duration, chunks ...*openshellv1.PolicyChunk) tea.Cmd {
	request := &controlv1.DecideChunksRequest{Name: m.sandbox, Verdict: verdict, DurationMs: length.Milliseconds()}
	for _, chunk := range chunks {
		request.Chunks = append(request.Chunks, present.AsShown(chunk))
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
		if m.popup == nil && m.selectedChunk().GetId() == d.changed.GetId() {
			m.openChunk(d.changed)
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
		m.message = message{"Rejected, but still allowed by rule " + d.GetDecided()[0].GetStillAllowedBy(), true}
	default:
		first := d.GetDecided()[0]
		what := present.Chunk(first.GetChunk())
		if len(d.GetDecided()) > 1 {
			what = text.Count(len(d.GetDecided()), "proposal")
		}
		m.message = message{text: fmt.Sprintf("%s %s; policy version %d", present.Verb(first), what, rollout.GetVersion())}
		return m.awaitFollowUps(d)
	}
	return nil
}

func (m *model) awaitFollowUps(d decision) tea.Cmd {
	request := &controlv1.AwaitFollowUpsRequest{Name: d.sandbox}
	for _, decided := range d.GetDecided() {
		if decided.GetChunk().GetStatus() == present.Approved {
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
			"Still blocked, until its follow-up is approved too: " + present.Chunk(found.GetFollowUps()[0]), true,
		}
	}
}

// approvable returns the pending chunks that the filter shows.
func (m *model) approvable() (chunks []*openshellv1.PolicyChunk) {
	for _, r := range m.rows.shown {
		if r.chunk.GetStatus() == present.Pending && !present.NeedsOwnApproval(r.chunk) {
			chunks = append(chunks, r.chunk)
		}
	}
	return chunks
}

// pendingInGroup returns those of the selected chunk's group, whatever the filter shows.
func (m *model) pendingInGroup() (chunks []*openshellv1.PolicyChunk) {
	for _, r := range m.rows.all {
		if id := r.chunk.GetGroupId(); id != "" && id == m.selectedChunk().GetGroupId() &&
			r.chunk.GetStatus() == present.Pending {
			chunks = append(chunks, r.chunk)
		}
	}
	return chunks
}

func (m *model) askToApproveGroup() tea.Cmd {
	return m.askToApprove(m.pendingInGroup(), " of "+text.Printable(m.selectedChunk().GetGroupTitle()))
}

func (m *model) askToApproveAll() tea.Cmd {
	if m.rows.filter != "" {
		return m.askToApprove(m.approvable(), " that the filter shows")
	}
	return m.askToApprove(m.approvable(), "")
}

// askToApprove fixes the list, so that what arrives during the question is not approved.
func (m *model) askToApprove(chunks []*openshellv1.PolicyChunk, which string) tea.Cmd {
	var flagged, others strings.Builder
	withNotes := 0
	for _, chunk := range chunks {
		line := hang + text.Printable(present.Chunk(chunk)) + "\n"
		if chunk.GetSecurityNotes() == "" {
			others.WriteString("  " + line)
		} else {
			withNotes++
			flagged.WriteString("! " + line + "    " + hang + text.Printable(chunk.GetSecurityNotes()) + "\n")
		}
	}
	question := "Approve all " + text.Count(len(chunks), "pending proposal") + which
	if withNotes > 0 {
		question += fmt.Sprintf(", %d with security notes", withNotes)
	}
	m.popup = &popup{
		kind: questionPopup, title: question + "?", page: page{text: flagged.String() + others.String()}, chunks: chunks,
	}
	return nil
}

package tui

import (
	"cmp"
	"context"
	"fmt"
	"maps"
	"slices"

	"google.golang.org/grpc/codes"
	"google.golang.org/grpc/status"

	"github.com/openshell/openshell/internal/apiconst"
	agentv1 "github.com/openshell/openshell/proto/openshell/agent/v1"
	openshellv1 "github.com/openshell/openshell/proto/openshell/v1"
)

// maxInboxSandboxes bounds the calls of one fetch. The sandboxes that were used last count.
const maxInboxSandboxes = 100

// An inbox says where each proposal of the view across all sandboxes comes from.
type inbox struct {
	// sandboxOf has a name for each proposal's id.
	sandboxOf map[string]string
	// leftOut counts the sandboxes past the limit.
	leftOut int
}

// fillInbox fetches what waits in any sandbox. A row that has been shown stays, so that a decision can be seen and undone.
func (o Options) fillInbox(ctx context.Context, s *snapshot) error {
	sandboxes, err := o.Sandboxes(ctx)
	if err != nil {
		return err
	}
	shown, wanted := s.inbox.sandboxOf, map[string]bool{}
	for name := range maps.Values(shown) {
		wanted[name] = true
	}
	running, _ := o.Agent.ListRuns(ctx, &agentv1.ListRunsRequest{}) // it only adds holds whose approval has expired
	for _, run := range running.GetRuns() {
		wanted[run.GetSandbox()] = wanted[run.GetSandbox()] || run.GetHeldConnections() > 0
	}
	sandboxes = slices.DeleteFunc(sandboxes, func(sandbox *openshellv1.Sandbox) bool {
		return sandbox.GetStatus().GetPendingChunks() == 0 && !wanted[sandbox.GetMetadata().GetName()]
	})
	slices.SortStableFunc(sandboxes, func(a, b *openshellv1.Sandbox) int {
		return cmp.Compare(b.GetStatus().GetLastUsedMs(), a.GetStatus().GetLastUsedMs())
	})
	s.inbox = inbox{sandboxOf: map[string]string{}, leftOut: max(len(sandboxes)-maxInboxSandboxes, 0)}
	for _, sandbox := range sandboxes[:len(sandboxes)-s.inbox.leftOut] {
		name := sandbox.GetMetadata().GetName()
		draft, err := o.Gateway.GetDraftPolicy(ctx, &openshellv1.GetDraftPolicyRequest{Name: name})
		if err != nil && status.Code(err) != codes.NotFound {
			return err
		}
		for _, proposal := range draft.GetChunks() {
			if proposal.GetStatus() == apiconst.Pending || proposal.GetHeldConnections() > 0 || shown[proposal.GetId()] != "" {
				s.proposals, s.inbox.sandboxOf[proposal.GetId()] = append(s.proposals, proposal), name
			}
		}
	}
	return nil
}

// sandboxOf returns the sandbox of a proposal that is on the screen.
func (m *model) sandboxOf(proposal *openshellv1.PolicyChunk) string {
	return cmp.Or(m.sandbox, m.inbox.sandboxOf[proposal.GetId()])
}

func (m *model) inboxState() string {
	pending := 0
	for _, r := range m.rows.all {
		if r.proposal.GetStatus() == apiconst.Pending {
			pending++
		}
	}
	if m.inbox.leftOut > 0 {
		return fmt.Sprintf("%d pending, and more in %d older sandboxes", pending, m.inbox.leftOut)
	}
	return fmt.Sprintf("%d pending in all sandboxes", pending)
}

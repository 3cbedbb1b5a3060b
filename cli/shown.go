package cli

import (
	"context"
	"fmt"
	"strings"
	"time"

	"google.golang.org/grpc/codes"
	"google.golang.org/grpc/status"

	"github.com/openshell/openshell/cli/internal/present"
	"github.com/openshell/openshell/policy"
	controlv1 "github.com/openshell/openshell/proto/openshell/control/v1"
	openshellv1 "github.com/openshell/openshell/proto/openshell/v1"
)

// The note is a write, and a command that only reads must not wait long for one.
const noteTimeout = 2 * time.Second

// noteShown binds this user's next approval of a proposal, or with an empty id of any, to the rule as it was at
// a draft version.
func (a *app) noteShown(ctx context.Context, sandbox target, proposalID string, draftVersion uint64) {
	const warning = "warning: an approval will not be bound to what is shown here: %s"
	ctx, cancel := context.WithTimeout(ctx, noteTimeout)
	defer cancel()
	note := &controlv1.NoteShownRequest{Name: sandbox.name, ChunkId: proposalID, DraftVersion: draftVersion}
	_, err := sandbox.NoteShown(ctx, note)
	if status.Code(err) == codes.DeadlineExceeded {
		a.notice(warning, "the database is locked or busy")
	} else if err != nil {
		a.notice(warning, a.explain(err))
	}
}

// showIfChanged returns the failure of a call. If that was because a proposal's rule has changed, it shows the new one.
func (a *app) showIfChanged(ctx context.Context, sandbox target, failure error) error {
	details := status.Convert(failure).Details()
	if len(details) == 0 {
		return failure
	}
	stale, ok := details[0].(*openshellv1.DraftChunkApproval)
	if !ok {
		return failure
	}
	detail, err := sandbox.GetChunk(ctx, &controlv1.GetChunkRequest{Name: sandbox.name, ChunkId: stale.GetChunkId()})
	if err != nil {
		return failure
	}
	proposal := detail.GetChunk()
	rule, err := policy.EncodeYAML(proposal.GetProposedRule())
	if err != nil || !present.HasRule(proposal) { // a file's never changes, so the token was another's
		return failure
	}
	a.notice("the rule of proposal %s has changed since you saw it, and is now:", present.ShortID(proposal.GetId()))
	for line := range strings.Lines(string(rule)) {
		fmt.Fprint(a.stderr, "    "+line)
	}
	if notes := proposal.GetSecurityNotes(); notes != "" {
		a.notice("! %s", notes)
	}
	a.noteShown(ctx, sandbox, proposal.GetId(), detail.GetDraftVersion())
	return fmt.Errorf("nothing was changed; if the new rule is right, run: %s",
		a.commandLine("rule", "approve", sandbox.name, "--"+proposalIDFlag, present.ShortID(proposal.GetId())))
}

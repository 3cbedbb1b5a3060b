package cli

import (
	"context"
	"errors"
	"fmt"
	"slices"
	"time"

	"github.com/spf13/cobra"

	"github.com/openshell/openshell/cli/internal/present"
	"github.com/openshell/openshell/internal/apiconst"
	"github.com/openshell/openshell/internal/findings"
	"github.com/openshell/openshell/internal/text"
	controlv1 "github.com/openshell/openshell/proto/openshell/control/v1"
	openshellv1 "github.com/openshell/openshell/proto/openshell/v1"
)

func (a *app) ruleApproveAllCommand() *cobra.Command {
	var include, skip bool
	cmd := &cobra.Command{
		Use:   "approve-all [NAME]",
		Short: "Approve every pending proposal, in one revision",
		Long: `Approve every pending proposal, in one revision, and print their security notes. If any
has notes, a terminal is asked first. Without a terminal, a proposal with a warning, such as
one for a paste site, stays pending. A notice, such as of a private address, stops nothing.

A file or a socket is never approved by this command, only by its id.`,
		Example: `  openshell rule approve-all
  openshell rule approve-all myproject --skip-security-flagged`,
	}
	cmd.Flags().BoolVar(&include, "include-security-flagged", false, "approve proposals with security notes without asking")
	cmd.Flags().BoolVar(&skip, "skip-security-flagged", false, "leave proposals with security notes pending")
	cmd.MarkFlagsMutuallyExclusive("include-security-flagged", "skip-security-flagged")
	return a.onSandbox(toChange, cmd, func(ctx context.Context, sandbox target) error {
		r := &review{app: a, sandbox: sandbox}
		mode := skipWarnings
		switch {
		case include:
			mode = includeFlagged
		case skip:
			mode = skipFlagged
		case a.canAsk():
			mode = askIfFlagged
		}
		return r.conclude(r.approveAll(ctx, mode))
	})
}

// A flaggedMode says what approve-all does with proposals that have findings.
type flaggedMode int

const (
	skipFlagged flaggedMode = iota
	skipWarnings
	askIfFlagged
	includeFlagged
)

func (r *review) approveAll(ctx context.Context, mode flaggedMode) error {
	ask := mode == askIfFlagged
	draft, err := r.sandbox.GetDraftPolicy(ctx, &openshellv1.GetDraftPolicyRequest{
		Name: r.sandbox.name, StatusFilter: apiconst.Pending,
	})
	if err != nil {
		return err
	}
	chosen, flagged := r.choose(draft.GetChunks(), mode)
	if len(chosen) == 0 {
		return r.approveNothing(ctx)
	}
	question := fmt.Sprintf("Approve %s, %d with security notes?", text.Count(len(chosen), "proposal"), flagged)
	if ask && flagged > 0 && !r.confirm(question) {
		return errors.New("nothing was approved; to approve only the proposals without notes, add --skip-security-flagged")
	}
	if err := r.approveAsShown(ctx, chosen, mode); err != nil {
		return err
	}
	return r.offerFollowUps(ctx, ask)
}

// choose returns the proposals to approve, oldest first, and prints their notes.
func (r *review) choose(
	pending []*openshellv1.PolicyChunk, mode flaggedMode,
) (chosen []*openshellv1.PolicyChunk, flagged int) {
	var warned, files []*openshellv1.PolicyChunk
	for _, proposal := range slices.Backward(pending) {
		switch notes := proposal.GetSecurityNotes(); {
		case !present.HasRule(proposal):
			r.skip(proposal, "it can only be approved by its id")
			files = append(files, proposal)
		case present.NeedsOwnApproval(proposal):
			r.skip(proposal, "it can only be approved by its id")
		case notes != "" && mode == skipFlagged:
			r.skip(proposal, notes)
		case mode == skipWarnings && findings.HasWarning(findings.Of(proposal)):
			r.skip(proposal, notes)
			warned = append(warned, proposal)
		case notes != "":
			r.notice("security notes on %s (%s): %s", present.ShortID(proposal.GetId()), present.Proposal(proposal), notes)
			flagged++
			fallthrough
		default:
			chosen = append(chosen, proposal)
		}
	}
	if len(warned) > 0 {
		r.notice("left %s with a warning pending; approve one with: %s, or all with --include-security-flagged",
			text.Count(len(warned), "proposal"), r.approveLine(warned[0]))
	}
	if len(files) > 0 {
		r.notice("left %s for files or sockets pending; approve one with: %s", text.Count(len(files), "proposal"), r.approveLine(files[0]))
	}
	return chosen, flagged
}

func (r *review) skip(proposal *openshellv1.PolicyChunk, why string) {
	r.skipped = append(r.skipped, proposal)
	r.notice("skipped %s (%s): %s", present.ShortID(proposal.GetId()), present.Proposal(proposal), why)
}

// approveNothing only learns the version: to the gateway, an empty list of approvals means all.
func (r *review) approveNothing(ctx context.Context) error {
	current, err := r.sandbox.revision(ctx, 0)
	if err != nil {
		return err
	}
	r.rollout = &openshellv1.Rollout{
		Version: current.GetRevision().GetVersion(), PolicyHash: current.GetRevision().GetPolicyHash(),
	}
	r.notice("nothing to approve in sandbox %q; see its proposals with: %s", r.sandbox.name,
		r.commandLine("rule", "get", r.sandbox.name))
	return nil
}

func (r *review) approveAsShown(ctx context.Context, proposals []*openshellv1.PolicyChunk, mode flaggedMode) error {
	response, err := r.sandbox.ApproveAllDraftChunks(ctx, &openshellv1.ApproveAllDraftChunksRequest{
		Name: r.sandbox.name, Approvals: listOf(proposals, present.AsShown),
		// The gateway checks again, since a proposal may have gained a finding after it was listed.
		IncludeSecurityFlagged: mode != skipFlagged, SkipWarnings: mode == skipWarnings,
	})
	if err != nil {
		return err
	}
	approved := map[string]bool{}
	for _, id := range response.GetApprovedChunkIds() {
		approved[id] = true
	}
	var decided []*controlv1.Decided
	for _, proposal := range proposals {
		if !approved[proposal.GetId()] {
			r.skip(proposal, "it changed after it was listed")
			continue
		}
		proposal.Status, proposal.DecidedAtMs = apiconst.Approved, time.Now().UnixMilli() // the answer holds only ids
		decided = append(decided, &controlv1.Decided{Chunk: proposal, PreviousStatus: apiconst.Pending, Changed: true})
	}
	return r.record(decided, response.GetRollout())
}

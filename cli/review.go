package cli

import (
	"cmp"
	"context"
	"fmt"
	"slices"

	"github.com/spf13/cobra"

	"github.com/openshell/openshell/cli/internal/present"
	"github.com/openshell/openshell/internal/apiconst"
	controlv1 "github.com/openshell/openshell/proto/openshell/control/v1"
	openshellv1 "github.com/openshell/openshell/proto/openshell/v1"
)

// A review is the decisions of one command. Lines are printed as they happen,
// and JSON once, at the end.
type review struct {
	*app
	sandbox    target
	duration   span // of approvals; zero is for good
	everywhere bool
	decided    []*controlv1.Decided
	rollout    *openshellv1.Rollout
	followUps  []*openshellv1.PolicyChunk // those that are still pending
	skipped    []*openshellv1.PolicyChunk
}

// addTermFlags defines the flags that say how long and where an approval holds.
func (r *review) addTermFlags(cmd *cobra.Command) {
	cmd.Flags().Var(&r.duration, "for", "end the approval after `DURATION`, such as 30m, 8h or 7d")
	cmd.Flags().BoolVar(&r.everywhere, "everywhere", false, "approve for all of your sandboxes, now and later")
}

func (r *review) decide(
	ctx context.Context, verdict controlv1.Verdict, proposals []*openshellv1.DraftChunkApproval, reason string,
) error {
	response, err := r.sandbox.DecideChunks(ctx, &controlv1.DecideChunksRequest{
		Name: r.sandbox.name, Verdict: verdict, Chunks: proposals, Reason: reason, DurationMs: r.duration.milliseconds(),
		AsLastShown: true, Everywhere: r.everywhere,
	})
	if err != nil {
		return r.showIfChanged(ctx, r.sandbox, err)
	}
	defer r.tellOfBaseFiles(ctx, response.GetDecided())
	return r.record(response.GetDecided(), response.GetRollout())
}

// tellOfBaseFiles names the rejected files that the base policy lists. The gateway cannot, as it knows no home folder.
func (r *review) tellOfBaseFiles(ctx context.Context, decided []*controlv1.Decided) {
	rejected := slices.DeleteFunc(listOf(decided, (*controlv1.Decided).GetChunk), func(proposal *openshellv1.PolicyChunk) bool {
		return !present.IsFile(proposal) || proposal.GetStatus() != apiconst.Rejected
	})
	if len(rejected) == 0 {
		return
	}
	// This is only advice, so a failure leaves it out.
	from, _ := r.sandbox.anchors(ctx)
	revision, _ := r.sandbox.revision(ctx, 0)
	for _, proposal := range rejected {
		if entry := from.entryGiving(revision.GetBasePolicy().GetFiles(), proposal); entry != "" {
			r.notice("%s is also in the base policy, as %q; see it with: %s", present.Proposal(proposal), entry,
				r.commandLine("policy", "get", r.sandbox.name, "--base"))
		}
		if entry := from.entryGiving(revision.GetUserLayer().GetFiles(), proposal); entry != "" {
			r.notice("%s is also in %s, as %q", present.Proposal(proposal), present.Layer(apiconst.UserLayer), entry)
		}
	}
}

func (r *review) record(decided []*controlv1.Decided, rollout *openshellv1.Rollout) error {
	changedBefore := r.rollout.GetChanged()
	for i, d := range decided {
		line := present.Verb(d) + " " + present.Proposal(d.GetChunk())
		if d.GetEverywhere() {
			line += ", everywhere"
		}
		if term := present.Term(d.GetChunk()); term != "" {
			line += ", " + term
		}
		if i == len(decided)-1 {
			line += "; " + describeRollout(rollout)
		}
		if !r.wantsJSON() {
			r.result("%s", line)
		}
	}
	for _, d := range decided {
		if by := present.StillAllowedBy(d); by != "" {
			r.notice("%s is still allowed by %s; see it with: %s", present.Proposal(d.GetChunk()), by,
				r.commandLine("policy", "export", r.sandbox.name))
		}
	}
	r.decided, r.rollout = append(r.decided, decided...), rollout
	if changedBefore && rollout != nil {
		rollout.Changed = true
	}
	return r.checkRollout(rollout)
}

// offerFollowUps tells of approved hosts that turn out to have private addresses.
func (r *review) offerFollowUps(ctx context.Context, ask bool) error {
	ids := listOf(r.decided, func(d *controlv1.Decided) string { return d.GetChunk().GetId() })
	if len(ids) == 0 {
		return nil
	}
	response, err := r.sandbox.AwaitFollowUps(ctx, &controlv1.AwaitFollowUpsRequest{Name: r.sandbox.name, ChunkIds: ids})
	if err != nil {
		r.notice("warning: the approval stands, but whether its host has a private address is unknown: %s", r.explain(err))
		return nil
	}
	for _, proposal := range response.GetFollowUps() {
		r.notice("%s is still blocked: it needs follow-up %s, which allows %s", present.Endpoint(proposal),
			present.ShortID(proposal.GetId()), present.Proposal(proposal))
		if notes := proposal.GetSecurityNotes(); notes != "" {
			r.notice("  ! %s", notes)
		}
		if ask && r.confirm("Approve the follow-up?") {
			shown := []*openshellv1.DraftChunkApproval{present.AsShown(proposal)}
			if err := r.decide(ctx, controlv1.Verdict_VERDICT_APPROVE, shown, ""); err != nil {
				return fmt.Errorf("approve the follow-up: %w", err)
			}
			continue
		}
		r.followUps = append(r.followUps, proposal)
		r.notice("approve it with: %s", r.approveLine(proposal))
	}
	return nil
}

func (r *review) approveLine(proposal *openshellv1.PolicyChunk) string {
	args := []string{"rule", "approve", r.sandbox.name, "--" + proposalIDFlag, present.ShortID(proposal.GetId())}
	if r.duration != 0 {
		args = append(args, "--for", r.duration.String())
	}
	if r.everywhere {
		args = append(args, "--everywhere")
	}
	return r.commandLine(args...)
}

type decidedJSON struct {
	proposalJSON
	PreviousStatus string `json:"previous_status"`
	StillAllowedBy string `json:"still_allowed_by"`
	StillAllowedIn string `json:"still_allowed_in"`
}

// conclude prints the JSON result, even after an error if something was decided before it.
func (r *review) conclude(err error) error {
	if !r.wantsJSON() || (err != nil && len(r.decided) == 0) {
		return err
	}
	decided := listOf(r.decided, func(d *controlv1.Decided) decidedJSON {
		return decidedJSON{toProposalJSON(d.GetChunk()), d.GetPreviousStatus(), d.GetStillAllowedBy(), d.GetStillAllowedIn()}
	})
	printErr := r.printJSON(struct {
		Sandbox string `json:"sandbox"`
		rolloutJSON
		Chunks    []decidedJSON  `json:"chunks"`
		FollowUps []proposalJSON `json:"follow_ups"`
		Skipped   []proposalJSON `json:"skipped"`
	}{r.sandbox.name, toRolloutJSON(r.rollout), decided, listOf(r.followUps, toProposalJSON), listOf(r.skipped, toProposalJSON)})
	return cmp.Or(err, printErr)
}

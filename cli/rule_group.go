package cli

import (
	"context"
	"fmt"

	"github.com/spf13/cobra"
	"google.golang.org/grpc/status"

	"github.com/openshell/openshell/cli/internal/present"
	controlv1 "github.com/openshell/openshell/proto/openshell/control/v1"
	openshellv1 "github.com/openshell/openshell/proto/openshell/v1"
)

const groupFlag = "group"

// addProposalOrGroupFlags wants at most one of the two.
func (a *app) addProposalOrGroupFlags(cmd *cobra.Command, ids *[]string, group *string, statuses ...string) {
	addProposalIDFlag(cmd, ids, a.completeProposals(toChange, statuses...))
	delete(cmd.Flag(proposalIDFlag).Annotations, cobra.BashCompOneRequiredFlag)
	cmd.Flags().StringVar(group, groupFlag, "",
		"all proposals of the group with this `ID`, or a unique start of it, or this title")
	cmd.MarkFlagsMutuallyExclusive(proposalIDFlag, groupFlag)
}

func (r *review) decideGroup(ctx context.Context, verdict controlv1.Verdict, group, reason string) error {
	response, err := r.sandbox.DecideChunks(ctx, &controlv1.DecideChunksRequest{
		Name: r.sandbox.name, Verdict: verdict, Group: group, Reason: reason, DurationMs: r.duration.milliseconds(),
		AsLastShown: true, Everywhere: r.everywhere,
	})
	if len(status.Convert(err).Details()) > 0 {
		return fmt.Errorf("%w\nnothing was changed; see the group with: %s", err,
			r.commandLine("rule", "get", r.sandbox.name))
	} else if err != nil {
		return err
	}
	return r.record(response.GetDecided(), response.GetRollout())
}

// pointToGroups gives the command for each of the first groups that have several pending proposals.
func (a *app) pointToGroups(sandbox target, proposals []*openshellv1.PolicyChunk) {
	const most = 5
	var firsts []*openshellv1.PolicyChunk
	sizes := map[string]int{}
	for _, proposal := range proposals {
		if id := proposal.GetGroupId(); id != "" && isPending(proposal) {
			sizes[id]++
			if sizes[id] == 2 {
				firsts = append(firsts, proposal)
			}
		}
	}
	for _, proposal := range firsts[:min(len(firsts), most)] {
		a.notice("%d proposals are one task (%s); approve them with: %s", sizes[proposal.GetGroupId()], proposal.GetGroupTitle(),
			a.commandLine("rule", "approve", sandbox.name, "--"+groupFlag, present.ShortID(proposal.GetGroupId())))
	}
}

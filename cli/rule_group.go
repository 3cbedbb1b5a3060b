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

// addChunkOrGroupFlags wants exactly one of the two.
func (a *app) addChunkOrGroupFlags(cmd *cobra.Command, ids *[]string, group *string, statuses ...string) {
	addChunkIDFlag(cmd, ids, a.completeChunks(toChange, statuses...))
	delete(cmd.Flag(chunkIDFlag).Annotations, cobra.BashCompOneRequiredFlag)
	cmd.Flags().StringVar(group, groupFlag, "",
		"all proposals of the group with this `ID`, or a unique start of it, or this title")
	cmd.MarkFlagsOneRequired(chunkIDFlag, groupFlag)
	cmd.MarkFlagsMutuallyExclusive(chunkIDFlag, groupFlag)
}

func (r *review) decideGroup(ctx context.Context, verdict controlv1.Verdict, group, reason string) error {
	response, err := r.sandbox.DecideChunks(ctx, &controlv1.DecideChunksRequest{
		Name: r.sandbox.name, Verdict: verdict, Group: group, Reason: reason, DurationMs: r.duration.milliseconds(),
		AsLastShown: true,
	})
	if len(status.Convert(err).Details()) > 0 {
		return fmt.Errorf("%w\nnothing was changed; see the group with: %s", err,
			r.commandLine("rule", "get", r.sandbox.name))
	} else if err != nil {
		return err
	}
	return r.record(response.GetDecided(), response.GetRollout())
}

// pointToGroups gives the command for each of the first groups that have several pending chunks.
func (a *app) pointToGroups(sandbox target, chunks []*openshellv1.PolicyChunk) {
	const most = 5
	var firsts []*openshellv1.PolicyChunk
	sizes := map[string]int{}
	for _, chunk := range chunks {
		if id := chunk.GetGroupId(); id != "" && isPending(chunk) {
			sizes[id]++
			if sizes[id] == 2 {
				firsts = append(firsts, chunk)
			}
		}
	}
	for _, chunk := range firsts[:min(len(firsts), most)] {
		a.notice("%d proposals are one task (%s); approve them with: %s", sizes[chunk.GetGroupId()], chunk.GetGroupTitle(),
			a.commandLine("rule", "approve", sandbox.name, "--"+groupFlag, present.ShortID(chunk.GetGroupId())))
	}
}

package cli

import (
	"cmp"
	"context"
	"slices"

	"github.com/spf13/cobra"

	"github.com/openshell/openshell/internal/apiconst"
	"github.com/openshell/openshell/internal/prompt"
	agentv1 "github.com/openshell/openshell/proto/openshell/agent/v1"
	openshellv1 "github.com/openshell/openshell/proto/openshell/v1"
)

func (a *app) rulePromptCommand() *cobra.Command {
	cmd := &cobra.Command{
		Use:   "prompt [NAME]",
		Short: "Show what a model is sent about the pending proposals",
		Long: `Print the body of each call that would ask a model about the pending proposals, as JSON.
This sends nothing, and works with no model set.`,
		Example: "  openshell rule prompt myproject",
	}
	return a.onSandbox(toShow, cmd, func(ctx context.Context, sandbox target) error {
		draft, err := sandbox.GetDraftPolicy(ctx,
			&openshellv1.GetDraftPolicyRequest{Name: sandbox.name, StatusFilter: apiconst.Pending})
		if err != nil {
			return err
		}
		proposals := slices.DeleteFunc(draft.GetChunks(),
			func(proposal *openshellv1.PolicyChunk) bool { return !prompt.IsAsked(proposal) })
		slices.Reverse(proposals)
		daemon, err := a.agent()
		if err != nil {
			return err
		}
		running, _ := daemon.GetAgentStatus(ctx, &agentv1.GetAgentStatusRequest{}) // with no agent, there is no model
		switch settings := running.GetSettings(); {
		case len(proposals) == 0:
			a.notice("sandbox %q has no pending denial to ask about; %s", sandbox.name, a.howToGetProposals(sandbox))
		case settings[inferenceURLFlag] == "":
			a.notice("no model is set, so nothing is sent; to set one, start the daemon with OPENSHELL_INFERENCE_URL and OPENSHELL_INFERENCE_MODEL")
		}
		model := cmp.Or(running.GetSettings()["inference-model"], "MODEL")
		for batch := range slices.Chunk(proposals, prompt.MaxProposals) {
			if err := a.printJSON(prompt.For(model, batch)); err != nil {
				return err
			}
		}
		return nil
	})
}

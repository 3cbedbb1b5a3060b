package cli

import (
	"context"
	"slices"
	"strconv"
	"strings"
	"time"

	"github.com/spf13/cobra"

	"github.com/openshell/openshell/cli/internal/present"
	"github.com/openshell/openshell/internal/apiconst"
	"github.com/openshell/openshell/internal/text"
	openshellv1 "github.com/openshell/openshell/proto/openshell/v1"
)

func (a *app) ruleCommand() *cobra.Command {
	return parent(&cobra.Command{
		Use:     "rule",
		Aliases: []string{"rl"},
		Short:   "Review the rules that denials proposed",
		Long: `Each denied host, port and program becomes a proposal: a rule that is pending
until it is approved or rejected. So does a hidden file that was opened, a write that
was refused, and a Unix socket of the host.

NAME defaults to the sandbox of the working directory. If there is none, commands
that only show something take the sandbox that was used last.`,
		Example: `  openshell rule get
  openshell rule show --chunk-id 3f9a
  openshell rule approve --chunk-id 3f9a`,
	},
		a.ruleGetCommand(),
		a.ruleShowCommand(),
		a.ruleApproveCommand(),
		a.ruleInspectCommand(),
		a.ruleRejectCommand(),
		a.ruleApproveAllCommand(),
		a.ruleEditCommand(),
		a.ruleHistoryCommand(),
		a.ruleClearCommand(),
		a.rulePromptCommand(),
	)
}

func (a *app) ruleGetCommand() *cobra.Command {
	var status string
	cmd := &cobra.Command{
		Use:     "get [NAME]",
		Aliases: []string{"list", "ls"},
		Short:   "List a sandbox's proposals, newest first",
		Example: `  openshell rule get
  openshell rule get myproject --status pending -o json`,
	}
	choiceFlag(cmd.Flags(), &status, "status", "", "", "list only proposals with this `STATUS`", proposalStatuses...)
	completeFlag(cmd, "status", completeWords(proposalStatuses...))
	return a.onSandbox(toShow, cmd, func(ctx context.Context, sandbox target) error {
		draft, err := sandbox.GetDraftPolicy(ctx,
			&openshellv1.GetDraftPolicyRequest{Name: sandbox.name, StatusFilter: status})
		if slices.ContainsFunc(draft.GetChunks(), isPending) {
			a.noteShown(ctx, sandbox, "", draft.GetDraftVersion())
		}
		switch {
		case err != nil:
			return err
		case a.wantsJSON():
			return a.printJSON(struct {
				Sandbox string         `json:"sandbox"`
				Chunks  []proposalJSON `json:"chunks"`
			}{sandbox.name, listOf(draft.GetChunks(), toProposalJSON)})
		case len(draft.GetChunks()) == 0:
			a.notice("sandbox %q has no %s; %s", sandbox.name, strings.TrimSpace(status+" proposals"),
				a.howToGetProposals(sandbox))
		default:
			a.write(proposalTable(draft.GetChunks(), time.Now()).String())
			if slices.ContainsFunc(draft.GetChunks(), isPending) {
				a.notice("confidence is %s", present.ConfidenceMeaning)
			}
			a.pointToGroups(sandbox, draft.GetChunks())
		}
		return nil
	})
}

func isPending(proposal *openshellv1.PolicyChunk) bool {
	return proposal.GetStatus() == apiconst.Pending
}

func (a *app) howToGetProposals(sandbox target) string {
	return "to get proposals, run a command in it: " + a.commandLine("run", "--name", sandbox.name) + " -- COMMAND"
}

func proposalTable(proposals []*openshellv1.PolicyChunk, now time.Time) *table {
	const widestPath = 60 // a longer one goes under its row, or it would widen all
	t := newTable("ID", "STATUS", "ENDPOINT", "PROGRAM", "HITS", "CONFIDENCE", "LAST SEEN")
	length := uniqueIDLength(proposals)
	for _, proposal := range proposals {
		what := present.Endpoint(proposal)
		if runes := []rune(what); present.IsFile(proposal) && len(runes) > widestPath {
			what = "..." + string(runes[len(runes)-widestPath+len("..."):])
		}
		t.add(prefix(proposal.GetId(), length), proposal.GetStatus(), what, present.Program(proposal.GetBinary()),
			strconv.FormatInt(present.Hits(proposal), 10), present.Confidence(proposal), present.Ago(proposal.GetLastSeenMs(), now))
		if what != present.Endpoint(proposal) {
			t.remark(present.Proposal(proposal))
		}
		for _, remark := range present.Remarks(proposal) {
			t.remark(remark)
		}
	}
	return t
}

type historyEntryJSON struct {
	TimestampMs int64  `json:"timestamp_ms"`
	EventType   string `json:"event_type"`
	ProposalID  string `json:"chunk_id"`
	Actor       string `json:"actor"`
	Description string `json:"description"`
}

func toHistoryEntryJSON(e *openshellv1.DraftHistoryEntry) historyEntryJSON {
	return historyEntryJSON{e.GetTimestampMs(), e.GetEventType(), e.GetChunkId(), e.GetActor(), e.GetDescription()}
}

func (a *app) ruleHistoryCommand() *cobra.Command {
	cmd := &cobra.Command{
		Use:   "history [NAME]",
		Short: "Show what was proposed and decided, and by whom, oldest first",
		Example: `  openshell rule history
  openshell rule history myproject -o json`,
	}
	return a.onSandbox(toShow, cmd, func(ctx context.Context, sandbox target) error {
		history, err := sandbox.GetDraftHistory(ctx, &openshellv1.GetDraftHistoryRequest{Name: sandbox.name})
		switch {
		case err != nil:
			return err
		case a.wantsJSON():
			return a.printJSON(struct {
				Sandbox string             `json:"sandbox"`
				Entries []historyEntryJSON `json:"entries"`
			}{sandbox.name, listOf(history.GetEntries(), toHistoryEntryJSON)})
		case len(history.GetEntries()) == 0:
			a.notice("sandbox %q has no history", sandbox.name)
			return nil
		}
		t := newTable("TIME", "EVENT", "PROPOSAL", "ACTOR", "DESCRIPTION")
		for _, e := range history.GetEntries() {
			t.add(present.Timestamp(e.GetTimestampMs()), e.GetEventType(), present.ShortID(e.GetChunkId()),
				e.GetActor(), e.GetDescription())
		}
		a.write(t.String())
		return nil
	})
}

func (a *app) ruleClearCommand() *cobra.Command {
	cmd := &cobra.Command{
		Use:     "clear [NAME]",
		Short:   "Delete the pending proposals",
		Long:    "Delete the pending proposals. What is denied again is proposed again.",
		Example: "  openshell rule clear myproject",
	}
	return a.onSandbox(toChange, cmd, func(ctx context.Context, sandbox target) error {
		cleared, err := sandbox.ClearDraftChunks(ctx, &openshellv1.ClearDraftChunksRequest{Name: sandbox.name})
		if err != nil {
			return err
		}
		if a.wantsJSON() {
			return a.printJSON(struct {
				Sandbox string `json:"sandbox"`
				Cleared uint32 `json:"cleared"`
			}{sandbox.name, cleared.GetChunksCleared()})
		}
		a.result("cleared %s", text.Count(cleared.GetChunksCleared(), "pending proposal"))
		return nil
	})
}

package cli

import (
	"bytes"
	"cmp"
	"context"
	"errors"
	"fmt"
	"io"
	"os"
	"os/exec"

	"github.com/spf13/cobra"
	"google.golang.org/grpc/codes"
	"google.golang.org/grpc/status"

	"github.com/openshell/openshell/cli/internal/present"
	"github.com/openshell/openshell/internal/apiconst"
	"github.com/openshell/openshell/internal/text"
	"github.com/openshell/openshell/policy"
	controlv1 "github.com/openshell/openshell/proto/openshell/control/v1"
	openshellv1 "github.com/openshell/openshell/proto/openshell/v1"
)

// An edit is one change to a proposal's rule.
type edit struct {
	*app
	sandbox  target
	proposal *openshellv1.PolicyChunk
}

func (a *app) ruleEditCommand() *cobra.Command {
	var ids []string
	var file string
	cmd := &cobra.Command{
		Use:   "edit [NAME] --chunk-id ID [--rule FILE]",
		Short: "Narrow or widen a pending proposal's rule",
		Long: `Change a pending proposal's rule in $VISUAL or $EDITOR, or replace it with the one in a
file. The proposal stays pending. A bad edit is refused, and your text is kept.`,
		Example: `  openshell rule edit --chunk-id 3f9a
  openshell rule edit myproject --chunk-id 3f9a --rule rule.yaml`,
		PreRunE: func(cmd *cobra.Command, _ []string) error {
			if len(ids) > 1 || (file == "" && cmd.Flags().Changed("rule")) {
				return exitError{exitUsage, errors.New("want one --chunk-id, and with --rule, a file")}
			}
			return nil
		},
	}
	addProposalIDFlag(cmd, &ids, a.completeProposals(toChange, apiconst.Pending))
	cmd.Flags().Lookup(proposalIDFlag).Usage = "the proposal's `ID`, or a unique start of it"
	cmd.Flags().StringVar(&file, "rule", "", "take the rule from `FILE`, or with - from standard input")
	completeFlag(cmd, "rule", completePolicyFiles)
	return a.onSandbox(toChange, cmd, func(ctx context.Context, sandbox target) error {
		detail, err := sandbox.GetChunk(ctx, &controlv1.GetChunkRequest{Name: sandbox.name, ChunkId: ids[0]})
		switch e := (edit{a, sandbox, detail.GetChunk()}); {
		case err != nil:
			return err
		case !present.HasRule(e.proposal):
			return fmt.Errorf("proposal %s is for a %s, and has no rule to edit; to grant another path, give run --write, --read or --allow-socket",
				present.ShortID(e.proposal.GetId()), e.proposal.GetKind())
		case !isPending(e.proposal):
			return fmt.Errorf("proposal %s is %s, and only a pending proposal can be edited; to write a rule of your own, see: %s",
				present.ShortID(e.proposal.GetId()), e.proposal.GetStatus(), a.commandLine("policy", "update", "--help"))
		case file == "":
			return e.inEditor(ctx)
		default:
			return e.fromFile(ctx, file)
		}
	})
}

func (e edit) fromFile(ctx context.Context, file string) (err error) {
	var data []byte
	if file == "-" {
		file = "standard input"
		data, err = io.ReadAll(io.LimitReader(e.stdin, policy.MaxBytes+1))
	} else {
		data, err = readPolicyFile(file)
	}
	if err != nil {
		return fmt.Errorf("read the rule: %w", err)
	}
	if len(bytes.TrimSpace(data)) == 0 {
		return policy.Problems{{File: file, Message: "there is no rule in it; to allow nothing, reject the proposal"}}
	}
	rule, warnings, err := policy.ParseRule(file, data, e.network())
	if err != nil {
		return err
	}
	for _, warning := range warnings {
		e.notice("%s", warning)
	}
	response, err := e.sandbox.EditDraftChunk(ctx, &openshellv1.EditDraftChunkRequest{
		Name: e.sandbox.name, ChunkId: e.proposal.GetId(), ProposedRule: rule, ReviewToken: e.proposal.GetReviewToken(),
	})
	if err != nil {
		return e.showIfChanged(ctx, e.sandbox, err)
	}
	return e.report(response)
}

func (e edit) report(response *openshellv1.EditDraftChunkResponse) error {
	proposal, id := response.GetChunk(), present.ShortID(e.proposal.GetId())
	if response.GetStillDenied() {
		e.notice("warning: this rule does not allow what was denied, %s for %s", present.Endpoint(proposal), proposal.GetBinary())
	}
	switch {
	case e.wantsJSON():
		return e.printJSON(toProposalJSON(proposal))
	case proposal.GetReviewToken() == e.proposal.GetReviewToken():
		e.result("proposal %s is unchanged", id)
	default:
		e.result("proposal %s is now for %s", id, present.Proposal(proposal))
	}
	if notes := proposal.GetSecurityNotes(); notes != "" {
		e.notice("! %s", notes)
	}
	e.notice("approve it with: %s", e.commandLine("rule", "approve", e.sandbox.name, "--"+proposalIDFlag, id))
	return nil
}

func (e edit) inEditor(ctx context.Context) error {
	editor := cmp.Or(os.Getenv("VISUAL"), os.Getenv("EDITOR"))
	if editor == "" && !e.canAsk() {
		return errors.New("there is no terminal, and EDITOR is not set; give the new rule with --rule FILE")
	}
	file, err := e.writeDraft()
	if err != nil {
		return fmt.Errorf("write the rule for the editor: %w", err)
	}
	for {
		// Through a shell, because people set EDITOR to "code --wait".
		cmd := exec.CommandContext(ctx, "/bin/sh", "-c", cmp.Or(editor, "vi")+` "$1"`, "sh", file)
		cmd.Stdin, cmd.Stdout, cmd.Stderr = e.stdin, e.stderr, e.stderr
		if err = cmd.Run(); err != nil {
			err = fmt.Errorf("the editor %q failed: %w", cmp.Or(editor, "vi"), err)
			break
		}
		if err = e.fromFile(ctx, file); err == nil {
			return os.Remove(file)
		}
		_, isBad := errors.AsType[policy.Problems](err)
		if !e.canAsk() || (!isBad && status.Code(err) != codes.InvalidArgument) {
			break
		}
		e.complain(err)
		if !e.confirm("Edit it again?") {
			err = errors.New("the proposal is unchanged")
			break
		}
	}
	return fmt.Errorf("%w\nyour text is kept in %s; once it is right, run: %s", err, file,
		e.commandLine("rule", "edit", e.sandbox.name, "--"+proposalIDFlag, present.ShortID(e.proposal.GetId()), "--rule", file))
}

func (e edit) writeDraft() (path string, err error) {
	rule, err := policy.EncodeYAML(e.proposal.GetProposedRule())
	if err != nil {
		return "", err
	}
	file, err := os.CreateTemp("", "openshell-rule-*.yaml")
	if err != nil {
		return "", err
	}
	_, err = fmt.Fprintf(file,
		"# Denied: %s\n# Change the rule, save and quit. The proposal stays pending until you approve it.\n%s",
		text.Printable(present.Endpoint(e.proposal)+" for "+e.proposal.GetBinary()), rule)
	return file.Name(), errors.Join(err, file.Close())
}

package cli

import (
	"context"
	"errors"
	"fmt"
	"math"
	"slices"
	"strings"

	"github.com/spf13/cobra"

	openshellv1 "github.com/openshell/openshell/proto/openshell/v1"
)

func (a *app) policyDiffCommand() *cobra.Command {
	var versions []uint
	var files []string
	var exitCode bool
	cmd := &cobra.Command{
		Use:   "diff [NAME] [--rev N]... [--policy FILE]",
		Short: "Show how two revisions differ, or a revision and a file",
		Long: `Show the rules that differ. With no flag, this is what the latest revision changed. One
--rev is compared with the latest, and two with each other. --policy compares the latest,
or one --rev, with a file, and like an export leaves out approvals that end by themselves.`,
		Example: `  openshell policy diff
  openshell policy diff myproject --rev 2 --rev 5
  openshell policy diff --policy policy.yaml --exit-code`,
		PreRunE: func(cmd *cobra.Command, _ []string) error {
			if len(versions) > 0 && !cmd.Flags().Changed(policyFlag) {
				files = nil // the command line wins over the environment
			}
			if len(versions)+min(len(files), 1) > 2 ||
				slices.ContainsFunc(versions, func(v uint) bool { return v == 0 || v > math.MaxUint32 }) {
				return exitError{
					exitUsage, errors.New("give at most two of --rev N and --policy FILE; revisions count from 1"),
				}
			}
			return nil
		},
	}
	cmd.Flags().UintSliceVar(&versions, "rev", nil, "compare revision `N`; may be given twice")
	cmd.Flags().Lookup("rev").DefValue = ""
	addPolicyFlag(cmd, &files, "compare with `FILE`")
	cmd.Flags().BoolVar(&exitCode, "exit-code", false, "exit 1 if there is a difference; an error exits 2")
	return failsWith(exitCheckError, a.onSandbox(toShow, cmd, func(ctx context.Context, sandbox target) (err error) {
		var d difference
		from, to := append(versions, 0)[0], append(versions, 0, 0)[1]
		if len(files) > 0 {
			d, err = a.compareWithFiles(ctx, sandbox, uint32(from), files)
		} else {
			d, err = compareRevisions(ctx, sandbox, uint32(from), uint32(to))
		}
		if err != nil {
			return err
		}
		if err = a.printDifference(d); err == nil && exitCode && d.Changed {
			return exitError{code: exitFailure}
		}
		return err
	}))
}

func revisionName(r *openshellv1.GetSandboxPolicyStatusResponse) string {
	return fmt.Sprint("revision ", r.GetRevision().GetVersion())
}

// compareRevisions takes a zero to as the latest, and a zero from as the one before.
func compareRevisions(ctx context.Context, sandbox target, from, to uint32) (difference, error) {
	after, err := sandbox.revision(ctx, to)
	if err != nil {
		return difference{}, err
	}
	if from == 0 {
		from = max(after.GetRevision().GetVersion()-1, 1)
	}
	before, err := sandbox.revision(ctx, from)
	if err != nil {
		return difference{}, err
	}
	return compare(revisionName(before), before.GetRevision().GetPolicy(), revisionName(after),
		after.GetRevision().GetPolicy()), nil
}

func (a *app) compareWithFiles(ctx context.Context, sandbox target, version uint32, files []string) (difference, error) {
	after, err := a.loadPolicies(files)
	if err != nil {
		return difference{}, err
	}
	before, err := sandbox.revision(ctx, version)
	if err != nil {
		return difference{}, err
	}
	exported, err := a.exportable(ctx, sandbox, before, after)
	if err != nil {
		return difference{}, err
	}
	return compare(revisionName(before), exported, strings.Join(files, ", "), after), nil
}

package cli

import (
	"context"
	"errors"
	"fmt"
	"os/signal"
	"slices"
	"strings"
	"syscall"

	"github.com/spf13/cobra"
	"google.golang.org/grpc/codes"
	"google.golang.org/grpc/status"

	"github.com/openshell/openshell/cli/internal/changes"
	"github.com/openshell/openshell/internal/text"
	agentv1 "github.com/openshell/openshell/proto/openshell/agent/v1"
)

func (a *app) filesTakeCommand() *cobra.Command {
	var force, yes bool
	cmd := &cobra.Command{
		Use:   "take [NAME]",
		Short: "Write changes to the host",
		Long: `Write changes from your private copy to the host, deletions too, and remove them from the
copy. Caches are left out, unless --path names one. Without --path, it shows what it would
write, and asks.

Nothing is written if the host has changed one of the files since a run first did, or if
one is hidden from runs.`,
		Example: `  openshell files take --path ~/report.txt
  openshell files take myproject
  openshell files take --path ~/.gitconfig --force`,
	}
	cmd.Flags().BoolVar(&force, "force", false, "also overwrite what the host has changed since, and hidden files")
	cmd.Flags().BoolVarP(&yes, "yes", "y", false, "do not ask")
	return a.onCopy(toChange, cmd, func(ctx context.Context, c *privateCopy) error {
		set, err := c.Compare(ctx)
		if err != nil {
			return err
		}
		if err := a.checkPaths(c, set); err != nil {
			return err
		}
		chosen := set.Choose(func(change changes.Change) bool { return change.CanBeTaken() && !c.isUnnamedCache(change) })
		listed := set.Listed(chosen)
		if !force {
			if err := a.checkOverwrites(c, listed); err != nil {
				return err
			}
		}
		if err := set.Check(chosen, func() (*changes.Set, error) { return c.compareWhole(ctx) }); err != nil {
			return printableError{"nothing was taken", err}
		}
		mustAsk := len(listed) > 0 && !yes && (len(c.Paths) == 0 || c.SelectsALayer())
		if mustAsk {
			fmt.Fprint(a.stderr, changesTable(c, set, chosen, true))
			if err := a.confirmOrRefuse("Write this to the host?", "nothing was taken"); err != nil {
				return err
			}
		}
		if err := a.take(ctx, c, set, chosen); err != nil {
			return err
		}
		switch {
		case a.wantsJSON():
			return a.printJSON(filesJSON{listOf(listed, toFileJSON)})
		case len(listed) == 0:
			a.notice("there is nothing to take")
			return nil
		case !mustAsk:
			a.write(changesTable(c, set, chosen, true))
		}
		a.result("took %s from sandbox %q", text.Count(len(listed), "change"), c.sandbox.name)
		return nil
	})
}

// A printableError keeps a path that a command chose from starting a line of its own.
type printableError struct {
	outcome string
	cause   error
}

func (e printableError) Error() string {
	cause := e.cause.Error()
	if call, ok := errors.AsType[statusError](e.cause); ok {
		cause = strings.Replace(cause, call.Error(), call.GRPCStatus().Message(), 1)
	}
	return e.outcome + ": " + text.Printable(cause)
}

// confirmOrRefuse returns an error, which begins with outcome, unless a person says yes.
func (a *app) confirmOrRefuse(question, outcome string) error {
	switch {
	case !a.canAsk():
		return errors.New(outcome + ", because there is no terminal to ask on; to go ahead, add --yes")
	case !a.confirm(question):
		return errors.New(outcome)
	}
	return nil
}

func pathsWhere(all []changes.Change, holds func(changes.Change) bool) (paths []string) {
	for _, change := range all {
		if holds(change) {
			paths = append(paths, text.Printable(change.Path))
		}
	}
	return paths
}

// checkOverwrites returns an error if a change would lose what no run has seen.
func (a *app) checkOverwrites(c *privateCopy, listed []changes.Change) error {
	var reasons []error
	if paths := pathsWhere(listed, func(c changes.Change) bool { return c.IsSecret }); len(paths) > 0 {
		reasons = append(reasons, fmt.Errorf("runs do not see the host's %s", text.Abridged(paths)))
	}
	if paths := pathsWhere(listed, func(c changes.Change) bool { return c.IsConflict && !c.IsSecret }); len(paths) > 0 {
		reasons = append(reasons, fmt.Errorf("the host has changed %s too", text.Abridged(paths)))
	}
	if len(reasons) == 0 {
		return nil
	}
	hint := fmt.Errorf("nothing was taken; choose others with --path, or add --force after a look at: %s", a.filesLine(c, "diff"))
	return errors.Join(append(reasons, hint)...)
}

// take writes the chosen changes, removes them from the copy, and tells of what stays there.
func (a *app) take(ctx context.Context, c *privateCopy, set *changes.Set, chosen changes.Choice) error {
	// An interrupt must not leave half-fetched files behind.
	interruptible, stop := signal.NotifyContext(ctx, syscall.SIGINT, syscall.SIGTERM, syscall.SIGHUP)
	defer stop()
	switch err := set.Take(interruptible, chosen); {
	case errors.Is(err, changes.ErrPartlyTaken):
		return printableError{"the copy still has everything", err}
	case err != nil && interruptible.Err() != nil:
		return exitError{exitInterrupted, errors.New("interrupted; nothing was taken")}
	case err != nil:
		return printableError{"nothing was taken", err}
	}
	stop()
	isPostponed, err := c.release(ctx, set.Spent(chosen))
	if err != nil {
		return fmt.Errorf("the changes are on the host, and also still in the copy: %w", err)
	}
	if isPostponed && slices.Contains(chosen, true) {
		a.notice("a command is running, so what was taken stays in the private copy until it ends")
	}
	if paths := pathsWhere(set.Changes, func(change changes.Change) bool { return !change.CanBeTaken() && !c.isUnnamedCache(change) }); len(paths) > 0 {
		a.notice("left out, as a FIFO, socket or device, or as too deep: %s", text.Abridged(paths))
	}
	a.tellOfCaches(c, set)
	return nil
}

func (a *app) tellOfCaches(c *privateCopy, set *changes.Set) {
	var caches []string
	for _, change := range set.Changes {
		if c.isUnnamedCache(change) {
			caches = append(caches, change.Cache)
		}
	}
	if len(caches) > 0 {
		a.notice("caches are left out unless --path names them: %s", text.Abridged(slices.Compact(caches)))
	}
}

func (a *app) filesDropCommand() *cobra.Command {
	var yes bool
	cmd := &cobra.Command{
		Use:   "drop [NAME]",
		Short: "Discard changes",
		Long: `Discard changes from your private copy, so that runs see the host's files again. Without
--path it discards everything, caches too, and asks first. It refuses while a command is
running with the copy.`,
		Example: `  openshell files drop --path ~/.bashrc
  openshell files drop myproject --yes`,
	}
	cmd.Flags().BoolVarP(&yes, "yes", "y", false, "do not ask")
	return a.onCopy(toChange, cmd, func(ctx context.Context, c *privateCopy) error {
		set, err := c.Compare(ctx)
		if err != nil && len(c.Paths) == 0 && yes { // nothing that a run leaves may stand in the way of dropping it all
			a.notice("warning: the copy cannot be compared with the host: %v", err)
			set, err = &changes.Set{}, nil
		}
		if err != nil {
			return printableError{"nothing was dropped", err}
		}
		all := set.Choose(everyChange)
		listed := set.Listed(all)
		if err := errors.Join(a.checkPaths(c, set), a.checkParts(c, listed)); err != nil {
			return err
		}
		if len(listed) > 0 && !yes && (len(c.Paths) == 0 || c.SelectsALayer()) {
			fmt.Fprint(a.stderr, changesTable(c, set, all, true))
			if err := a.confirmOrRefuse("Discard this for good?", "nothing was dropped"); err != nil {
				return err
			}
		}
		_, err = c.agent.DropEntries(ctx, &agentv1.DropEntriesRequest{Copy: c.named, Paths: asBytes(c.Paths), All: len(c.Paths) == 0})
		switch {
		case status.Code(err) == codes.FailedPrecondition:
			return fmt.Errorf("nothing was dropped: %w; try again when it has ended", err)
		case err != nil:
			return err
		case a.wantsJSON():
			return a.printJSON(filesJSON{listOf(listed, toFileJSON)})
		}
		a.result("dropped %s from sandbox %q", text.Count(len(listed), "change"), c.sandbox.name)
		return nil
	})
}

// checkParts returns an error for a change that can be undone only together with its folder.
func (a *app) checkParts(c *privateCopy, listed []changes.Change) error {
	for _, change := range listed {
		if change.PartOf != "" && !c.Selects(change.PartOf) && !change.IsOnlyInCopy() {
			return fmt.Errorf("a run deleted, replaced or renamed %s as a whole, so drop it as a whole: %s",
				text.Printable(change.PartOf), text.Printable(a.filesLine(c, "drop", "--path", change.PartOf)))
		}
	}
	return nil
}

package cli

import (
	"context"
	"errors"
	"fmt"
	"strings"

	"github.com/spf13/cobra"
	"google.golang.org/grpc/codes"
	"google.golang.org/grpc/status"

	"github.com/openshell/openshell/internal/client"
	controlv1 "github.com/openshell/openshell/proto/openshell/control/v1"
	openshellv1 "github.com/openshell/openshell/proto/openshell/v1"
)

var errNoSandbox = errors.New("there is no sandbox yet; make one with: openshell run -- COMMAND")

// A target is the sandbox that a command is about.
type target struct {
	*client.Gateway
	name string
}

// An intent says whether a command may fall back to the sandbox used last: a
// change must never land on one that the user did not mean.
type intent bool

const (
	toShow   intent = true
	toChange intent = false
)

// onSandbox completes a command whose one argument is an optional sandbox name.
func (a *app) onSandbox(purpose intent, cmd *cobra.Command, run func(context.Context, target) error) *cobra.Command {
	cmd.Args = cobra.MaximumNArgs(1)
	cmd.ValidArgsFunction = a.completeFirstSandbox
	cmd.RunE = func(cmd *cobra.Command, args []string) error {
		sandbox, err := a.findTarget(cmd.Context(), args, purpose)
		if err != nil {
			return err
		}
		return a.whereToLook(cmd, sandbox, run(cmd.Context(), sandbox))
	}
	return cmd
}

// whereToLook adds to a NOT_FOUND the command that lists what there is.
func (a *app) whereToLook(cmd *cobra.Command, sandbox target, err error) error {
	if status.Code(err) == codes.InvalidArgument && cmd.Flags().Changed(proposalIDFlag) &&
		strings.Contains(err.Error(), "is ambiguous") {
		return fmt.Errorf("%w\ngive more of the id; see: %s", err, a.commandLine("rule", "get", sandbox.name))
	}
	if status.Code(err) != codes.NotFound {
		return err
	}
	_, sandboxErr := sandbox.GetSandbox(cmd.Context(), &openshellv1.GetSandboxRequest{Name: sandbox.name})
	switch {
	case sandboxErr != nil:
		return fmt.Errorf("%w; see: %s", err, a.commandLine("sandbox", "list"))
	case cmd.Flags().Changed(proposalIDFlag):
		return fmt.Errorf("%w; see: %s", err, a.commandLine("rule", "get", sandbox.name))
	case cmd.Flags().Changed("rev"):
		return fmt.Errorf("%w; see: %s", err, a.commandLine("policy", "list", sandbox.name))
	}
	return err
}

// findTarget returns the sandbox that args names, or else the default one.
func (a *app) findTarget(ctx context.Context, args []string, purpose intent) (target, error) {
	sandbox, guessed, err := a.lookUpTarget(ctx, args, purpose)
	if guessed {
		a.notice("this directory has no sandbox; showing %q, which was used last", sandbox.name)
	}
	return sandbox, err
}

func (a *app) lookUpTarget(ctx context.Context, args []string, purpose intent) (sandbox target, guessed bool, err error) {
	gateway, err := a.gateway()
	switch {
	case err != nil:
		return target{}, false, err
	case len(args) > 0 && args[0] == "":
		return target{}, false, errors.New("the sandbox's name is empty")
	case len(args) > 0:
		return target{gateway, args[0]}, false, nil
	}
	place, err := callerProject()
	if err != nil {
		return target{}, false, err
	}
	found, err := gateway.FindSandbox(ctx, &controlv1.FindSandboxRequest{Place: place, OrLastUsed: purpose == toShow})
	if last := a.choice.lastSandbox(); last != "" && purpose == toShow && !found.GetOfPlace() {
		return target{gateway, last}, true, nil
	}
	switch missing := status.Code(err) == codes.NotFound; {
	case missing && purpose == toShow:
		return target{}, false, errNoSandbox
	case missing:
		return target{}, false, fmt.Errorf("%s has no sandbox; give the name of one from: %s", place.GetDirectory(),
			a.commandLine("sandbox", "list"))
	case err != nil:
		return target{}, false, err
	}
	return target{gateway, found.GetName()}, !found.GetOfPlace(), nil
}

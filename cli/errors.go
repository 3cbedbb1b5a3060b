package cli

import (
	"errors"
	"fmt"
	"strconv"
	"strings"

	"github.com/spf13/cobra"
	"google.golang.org/grpc/codes"
	"google.golang.org/grpc/status"

	"github.com/openshell/openshell/internal/client"
	"github.com/openshell/openshell/internal/text"
)

const (
	exitFailure     = 1
	exitUsage       = 2
	exitDenials     = 3
	exitTimeout     = 124
	exitInterrupted = 130
)

// exitError ends the command with a status of its own. Without err, nothing is printed.
type exitError struct {
	code int
	err  error
}

func (e exitError) Unwrap() error { return e.err }

func (e exitError) Error() string {
	if e.err == nil {
		return fmt.Sprintf("exit status %d", e.code)
	}
	return e.err.Error()
}

const failureAnnotation = "openshell_failure_status"

// failsWith sets the status of all of a command's failures, usage errors
// included. Only an exitError overrides it.
func failsWith(code int, cmd *cobra.Command) *cobra.Command {
	if cmd.Annotations == nil {
		cmd.Annotations = map[string]string{}
	}
	cmd.Annotations[failureAnnotation] = strconv.Itoa(code)
	return cmd
}

// finish reports how a command ended, and returns the exit status.
func (a *app) finish(cmd *cobra.Command, err error) int {
	if err == nil {
		return 0
	}
	exit, hasCode := errors.AsType[exitError](err)
	if hasCode && exit.err == nil {
		return exit.code
	}
	a.complain(err)
	code := exitFailure
	if !a.usageAccepted {
		a.notice("for usage: %s --help", cmd.CommandPath())
		code = exitUsage
	}
	if hasCode {
		return exit.code
	}
	if own, err := strconv.Atoi(cmd.Annotations[failureAnnotation]); err == nil {
		return own
	}
	return code
}

func (a *app) complain(err error) {
	for line := range strings.SplitSeq(a.explain(err), "\n") {
		a.notice("%s", line)
	}
}

type statusError interface {
	error
	GRPCStatus() *status.Status
}

// explain gives an error's text, with a gRPC status in it put as cause and remedy.
func (a *app) explain(err error) string {
	call, ok := errors.AsType[statusError](err)
	if !ok {
		return err.Error()
	}
	return strings.Replace(err.Error(), call.Error(), text.Printable(a.explainStatus(call.GRPCStatus())), 1)
}

func (a *app) explainStatus(s *status.Status) string {
	switch code, dialing := s.Code(), isDialError(s.Err()); {
	case client.IsDatabaseUnavailable(s.Err()):
		return s.Message() + "; try again, or check it with: " + a.commandLine("status")
	case dialing && insideSandbox():
		return "the daemon cannot be reached from inside a sandbox; run this command outside"
	case code == codes.Unavailable && a.choice.isRemote() && !strings.Contains(s.Message(), "dial unix"):
		return "the gateway " + a.choice.String() + " is out of reach (" + client.CauseOf(s) + "); for this machine's own, add --gateway local"
	case dialing && strings.Contains(s.Message(), "permission denied"):
		return "the daemon's folder is closed to this user; use sudo"
	case dialing:
		return "no daemon is running; start one with: sudo " + a.commandLine("up", "--detach")
	case code == codes.Unavailable:
		return "the daemon is unavailable (" + client.CauseOf(s) + "); check it with: " + a.commandLine("status")
	case code == codes.DeadlineExceeded:
		return "the daemon did not answer in time; check it with: " + a.commandLine("status")
	case code == codes.Unimplemented:
		return s.Message() + "; if the daemon is older than this command, restart it"
	case code == codes.Internal, code == codes.Unknown:
		return "the daemon failed (" + s.Message() + "); check it with: " + a.commandLine("status")
	}
	return s.Message()
}

// gRPC passes on a dial error only as text.
func isDialError(err error) bool {
	return status.Code(err) == codes.Unavailable && strings.Contains(err.Error(), "Error while dialing")
}

// isAbsent reports whether a call failed because nothing listens.
func isAbsent(err error) bool {
	return isDialError(err) && !strings.Contains(err.Error(), "permission denied")
}

// commandLine writes a command for the user to copy. It names the home, because
// sudo drops OPENSHELL_HOME.
func (a *app) commandLine(args ...string) string {
	if a.home != "" {
		args = append(args, "--home", a.home)
	}
	args = append(args, a.choice.asFlags()...)
	line := "openshell"
	for _, arg := range args {
		line += " " + shellWord(arg)
	}
	return line
}

func shellWord(word string) string {
	const plain = "abcdefghijklmnopqrstuvwxyzABCDEFGHIJKLMNOPQRSTUVWXYZ0123456789-_./:=@,+"
	if word != "" && strings.Trim(word, plain) == "" {
		return word
	}
	return "'" + strings.ReplaceAll(word, "'", `'\''`) + "'"
}

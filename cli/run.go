package cli

import (
	"context"
	"errors"
	"fmt"
	"os"
	"runtime/debug"
	"sync"
	"time"

	"github.com/spf13/cobra"
	"golang.org/x/sys/unix"
	"google.golang.org/protobuf/proto"

	"github.com/openshell/openshell/cli/internal/bundles"
	"github.com/openshell/openshell/internal/confine"
	"github.com/openshell/openshell/internal/supervisor"
	"github.com/openshell/openshell/internal/text"
	"github.com/openshell/openshell/internal/tty"
	agentv1 "github.com/openshell/openshell/proto/openshell/agent/v1"
	openshellv1 "github.com/openshell/openshell/proto/openshell/v1"
)

// runGCPercent puts the first garbage collection off until the heap has 16 MiB, which is more than a start needs.
const runGCPercent = 400

// A runner is one `run`: its flags, and then its steps.
type runner struct {
	*app
	name, user              string
	policies, sockets, env  []string
	sshAgent, forgetSockets bool
	transparent, quiet      bool
	nestedFlags
	modeFlags
	fileFlags
	secretFlags
	// inherited are the descriptors past stderr that are for the command.
	inherited []int
	// readTrust waits for the caller's certificate bundles, which are read while the daemon is asked for the sandbox.
	readTrust func() *bundles.Trust
	// account is the name of the command's user, if that is not the caller.
	account string
	// wanted is what the gateway was asked for.
	wanted *agentv1.WantedSandbox
}

func (a *app) runCommand() *cobra.Command {
	return a.withRunFlags(&cobra.Command{
		Use:   "run [flags] -- COMMAND [ARG...]",
		Short: "Run a command with no network and no secrets but what its policy allows",
		Long: `Run a command in a sandbox. Each connection that no rule allows is refused, and becomes
a proposal. With no daemon running, this starts one, which needs sudo.

The command can change the project. What it writes in your home folder and in /tmp goes
to a private copy, which "openshell files" manages. All else is read-only, and secrets
such as ~/.ssh are hidden. Keys such as GITHUB_TOKEN become placeholders, which work at
their own hosts. Other variables that look secret are withheld.

The exit status is the command's, and if a signal kills the command, run dies of it too.
The status is 125 if openshell failed, 126 if the command could not be started, and 127
if it was not found. With --fail-on-denial it is 3 if the command succeeded but something
was denied.`,
		Example: `  sudo openshell run -- curl https://example.com
  openshell run --ask -- make             # denied connections wait for your decision
  openshell run --learn -- make           # one run proposes all that it needs
  openshell run --locked --policy policy.yaml --fail-on-denial --report report.md -- make
  openshell run --ssh-agent -- git fetch
  openshell run --secret SHOP_TOKEN@api.example.com -- make deploy
  openshell run --read ~/.kube/config --write ~/.cache/ccache -- make deploy`,
		Args: func(_ *cobra.Command, args []string) error {
			if len(args) == 0 {
				return errors.New("a command is required, as in: openshell run -- curl https://example.com")
			}
			return nil
		},
	})
}

func (a *app) sandboxCreateCommand() *cobra.Command {
	return a.withRunFlags(&cobra.Command{
		Use:   "create [flags] [-- COMMAND [ARG...]]",
		Short: "Register a sandbox, and run a command in it if one is given",
		Example: `  openshell sandbox create --name ci --policy policy.yaml
  openshell sandbox create --name ci -- make test`,
		Args: func(cmd *cobra.Command, args []string) error {
			if len(args) > 0 && cmd.ArgsLenAtDash() != 0 {
				return fmt.Errorf("%q is neither a flag nor after --; to name the sandbox, use --name", args[0])
			}
			return nil
		},
	})
}

func (a *app) withRunFlags(cmd *cobra.Command) *cobra.Command {
	r, flags := &runner{app: a}, cmd.Flags()
	flags.SetInterspersed(false) // the command's own flags are its own
	flags.StringVar(&r.name, "name", "", "the sandbox's `NAME` (default: that of the git root, or else of the directory)")
	completeFlag(cmd, "name", a.completeSandboxes)
	addPolicyFlag(cmd, &r.policies, "make `FILE` the base policy; approvals stay")
	flags.StringArrayVar(&r.sockets, "allow-socket", nil,
		"let the command reach the host's Unix socket at `PATH`; the sandbox remembers it")
	completeFlag(cmd, "allow-socket", cobra.FixedCompletions(nil, cobra.ShellCompDirectiveDefault))
	flags.BoolVar(&r.sshAgent, "ssh-agent", false, "let the command reach the ssh agent; the sandbox remembers it")
	flags.BoolVar(&r.forgetSockets, "forget-sockets", false, "hide the sockets that the sandbox remembers")
	flags.BoolVar(&r.transparent, "transparent", false, "set no proxy variables, so that the hook captures everything")
	flags.StringVar(&r.user, "user", "", "run the command as `USER[:GROUP]`; for root only")
	flags.StringArrayVarP(&r.env, "env", "e", nil, "give the command the real value of `NAME[=VALUE]`; the sandbox remembers a name alone")
	flags.BoolVarP(&r.quiet, "quiet", "q", false, "print no notices and no summary")
	for flag, variable := range map[string]string{
		"name": "NAME", "allow-socket": "ALLOW_SOCKET", "ssh-agent": "SSH_AGENT", "transparent": "TRANSPARENT",
		"user": "USER", "quiet": "QUIET",
	} {
		bindEnv(flags, flag, "OPENSHELL_"+variable)
	}
	r.addModeFlags(cmd)
	r.addFileFlags(cmd)
	r.addNestedFlags(cmd)
	r.addSecretFlags(cmd)
	cmd.ValidArgsFunction = cobra.FixedCompletions(nil, cobra.ShellCompDirectiveDefault)
	cmd.RunE = r.run
	return failsWith(supervisor.ExitFailed, cmd)
}

// inform prints a notice, unless --quiet is given.
func (r *runner) inform(format string, args ...any) {
	if !r.quiet {
		r.notice(format, args...)
	}
}

func (r *runner) run(cmd *cobra.Command, args []string) error {
	debug.SetGCPercent(runGCPercent)
	ctx, wanted := cmd.Context(), newSettings(bothParts)
	awaitStatus := r.askStatus(ctx)
	if err := removeOldReports(r.reports); err != nil {
		return err
	}
	if len(args) > 0 {
		if err := r.takeSurroundings(); err != nil {
			return err
		}
	}
	opening, err := r.prepareOpening()
	if err != nil {
		return err
	}
	if err := r.checkEnv(); err != nil {
		return err
	}
	if err := applyEnv(wanted.flags); err != nil {
		return err
	}
	mode, err := r.prepareMode(opening, args)
	if err != nil {
		return err
	}
	step, err := r.findGitHubStep()
	if err != nil {
		return err
	}
	defer step.close()
	files, err := r.prepareFiles(opening, args)
	if err != nil {
		return err
	}
	if files.SecretFiles, err = r.prepareSecrets(); err != nil {
		return err
	}
	reports, err := openReports(r.reports)
	defer closeReports(reports)
	if err != nil {
		return err
	}
	if len(args) > 0 || !r.choice.isRemote() {
		if err := r.connectAgent(ctx, wanted.adopt(cmd.Flags()), awaitStatus); err != nil {
			return err
		}
	}
	if len(args) > 0 {
		env := r.environment(nil)
		r.readTrust = sync.OnceValue(func() *bundles.Trust { return bundles.Read(env) })
		go r.readTrust()
	}
	opened, err := r.open(ctx, opening)
	if err != nil {
		return err
	}
	memory := r.rememberEnv(opened.GetSandbox().GetMetadata().GetId())
	if len(args) == 0 {
		return r.reportRegistered(opened)
	}
	if err := r.offerProjectPolicy(ctx, opening, opened); err != nil {
		return err
	}
	sandbox, began := opened.GetSandbox(), time.Now()
	if r.locked { // what the sandbox remembers is an approval too
		sandbox.Spec.Sockets = opening.GetSockets()
	} else if opened.GetAsAgent() { // they were not stored
		proto.Merge(sandbox.Spec, &openshellv1.SandboxSpec{Sockets: opening.GetSockets()})
	}
	if !r.locked && !opened.GetAsAgent() { // the sandbox has them, and so they can be revoked
		files.Given = nil
	}
	files.Given = step.addTo(files.GetGiven())
	r.chooseNesting(opened)
	if files.Preset, err = r.offerPreset(ctx, opened, args); err != nil {
		return err
	}
	r.chooseSecrets(memory)
	r.wanted = opening.wanted()
	result, summary, err := r.execute(ctx, sandbox, args, mode, files, opened.GetCreated())
	if err != nil {
		return errors.Join(err, discardReports(reports)) // the command may have forged one
	}
	step.amend(summary)
	status := result.Status
	r.tellOfFiles(summary, sandbox.GetMetadata().GetName(), exitCode(status) != 0)
	failed := status.Exited() && status.ExitStatus() != 0 && status.ExitStatus() < supervisor.ExitFailed
	if failed && summary != nil && summary.GetUnexpected() == 0 && !opened.GetCreated() {
		r.tellOfHiddenSockets(sandbox.GetSpec().GetSockets(), false)
	}
	report := newReport(sandbox.GetMetadata().GetName(), args[0], mode, summary)
	report.StartedAtMs, report.DurationMs, report.ExitCode = began.UnixMilli(), time.Since(began).Milliseconds(), exitCode(status)
	if err := r.publish(ctx, report, mode, reports, step); err != nil && report.ExitCode == 0 {
		return err
	} else if err != nil {
		r.notice("%s", err)
	}
	if r.failOnDenial && report.ExitCode == 0 {
		return failIfDenied(summary)
	}
	r.lastRun = result
	r.offerReview(ctx, sandbox.GetMetadata().GetName(), result, summary)
	return exitError{code: exitCode(status)}
}

// takeSurroundings notes what only this process can see of what confines it, and of what it has inherited.
func (r *runner) takeSurroundings() (err error) {
	if !insideSandbox() && confine.UnderLandlock() {
		return errors.New("the caller has a Landlock ruleset, which a run cannot keep; use a filesystem_policy instead")
	}
	if r.inherited, err = tty.InheritedDescriptors(); err != nil {
		return fmt.Errorf("list the inherited descriptors: %w", err)
	}
	return nil
}

func failIfDenied(summary *agentv1.RunSummary) error {
	if summary == nil {
		return errors.New("--fail-on-denial: the command succeeded, but the daemon did not say whether anything was denied")
	}
	if n := summary.GetUnexpected(); n > 0 {
		return exitError{
			exitDenials, fmt.Errorf("the command succeeded, but had %s; allow each, or name it with --expect-denied",
				text.Count(n, "denial")),
		}
	}
	return nil
}

// execute runs the command. It returns no summary if the agent gave none.
func (r *runner) execute(
	ctx context.Context, sandbox *openshellv1.Sandbox, args []string, mode *agentv1.RunMode, files *agentv1.FileSettings, isNew bool,
) (result supervisor.Result, _ *agentv1.RunSummary, _ error) {
	directory, err := os.Getwd()
	if err != nil {
		return result, nil, fmt.Errorf("find the working directory: %w", err)
	}
	daemon, err := r.agent()
	if err != nil {
		return result, nil, err
	}
	trust := r.readTrust()
	roots, err := trust.Extra()
	if err != nil {
		return result, nil, err
	}
	run, err := daemon.StartRun(ctx, &agentv1.StartRunRequest{
		SandboxId: sandbox.GetMetadata().GetId(), Wanted: r.wanted, User: r.user, SudoUser: sudoUser(), Directory: []byte(directory),
		AllowedSockets: r.socketPaths(sandbox.GetSpec().GetSockets()), Mode: mode, ExtraRoots: roots,
		CredentialsFolder: credentialsFolder(), Files: files, Nesting: r.nesting, Secrets: r.plan.Bindings(),
	})
	if err != nil {
		return result, nil, err
	}
	r.account = run.GetAccount().GetName()
	env := r.environment(run)
	if args, err = r.plan.Apply(ctx, env, args, run.GetWritable()); err != nil {
		return result, nil, err
	}
	env[sandboxNameVariable] = sandbox.GetMetadata().GetName()
	trustFiles, err := trust.Add(env, run.GetAuthority(), run.GetTrustFolder(), run.GetInspects())
	if err != nil {
		return result, nil, fmt.Errorf("have the command trust the sandbox's certificate authority: %w", err)
	}
	if run.GetInspects() {
		run.Warnings = append(run.Warnings, trust.Warnings...)
	}
	for _, warning := range run.GetWarnings() {
		r.notice("warning: %s", warning)
	}
	if sudoUser() != "" && r.user == "" {
		r.inform("once the daemon is up, run needs no sudo, which resets PATH and drops variables such as API keys")
	}
	if isNew {
		r.tellOfHiddenSockets(sandbox.GetSpec().GetSockets(), true)
	}
	r.tellOfMode()
	r.tellOfHostFiles()
	watch := r.watch(ctx, daemon, sandbox.GetMetadata().GetName(), run.GetRunId())
	defer watch.stop()
	go r.serveSecrets(watch.ctx, daemon, run.GetRunId())
	caller := tty.Caller{
		Streams: [3]*os.File{r.stdin, r.stdout, r.stderr}, Inherited: r.inherited, Notices: watch.notices,
	}
	if r.ask != 0 {
		caller.Inbox = r.followHolds(watch.ctx, daemon, sandbox.GetMetadata().GetName(), run.GetRunId())
	}
	command := supervisor.Command{Args: args, Env: asList(env), Dir: directory, TrustFiles: trustFiles}
	result, err = caller.Run(ctx, run.GetSupervisorSocket(), command)
	if err != nil {
		r.awaitUndo(err, watch, sandbox.GetMetadata().GetName(), run.GetRunId())
		return result, nil, err
	}
	r.tellOfLeftovers(result)
	summary := r.summarize(watch, sandbox.GetMetadata().GetName())
	r.undoAlone(summary, run.GetRunId())
	return result, summary, nil
}

// tellOfLeftovers is not silenced by --quiet, because their work may be lost.
func (r *runner) tellOfLeftovers(result supervisor.Result) {
	if result.Terminated.Count > 0 {
		r.notice("warning: sent SIGTERM to %s that the command left running", result.Terminated)
	}
	if result.Killed.Count > 0 {
		r.notice("warning: killed %s that did not exit after SIGTERM", result.Killed)
	}
}

// sudoUser returns the id of the user who became root for this command, or "".
func sudoUser() string {
	if uid, err := callerUID(); err == nil && int(uid) != os.Getuid() {
		return fmt.Sprint(uid)
	}
	return ""
}

func exitCode(status unix.WaitStatus) int {
	const signalBase = 128
	if status.Signaled() {
		return signalBase + int(status.Signal())
	}
	return status.ExitStatus()
}

package cli

import (
	"context"
	"errors"
	"fmt"
	"os"
	"os/exec"
	"path/filepath"
	"strings"

	"github.com/spf13/cobra"

	"github.com/openshell/openshell/internal/cgroup"
	agentv1 "github.com/openshell/openshell/proto/openshell/agent/v1"
	controlv1 "github.com/openshell/openshell/proto/openshell/control/v1"
)

// A workload is named in one of three ways.
type workload struct {
	cgroup, unit string
	pid          int
}

var workloadFlags = []string{"cgroup", "unit", "pid"}

func (w *workload) addFlags(cmd *cobra.Command) {
	cmd.Flags().StringVar(&w.cgroup, "cgroup", "", "the cgroup at `PATH`, whole or as /proc/PID/cgroup shows it")
	cmd.Flags().StringVar(&w.unit, "unit", "", "the cgroup of the systemd unit `NAME`")
	cmd.Flags().IntVar(&w.pid, "pid", 0, "the whole cgroup that process `N` is in")
	cmd.MarkFlagsMutuallyExclusive(workloadFlags...)
	completeFlag(cmd, "cgroup", cobra.FixedCompletions(nil, cobra.ShellCompDirectiveFilterDirs))
}

func (w workload) find(ctx context.Context) (cgroup.Group, error) {
	root, err := cgroup.Root()
	switch {
	case err != nil:
		return "", err
	case w.unit != "":
		shown, err := exec.CommandContext(ctx, "systemctl", "show", "--property=ControlGroup", "--value", "--",
			w.unit).CombinedOutput()
		path := strings.TrimSpace(string(shown))
		if err != nil {
			return "", fmt.Errorf("ask systemctl about %s: %w %s", w.unit, err, path)
		} else if path == "" {
			return "", fmt.Errorf("the unit %s has no cgroup; it is not running, or does not exist", w.unit)
		}
		return root.Child(path), nil
	case w.cgroup == "":
		return root.Of(w.pid)
	}
	absolute, _ := filepath.Abs(w.cgroup)
	whole, err := filepath.EvalSymlinks(absolute)
	isBelowRoot := ifExists(string(root.Child(w.cgroup))) != ""
	if err == nil && (root.Holds(cgroup.Group(whole)) || !isBelowRoot) {
		return cgroup.Group(whole), nil
	}
	if !isBelowRoot {
		return "", fmt.Errorf("there is no cgroup %s; they are below %s", w.cgroup, root)
	}
	return root.Child(w.cgroup), nil
}

type attachmentJSON struct {
	Sandbox  string `json:"sandbox"`
	Cgroup   string `json:"cgroup"`
	Learning bool   `json:"learning"`
	Sealed   bool   `json:"sealed"`
}

func toAttachmentJSON(m *agentv1.Attachment) attachmentJSON {
	return attachmentJSON{m.GetSandbox(), m.GetCgroup(), m.GetLearning(), m.GetSealed()}
}

func (j attachmentJSON) String() string {
	shown := fmt.Sprintf("%s to sandbox %q", j.Cgroup, j.Sandbox)
	if j.Sandbox == "" { // its record could not be read
		shown = j.Cgroup
	}
	if j.Sealed {
		return shown + "; it has lost its policy, and is denied everything until it is attached again or detached"
	} else if j.Learning {
		return shown + "; learning, and NOT CONFINED"
	}
	return shown
}

func (a *app) sandboxAttachCommand() *cobra.Command {
	var w workload
	var authorityFile string
	r := &runner{app: a}
	cmd := &cobra.Command{
		Use:   "attach (--cgroup PATH | --unit NAME | --pid N) [--name NAME]",
		Short: "Put a running service or container under a sandbox's policy",
		Long: `Put a cgroup, and those below it, under a sandbox's policy. This needs root, and lasts until
the cgroup is detached or removed. Attach it again to change its sandbox, or to stop learning.

Only new outgoing connections are judged. The other guards need "openshell run".`,
		Example: `  sudo openshell sandbox attach --unit nginx --learn
  sudo openshell sandbox attach --name shop --pid 4242 --policy policy.yaml`,
		Args: cobra.NoArgs,
		RunE: func(cmd *cobra.Command, _ []string) error {
			attached, err := r.attach(cmd, w)
			if err != nil {
				return err
			}
			for _, warning := range attached.GetWarnings() {
				a.notice("warning: %s", warning)
			}
			if authorityFile != "" {
				err = os.WriteFile(authorityFile, attached.GetAuthority(), 0o644)
			}
			shown := toAttachmentJSON(attached.GetAttachment())
			if a.wantsJSON() {
				printErr := a.printJSON(shown)
				return errors.Join(err, printErr)
			}
			a.result("attached %s", shown)
			a.notice("processes in it now: %d; review with: %s", attached.GetProcesses(),
				a.commandLine("rule", "get", shown.Sandbox))
			return err
		},
	}
	w.addFlags(cmd)
	cmd.MarkFlagsOneRequired(workloadFlags...)
	cmd.Flags().StringVar(&r.name, "name", "", "the sandbox's `NAME` (default: that of the cgroup)")
	completeFlag(cmd, "name", a.completeSandboxes)
	addPolicyFlag(cmd, &r.policies, "make `FILE` the base policy; approvals stay")
	cmd.Flags().BoolVar(&r.learn, "learn", false, "let public destinations through, and propose each; it is not confined")
	cmd.Flags().StringSliceVar(&r.learnPrivate, "learn-private", nil,
		"like --learn, and let `CIDR` or localhost:PORT through too")
	cmd.Flags().StringVar(&authorityFile, "write-authority", "",
		"write the certificate that signs for inspected endpoints to `FILE`")
	return cmd
}

func (r *runner) attach(cmd *cobra.Command, w workload) (*agentv1.AttachCgroupResponse, error) {
	ctx, wanted := cmd.Context(), newSettings(bothParts)
	if os.Geteuid() != 0 {
		return nil, errors.New("only root can attach; use sudo")
	}
	target, err := w.find(ctx)
	if err != nil {
		return nil, err
	}
	request := &controlv1.OpenSandboxRequest{Name: r.name}
	if r.name == "" { // named as a project's folder is
		request.Place = &controlv1.Place{Directory: asUTF8(strings.TrimSuffix(string(target), ".service"))}
	}
	request.Policy, err = r.loadPolicies(r.policies)
	if err != nil {
		return nil, err
	}
	if err := applyEnv(wanted.flags); err != nil {
		return nil, err
	}
	if err := r.connectAgent(ctx, wanted.adopt(cmd.Flags())); err != nil {
		return nil, err
	}
	daemon, err := r.agent()
	if err != nil {
		return nil, err
	}
	// With no sandbox the agent only checks, so that a refusal stores nothing.
	attach := &agentv1.AttachCgroupRequest{
		Cgroup: string(target), Mode: &agentv1.RunMode{Learn: r.learn, LearnPrivate: r.learnPrivate},
	}
	if _, err := daemon.AttachCgroup(ctx, attach); err != nil {
		return nil, err
	}
	opened, err := r.open(ctx, opening{OpenSandboxRequest: request})
	if err != nil {
		return nil, err
	}
	attach.SandboxId = opened.GetSandbox().GetMetadata().GetId()
	return daemon.AttachCgroup(ctx, attach)
}

func (a *app) sandboxDetachCommand() *cobra.Command {
	var w workload
	cmd := &cobra.Command{
		Use:   "detach NAME",
		Short: "Give a sandbox's attached workloads their network back",
		Long: `Take the hooks off the cgroups that are attached to a sandbox on this host, or off one of
them. Connections that were made under the policy get ten seconds to finish.`,
		Example:           "  sudo openshell sandbox detach nginx",
		Args:              cobra.ExactArgs(1),
		ValidArgsFunction: a.completeFirstSandbox,
		RunE: func(cmd *cobra.Command, args []string) error {
			daemon, err := a.agent()
			var only cgroup.Group
			if err == nil && w != (workload{}) {
				only, err = w.find(cmd.Context())
			}
			if err != nil {
				return err
			}
			response, err := daemon.DetachCgroups(cmd.Context(),
				&agentv1.DetachCgroupsRequest{Sandbox: args[0], Cgroup: string(only)})
			if err != nil {
				return err
			} else if a.wantsJSON() {
				return a.printJSON(map[string][]attachmentJSON{"detached": listOf(response.GetDetached(),
					toAttachmentJSON)})
			}
			for _, detached := range response.GetDetached() {
				a.result("detached %s", detached.GetCgroup())
			}
			return nil
		},
	}
	w.addFlags(cmd)
	return cmd
}

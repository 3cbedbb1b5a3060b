package cli

import (
	"cmp"
	"context"
	"errors"
	"fmt"
	"os"
	"path/filepath"
	"slices"
	"strings"

	"github.com/spf13/cobra"

	"github.com/openshell/openshell/internal/cgroup"
	"github.com/openshell/openshell/internal/systemd"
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
	cmd.Flags().StringVar(&w.unit, "unit", "", "the cgroup of the systemd unit `NAME`, which need not be running")
	cmd.Flags().IntVar(&w.pid, "pid", 0, "the whole cgroup that process `N` is in")
	cmd.MarkFlagsMutuallyExclusive(workloadFlags...)
	completeFlag(cmd, "cgroup", cobra.FixedCompletions(nil, cobra.ShellCompDirectiveFilterDirs))
}

// find returns a cgroup that need not exist.
func (w workload) find(ctx context.Context) (cgroup.Group, error) {
	root, err := cgroup.Root()
	switch {
	case err != nil:
		return "", err
	case w.unit != "":
		path, err := systemd.CgroupOf(ctx, w.unit)
		return root.Child(path), err
	case w.cgroup == "":
		return root.Of(w.pid)
	}
	absolute, _ := filepath.Abs(w.cgroup)
	whole, err := filepath.EvalSymlinks(absolute)
	isBelowRoot := ifExists(string(root.Child(w.cgroup))) != ""
	if err == nil && (root.Holds(cgroup.Group(whole)) || !isBelowRoot) {
		return cgroup.Group(whole), nil
	}
	if root.Holds(cgroup.Group(absolute)) { // it may be attached, and be gone for now
		return cgroup.Group(absolute), nil
	}
	return root.Child(w.cgroup), nil
}

type attachmentJSON struct {
	Sandbox  string `json:"sandbox"`
	Cgroup   string `json:"cgroup"`
	Unit     string `json:"unit"`
	Learning bool   `json:"learning"`
	InForce  bool   `json:"in_force"`
	Sealed   bool   `json:"sealed"`
	Problem  string `json:"problem"`
}

func toAttachmentJSON(m *agentv1.Attachment) attachmentJSON {
	return attachmentJSON{m.GetSandbox(), m.GetCgroup(), m.GetUnit(), m.GetLearning(), m.GetInForce(), m.GetSealed(), m.GetProblem()}
}

func (j attachmentJSON) String() string {
	shown := fmt.Sprintf("%s to sandbox %q", j.Cgroup, j.Sandbox)
	if j.Sandbox == "" { // its declaration could not be read
		shown = cmp.Or(j.Cgroup, "an unknown cgroup")
	}
	switch {
	case j.Sealed:
		return shown + "; not in force: it is denied everything until it is attached again or detached"
	case !j.InForce:
		return shown + "; not in force, and NOT CONFINED"
	case j.Learning:
		return shown + "; in force, but learning, and NOT CONFINED"
	}
	return shown + "; in force"
}

// An attacher has the flags that `sandbox attach` and `sandbox cgroup` share.
type attacher struct {
	runner
	authorityFile string
}

func (r *attacher) addFlags(cmd *cobra.Command) {
	addPolicyFlag(cmd, &r.policies, "make `FILE` the base policy; approvals stay")
	cmd.Flags().BoolVar(&r.learn, "learn", false, "let public destinations through, and propose each; it is not confined")
	cmd.Flags().StringSliceVar(&r.learnPrivate, "learn-private", nil,
		"like --learn, and let `CIDR` or localhost:PORT through too")
	cmd.Flags().StringVar(&r.authorityFile, "write-authority", "",
		"write the certificate that signs for inspected endpoints to `FILE`")
}

func (a *app) sandboxAttachCommand() *cobra.Command {
	var w workload
	r := &attacher{runner: runner{app: a}}
	cmd := &cobra.Command{
		Use:   "attach (--cgroup PATH | --unit NAME | --pid N) [--name NAME]",
		Short: "Put a service or container under a sandbox's policy",
		Long: `Put a cgroup, and those below it, under a sandbox's policy. This needs root, and lasts until
it is detached: across restarts of the workload, the daemon and the machine.
Attach it again to change its sandbox, or to stop learning.

Only new outgoing connections are judged. The other guards need "openshell run".`,
		Example: `  sudo openshell sandbox attach --unit nginx --learn
  sudo openshell sandbox attach --name shop --pid 4242 --policy policy.yaml`,
		Args: cobra.NoArgs,
		RunE: func(cmd *cobra.Command, _ []string) error {
			target, err := w.find(cmd.Context())
			if err != nil {
				return err
			}
			attached, err := r.attach(cmd, &agentv1.AttachCgroupRequest{Cgroup: string(target), MayBeMissing: w.unit != ""})
			if err != nil {
				return err
			}
			shown := toAttachmentJSON(attached.GetAttachment())
			if a.wantsJSON() {
				return errors.Join(r.writeAuthority(attached), a.printJSON(shown))
			}
			a.result("attached %s", shown)
			a.notice("processes in it now: %d; review with: %s", attached.GetProcesses(),
				a.commandLine("rule", "get", shown.Sandbox))
			return r.writeAuthority(attached)
		},
	}
	w.addFlags(cmd)
	cmd.MarkFlagsOneRequired(workloadFlags...)
	cmd.Flags().StringVar(&r.name, "name", "", "the sandbox's `NAME` (default: that of the cgroup)")
	completeFlag(cmd, "name", a.completeSandboxes)
	r.addFlags(cmd)
	return cmd
}

// attach completes a request that names a cgroup, and prints the agent's warnings.
func (r *attacher) attach(cmd *cobra.Command, attach *agentv1.AttachCgroupRequest) (_ *agentv1.AttachCgroupResponse, err error) {
	ctx, wanted := cmd.Context(), newSettings(bothParts)
	if os.Geteuid() != 0 {
		return nil, errors.New("only root can attach; use sudo")
	}
	request := &controlv1.OpenSandboxRequest{Name: r.name}
	if r.name == "" { // named as a project's folder is
		request.Place = &controlv1.Place{Directory: asUTF8(strings.TrimSuffix(attach.GetCgroup(), ".service"))}
	}
	request.Policy, err = r.loadPolicies(r.policies)
	if err != nil {
		return nil, err
	}
	if err := applyEnv(wanted.flags); err != nil {
		return nil, err
	}
	if err := r.connectAgent(ctx, wanted.adopt(cmd.Flags()), r.askStatus(ctx)); err != nil {
		return nil, err
	}
	daemon, err := r.agent()
	if err != nil {
		return nil, err
	}
	// With no sandbox the agent only checks, so that a refusal stores nothing.
	attach.Mode = &agentv1.RunMode{Learn: r.learn, LearnPrivate: r.learnPrivate}
	if _, err := daemon.AttachCgroup(ctx, attach); err != nil {
		return nil, err
	}
	opened, err := r.open(ctx, opening{OpenSandboxRequest: request})
	if err != nil {
		return nil, err
	}
	attach.SandboxId = opened.GetSandbox().GetMetadata().GetId()
	attached, err := daemon.AttachCgroup(ctx, attach)
	for _, warning := range attached.GetWarnings() {
		r.notice("warning: %s", warning)
	}
	return attached, err
}

func (r *attacher) writeAuthority(attached *agentv1.AttachCgroupResponse) error {
	if r.authorityFile == "" {
		return nil
	}
	return os.WriteFile(r.authorityFile, attached.GetAuthority(), 0o644)
}

// attachmentsOf returns those of a sandbox on this machine. Without an agent that answers the caller, it finds none.
func (a *app) attachmentsOf(ctx context.Context, sandbox string) []attachmentJSON {
	running, _ := a.agentStatus(ctx)
	all := listOf(running.GetAttachments(), toAttachmentJSON)
	return slices.DeleteFunc(all, func(attached attachmentJSON) bool { return attached.Sandbox != sandbox })
}

func (a *app) sandboxDetachCommand() *cobra.Command {
	var w workload
	cmd := &cobra.Command{
		Use:   "detach NAME",
		Short: "Give a sandbox's attached workloads their network back",
		Long: `End the attachments of a sandbox on this host, or one of them, and remove their systemd drop-ins.
Connections that were made under the policy may finish.`,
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

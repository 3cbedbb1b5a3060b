package cli

import (
	"context"
	"errors"
	"fmt"
	"os"
	"slices"

	"github.com/spf13/cobra"
	"golang.org/x/sys/unix"

	"github.com/openshell/openshell/agent"
	"github.com/openshell/openshell/internal/cgroup"
	"github.com/openshell/openshell/internal/supervisor"
	agentv1 "github.com/openshell/openshell/proto/openshell/agent/v1"
)

type findingJSON struct {
	Name   string `json:"name"`
	OK     bool   `json:"ok"`
	Detail string `json:"detail"`
	Remedy string `json:"remedy"`
}

func (a *app) doctorCommand() *cobra.Command {
	return &cobra.Command{
		Use:   "doctor",
		Short: "Check this machine, and list the protections that it has",
		Long: `Check the kernel, cgroups and privileges, and list which protections are active and how
to get the rest. The exit status is 1 if sandboxes cannot run here. With no daemon
running, root is needed to try the eBPF programs.`,
		Example: `  sudo openshell doctor
  openshell doctor -o json`,
		Args: cobra.NoArgs,
		RunE: func(cmd *cobra.Command, _ []string) error {
			running, access := a.findProtections(cmd.Context())
			checks := []findingJSON{checkKernel(), checkBTF(), checkCgroups(), access}
			protections := listOf(running.GetProtections(), func(p *agentv1.Protection) findingJSON {
				return findingJSON{p.GetName(), p.GetActive(), p.GetDetail(), p.GetRemedy()}
			})
			for _, warning := range running.GetWarnings() {
				a.notice("warning: %s", warning)
			}
			var verdict error
			if slices.ContainsFunc(checks, func(f findingJSON) bool { return !f.OK }) {
				verdict = exitError{code: exitFailure}
			}
			if a.wantsJSON() {
				err := a.printJSON(struct {
					OK          bool          `json:"ok"`
					Checks      []findingJSON `json:"checks"`
					Protections []findingJSON `json:"protections"`
				}{verdict == nil, checks, protections})
				if err != nil {
					return err
				}
				return verdict
			}
			a.write(findingsTable("CHECK", "ok", "FAILED", checks))
			if len(protections) > 0 {
				a.write("\n" + findingsTable("PROTECTION", "active", "MISSING", protections))
			}
			return verdict
		},
	}
}

func findingsTable(heading, good, bad string, findings []findingJSON) string {
	t := newTable(heading, "STATE", "DETAIL")
	for _, f := range findings {
		if f.OK {
			t.add(f.Name, good, f.Detail)
		} else {
			t.add(f.Name, bad, f.Detail)
			t.remark("fix: " + f.Remedy)
		}
	}
	return t.String()
}

func finding(name, detail string, err error, remedy string) findingJSON {
	if err != nil {
		return findingJSON{name, false, err.Error(), remedy}
	}
	return findingJSON{name, true, detail, ""}
}

// checkKernel shows the release, but judges by features. What the eBPF programs need is tried by loading them.
func checkKernel() findingJSON {
	var system unix.Utsname
	_ = unix.Uname(&system) // it cannot fail
	release := unix.ByteSliceToString(system.Release[:])
	return finding("kernel", "Linux "+release, supervisor.CheckKernel(), "use Linux 6.1 or later")
}

func checkBTF() findingJSON {
	const types = "/sys/kernel/btf/vmlinux"
	_, err := os.Stat(types)
	return finding("BTF", types, err, "use a kernel with CONFIG_DEBUG_INFO_BTF, as the big distributions' are")
}

func checkCgroups() findingJSON {
	root, err := cgroup.Root()
	return finding("cgroup v2", string(root), err, "mount it, or start the container with --privileged")
}

// tryFiles returns the agent's status, with what a run of this user's would get of the files.
func (a *app) tryFiles(ctx context.Context) (*agentv1.GetAgentStatusResponse, error) {
	daemon, err := a.agent()
	if err != nil {
		return nil, err
	}
	return daemon.GetAgentStatus(ctx, &agentv1.GetAgentStatusRequest{TryHome: []byte(callerHome())})
}

// findProtections returns the running agent's status. If none runs, that holds only the protections that one would have.
func (a *app) findProtections(ctx context.Context) (*agentv1.GetAgentStatusResponse, findingJSON) {
	const name = "privileges"
	running, err := a.agentStatus(ctx)
	if err == nil {
		running, err = a.tryFiles(ctx)
	}
	switch {
	case err == nil:
		return running, finding(name,
			fmt.Sprintf("the daemon, pid %d, serves this user", running.GetPid()), nil, "")
	case !isAbsent(err) || insideSandbox():
		return nil, finding(name, "", errors.New(a.explain(err)), "sudo "+a.commandLine("doctor"))
	case os.Geteuid() != 0:
		return nil, finding(name, "", errors.New("no daemon is running, and only root can start one"),
			"sudo "+a.commandLine("doctor"))
	}
	inst, err := a.instance()
	if err != nil {
		return nil, finding(name, "", err, "choose another --home")
	}
	protections, err := agent.Probe(inst, callerHome())
	const remedy = "use Linux 6.1 or later, on the host or in a container with --privileged"
	probed := &agentv1.GetAgentStatusResponse{Protections: protections}
	return probed, finding(name, "root can attach the eBPF programs", err, remedy)
}

package workload

import (
	"errors"
	"fmt"
	"os"
	"slices"

	"github.com/openshell/openshell/bpf"
	"github.com/openshell/openshell/internal/instance"
	"github.com/openshell/openshell/internal/supervisor"
	agentv1 "github.com/openshell/openshell/proto/openshell/agent/v1"
)

// features are what this kernel can do for a run, beyond the hooks that every run needs.
type features struct {
	noDirect       error
	landlock       int
	lsm            bool // eBPF guards the Unix sockets
	abstract       bool // without that, hooks on the cgroup guard the abstract ones
	noScripts      error
	noFileRefusals error
}

func findFeatures(hooks *bpf.Hooks) features {
	f := features{noDirect: hooks.NoDirect, landlock: supervisor.LandlockVersion(), noScripts: hooks.NoScripts}
	f.lsm = f.landlock < supervisor.LandlockSockets && hooks.GuardUnixSockets() == nil
	f.abstract = !f.lsm && f.landlock < supervisor.LandlockAbstractSockets && hooks.GuardAbstractSockets() == nil
	f.noFileRefusals = hooks.NoFileRefusals
	return f
}

func (f features) coversSockets() bool { return f.landlock < supervisor.LandlockSockets && !f.lsm }
func (f features) confinesFiles() bool { return f.landlock >= supervisor.LandlockFiles }

const (
	filesProtection    = "filesystem_policy"
	truncateProtection = "truncation"
	socketsProtection  = "Unix sockets with a path"
	directPath         = "direct connections"
	scriptsProtection  = "scripts in rules"
)

func (f features) protections() []*agentv1.Protection {
	const useLSM = "add bpf to the kernel's lsm= parameter, or use Linux "
	sockets := "Landlock"
	if f.lsm {
		sockets = "the BPF security module"
	}
	abstractSockets := sockets
	if f.abstract {
		abstractSockets = "eBPF programs on the runs' cgroup"
	}
	protection := func(name string, active bool, by, without, remedy string) *agentv1.Protection {
		if active {
			return &agentv1.Protection{Name: name, Active: true, Detail: by}
		}
		return &agentv1.Protection{Name: name, Detail: without, Remedy: remedy}
	}
	return []*agentv1.Protection{
		{Name: "network", Active: true, Detail: "pinned eBPF programs on the runs' cgroup"},
		{Name: "processes and mounts", Active: true, Detail: "namespaces, seccomp and no capabilities"},
		protection(socketsProtection, !f.coversSockets(), sockets,
			"a socket that the host makes during a run is within reach, unless it is in the private copy or in /run", useLSM+"7.1 with Landlock"),
		protection("abstract Unix sockets", f.lsm || f.abstract || f.landlock >= supervisor.LandlockAbstractSockets, abstractSockets,
			"the host's abstract Unix sockets are within reach", useLSM+"6.7"),
		protection(filesProtection, f.confinesFiles(), "Landlock",
			"filesystem_policy is not enforced", "add landlock to the kernel's lsm= parameter"),
		protection(truncateProtection, f.landlock >= supervisor.LandlockTruncate, "Landlock",
			"filesystem_policy does not stop a file from being truncated", "use Linux 6.2 with Landlock"),
		protection(scriptsProtection, f.noScripts == nil, "a tracepoint on exec",
			"a rule that names a script matches nothing", fmt.Sprintf("use a kernel with CONFIG_BPF_EVENTS (%v)", f.noScripts)),
		protection("proposals for refused files", f.noFileRefusals == nil, "a tracepoint on system calls",
			"a refused write or socket is not reported", fmt.Sprintf("use a kernel with CONFIG_FTRACE_SYSCALLS (%v)", f.noFileRefusals)),
		protection(directPath, f.noDirect == nil, "checked in the kernel",
			"every connection takes the relay, which is slower", fmt.Sprintf("use a kernel with CONFIG_INET_DIAG_DESTROY (%v)", f.noDirect)),
	}
}

// gaps returns the missing protections that matter to a run.
func (f features) gaps(confinesFiles bool) []*agentv1.Protection {
	return slices.DeleteFunc(f.protections(), func(p *agentv1.Protection) bool {
		return p.GetActive() || p.GetName() == directPath || ((isAboutFiles(p) || p.GetName() == socketsProtection) && !confinesFiles)
	})
}

// isAboutFiles reports whether a protection is one that hard_requirement asks for.
func isAboutFiles(p *agentv1.Protection) bool {
	return p.GetName() == filesProtection || p.GetName() == truncateProtection
}

// Probe attaches the hooks to a cgroup of its own, to find out which protections
// an agent would have here. It needs root, and leaves nothing behind.
func Probe() (_ []*agentv1.Protection, err error) {
	home, err := os.MkdirTemp("", "openshell-probe")
	if err != nil {
		return nil, err
	}
	defer os.RemoveAll(home)
	l, err := newLayout(instance.Instance{Runtime: home})
	if err != nil {
		return nil, err
	}
	defer func() { err = errors.Join(err, l.remove()) }()
	hooks, err := l.openHooks()
	if err != nil {
		return nil, err
	}
	defer hooks.Close()
	if err := hooks.Activate(); err != nil {
		return nil, err
	}
	return findFeatures(hooks).protections(), nil
}

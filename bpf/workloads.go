package bpf

import (
	"fmt"
	"os"
	"path/filepath"
	"slices"
	"strings"

	"github.com/cilium/ebpf"
	"github.com/cilium/ebpf/link"
)

// WorkloadDepth is how far below an attached cgroup a process may be. One further down is denied everything.
const WorkloadDepth = int(hooksSizeMAX_CGROUP_DEPTH) - 1

func isOnlyForWorkloads(program *ebpf.ProgramSpec) bool {
	return strings.HasPrefix(program.Name, "attached_")
}

// isForWorkloads leaves out the check of bind, since a running workload may share its ports with the sockets that it has.
// It also has its own say on devices.
func isForWorkloads(program *ebpf.ProgramSpec) bool {
	isOnSockets := ofTypes(ebpf.CGroupSockAddr, ebpf.CGroupSock, ebpf.SockOps, ebpf.CGroupSKB)
	return isOnSockets(program) && !guardsAbstractSockets(program) &&
		!slices.Contains([]string{"egress", "ingress", "bind4", "bind6"}, program.Name)
}

func folderOf(run RunID) string { return fmt.Sprint("cgroup_", run) }

// Attach puts the hooks on a cgroup that something else has made, in place of an earlier build's. Add it
// as a run first: while it is none, it is denied everything. On failure some hooks may be on.
func (h *Hooks) Attach(cgroup string, run RunID) error {
	if err := os.MkdirAll(filepath.Join(h.loader.pins.own, folderOf(run)), 0o700); err != nil {
		return err
	}
	if err := h.loader.attach(cgroup, folderOf(run), isForWorkloads); err != nil {
		return err
	}
	return h.loader.pins.removeEarlier(folderOf(run))
}

// Detach takes them off again, whichever build they are from.
func (h *Hooks) Detach(run RunID) error {
	for _, build := range append([]string{h.loader.pins.own}, h.loader.pins.earlier...) {
		if err := detachLinks(filepath.Join(build, folderOf(run))); err != nil {
			return err
		}
	}
	h.conns.abandon(run)
	return removeIf(h.maps.Scripts, func(_ uint32, script *hooksScript) bool { return RunID(script.Text.Run) == run })
}

// detachLinks takes effect before it returns. If only its pin were removed, a link would last a moment longer.
func detachLinks(folder string) error {
	pins, _ := os.ReadDir(folder)
	for _, pin := range pins {
		attached, err := link.LoadPinnedLink(filepath.Join(folder, pin.Name()), nil)
		if err != nil {
			return err
		}
		err = attached.Detach()
		attached.Close()
		if err != nil {
			return err
		}
	}
	return os.RemoveAll(folder)
}

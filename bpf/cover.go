package bpf

import (
	"errors"
	"fmt"
	"os"
	"path/filepath"
	"slices"

	"github.com/cilium/ebpf"
	"github.com/cilium/ebpf/link"
)

const attachedPrefix = "attached_"

// A running workload may share its ports with the sockets that it has, and has its own say on devices.
var notForWorkloads = []string{"egress", "ingress", "bind4", "bind6"}

func (h *Hooks) linksOf(run RunID) string {
	return filepath.Join(h.loader.folder, fmt.Sprint("cgroup_", run))
}

// Cover puts the hooks on a cgroup that something else has made, unless they are there. Add it as
// a run first: while it is none, it is denied everything. On failure some hooks may be on.
func (h *Hooks) Cover(cgroup string, run RunID) error {
	l := h.loader
	l.cgroup, l.linkFolder, l.wants = cgroup, h.linksOf(run), func(name string) bool { return !slices.Contains(notForWorkloads, name) }
	if err := os.MkdirAll(l.linkFolder, 0o700); err != nil {
		return err
	}
	return l.attach(ebpf.CGroupSockAddr, ebpf.CGroupSock, ebpf.SockOps, ebpf.CGroupSKB)
}

// Uncover takes them off again.
func (h *Hooks) Uncover(run RunID) error {
	pins, _ := os.ReadDir(h.linksOf(run))
	for _, pin := range pins { // without its pin, a link would last a moment longer
		attached, err := link.LoadPinnedLink(filepath.Join(h.linksOf(run), pin.Name()), nil)
		if err == nil {
			err = errors.Join(attached.Detach(), attached.Close())
		}
		if err != nil {
			return err
		}
	}
	h.links.abandon(run)
	return errors.Join(os.RemoveAll(h.linksOf(run)), removeIf(h.maps.Scripts, func(_ uint32, script *hooksScript) bool { return RunID(script.Text.Run) == run }))
}

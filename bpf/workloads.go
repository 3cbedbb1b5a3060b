package bpf

import (
	"encoding/binary"
	"errors"
	"fmt"
	"io/fs"
	"os"
	"path/filepath"
	"slices"
	"strings"

	"github.com/cilium/ebpf"
	"github.com/cilium/ebpf/link"
)

// Attached is the place of an attached cgroup, which need not exist.
type Attached struct {
	// Top is the top-level cgroup that it is, or is below. The hooks sit there.
	Top TopID
	// Names lead from that one to it.
	Names []string
}

// TopID is the id of a top-level cgroup.
type TopID uint64

func (id TopID) folder() string { return fmt.Sprint("cgroup_", id) }

func (a Attached) key() uint64 {
	key := uint64(a.Top)
	for _, name := range a.Names {
		key = keyBelow(key, name)
	}
	return key
}

// keyBelow is the hooks' key_below.
func keyBelow(key uint64, name string) uint64 {
	const chunkBytes, wordBytes = 32, 8
	padded := append([]byte(name), make([]byte, chunkBytes-len(name)%chunkBytes)...)
	for word := range slices.Chunk(padded, wordBytes) {
		key = (key ^ binary.NativeEndian.Uint64(word)) * 0xbf58476d1ce4e5b9
		key = (key ^ key>>29) * 0x94d049bb133111eb
		key ^= key >> 32
	}
	return key
}

// Attach gives a run the cgroup at a place, and all below it, also when they are made later. While
// there is no such run, they are denied everything. It takes effect once HookTop has been called too.
func (h *Hooks) Attach(at Attached, run RunID) error {
	if err := h.maps.Attachments.Put(at.key(), uint64(run)); err != nil {
		return err
	}
	return addIfMissing(h.maps.Attachments, uint64(at.Top), uint64(0))
}

// Detach undoes Attach.
func (h *Hooks) Detach(run RunID) error {
	if err := removeIf(h.maps.Attachments, func(_ uint64, its *uint64) bool { return RunID(*its) == run }); err != nil {
		return err
	}
	h.conns.abandon(run)
	return removeIf(h.maps.Scripts, func(_ uint32, script *hooksScript) bool { return RunID(script.Text.Run) == run })
}

// isForWorkloads leaves out the check of bind, since a running workload may share its ports with the sockets that it has.
// It also has its own say on devices.
func isForWorkloads(program *ebpf.ProgramSpec) bool {
	isOnSockets := ofTypes(ebpf.CGroupSockAddr, ebpf.CGroupSock, ebpf.SockOps, ebpf.CGroupSKB)
	return isOnSockets(program) && !guardsAbstractSockets(program) && !strings.HasPrefix(program.Name, "bind")
}

// HookTop puts the hooks on a top-level cgroup, in place of an earlier build's. On failure some may be on.
func (h *Hooks) HookTop(cgroup string, top TopID) error {
	forAttached := h.loader
	forAttached.spec = h.loader.spec.Copy()
	if err := forAttached.spec.Variables[hooksVarForAttached].Set(true); err != nil {
		return err
	}
	return forAttached.replace(cgroup, top.folder(), isForWorkloads)
}

// HasEarlierHooks reports whether an earlier build's hooks are on a cgroup.
func (h *Hooks) HasEarlierHooks(top TopID) bool { return h.loader.pins.findEarlier(top.folder()) != "" }

// UnhookTop undoes HookTop, whichever build the hooks are from.
func (h *Hooks) UnhookTop(top TopID) error {
	for _, build := range h.loader.pins.all() {
		if err := detachLinks(filepath.Join(build, top.folder())); err != nil {
			return err
		}
	}
	return remove(h.maps.Attachments, uint64(top))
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

const familiesFolder = "families"

func guardsFamilies(program *ebpf.ProgramSpec) bool { return program.Name == hooksProgCheckFamily }

// GuardFamilies keeps attached workloads from packet sockets, and from the others that no cgroup hook sees.
// It fails on a kernel that cannot trace its own functions.
func (h *Hooks) GuardFamilies() error { return h.loader.replace("", familiesFolder, guardsFamilies) }

// UnguardFamilies undoes GuardFamilies, whose program runs for every new socket on the host.
func (h *Hooks) UnguardFamilies() (err error) {
	for _, build := range h.loader.pins.all() {
		err = errors.Join(err, os.RemoveAll(filepath.Join(build, familiesFolder)))
	}
	return err
}

// NotePeers lets a sandbox's containers reach the network namespace of the calling thread.
// The hooks do that themselves for one in which a program starts, or makes a socket.
func (h *Hooks) NotePeers(sandbox SandboxID) error {
	question := binary.NativeEndian.AppendUint64(make([]byte, ethernetHeaderBytes), uint64(sandbox))
	_, err := h.noteNetwork.Run(&ebpf.RunOptions{Data: question})
	return err
}

// A Receipt is a symbolic link beside the pins, which says that a cgroup has its hooks. It goes
// with them, also at a reboot, so that the start of a unit can depend on it.
type Receipt string

// ReceiptOf returns that of an attachment's run.
func ReceiptOf(pins string, run RunID) Receipt {
	return Receipt(filepath.Join(pins, fmt.Sprintf("hooked_%x", run)))
}

// Write makes the receipt, unless it is there.
func (r Receipt) Write(cgroup string) error {
	if err := os.Symlink(cgroup, string(r)); !errors.Is(err, fs.ErrExist) {
		return err
	}
	return nil
}

// Cgroup returns what Write was given, or "" if there is no receipt.
func (r Receipt) Cgroup() string {
	cgroup, _ := os.Readlink(string(r))
	return cgroup
}

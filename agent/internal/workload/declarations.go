package workload

import (
	"cmp"
	"context"
	"crypto/sha256"
	"encoding/binary"
	"errors"
	"fmt"
	"io/fs"
	"os"
	"path/filepath"
	"strconv"
	"strings"

	"github.com/openshell/openshell/agent/internal/state"
	"github.com/openshell/openshell/bpf"
	"github.com/openshell/openshell/internal/cgroup"
	"github.com/openshell/openshell/internal/runmode"
	"github.com/openshell/openshell/internal/systemd"
	agentv1 "github.com/openshell/openshell/proto/openshell/agent/v1"
)

// An attachment puts a cgroup's path under a sandbox, whether or not a cgroup is there just now.
// It outlasts its run, without which it is denied everything.
type attachment struct {
	id bpf.RunID
	// declared is what is stored of it. It is empty if that could not be read.
	declared *state.Attachment
	// cgroup is empty if it is not known. top is the top-level cgroup that holds it, on which the hooks sit.
	cgroup, top cgroup.Group
	// names lead from the root to cgroup.
	names []string

	// hooked is the id that top had when it got the hooks, or zero.
	hooked bpf.TopID
	// problem says why it has no hooks or no run, or is nil.
	problem error
}

// newAttachment gives it an id that follows from its path, and is above that of any cgroup.
func (l layout) newAttachment(target cgroup.Group, declared *state.Attachment) *attachment {
	const aboveCgroups = 1 << 62
	names := l.hierarchy.NamesTo(target)
	declared.Cgroup = []byte("/" + strings.Join(names, "/"))
	digest := sha256.Sum256(declared.GetCgroup())
	id := bpf.RunID(binary.BigEndian.Uint64(digest[:])>>2 | aboveCgroups)
	return &attachment{id: id, declared: declared, cgroup: target, top: l.hierarchy.Child(names[0]), names: names}
}

func (a *attachment) unit() systemd.Unit { return systemd.UnitOf(a.names) }

// isClosed reports whether it is denied everything until it is attached again.
func (a *attachment) isClosed() bool {
	return a.declared.GetSandboxId() == "" || a.declared.GetClosedBecause() != ""
}

func (a *attachment) describe() *agentv1.Attachment {
	mode := a.declared.GetMode()
	return &agentv1.Attachment{
		Sandbox: a.declared.GetSandbox(), Cgroup: string(a.cgroup), Unit: a.unit().Name,
		Learning: runmode.Learns(mode),
	}
}

func (l layout) declarationFile(id bpf.RunID) string {
	return filepath.Join(l.instance.Attachments(), fmt.Sprintf("%x", id))
}

// keptSandboxFile is a lasting copy of sandboxFile, which a sandbox has while something is attached to it.
func (l layout) keptSandboxFile(id string) string {
	return filepath.Join(l.instance.Attachments(), "sandboxes", fmt.Sprintf("%x", id))
}

func (l layout) receiptOf(id bpf.RunID) bpf.Receipt { return bpf.ReceiptOf(l.instance.Pins(), id) }

func (l layout) dropInOf(a *attachment) systemd.DropIn {
	instance := sha256.Sum256([]byte(l.instance.Data))
	return systemd.DropIn{Unit: a.unit(), Key: fmt.Sprintf("%.4x%x", instance, a.id)}
}

// keeperName is that of the child which keeps a top-level cgroup from being removed.
func (l layout) keeperName() string { return l.instance.Cgroup() + ".keep" }

func (l layout) declare(a *attachment) error {
	return state.SaveDurably(l.declarationFile(a.id), a.declared)
}

// idsIn returns the numbers that the files of a folder are named by.
func idsIn(folder string, base int) (ids []uint64) {
	entries, _ := os.ReadDir(folder)
	for _, entry := range entries {
		if id, err := strconv.ParseUint(entry.Name(), base, 64); err == nil {
			ids = append(ids, id)
		}
	}
	return ids
}

func (l layout) hasAttachments() bool {
	return len(idsIn(l.instance.Attachments(), 16))+len(idsIn(l.undeclared(), 10)) > 0
}

// attachments reads the declarations. For one that cannot be read, the cgroup is known for as long as it has its hooks.
func (l layout) attachments() (map[bpf.RunID]*attachment, error) {
	if err := l.declareEarlier(); err != nil {
		return nil, err
	}
	found := map[bpf.RunID]*attachment{}
	for _, number := range idsIn(l.instance.Attachments(), 16) {
		id, declared := bpf.RunID(number), &state.Attachment{}
		problem := state.Load(l.declarationFile(id), declared)
		if problem != nil {
			declared = &state.Attachment{Cgroup: []byte(l.receiptOf(id).Cgroup())}
		}
		a := &attachment{id: id, declared: declared}
		if len(declared.GetCgroup()) > 1 {
			a = l.newAttachment(l.hierarchy.Child(string(declared.GetCgroup())), declared)
		}
		a.problem, found[id] = problem, a
	}
	return found, nil
}

// undeclared is where the first release has a file for each attached cgroup, named by its id.
func (l layout) undeclared() string { return filepath.Join(l.instance.Runtime, "attached") }

// declareEarlier turns the attachments of the first release into declarations, which are closed.
func (l layout) declareEarlier() error {
	for _, id := range idsIn(l.undeclared(), 10) {
		target, err := l.hierarchy.ByID(id)
		if err != nil || !bpf.HasPins(l.instance.Pins()) || target == l.hierarchy {
			continue // it is gone
		}
		a := l.newAttachment(target, &state.Attachment{ClosedBecause: "an earlier version of openshell has attached it"})
		if err := l.declare(a); err != nil {
			return err
		}
	}
	return os.RemoveAll(l.undeclared())
}

// undeclare removes all that is stored of an attachment, and all that it has outside the maps. others are those that stay.
// The declaration goes last, so that a failure can be mended by another try.
func (l layout) undeclare(ctx context.Context, a *attachment, others map[bpf.RunID]*attachment) error {
	if a.unit().Name != "" {
		if err := l.dropInOf(a).Remove(ctx); err != nil {
			return err
		}
	}
	if a.cgroup != "" {
		a.top.Unmark(a.cgroup)
	}
	if a.cgroup != "" && !sharesTop(a, others) {
		if err := a.top.Release(l.keeperName()); err != nil {
			return err
		}
	}
	if a.declared.GetIsParent() {
		_ = a.cgroup.Remove() // it stays if it has containers
	}
	return cmp.Or(l.forgetSandbox(a, others), removeIfThere(string(l.receiptOf(a.id))), removeIfThere(l.declarationFile(a.id)))
}

func sharesTop(a *attachment, others map[bpf.RunID]*attachment) bool {
	for _, other := range others {
		if other != a && other.top == a.top {
			return true
		}
	}
	return false
}

// forgetSandbox removes the lasting copy of an attachment's sandbox, unless another needs it.
func (l layout) forgetSandbox(a *attachment, others map[bpf.RunID]*attachment) error {
	id := a.declared.GetSandboxId()
	for _, other := range others {
		if other != a && other.declared.GetSandboxId() == id {
			return nil
		}
	}
	if id == "" {
		return nil
	}
	return removeIfThere(l.keptSandboxFile(id))
}

func removeIfThere(path string) error {
	if err := os.Remove(path); !errors.Is(err, fs.ErrNotExist) {
		return err
	}
	return nil
}

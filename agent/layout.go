package agent

import (
	"encoding/gob"
	"errors"
	"fmt"
	"io/fs"
	"os"
	"path/filepath"
	"slices"

	"github.com/openshell/openshell/bpf"
	"github.com/openshell/openshell/internal/cgroup"
	"github.com/openshell/openshell/internal/instance"
	"github.com/openshell/openshell/internal/supervisor"
)

// A layout names what an agent leaves in the kernel and in the runtime folder.
// All of it outlives the agent, and none of it a reboot.
type layout struct {
	instance instance.Instance
	// hierarchy is the cgroup2 mount, and root the instance's cgroup in it.
	hierarchy, root cgroup.Group
}

func newLayout(inst instance.Instance) (layout, error) {
	hierarchy, err := cgroup.Root()
	return layout{inst, hierarchy, hierarchy.Child(inst.Cgroup())}, err
}

// The hooks are on commands. Supervisors are beside it, so that they are in no program's ancestry.
func (l layout) commands() cgroup.Group    { return l.root.Child("runs") }
func (l layout) supervisors() cgroup.Group { return l.root.Child("supervisors") }

func (l layout) runFolder(id string) string { return filepath.Join(l.instance.Runs(), id) }
func (l layout) runFile(id string) string   { return filepath.Join(l.runFolder(id), "record") }
func (l layout) policies() string           { return filepath.Join(l.instance.Runtime, "policies") }
func (l layout) policyFile(id string) string {
	return filepath.Join(l.policies(), fmt.Sprintf("%x", id))
}

func (l layout) authorityFile(id string) string { return l.policyFile(id) + ".authority" }

func (l layout) attached() string { return filepath.Join(l.instance.Runtime, "attached") }
func (l layout) attachmentFile(id bpf.RunID) string {
	return filepath.Join(l.attached(), fmt.Sprint(id))
}

func (l layout) attachments() map[bpf.RunID]attachment {
	records := map[bpf.RunID]attachment{}
	entries, _ := os.ReadDir(l.attached())
	for _, entry := range entries {
		if record, err := restore[attachment](filepath.Join(l.attached(), entry.Name())); err == nil {
			records[record.ID] = record
		}
	}
	return records
}

func (l layout) runIDs() []string {
	entries, _ := os.ReadDir(l.instance.Runs())
	ids := l.commands().Children()
	for _, entry := range entries {
		ids = append(ids, entry.Name())
	}
	slices.Sort(ids)
	return slices.Compact(ids)
}

func (l layout) liveRuns() int {
	return len(slices.DeleteFunc(l.runIDs(), func(id string) bool { return !supervisor.Alive(l.runFolder(id)) }))
}

func (l layout) attach(onDenial func(bpf.Denial)) (*bpf.Hooks, error) {
	if err := supervisor.CheckKernel(); err != nil {
		return nil, err
	}
	// Pins without their cgroup hold links that lead nowhere.
	if len(l.commands().Children())+len(l.attachments()) == 0 {
		if err := l.remove(); err != nil {
			return nil, err
		}
	}
	if err := errors.Join(l.commands().Create(), makeFolder(l.instance.Runs(), 0o711), makeFolder(l.policies(), 0o700), makeFolder(l.attached(), 0o700)); err != nil {
		return nil, err
	}
	if err := l.commands().CheckKill(); err != nil {
		return nil, err
	}
	hooks, err := bpf.Attach(string(l.commands()), l.instance.Pins(), onDenial)
	if !errors.Is(err, bpf.ErrOtherVersion) {
		return hooks, err
	}
	if l.liveRuns()+len(l.attachments()) > 0 {
		return nil, fmt.Errorf("%w; wait for them, or end and detach them with: openshell down", err)
	}
	if err := l.remove(); err != nil {
		return nil, err
	}
	return l.attach(onDenial)
}

// makeFolder ignores the umask.
func makeFolder(path string, mode fs.FileMode) error {
	return errors.Join(os.MkdirAll(path, mode), os.Chmod(path, mode))
}

// endRun kills the supervisor first, so that the caller hears that the run was ended from outside.
func (l layout) endRun(id string) error {
	return errors.Join(l.supervisors().Child(id).Destroy(), l.commands().Child(id).Destroy())
}

func (l layout) removeIfIdle() error {
	if len(l.runIDs())+len(l.attachments()) > 0 {
		return nil
	}
	return l.remove()
}

// remove keeps the hooks unless every process is gone.
func (l layout) remove() error {
	if err := errors.Join(l.supervisors().Destroy(), l.root.Destroy()); err != nil {
		return err
	}
	for _, record := range l.attachments() {
		record.Cgroup.Unmark()
	}
	return errors.Join(bpf.Detach(l.instance.Pins()), os.RemoveAll(l.instance.Runs()), os.RemoveAll(l.policies()), os.RemoveAll(l.attached()))
}

// Purge ends the runs of an instance that has no agent, and removes its cgroups and pins.
func Purge(inst instance.Instance) (runsEnded int, err error) {
	l, err := newLayout(inst)
	if err != nil {
		return 0, err
	}
	runsEnded = l.liveRuns()
	return runsEnded, l.remove()
}

// save replaces a file whole, so that a kill leaves the old one or the new.
func save[T any](path string, value T) error {
	file, err := os.CreateTemp(filepath.Dir(path), "new")
	if err != nil {
		return err
	}
	if err = errors.Join(gob.NewEncoder(file).Encode(value), file.Close()); err == nil {
		err = os.Rename(file.Name(), path)
	}
	if err != nil {
		os.Remove(file.Name())
	}
	return err
}

func restore[T any](path string) (value T, err error) {
	file, err := os.Open(path)
	if err != nil {
		return value, err
	}
	defer file.Close()
	err = gob.NewDecoder(file).Decode(&value)
	return value, err
}

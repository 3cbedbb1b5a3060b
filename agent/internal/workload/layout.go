package workload

import (
	"errors"
	"fmt"
	"io/fs"
	"os"
	"path/filepath"
	"slices"
	"strconv"

	"github.com/openshell/openshell/agent/internal/state"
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
func (l layout) answers() string            { return filepath.Join(l.instance.Runtime, "answers") }
func (l layout) sandboxFile(id string) string {
	return filepath.Join(l.policies(), fmt.Sprintf("%x", id))
}

func (l layout) attached() string { return filepath.Join(l.instance.Runtime, "attached") }
func (l layout) attachmentFile(id bpf.RunID) string {
	return filepath.Join(l.attached(), fmt.Sprint(id))
}

// attachedIDs goes by the names of the records, so it also has those that cannot be read.
func (l layout) attachedIDs() (ids []bpf.RunID) {
	entries, _ := os.ReadDir(l.attached())
	for _, entry := range entries {
		if id, err := strconv.ParseUint(entry.Name(), 10, 64); err == nil {
			ids = append(ids, bpf.RunID(id))
		}
	}
	return ids
}

func (l layout) attachments() (map[bpf.RunID]*attachment, error) {
	found := map[bpf.RunID]*attachment{}
	for _, id := range l.attachedIDs() {
		var saved state.Attachment
		problem := state.Load(l.attachmentFile(id), &saved)
		if problem == nil {
			found[id] = &attachment{
				id: id, cgroup: cgroup.Group(saved.GetCgroup()),
				sandbox: saved.GetSandbox(), runID: saved.GetRunId(), isLearning: saved.GetLearning(),
			}
			continue
		}
		group, err := findCgroup(l.hierarchy, uint64(id))
		if err != nil {
			return nil, fmt.Errorf("find an attached cgroup: %w", err)
		}
		found[id] = &attachment{id: id, cgroup: group, problem: problem}
	}
	return found, nil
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

// openHooks creates the cgroups, folders and maps, or takes over those that are there.
func (l layout) openHooks() (*bpf.Hooks, error) {
	if err := supervisor.CheckKernel(); err != nil {
		return nil, err
	}
	// Pins without their cgroup hold links that lead nowhere.
	if len(l.commands().Children())+len(l.attachedIDs()) == 0 {
		if err := l.remove(); err != nil {
			return nil, err
		}
	}
	if err := l.commands().Create(); err != nil {
		return nil, err
	}
	if err := l.commands().CheckKill(); err != nil {
		return nil, err
	}
	for folder, mode := range l.folders() {
		if err := makeFolder(folder, mode); err != nil {
			return nil, err
		}
	}
	return bpf.Open(string(l.commands()), l.instance.Pins())
}

func (l layout) folders() map[string]fs.FileMode {
	return map[string]fs.FileMode{l.instance.Runs(): 0o711, l.policies(): 0o700, l.attached(): 0o700, l.answers(): 0o700}
}

// makeFolder ignores the umask.
func makeFolder(path string, mode fs.FileMode) error {
	if err := os.MkdirAll(path, mode); err != nil {
		return err
	}
	return os.Chmod(path, mode)
}

// endRun kills the supervisor first, so that the caller hears that the run was ended from outside.
func (l layout) endRun(id string) error {
	supervisorErr := l.supervisors().Child(id).Destroy()
	commandErr := l.commands().Child(id).Destroy() // also if the supervisor is stuck
	return errors.Join(supervisorErr, commandErr)
}

// endCommand is like endRun, but does not wait for the supervisor, whose namespaces take the kernel some milliseconds to remove.
func (l layout) endCommand(id string) error {
	supervisorErr := l.supervisors().Child(id).Kill()
	return errors.Join(supervisorErr, l.commands().Child(id).Destroy())
}

func (l layout) removeIfIdle() error {
	if len(l.runIDs())+len(l.attachedIDs()) > 0 {
		return nil
	}
	return l.remove()
}

// remove keeps the hooks unless every process is gone.
func (l layout) remove() error {
	supervisorsErr := l.supervisors().Destroy()
	if err := l.root.Destroy(); err != nil {
		return errors.Join(supervisorsErr, err)
	}
	attached, err := l.attachments()
	if err != nil {
		return err
	}
	for _, a := range attached {
		if a.exists() {
			a.cgroup.Unmark()
		}
	}
	if err := bpf.Unpin(l.instance.Pins()); err != nil {
		return err
	}
	for folder := range l.folders() {
		if err := os.RemoveAll(folder); err != nil {
			return err
		}
	}
	return nil
}

// Purge ends the runs of an instance that has no agent, and removes its cgroups and pins.
func Purge(inst instance.Instance) (runsEnded int, err error) {
	l, err := newLayout(inst)
	if err != nil {
		return 0, err
	}
	runsEnded = l.liveRuns()
	return runsEnded, errors.Join(finishGuards(l), l.remove())
}

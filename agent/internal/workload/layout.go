package workload

import (
	"context"
	"errors"
	"fmt"
	"io/fs"
	"os"
	"path/filepath"
	"slices"

	"github.com/openshell/openshell/bpf"
	"github.com/openshell/openshell/internal/cgroup"
	"github.com/openshell/openshell/internal/confine"
	"github.com/openshell/openshell/internal/instance"
	"github.com/openshell/openshell/internal/supervisor"
	agentv1 "github.com/openshell/openshell/proto/openshell/agent/v1"
)

// A layout names what an agent leaves in the kernel and in the runtime folder.
// All of it outlives the agent. Only the declarations of attachments, and the policies that they need, outlast a reboot.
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

// stagingOpener returns what opens the staging that a run's supervisor holds, or nil if that has ended.
func (l layout) stagingOpener(id string) func() (*confine.Staging, error) {
	pids := l.supervisors().Child(id).Processes()
	if len(pids) == 0 {
		return nil
	}
	return func() (*confine.Staging, error) { return supervisor.StagingOf(pids[0]) }
}

// openHooks creates the cgroups, folders and maps, or takes over those that are there.
func (l layout) openHooks() (*bpf.Hooks, error) {
	if err := supervisor.CheckKernel(); err != nil {
		return nil, err
	}
	// Pins without their cgroup hold links that lead nowhere.
	var err error
	switch hasWorkloads := l.hasAttachments() && bpf.HasPins(l.instance.Pins()); {
	case !hasWorkloads && len(l.commands().Children()) == 0:
		err = l.remove()
	case !l.commands().IsCgroup():
		err = bpf.UnpinFromRuns(l.instance.Pins())
	}
	if err != nil {
		return nil, err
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
	return map[string]fs.FileMode{l.instance.Runs(): 0o711, l.policies(): 0o700, l.answers(): 0o700}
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
	if len(l.runIDs()) > 0 || l.hasAttachments() {
		return nil
	}
	return l.remove()
}

// remove keeps the hooks unless every command is gone. It opens the attached workloads.
func (l layout) remove() error {
	supervisorsErr := l.supervisors().Destroy()
	if err := l.root.Destroy(); err != nil {
		return errors.Join(supervisorsErr, err)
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

// endCommands ends every run that is not an attached workload's, for an instance that has no agent.
func (l layout) endCommands() (err error) {
	for _, id := range l.commands().Children() {
		err = errors.Join(err, l.endRun(id), os.RemoveAll(l.runFolder(id)))
	}
	return err
}

// Declared returns the attachments of an instance that has no agent.
func Declared(inst instance.Instance) (list []*agentv1.Attachment, err error) {
	l, err := newLayout(inst)
	if err != nil {
		return nil, err
	}
	attached, err := l.attachments()
	for _, a := range attached {
		list = append(list, a.describe())
	}
	return sortedByCgroup(list), err
}

// Purge ends the commands of an instance that has no agent, and removes its cgroups and pins.
// Unless it is told to detach, attached workloads stay closed, and keep the pins.
func Purge(ctx context.Context, inst instance.Instance, detach bool) (runsEnded int, err error) {
	l, err := newLayout(inst)
	if err != nil {
		return 0, err
	}
	attached, err := l.attachments()
	if err != nil {
		return 0, err
	}
	runsEnded, err = l.liveRuns(), finishGuards(l)
	if len(attached) > 0 && !detach {
		return runsEnded, errors.Join(err, l.endCommands())
	}
	for id, a := range attached {
		if failure := l.undeclare(ctx, a, attached); failure != nil {
			return runsEnded, errors.Join(err, failure)
		}
		delete(attached, id)
	}
	return runsEnded, errors.Join(err, l.remove())
}

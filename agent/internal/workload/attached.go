package workload

import (
	"cmp"
	"errors"
	"fmt"
	"os"
	"slices"
	"sync"

	"github.com/openshell/openshell/agent/internal/state"
	"github.com/openshell/openshell/bpf"
	"github.com/openshell/openshell/internal/cgroup"
	agentv1 "github.com/openshell/openshell/proto/openshell/agent/v1"
)

// An attachment is a cgroup that has the hooks on it. It outlasts its run, without which it is denied everything.
type attachment struct {
	id     bpf.RunID
	cgroup cgroup.Group
	// sandbox is a name. It and runID are empty if the record could not be read.
	sandbox, runID string
	isLearning     bool
	// problem says why it was not taken over, or is nil.
	problem error
}

func (a *attachment) exists() bool {
	id, err := a.cgroup.ID()
	return err == nil && bpf.RunID(id) == a.id
}

func (a *attachment) record() *state.Attachment {
	return &state.Attachment{CgroupId: uint64(a.id), Cgroup: []byte(a.cgroup), Sandbox: a.sandbox, RunId: a.runID, Learning: a.isLearning}
}

// attachments are those of an instance. They are safe for concurrent use.
type attachments struct {
	env *shared

	// mu lets one cgroup be attached or detached at a time. No connection waits for it.
	mu       sync.Mutex
	byID     map[bpf.RunID]*attachment
	networks networks
}

func loadAttachments(env *shared) (*attachments, error) {
	saved, err := env.layout.attachments()
	if err != nil {
		return nil, err
	}
	return &attachments{env: env, byID: saved, networks: networks{capture: env.capture, entered: map[uint64]func(){}}}, nil
}

func (t *attachments) hasRun(id string) bool {
	t.mu.Lock()
	defer t.mu.Unlock()
	for _, a := range t.byID {
		if a.runID == id {
			return true
		}
	}
	return false
}

// takeOver puts this build's hooks on the cgroups whose runs have been resumed. The others keep those that they have.
func (t *attachments) takeOver() {
	t.reconcile()
	t.mu.Lock()
	defer t.mu.Unlock()
	for _, a := range t.byID {
		t.env.warn("cgroup not marked", a.cgroup.Mark())
		if r := t.env.runs.find(a.runID); r == nil {
			a.problem = cmp.Or(a.problem, errors.New("its run was not resumed"))
		} else if err := t.env.hooks.Attach(string(a.cgroup), a.id); err != nil {
			a.problem = err
			r.kill()
		}
		if a.problem != nil {
			t.env.Logger.Error(t.warning(a))
		}
	}
}

func (t *attachments) warning(a *attachment) string {
	remedy := t.env.CommandLine("sandbox", "attach", "--name", cmp.Or(a.sandbox, "NAME"), "--cgroup", string(a.cgroup))
	return fmt.Sprintf("the cgroup %s has no network, because the daemon could not take it over: %v; attach it again with: sudo %s",
		a.cgroup, a.problem, remedy)
}

func (t *attachments) warnings() (warnings []string) {
	t.mu.Lock()
	defer t.mu.Unlock()
	for _, a := range t.byID {
		if a.problem != nil {
			warnings = append(warnings, t.warning(a))
		}
	}
	return warnings
}

func (t *attachments) describe(a *attachment) *agentv1.Attachment {
	r := t.env.runs.find(a.runID)
	return &agentv1.Attachment{Sandbox: a.sandbox, Cgroup: string(a.cgroup), Learning: a.isLearning, Sealed: r == nil || r.isSealed.Load()}
}

func (t *attachments) list() (list []*agentv1.Attachment) {
	t.mu.Lock()
	defer t.mu.Unlock()
	for _, a := range t.byID {
		list = append(list, t.describe(a))
	}
	slices.SortFunc(list, func(x, y *agentv1.Attachment) int { return cmp.Compare(x.GetCgroup(), y.GetCgroup()) })
	return list
}

// detachIf goes on after a failure, and returns those that it has chosen.
func (t *attachments) detachIf(isChosen func(*attachment) bool) (detached []*agentv1.Attachment, err error) {
	t.mu.Lock()
	defer t.mu.Unlock()
	for _, a := range t.byID {
		if isChosen(a) {
			detached = append(detached, t.describe(a))
			err = errors.Join(err, t.detach(a))
		}
	}
	return detached, err
}

func (t *attachments) detach(a *attachment) error {
	if err := t.env.hooks.Detach(a.id); err != nil {
		return err
	}
	if a.exists() {
		a.cgroup.Unmark()
	}
	if r := t.env.runs.find(a.runID); r != nil {
		r.detach()
	}
	delete(t.byID, a.id)
	t.env.Logger.Info("cgroup detached", "sandbox", a.sandbox, "cgroup", a.cgroup, "exists", a.exists())
	return os.RemoveAll(t.env.layout.attachmentFile(a.id))
}

// reconcile forgets the cgroups that are gone, and follows the others into their network namespaces.
// It does nothing while a cgroup is being attached.
func (t *attachments) reconcile() {
	if !t.mu.TryLock() {
		return
	}
	defer t.mu.Unlock()
	for _, a := range t.byID {
		if !a.exists() {
			t.env.warn("cgroup not detached", t.detach(a))
		}
	}
	_ = t.serveNetworks(nil)
}

// serveNetworks returns why one attachment's namespaces cannot be served. Until they can, it has no network there.
func (t *attachments) serveNetworks(of *attachment) (failure error) {
	wanted := map[uint64]bool{}
	for _, a := range t.byID {
		for network, pid := range foreignNetworks(processesOf(a.cgroup)) {
			wanted[network] = true
			if err := t.networks.enter(network, pid); err != nil && a == of {
				failure = fmt.Errorf("serve the network namespace of process %d, whose loopback must be up: %w", pid, err)
			}
		}
	}
	t.networks.leaveAllBut(wanted)
	return failure
}

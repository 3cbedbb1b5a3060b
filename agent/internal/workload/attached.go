package workload

import (
	"cmp"
	"context"
	"errors"
	"fmt"
	"os"
	"slices"
	"sync"
	"time"

	"google.golang.org/protobuf/proto"

	"github.com/openshell/openshell/agent/internal/state"
	"github.com/openshell/openshell/bpf"
	"github.com/openshell/openshell/internal/osthread"
	agentv1 "github.com/openshell/openshell/proto/openshell/agent/v1"
)

// attachments are those of an instance. They are safe for concurrent use.
type attachments struct {
	env *shared

	// changing lets one cgroup be attached or detached at a time. No connection and no status waits for it.
	changing sync.Mutex
	// mu guards byID, and the hooked and problem of each. They are written only under changing too.
	mu   sync.Mutex
	byID map[bpf.RunID]*attachment
	// nextRetry is when the hooks that could not be put in place are tried again. It is guarded by changing.
	nextRetry time.Time
	// noFamilyGuard says why packet sockets are open, or is nil. It is guarded by changing.
	noFamilyGuard error
}

var errLostSockets = errors.New("this version of openshell cannot read the states of its sockets")

// update changes what mu guards.
func (t *attachments) update(change func()) {
	t.mu.Lock()
	defer t.mu.Unlock()
	change()
}

// declares reports whether a run's record is that of an attachment as it is declared now.
func (t *attachments) declares(record *state.Run) bool {
	t.mu.Lock()
	defer t.mu.Unlock()
	a := t.byID[bpf.RunID(record.GetCgroupId())]
	return a != nil && !a.isClosed() && a.declared.GetSandboxId() == record.GetSandboxId() && proto.Equal(a.declared.GetMode(), record.GetMode())
}

// takeOver puts each attachment in force, as after a reboot. Those whose runs were not resumed get new ones, which need no gateway.
func (t *attachments) takeOver(open func(id, name string) (lease, error)) {
	t.changing.Lock()
	defer t.changing.Unlock()
	for _, a := range t.byID {
		problem := cmp.Or(a.problem, t.closeIfSocketsAreLost(a))
		if problem == nil && !a.isClosed() {
			problem = t.ensureRun(a, open)
		}
		if a.cgroup != "" {
			problem = cmp.Or(t.hook(a), problem)
		}
		t.update(func() { a.problem = problem })
		if warning := t.warning(a); warning != "" {
			t.env.Logger.Error(warning)
		}
	}
	for _, a := range t.byID {
		if r := t.env.runs.inCgroup(a.id); r != nil {
			t.notePeers(a, r)
		}
	}
}

// closeIfSocketsAreLost closes an attachment whose sockets this build's hooks would take for ones from before it was attached.
func (t *attachments) closeIfSocketsAreLost(a *attachment) error {
	top, _ := a.top.ID()
	if !t.env.hooks.LostSockets || a.isClosed() || !t.env.hooks.HasEarlierHooks(bpf.TopID(top)) {
		return nil
	}
	a.declared.ClosedBecause = errLostSockets.Error()
	return t.env.layout.declare(a)
}

func (t *attachments) ensureRun(a *attachment, open func(id, name string) (lease, error)) error {
	if r := t.env.runs.inCgroup(a.id); r != nil {
		return r.sandbox.keep()
	}
	owner, err := open(a.declared.GetSandboxId(), a.declared.GetSandbox())
	if err != nil {
		return err
	}
	t.env.warn("policy not saved", owner.keep())
	_, err = t.openRun(a, owner)
	return err
}

// openRun takes over the lease. The run must be supervised, unless this fails.
func (t *attachments) openRun(a *attachment, owner lease) (*run, error) {
	pid := os.Getpid() // a service that is yet to start will have the host's resolv.conf
	if pids := processesOf(a.cgroup); len(pids) > 0 && !a.declared.GetIsParent() {
		pid = pids[0]
	}
	search := searchOf(pid)
	r, err := openRun(owner, nil, &state.Run{
		Id: newRunID(), SandboxId: owner.id, CgroupId: uint64(a.id), Mode: a.declared.GetMode(), Attached: true,
		SearchDomains: state.Bytes(search.Domains), SearchDots: int32(search.Dots),
	})
	if err != nil {
		return nil, err
	}
	if err = os.Mkdir(t.env.layout.runFolder(r.id), 0o700); err == nil {
		err = r.save()
	}
	if err != nil {
		r.discard()
		return nil, err
	}
	return r, nil
}

// hook puts the hooks on an attachment's top-level cgroup, which it makes if that is missing, and keeps from being removed.
// A closed attachment keeps those of an earlier build, which know its sockets.
func (t *attachments) hook(a *attachment) error {
	env := t.env
	if err := a.top.Create(); err != nil {
		return err
	}
	if a.names[0] != "system.slice" { // which systemd never removes
		if err := a.top.Keep(env.layout.keeperName()); err != nil {
			return err
		}
	}
	id, err := a.top.ID()
	if err != nil {
		return err
	}
	top := bpf.TopID(id)
	if err := a.top.Mark(a.cgroup); err != nil {
		return err
	}
	if err := env.hooks.Attach(bpf.Attached{Top: top, Names: a.names[1:]}, a.id); err != nil {
		return err
	}
	if !a.isClosed() || !env.hooks.HasEarlierHooks(top) {
		if err := env.hooks.HookTop(string(a.top), top); err != nil {
			return err
		}
	}
	t.noFamilyGuard = env.hooks.GuardFamilies()
	t.update(func() { a.hooked = top })
	return env.layout.receiptOf(a.id).Write(string(a.declared.GetCgroup()))
}

// notePeers makes the containers that are running already reachable for those that come later.
func (t *attachments) notePeers(a *attachment, r *run) {
	for _, path := range networksOf(a.cgroup) {
		namespace, err := os.Open(path)
		if err != nil {
			continue // it has just ended
		}
		t.env.warn("container's addresses not read", osthread.InNetwork(namespace, func() error { return t.env.hooks.NotePeers(r.sandbox.kernelID) }))
		namespace.Close()
	}
}

// isHooked reports whether the cgroup that has the hooks is still the one at its path.
func (a *attachment) isHooked() bool {
	id, err := a.top.ID()
	return err == nil && a.hooked == bpf.TopID(id)
}

// reconcile puts back the hooks of a top-level cgroup that was removed in spite of its keeper, and tries those again that have failed.
// It does nothing while a cgroup is being attached.
func (t *attachments) reconcile() {
	const retryPause = 30 * time.Second
	if !t.changing.TryLock() {
		return
	}
	defer t.changing.Unlock()
	isRetryDue := time.Now().After(t.nextRetry)
	for _, a := range t.byID {
		if a.cgroup == "" || a.isHooked() || (a.hooked == 0 && !isRetryDue) {
			continue
		}
		t.env.Logger.Error("an attached cgroup is without its hooks", "sandbox", a.declared.GetSandbox(), "cgroup", a.cgroup)
		t.env.warn("receipt not removed", removeIfThere(string(t.env.layout.receiptOf(a.id))))
		t.env.warn("hooks not removed", t.env.hooks.UnhookTop(a.hooked))
		t.update(func() { a.hooked = 0 })
		problem := t.hook(a)
		t.update(func() { a.problem = problem })
		t.nextRetry = time.Now().Add(retryPause)
	}
}

// describe says whether an attachment is in force. Its caller holds a lock.
func (t *attachments) describe(a *attachment) *agentv1.Attachment {
	described, r := a.describe(), t.env.runs.inCgroup(a.id)
	hasRun := r != nil && !r.isSealed.Load()
	isHooked := a.isHooked()
	described.InForce, described.Sealed = isHooked && hasRun, isHooked && !hasRun
	switch {
	case described.GetInForce():
	case a.problem != nil:
		described.Problem = a.problem.Error()
	case described.GetSealed():
		described.Problem = cmp.Or(a.declared.GetClosedBecause(), "it has lost its policy")
	default:
		described.Problem = "its cgroup has lost the hooks"
	}
	return described
}

// warning returns "" for an attachment that is in force. Its caller holds a lock.
func (t *attachments) warning(a *attachment) string {
	described := t.describe(a)
	remedy := t.env.CommandLine("sandbox", "attach", "--name", cmp.Or(described.GetSandbox(), "NAME"), "--cgroup", cmp.Or(described.GetCgroup(), "PATH"))
	switch {
	case described.GetInForce():
		return ""
	case a.cgroup == "":
		return fmt.Sprintf("a cgroup is not confined, because %s cannot be read: %s; attach it again with: sudo %s",
			t.env.layout.declarationFile(a.id), described.GetProblem(), remedy)
	case described.GetSealed():
		return fmt.Sprintf("the cgroup %s has no network: %s; attach it again with: sudo %s", a.cgroup, described.GetProblem(), remedy)
	}
	return fmt.Sprintf("the cgroup %s is not confined: %s; attach it again with: sudo %s", a.cgroup, described.GetProblem(), remedy)
}

func (t *attachments) warnings() (warnings []string) {
	t.mu.Lock()
	defer t.mu.Unlock()
	for _, a := range t.byID {
		if warning := t.warning(a); warning != "" {
			warnings = append(warnings, warning)
		}
	}
	return warnings
}

func (t *attachments) list() (list []*agentv1.Attachment) {
	t.mu.Lock()
	defer t.mu.Unlock()
	for _, a := range t.byID {
		list = append(list, t.describe(a))
	}
	return sortedByCgroup(list)
}

func sortedByCgroup(list []*agentv1.Attachment) []*agentv1.Attachment {
	slices.SortFunc(list, func(x, y *agentv1.Attachment) int { return cmp.Compare(x.GetCgroup(), y.GetCgroup()) })
	return list
}

func (t *attachments) processesOf(id bpf.RunID) []int {
	t.mu.Lock()
	a := t.byID[id]
	t.mu.Unlock()
	if a == nil {
		return nil
	}
	return processesOf(a.cgroup)
}

// detachIf goes on after a failure, and returns those that it has chosen.
func (t *attachments) detachIf(ctx context.Context, isChosen func(*attachment) bool) (detached []*agentv1.Attachment, err error) {
	t.changing.Lock()
	defer t.changing.Unlock()
	for _, a := range t.byID {
		if isChosen(a) {
			detached = append(detached, a.describe())
			err = errors.Join(err, t.detach(ctx, a))
		}
	}
	return sortedByCgroup(detached), err
}

// detach opens nothing unless the declaration is gone, or the next agent would close the cgroup again.
func (t *attachments) detach(ctx context.Context, a *attachment) error {
	env := t.env
	top, _ := a.top.ID()
	if err := t.unhookOwn(a); err != nil {
		return err
	}
	if err := env.layout.undeclare(context.WithoutCancel(ctx), a, t.byID); err != nil {
		return err
	}
	t.update(func() { delete(t.byID, a.id) })
	err := env.hooks.Detach(a.id)
	if !sharesTop(a, t.byID) {
		err = errors.Join(err, env.hooks.UnhookTop(bpf.TopID(top)))
	}
	if len(t.byID) == 0 {
		err = errors.Join(err, env.hooks.UnguardFamilies())
	}
	if r := env.runs.inCgroup(a.id); r != nil {
		r.detach()
	}
	env.Logger.Info("cgroup detached", "sandbox", a.declared.GetSandbox(), "cgroup", a.cgroup)
	return err
}

// unhookOwn removes the hooks that the first release has put on an attached cgroup itself.
func (t *attachments) unhookOwn(a *attachment) error {
	id, err := a.cgroup.ID()
	if err != nil || a.cgroup == a.top {
		return nil //nolint:nilerr // a cgroup that is gone has no hooks
	}
	return t.env.hooks.UnhookTop(bpf.TopID(id))
}

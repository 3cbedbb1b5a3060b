package workload

import (
	"context"
	"errors"
	"fmt"

	"google.golang.org/grpc/codes"
	"google.golang.org/grpc/status"
	"google.golang.org/protobuf/proto"

	"github.com/openshell/openshell/agent/internal/state"
	"github.com/openshell/openshell/internal/cgroup"
	"github.com/openshell/openshell/internal/runmode"
	"github.com/openshell/openshell/internal/systemd"
	agentv1 "github.com/openshell/openshell/proto/openshell/agent/v1"
)

// Attach confines a cgroup that something else makes, until Detach. With no sandbox in the request, it only checks the cgroup.
func (m *Manager) Attach(ctx context.Context, callerPID int, request *agentv1.AttachCgroupRequest) (*agentv1.AttachCgroupResponse, error) {
	refuse := func(err error) error {
		return status.Errorf(codes.FailedPrecondition, "cannot attach %s: %v", request.GetCgroup(), err)
	}
	a, err := m.planAttachment(ctx, callerPID, request)
	if err != nil {
		return nil, refuse(err)
	}
	if request.GetSandboxId() == "" {
		return &agentv1.AttachCgroupResponse{}, nil
	}
	done, err := m.beginStart()
	if err != nil {
		return nil, err
	}
	defer done()
	owner, err := m.syncSandbox(ctx, request.GetSandboxId())
	if err != nil {
		return nil, err
	}
	a.declared.SandboxId, a.declared.Sandbox = owner.id, owner.name
	response, err := m.attachments.attach(ctx, a, owner)
	if err != nil {
		return nil, refuse(err)
	}
	m.env.Logger.Info("cgroup attached", "sandbox", owner.name, "cgroup", a.cgroup, "learning", response.GetAttachment().GetLearning())
	response.Processes, response.Authority = uint32(len(processesOf(a.cgroup))), owner.authority.PEM()
	response.Warnings = append(response.Warnings, m.warningsFor(ctx, a, response.GetProcesses() > 0)...)
	if owner.enforcer.Current().Engine.Inspects() {
		response.Warnings = append(response.Warnings,
			"endpoints with request rules fail over TLS until it trusts the sandbox's authority; see --write-authority")
	}
	return response, nil
}

// planAttachment returns one with no sandbox yet, or says why the cgroup cannot be attached, and what can.
func (m *Manager) planAttachment(ctx context.Context, callerPID int, request *agentv1.AttachCgroupRequest) (*attachment, error) {
	if _, err := runmode.Parse(request.GetMode(), m.env.Network.Site); err != nil {
		return nil, err
	}
	target, err := findWorkload(m.env.layout.hierarchy, request.GetCgroup(), callerPID)
	if err != nil {
		return nil, err
	}
	a := m.env.layout.newAttachment(target, &state.Attachment{Mode: request.GetMode(), IsParent: request.GetIsParent()})
	if a.declared.Mode == nil {
		a.declared.Mode = &agentv1.RunMode{}
	}
	if !target.IsCgroup() && !request.GetMayBeMissing() && !request.GetIsParent() && !m.attachments.has(a) {
		return nil, errors.New("it is not the folder of a cgroup, version 2")
	}
	otherWay := m.env.CommandLine("sandbox", "cgroup", "NAME")
	if a.unit().IsInNoSlice() {
		return nil, fmt.Errorf("it is in no slice, so only the root cgroup outlasts its restart, and that never gets hooks; "+
			"give it Slice=system.slice, or the slice that this prints: sudo %s", otherWay)
	}
	if a.unit().Name != "" && systemd.IsRunning() && !m.attachments.has(a) {
		if err := a.unit().CheckOrder(ctx); err != nil {
			return nil, fmt.Errorf("%w; attach a unit that starts later, or give the workload the parent that this prints: sudo %s", err, otherWay)
		}
	}
	return a, nil
}

// warningsFor says what an attachment does not protect.
func (m *Manager) warningsFor(ctx context.Context, a *attachment, hasProcesses bool) (warnings []string) {
	if hasProcesses {
		warnings = append(warnings, "sockets that were open already are not judged, and callers can still connect in")
	}
	warnings = append(warnings, "the guards of `run` are missing: files, Unix sockets, other processes and mounts are as open as they were, "+
		"and a workload with privileges can forge a program's path or leave its cgroup")
	switch unit := a.unit().Name; {
	case unit == "" || !systemd.IsRunning():
		warnings = append(warnings, "it is no unit of systemd, so nothing holds it back after a reboot; start the daemon before it")
	case !systemd.StartsDaemon(ctx):
		warnings = append(warnings, "after a reboot, "+unit+" does not start until the daemon has; have that start at boot with: "+
			"sudo systemctl enable openshell")
	}
	return warnings
}

func (t *attachments) has(a *attachment) bool {
	t.mu.Lock()
	defer t.mu.Unlock()
	return t.byID[a.id] != nil
}

// attach takes over the lease. If it fails, a cgroup that was attached before stays so.
func (t *attachments) attach(ctx context.Context, a *attachment, owner lease) (*agentv1.AttachCgroupResponse, error) {
	t.changing.Lock()
	defer t.changing.Unlock()
	earlier := t.byID[a.id]
	var err error
	if earlier != nil && t.describe(earlier).GetInForce() && isSame(earlier.declared, a.declared) { // its connections go on
		owner.release()
		a = earlier
	} else {
		err = t.replace(ctx, earlier, a, owner)
	}
	if err == nil && a.unit().Name != "" && systemd.IsRunning() {
		err = t.env.layout.dropInOf(a).Install(ctx, string(t.env.layout.receiptOf(a.id)), state.WriteDurably)
	}
	if err != nil && earlier == nil && t.byID[a.id] != nil {
		err = errors.Join(err, t.detach(ctx, a))
	}
	if err != nil {
		return nil, err
	}
	response := &agentv1.AttachCgroupResponse{Attachment: t.describe(a)}
	if t.noFamilyGuard != nil {
		response.Warnings = []string{"this kernel does not let openshell refuse packet sockets, so a process with CAP_NET_RAW gets past the policy; " +
			"start containers with --cap-drop NET_RAW, and units with CapabilityBoundingSet=~CAP_NET_RAW"}
		t.env.warn("packet sockets not guarded", t.noFamilyGuard)
	}
	return response, nil
}

func isSame(x, y *state.Attachment) bool {
	return x.GetSandboxId() == y.GetSandboxId() && proto.Equal(x.GetMode(), y.GetMode())
}

// replace puts an attachment in the place of an earlier one, which may be nil. The hooks stay on meanwhile, so a change opens nothing.
// The declaration is stored before the hooks go on, so that the next agent knows of every cgroup that has them.
func (t *attachments) replace(ctx context.Context, earlier, a *attachment, owner lease) error {
	if earlier != nil {
		a.hooked, a.declared.IsParent = earlier.hooked, a.declared.GetIsParent() || earlier.declared.GetIsParent()
	}
	if err := t.store(earlier, a, owner); err != nil {
		owner.release()
		return err
	}
	err := t.restart(ctx, a, owner, earlier != nil)
	t.update(func() { a.problem = err })
	return err
}

func (t *attachments) store(earlier, a *attachment, owner lease) error {
	if other := overlapOf(a); other != "" && (earlier == nil || other != a.cgroup) {
		return errors.New(string(other) + " is attached already")
	}
	err := owner.keep()
	if err == nil {
		err = t.env.layout.declare(a)
	}
	if err != nil {
		return errors.Join(err, t.env.layout.forgetSandbox(a, t.byID))
	}
	t.update(func() { t.byID[a.id] = a })
	if earlier != nil {
		t.env.warn("policy not removed", t.env.layout.forgetSandbox(earlier, t.byID))
	}
	return nil
}

// restart ends the run that an attachment has, and gives it a new one and its hooks. It takes over the lease.
func (t *attachments) restart(ctx context.Context, a *attachment, owner lease, wasAttached bool) error {
	if last := t.env.runs.inCgroup(a.id); last != nil {
		last.isSealed.Store(wasAttached)
		last.detach()
		select {
		case <-last.finished:
		case <-ctx.Done():
			owner.release()
			return ctx.Err()
		}
	}
	r, err := t.openRun(a, owner)
	if err != nil {
		return err
	}
	r.supervise()
	if err := t.hook(a); err != nil {
		r.kill()
		return err
	}
	t.notePeers(a, r)
	return t.unhookOwn(a)
}

// Detach ends the attachments of a sandbox, or one of them. One whose
// declaration could not be read has no known sandbox, so it goes by its path alone.
func (m *Manager) Detach(ctx context.Context, sandbox string, only cgroup.Group) ([]*agentv1.Attachment, error) {
	chosen := &attachment{}
	if root := m.env.layout.hierarchy; only != root && root.Holds(only) {
		chosen = m.env.layout.newAttachment(only, &state.Attachment{})
	}
	detached, err := m.attachments.detachIf(ctx, func(a *attachment) bool {
		name := a.declared.GetSandbox()
		if only == "" {
			return name == sandbox && sandbox != ""
		}
		if a.id == chosen.id && a.cgroup == "" {
			m.attachments.update(func() { *a = *chosen })
		}
		return a.id == chosen.id && (name == sandbox || name == "")
	})
	if err == nil && len(detached) == 0 {
		err = status.Errorf(codes.NotFound, "sandbox %.80q has no such cgroup attached on this host", sandbox)
	}
	return detached, err
}

package workload

import (
	"context"
	"errors"
	"os"
	"slices"

	"google.golang.org/grpc/codes"
	"google.golang.org/grpc/status"

	"github.com/openshell/openshell/agent/internal/state"
	"github.com/openshell/openshell/bpf"
	"github.com/openshell/openshell/internal/cgroup"
	"github.com/openshell/openshell/internal/runmode"
	agentv1 "github.com/openshell/openshell/proto/openshell/agent/v1"
)

var unprotected = []string{
	"sockets that were open already are not judged, and callers can still connect in",
	"the guards of `run` are missing: files, Unix sockets, other processes, mounts and packet sockets are as open as they were, " +
		"and a workload with privileges can forge a program's path or leave its cgroup",
	"this ends with the cgroup, so a unit or container that restarts is not confined until it is attached again",
}

// Attach confines a cgroup that something else has made. With no sandbox in the request, it only checks the cgroup.
func (m *Manager) Attach(ctx context.Context, callerPID int, request *agentv1.AttachCgroupRequest) (*agentv1.AttachCgroupResponse, error) {
	refuse := func(err error) error {
		return status.Errorf(codes.FailedPrecondition, "cannot attach %s: %v", request.GetCgroup(), err)
	}
	target, err := findWorkload(request.GetCgroup(), callerPID)
	if err != nil {
		return nil, refuse(err)
	}
	mode, err := runmode.Parse(request.GetMode(), m.env.Network.Site)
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
	a := &attachment{cgroup: target, sandbox: owner.name, runID: newRunID(), isLearning: mode.Learning != nil}
	if err := m.attachments.attach(ctx, a, owner, request.GetMode()); err != nil {
		return nil, refuse(err)
	}
	m.env.Logger.Info("cgroup attached", "sandbox", a.sandbox, "run", a.runID, "cgroup", target, "learning", a.isLearning)
	pids := processesOf(target)
	response := &agentv1.AttachCgroupResponse{
		Attachment: m.attachments.describe(a), Processes: uint32(len(pids)),
		Warnings: slices.Clone(unprotected), Authority: owner.authority.PEM(),
	}
	if len(foreignNetworks(pids)) > 0 {
		response.Warnings = append(response.Warnings,
			"it has a network namespace of its own, whose loopback stays open; what a rule allows is dialled from the host's")
	}
	if owner.enforcer.Current().Engine.Inspects() {
		response.Warnings = append(response.Warnings,
			"endpoints with request rules fail over TLS until it trusts the sandbox's authority; see --write-authority")
	}
	return response, nil
}

// attach takes over the lease. If it fails, a cgroup that was attached before stays closed.
func (t *attachments) attach(ctx context.Context, a *attachment, owner lease, mode *agentv1.RunMode) error {
	t.mu.Lock()
	defer t.mu.Unlock()
	wasAttached, err := t.endLastRun(ctx, a)
	if err != nil {
		owner.release()
		return err
	}
	setup := &state.Run{Id: a.runID, SandboxId: owner.id, CgroupId: uint64(a.id), Mode: mode, Attached: true}
	if pids := processesOf(a.cgroup); len(pids) > 0 {
		search := searchOf(pids[0])
		setup.SearchDomains, setup.SearchDots = state.Bytes(search.Domains), int32(search.Dots)
	}
	r, err := openRun(owner, nil, setup)
	if err != nil {
		return err
	}
	r.supervise()
	t.byID[a.id] = a
	err = t.putInForce(a, r)
	if err != nil && wasAttached {
		r.kill()
	} else if err != nil {
		err = errors.Join(err, t.detach(a))
	}
	return err
}

// putInForce saves the records before it attaches the hooks, so that the next agent knows of every cgroup that has them.
func (t *attachments) putInForce(a *attachment, r *run) error {
	if err := os.Mkdir(t.env.layout.runFolder(r.id), 0o700); err != nil {
		return err
	}
	if err := r.save(); err != nil {
		return err
	}
	if err := state.Save(t.env.layout.attachmentFile(a.id), a.record()); err != nil {
		return err
	}
	if err := a.cgroup.Mark(); err != nil {
		return err
	}
	if err := t.serveNetworks(a); err != nil {
		return err
	}
	return t.env.hooks.Attach(string(a.cgroup), a.id)
}

// endLastRun sets an attachment's id, and ends the run that its cgroup has. The hooks stay on meanwhile, so a change of mode opens nothing.
func (t *attachments) endLastRun(ctx context.Context, a *attachment) (wasAttached bool, err error) {
	id, err := a.cgroup.ID()
	if err != nil {
		return false, err
	}
	a.id = bpf.RunID(id)
	wasAttached = t.byID[a.id] != nil
	if other := overlapOf(a.cgroup); other != "" && !wasAttached {
		return false, errors.New(string(other) + " is attached already")
	}
	last := t.env.runs.inCgroup(a.id)
	if last == nil {
		return wasAttached, nil
	}
	last.isSealed.Store(wasAttached)
	last.detach()
	select {
	case <-last.finished:
		return wasAttached, nil
	case <-ctx.Done():
		return wasAttached, ctx.Err()
	}
}

// Detach takes the hooks off a sandbox's cgroups, or off one of them. A cgroup whose
// record could not be read has no known sandbox, so it goes by its path alone.
func (m *Manager) Detach(sandbox string, only cgroup.Group) ([]*agentv1.Attachment, error) {
	detached, err := m.attachments.detachIf(func(a *attachment) bool {
		if only == "" {
			return a.sandbox == sandbox && sandbox != ""
		}
		return a.cgroup == only && (a.sandbox == sandbox || a.sandbox == "")
	})
	if err == nil && len(detached) == 0 {
		err = status.Errorf(codes.NotFound, "sandbox %.80q has no such cgroup attached on this host", sandbox)
	}
	return detached, err
}

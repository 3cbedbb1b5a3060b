package agent

import (
	"context"
	"crypto/rand"
	"errors"
	"os"
	"slices"
	"strings"

	"google.golang.org/grpc/codes"
	"google.golang.org/grpc/status"
	"google.golang.org/protobuf/proto"

	"github.com/openshell/openshell/agent/internal/sandbox"
	"github.com/openshell/openshell/bpf"
	"github.com/openshell/openshell/internal/cgroup"
	"github.com/openshell/openshell/internal/door"
	"github.com/openshell/openshell/internal/peer"
	"github.com/openshell/openshell/internal/runmode"
	agentv1 "github.com/openshell/openshell/proto/openshell/agent/v1"
)

var unprotected = []string{
	"sockets that were open already are not judged, and callers can still connect in",
	"the guards of `run` are missing: files, Unix sockets, other processes, mounts and packet sockets are as open as they were, " +
		"and a workload with privileges can forge a program's path or leave its cgroup",
	"this ends with the cgroup, so a unit or container that restarts is not confined until it is attached again",
}

func rootCaller(ctx context.Context) (peer.Peer, error) {
	caller, err := door.Caller(ctx)
	if err == nil && caller.UID != 0 {
		err = status.Error(codes.PermissionDenied, "only root can attach and detach; use sudo")
	}
	return caller, err
}

// AttachCgroup implements the service.
func (a *Agent) AttachCgroup(ctx context.Context, request *agentv1.AttachCgroupRequest) (*agentv1.AttachCgroupResponse, error) {
	caller, err := rootCaller(ctx)
	if err != nil {
		return nil, err
	}
	refuse := func(err error) error {
		return status.Errorf(codes.FailedPrecondition, "cannot attach %s: %v", request.GetCgroup(), err)
	}
	mode, modeErr := runmode.Parse(request.GetMode(), a.config.Network)
	target, err := findWorkload(request.GetCgroup(), caller.PID)
	if err = errors.Join(err, modeErr); err != nil {
		return nil, refuse(err)
	} else if request.GetSandboxId() == "" {
		return &agentv1.AttachCgroupResponse{}, nil
	}
	a.starting.RLock()
	defer a.starting.RUnlock()
	if a.closing {
		return nil, status.Error(codes.Unavailable, "the agent is stopping")
	}
	owner, err := a.prepareSandbox(ctx, request.GetSandboxId())
	if err != nil {
		return nil, err
	}
	a.attached.Lock()
	defer a.attached.Unlock()
	record := attachment{Sandbox: owner.Name, Cgroup: target, Run: strings.ToLower(rand.Text()[:12]), Learning: mode.Learning != nil}
	if err := a.attach(ctx, &record, owner, request.GetMode()); err != nil {
		return nil, refuse(err)
	}
	a.config.Logger.Info("cgroup attached", "sandbox", owner.Name, "run", record.Run, "cgroup", target, "learning", record.Learning)
	pids := processesOf(target)
	response := &agentv1.AttachCgroupResponse{Attachment: a.describe(record), Processes: uint32(len(pids)), Warnings: slices.Clone(unprotected), Authority: owner.Authority.PEM()}
	if len(foreignNetworks(pids)) > 0 {
		response.Warnings = append(response.Warnings, "it has a network namespace of its own, whose loopback stays open; what a rule allows is dialled from the host's")
	}
	if owner.Revision().Engine.Inspects() {
		response.Warnings = append(response.Warnings, "endpoints with request rules fail over TLS until it trusts the sandbox's authority; see --write-authority")
	}
	return response, nil
}

// attach takes over the use of the sandbox. If it fails, a cgroup that was attached before stays sealed.
func (a *Agent) attach(ctx context.Context, record *attachment, owner *activeSandbox, mode *agentv1.RunMode) error {
	wasAttached, err := a.makeRoom(ctx, record)
	var run *sandbox.Run
	if err == nil {
		run, err = a.startAttached(*record, owner, mode)
	}
	if err != nil {
		a.letGo(owner)
		return err
	}
	a.attend(run, owner)
	a.attached.records[record.ID] = *record
	err = errors.Join(save(a.layout.runFile(run.ID), run.Record()), save(a.layout.attachmentFile(record.ID), *record), record.Cgroup.Mark(), a.serveNetworks(record.ID))
	if err == nil {
		err = a.registry.Hooks.Cover(string(record.Cgroup), record.ID)
	}
	if err != nil && !wasAttached {
		err = errors.Join(err, a.detach(*record))
	}
	return err
}

// makeRoom ends the cgroup's last run. The hooks stay on meanwhile, so a change of mode opens nothing.
func (a *Agent) makeRoom(ctx context.Context, record *attachment) (wasAttached bool, err error) {
	id, err := record.Cgroup.ID()
	if record.ID = bpf.RunID(id); err != nil {
		return false, err
	}
	_, wasAttached = a.attached.records[record.ID]
	if other := overlapOf(record.Cgroup); other != "" && !wasAttached {
		return false, errors.New(string(other) + " is attached already")
	}
	for _, run := range a.registry.Runs() {
		if last := a.findRun(run.ID); run.Cgroup == record.ID && last != nil {
			last.sealed.Store(wasAttached)
			last.end()
			select {
			case <-last.finished:
			case <-ctx.Done():
				return wasAttached, ctx.Err()
			}
		}
	}
	return wasAttached, nil
}

func (a *Agent) startAttached(record attachment, owner *activeSandbox, mode *agentv1.RunMode) (_ *sandbox.Run, err error) {
	setup := sandbox.Setup{ID: record.Run, SandboxID: owner.ID, Cgroup: record.ID, Attached: true}
	if pids := processesOf(record.Cgroup); len(pids) > 0 {
		setup.Search = searchOf(pids[0])
	}
	if setup.Mode, err = proto.Marshal(mode); err != nil {
		return nil, err
	}
	if err := makeFolder(a.layout.runFolder(setup.ID), 0o700); err != nil {
		return nil, err
	}
	run, err := owner.Start(setup, 0)
	if err != nil {
		os.Remove(a.layout.runFolder(setup.ID))
	}
	return run, err
}

// DetachCgroups implements the service.
func (a *Agent) DetachCgroups(ctx context.Context, request *agentv1.DetachCgroupsRequest) (*agentv1.DetachCgroupsResponse, error) {
	if _, err := rootCaller(ctx); err != nil {
		return nil, err
	}
	only := cgroup.Group(request.GetCgroup())
	detached, err := a.detachAll(func(record attachment) bool {
		return record.Sandbox == request.GetSandbox() && (only == "" || only == record.Cgroup)
	})
	if err == nil && len(detached) == 0 {
		err = status.Errorf(codes.NotFound, "sandbox %.80q has no such cgroup attached on this host", request.GetSandbox())
	}
	return &agentv1.DetachCgroupsResponse{Detached: detached}, err
}

package workload

import (
	"cmp"
	"context"
	"crypto/rand"
	"errors"
	"fmt"
	"path/filepath"
	"strings"

	"golang.org/x/sys/unix"
	"google.golang.org/grpc/codes"
	"google.golang.org/grpc/status"

	"github.com/openshell/openshell/agent/internal/ca"
	"github.com/openshell/openshell/agent/internal/caller"
	"github.com/openshell/openshell/agent/internal/enforce"
	"github.com/openshell/openshell/agent/internal/identity"
	"github.com/openshell/openshell/agent/internal/privatecopy"
	"github.com/openshell/openshell/agent/internal/state"
	"github.com/openshell/openshell/bpf"
	"github.com/openshell/openshell/internal/confine"
	"github.com/openshell/openshell/internal/instance"
	"github.com/openshell/openshell/internal/peer"
	"github.com/openshell/openshell/internal/runmode"
	"github.com/openshell/openshell/internal/supervisor"
	agentv1 "github.com/openshell/openshell/proto/openshell/agent/v1"
)

const (
	maxSockets = 64
	// The units' settings, with their tokens and keys.
	settingsFolder = "/etc/openshell"
	// On the host this stays empty: each run mounts its own files there.
	trustFolder = "/run/openshell-tls"
)

// Start starts a command for a caller.
func (m *Manager) Start(ctx context.Context, from peer.Peer, request *agentv1.StartRunRequest) (*agentv1.StartRunResponse, error) {
	env := m.env
	if !filepath.IsAbs(string(request.GetDirectory())) || len(request.GetAllowedSockets()) > maxSockets {
		return nil, status.Errorf(codes.InvalidArgument, "a run needs an absolute directory, and may have at most %d sockets", maxSockets)
	}
	if len(request.GetSecrets()) > maxBindings {
		return nil, status.Errorf(codes.InvalidArgument, "a run may have at most %d secrets", maxBindings)
	}
	if _, err := runmode.Parse(request.GetMode(), env.Network.Site); err != nil {
		return nil, status.Error(codes.InvalidArgument, err.Error())
	}
	inherited, err := caller.Inspect(from, env.layout.hierarchy)
	if err != nil {
		return nil, status.Error(codes.FailedPrecondition, err.Error())
	}
	defer inherited.Close()
	done, err := m.beginStart()
	if err != nil {
		return nil, err
	}
	defer done()
	response := &agentv1.StartRunResponse{ProxyUrl: "http://" + m.proxyAddress()}
	l := &launch{pendingRun: env.spare.take(), features: m.features, caller: inherited, request: request, response: response}
	defer l.close()
	owner, err := m.chooseSandbox(ctx, l)
	if err != nil {
		l.remove()
		return nil, err
	}
	if release, deleted := owner.release, owner.syncer.Deleted(); !env.Gateway.Remote { // a fleet's changes wait only for hosts with runs
		owner.release = func() { m.sandboxes.linger(release, deleted) }
	}
	response.Authority = owner.authority.PEM()
	r, err := l.start(owner)
	if err != nil {
		l.remove()
		return nil, err
	}
	r.supervise()
	env.Logger.Info("run started", "sandbox", owner.name, "run", r.id, "caller", from.Name(), "uid", l.spec.User.Uid)
	return response, nil
}

// chooseSandbox returns a lease on a launch's sandbox, and tells the launch whose private copy it gets.
func (m *Manager) chooseSandbox(ctx context.Context, l *launch) (lease, error) {
	wanted, layout := wantedBy(l.caller.UID, l.request), m.env.layout
	if l.copyID = l.request.GetSandboxId(); l.copyID != "" {
		owner, err := m.syncSandbox(ctx, l.copyID)
		if err == nil {
			m.env.warn("sandbox's id not saved", layout.noteAnswer(wanted, owner.id))
		}
		return owner, err
	}
	owner, err := m.openUnregistered(wanted, l.request.GetMode())
	if l.copyID = layout.lastAnswer(wanted); l.copyID == "" && err == nil {
		l.copyID = owner.id
		l.warnCaller("this host does not know the sandbox, so the run has a new private copy, which is kept only while the gateway is away")
	}
	return owner, err
}

// syncSandbox returns a lease on a sandbox whose latest policy is in force.
func (m *Manager) syncSandbox(ctx context.Context, id string) (lease, error) {
	ctx, cancel := context.WithTimeout(ctx, 2*flushTimeout)
	defer cancel()
	config, err := m.env.Gateway.FetchConfig(ctx, id)
	if err != nil {
		return lease{}, err
	}
	owner, err := m.sandboxes.acquire(id, func() (*sandbox, error) { return newSandbox(m.env, id, config.GetSandboxName(), nil) })
	if err != nil {
		return lease{}, err
	}
	if err := owner.syncer.Sync(ctx, config); err != nil {
		owner.release()
		return lease{}, err
	}
	return owner, nil
}

func newRunID() string { return strings.ToLower(rand.Text()[:12]) }

// A launch decides how a command is confined, and starts it.
type launch struct {
	*pendingRun
	// copyID is that of the sandbox whose private copy the run gets.
	copyID   string
	features features
	caller   *caller.Caller
	request  *agentv1.StartRunRequest
	response *agentv1.StartRunResponse
	spec     supervisor.Spec
	viewer   identity.Viewer
	// sockets are those of the spec, where the BPF security module must let them through.
	sockets []bpf.SocketFile
	files   *runFiles
	guarded guardedFiles
	nesting agentv1.Nesting
}

func (l *launch) warnCaller(warning string) {
	l.response.Warnings = append(l.response.Warnings, warning)
}

// start takes over the lease.
func (l *launch) start(owner lease) (*run, error) {
	snapshot := owner.enforcer.Current()
	if err := owner.syncer.LoadError(); err != nil {
		l.warnCaller(fmt.Sprintf("%v; version %d stays in force, less what the later one takes away", err, snapshot.Version))
	}
	id, layout := l.id, l.env.layout
	if err := l.confine(snapshot, owner.authority); err != nil {
		owner.release()
		return nil, err
	}
	r, err := l.create(id, owner)
	if err == nil {
		err = l.execute(r)
	}
	if err != nil {
		l.env.warn("run not ended", layout.endRun(id))
		l.files.view.Release()
		if r != nil {
			r.discard()
		} else {
			l.files.view.Close()
		}
		return nil, status.Errorf(codes.FailedPrecondition, "start the run: %v", err)
	}
	l.response.RunId, l.response.SupervisorSocket = id, supervisor.SocketIn(layout.runFolder(id))
	l.response.TrustFolder, l.response.Inspects = l.spec.TrustFolder, l.spec.NeedsAuthority
	l.response.Writable = state.Bytes(r.writableOnHost())
	l.response.Warnings = append(l.response.Warnings, r.credentialWarnings()...)
	return r, nil
}

func (l *launch) confine(snapshot *enforce.Snapshot, authority *ca.Authority) (err error) {
	p := cmp.Or(l.request.GetMode().GetLockedPolicy(), snapshot.Policy)
	l.spec = supervisor.Spec{
		Caller: l.caller.UID, Inherited: l.caller.Inherited, CoverSockets: l.features.coversSockets(),
		Authority: confine.Authority{Certificate: authority.Certificate, HashedName: authority.HashedName()},
		Strict:    p.GetLandlock().GetCompatibility() == "hard_requirement",
	}
	own, machine := l.env.Instance, instance.Default()
	l.spec.Hidden = []string{own.Runtime, own.Data, settingsFolder}
	if own != machine {
		l.spec.Hidden = append(l.spec.Hidden, machine.Runtime, machine.Data)
	}
	if folder := l.request.GetCredentialsFolder(); filepath.IsAbs(folder) {
		l.spec.Hidden = append(l.spec.Hidden, folder)
	}
	if err := l.chooseUser(p.GetProcess()); err != nil {
		return err
	}
	l.viewer.User = l.spec.User
	if l.caller.HasOwnRoot {
		l.viewer.RootOf = &l.caller.Process
	}
	if err := l.chooseNesting(p, snapshot); err != nil {
		return err
	}
	for _, gap := range l.features.gaps(listsFiles(p.GetFilesystem())) {
		if l.spec.Strict && isAboutFiles(gap) {
			return status.Errorf(codes.FailedPrecondition, "landlock.compatibility is hard_requirement, but on this kernel %s; %s", gap.GetDetail(), gap.GetRemedy())
		}
		l.warnCaller("on this kernel " + gap.GetDetail() + "; see: openshell doctor")
	}
	for _, path := range l.request.GetAllowedSockets() {
		if err := l.allowSocket(path); err != nil {
			l.warnCaller(fmt.Sprintf("the socket %s stays hidden: %v", path, err))
		}
	}
	if err := l.prepareSupervisor(); err != nil {
		return status.Errorf(codes.FailedPrecondition, "start the run: %v", err)
	}
	l.files, err = l.openFiles(privatecopy.Owner{SandboxID: l.copyID, UID: l.spec.User.Uid}, l.id, p, snapshot)
	return err
}

// prepareSupervisor has the supervisor begin with its mounts, while the agent plans the run's files.
func (l *launch) prepareSupervisor() error {
	if err := l.started(); err != nil {
		return err
	}
	return l.supervisor.Prepare(l.caller.View, l.spec)
}

// chooseTrustFolder prefers one apart from the instance's folders, which the command's user may have no way into.
func (l *launch) chooseTrustFolder() string {
	usable := false
	if makeFolder(trustFolder, 0o755) == nil {
		_ = l.viewer.As(func() { usable = unix.Faccessat(unix.AT_FDCWD, trustFolder, unix.X_OK, unix.AT_EACCESS) == nil })
	}
	if usable {
		return trustFolder
	}
	return filepath.Join(l.spec.OwnFolder, supervisor.SpareFolder)
}

// create makes a run with no command yet. It takes over the lease.
func (l *launch) create(id string, owner lease) (*run, error) {
	group := l.env.layout.commands().Child(id)
	if err := l.caller.Limit(l.env.layout.hierarchy, group); err != nil {
		owner.release()
		return nil, err
	}
	cgroupID, err := group.ID()
	if err != nil {
		owner.release()
		return nil, err
	}
	return openRun(owner, l.files, &state.Run{
		Id: id, SandboxId: owner.id, CopyId: l.copyID, CgroupId: cgroupID, CallerUid: l.caller.UID, Mode: l.request.GetMode(),
		ProxyPort: uint32(l.env.capture.ProxyPort), ExtraRoots: l.request.GetExtraRoots(), View: viewOf(l.viewer),
		Files: l.files.record(), Nesting: l.nesting, Secrets: l.request.GetSecrets(),
	})
}

// execute has the supervisor finish its mounts. Meanwhile it does what must come before
// the caller hears of the run, and so before its command can start.
func (l *launch) execute(r *run) error {
	l.spec.NeedsAuthority = r.inspects()
	if err := l.supervisor.Begin(l.spec.Plan); err != nil {
		return err
	}
	for _, file := range l.sockets {
		if err := l.env.hooks.AllowSocket(r.cgroup, file); err != nil {
			return err
		}
	}
	if err := r.save(); err != nil {
		return err
	}
	return l.beginGuards(r)
}

func (l *launch) allowSocket(path string) error {
	if !filepath.IsAbs(path) {
		return errors.New("its path is not absolute")
	}
	var fd int
	var openErr error
	if err := l.viewer.As(func() { fd, openErr = supervisor.OpenSocketFile(path) }); err != nil {
		return err
	}
	if openErr != nil {
		return openErr
	}
	unix.Close(fd)
	l.spec.Sockets = append(l.spec.Sockets, path)
	if !l.features.lsm {
		return nil
	}
	file, err := socketFileAt(l.viewer, path)
	if err == nil {
		l.sockets = append(l.sockets, file)
	}
	return err
}

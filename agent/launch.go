package agent

import (
	"cmp"
	"context"
	"crypto/rand"
	"errors"
	"fmt"
	"os"
	"path/filepath"
	"slices"
	"strings"

	"golang.org/x/sys/unix"
	"google.golang.org/grpc"
	"google.golang.org/grpc/codes"
	"google.golang.org/grpc/status"
	"google.golang.org/protobuf/proto"

	"github.com/openshell/openshell/agent/internal/caller"
	"github.com/openshell/openshell/agent/internal/identity"
	"github.com/openshell/openshell/agent/internal/sandbox"
	"github.com/openshell/openshell/bpf"
	"github.com/openshell/openshell/internal/door"
	"github.com/openshell/openshell/internal/instance"
	"github.com/openshell/openshell/internal/runmode"
	"github.com/openshell/openshell/internal/supervisor"
	agentv1 "github.com/openshell/openshell/proto/openshell/agent/v1"
	sandboxv1 "github.com/openshell/openshell/proto/openshell/sandbox/v1"
)

const (
	maxSockets = 64
	// The units' settings, with their tokens and keys.
	settingsFolder = "/etc/openshell"
	// On the host this stays empty: each run mounts its own files there.
	trustFolder = "/run/openshell-tls"
)

// StartRun implements the service.
func (a *Agent) StartRun(ctx context.Context, request *agentv1.StartRunRequest) (*agentv1.StartRunResponse, error) {
	from, err := door.Caller(ctx)
	if err != nil {
		return nil, err
	}
	if !filepath.IsAbs(string(request.GetDirectory())) || len(request.GetAllowedSockets()) > maxSockets {
		return nil, status.Errorf(codes.InvalidArgument, "a run needs an absolute directory, and may have at most %d sockets", maxSockets)
	}
	if _, err := runmode.Parse(request.GetMode(), a.config.Network); err != nil {
		return nil, status.Error(codes.InvalidArgument, err.Error())
	}
	inherited, err := caller.Inspect(from, a.layout.hierarchy)
	if err != nil {
		return nil, status.Error(codes.FailedPrecondition, err.Error())
	}
	defer inherited.Close()
	a.starting.RLock()
	defer a.starting.RUnlock()
	if a.closing {
		return nil, status.Error(codes.Unavailable, "the agent is stopping")
	}
	owner, err := a.prepareSandbox(ctx, request.GetSandboxId())
	if err != nil {
		return nil, err
	}
	response := &agentv1.StartRunResponse{Settings: a.config.Settings}
	l := &launch{Agent: a, caller: inherited, request: request, response: response}
	run, err := l.start(owner)
	if err != nil {
		a.letGo(owner)
		return nil, err
	}
	a.attend(run, owner)
	a.config.Logger.Info("run started", "sandbox", owner.Name, "run", run.ID, "caller", from.Name(), "uid", l.spec.User.Uid)
	return l.response, nil
}

func (a *Agent) prepareSandbox(ctx context.Context, id string) (*activeSandbox, error) {
	ctx, cancel := context.WithTimeout(ctx, 2*flushTimeout)
	defer cancel()
	config, err := a.link.Gateway.GetSandboxConfig(ctx, &sandboxv1.GetSandboxConfigRequest{SandboxId: id}, grpc.WaitForReady(true))
	if err != nil {
		return nil, err
	}
	owner, err := a.acquire(id, func() (*sandbox.Sandbox, error) { return a.open(id, config.GetSandboxName()) })
	if err != nil {
		return nil, err
	}
	if err := owner.feed.Sync(ctx, config); err != nil {
		a.letGo(owner)
		return nil, err
	}
	return owner, nil
}

// A launch decides a run's confines, and starts it.
type launch struct {
	*Agent
	caller   *caller.Caller
	request  *agentv1.StartRunRequest
	response *agentv1.StartRunResponse
	spec     supervisor.Spec
	viewer   identity.Viewer
}

func (l *launch) warnCaller(format string, args ...any) {
	l.response.Warnings = append(l.response.Warnings, fmt.Sprintf(format, args...))
}

func (l *launch) start(owner *activeSandbox) (*sandbox.Run, error) {
	if err := owner.feed.LoadError(); err != nil {
		l.warnCaller("%v; version %d stays in force", err, owner.Revision().Version)
	}
	if err := l.confine(cmp.Or(l.request.GetMode().GetLockedPolicy(), owner.Revision().Policy)); err != nil {
		return nil, err
	}
	id := strings.ToLower(rand.Text()[:12])
	run, err := l.create(id, owner)
	if err != nil {
		if err := l.layout.endRun(id); err == nil && run != nil {
			l.warn("run not removed", run.Remove())
		}
		os.RemoveAll(l.layout.runFolder(id))
		return nil, status.Errorf(codes.FailedPrecondition, "start the run: %v", err)
	}
	l.response.RunId, l.response.SupervisorSocket = id, supervisor.SocketIn(l.layout.runFolder(id))
	l.response.Authority, l.response.TrustFolder, l.response.Inspects = owner.Authority.PEM(), l.spec.TrustFolder, run.Inspects()
	l.response.ProxyUrl = fmt.Sprintf("http://127.0.0.1:%d", l.proxy.Port)
	return run, nil
}

func (l *launch) confine(p *sandboxv1.SandboxPolicy) error {
	l.spec = supervisor.Spec{
		Caller: l.caller.UID, Inherited: l.caller.Inherited, CoverSockets: l.boundary.coversSockets(),
		Strict: p.GetLandlock().GetCompatibility() == "hard_requirement",
	}
	own, machine := l.config.Instance, instance.Default()
	l.spec.RuntimeFolder = own.Runtime
	l.spec.Hidden = []string{own.Data, settingsFolder}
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
	l.spec.TrustFolder = l.chooseTrustFolder()
	if files := p.GetFilesystem(); files.GetIncludeWorkdir() || len(files.GetReadOnly())+len(files.GetReadWrite()) > 0 {
		l.spec.Filesystem = &supervisor.Filesystem{ReadOnly: files.GetReadOnly(), ReadWrite: slices.Clone(files.GetReadWrite())}
		if files.GetIncludeWorkdir() {
			l.spec.Filesystem.ReadWrite = append(l.spec.Filesystem.ReadWrite, string(l.request.GetDirectory()))
		}
		l.viewer.Confined, l.viewer.Writable = l.boundary.confinesFiles(), l.spec.Filesystem.ReadWrite
	}
	for _, gap := range l.boundary.gaps(l.spec.Filesystem != nil) {
		if l.spec.Strict && isAboutFiles(gap) {
			return status.Errorf(codes.FailedPrecondition, "landlock.compatibility is hard_requirement, but on this kernel %s; %s", gap.GetDetail(), gap.GetRemedy())
		}
		l.warnCaller("on this kernel %s; see: openshell doctor", gap.GetDetail())
	}
	return nil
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
	return filepath.Join(l.spec.RuntimeFolder, supervisor.SpareFolder)
}

// create returns the run even on failure, if the kernel knows it.
func (l *launch) create(id string, owner *activeSandbox) (*sandbox.Run, error) {
	folder, command, home := l.layout.runFolder(id), l.layout.commands().Child(id), l.layout.supervisors().Child(id)
	createErr := errors.Join(makeFolder(folder, 0o711), command.Create(), home.Create())
	cgroupID, err := command.ID()
	mode, modeErr := proto.Marshal(l.request.GetMode())
	setup := sandbox.Setup{ID: id, SandboxID: owner.ID, Cgroup: bpf.RunID(cgroupID), Caller: l.caller.UID, Viewer: l.viewer, Mode: mode}
	if roots := l.request.GetExtraRoots(); len(roots) > 0 {
		setup.RootsFile = filepath.Join(folder, "roots.pem")
		err = errors.Join(err, os.WriteFile(setup.RootsFile, roots, 0o600))
	}
	if err = errors.Join(createErr, err, modeErr); err != nil {
		return nil, err
	}
	if err := l.caller.Limit(l.layout.hierarchy, command); err != nil {
		return nil, err
	}
	run, err := owner.Start(setup, l.proxy.Port)
	if err != nil {
		return nil, err
	}
	for _, path := range l.request.GetAllowedSockets() {
		if err := l.allowSocket(run.Cgroup, path); err != nil {
			l.warnCaller("the socket %s stays hidden: %v", path, err)
		}
	}
	if err := save(l.layout.runFile(id), run.Record()); err != nil {
		return run, err
	}
	return run, supervisor.Start(l.spec, l.caller.View, folder, home, command)
}

func (l *launch) allowSocket(run bpf.RunID, path string) (err error) {
	if !filepath.IsAbs(path) {
		return errors.New("its path is not absolute")
	}
	var fd int
	if err := l.viewer.As(func() { fd, err = supervisor.OpenSocketFile(path) }); err != nil {
		return err
	}
	if err != nil {
		return err
	}
	defer unix.Close(fd)
	if l.spec.Sockets = append(l.spec.Sockets, path); !l.boundary.lsm {
		return nil
	}
	file, err := bpf.SocketFileAt(fmt.Sprint("/proc/self/fd/", fd), l.caller.PID)
	if err != nil {
		return err
	}
	return l.registry.Hooks.AllowSocket(run, file)
}

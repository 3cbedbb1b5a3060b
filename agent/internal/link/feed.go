package link

import (
	"context"
	"fmt"
	"sync"
	"sync/atomic"
	"time"

	"google.golang.org/grpc"
	"google.golang.org/grpc/codes"
	"google.golang.org/grpc/status"

	"github.com/openshell/openshell/agent/internal/sandbox"
	controlv1 "github.com/openshell/openshell/proto/openshell/control/v1"
	sandboxv1 "github.com/openshell/openshell/proto/openshell/sandbox/v1"
	openshellv1 "github.com/openshell/openshell/proto/openshell/v1"
)

// Events are what a feed tells the agent. They may be called at the same time.
type Events struct {
	// Loaded follows each new revision, before the gateway hears of it.
	Loaded func()
	// Flushed follows each batch that the gateway has taken.
	Flushed func(*sandbox.Run)
	// Deleted says that the gateway no longer has the sandbox.
	Deleted func()
}

// Feed keeps one sandbox and the gateway in step.
type Feed struct {
	link    *Link
	sandbox *sandbox.Sandbox
	events  Events

	watching                      chan struct{}
	unchecked                     chan struct{}
	flushes                       chan chan struct{}
	policyChanged, unacknowledged atomic.Bool
	submitErr                     atomic.Pointer[error]
	holds                         heldReports
	advice                        advice

	loading sync.Mutex
	tried   uint32 // the latest version, whether it loaded or not
	loadErr error
}

// Follow returns a feed that does nothing until Run.
func (l *Link) Follow(s *sandbox.Sandbox, events Events) *Feed {
	f := &Feed{link: l, sandbox: s, events: events, watching: make(chan struct{}),
		unchecked: make(chan struct{}, 1), flushes: make(chan chan struct{}), tried: s.Revision().Version}
	f.policyChanged.Store(true)
	return f
}

// Run returns when ctx ends.
func (f *Feed) Run(ctx context.Context) {
	var loops sync.WaitGroup
	loops.Go(func() { f.watch(ctx) })
	loops.Go(func() { f.submitLoop(ctx) })
	defer f.leave(ctx)
	defer loops.Wait()
	for polls := time.Tick(f.link.PollInterval); ctx.Err() == nil; {
		select {
		case <-polls:
			_ = f.poll(ctx) // the link's state says that the gateway is away
		case <-f.unchecked:
			f.link.check(ctx, f.sandbox.ID)
		case <-ctx.Done():
		}
	}
}

// leave says nothing while runs go on: the next agent has yet to load what changes.
func (f *Feed) leave(ctx context.Context) {
	if f.link.Remote && len(f.sandbox.Runs()) == 0 {
		ctx, cancel := context.WithTimeout(context.WithoutCancel(ctx), leaveTimeout)
		defer cancel()
		_, _ = f.link.Gateway.LeaveSandbox(ctx, &controlv1.LeaveSandboxRequest{SandboxId: f.sandbox.ID, AgentId: f.link.AgentID}) // or it counts as absent for a while
	}
}

// Sync returns once a revision or a later one is in force, and the gateway waits
// for this agent on every change. It fails if no policy is in force.
func (f *Feed) Sync(ctx context.Context, latest *sandboxv1.GetSandboxConfigResponse) error {
	f.load(latest) // the push of the same revision acknowledges it
	select {
	case <-f.watching:
	case <-ctx.Done():
		return ctx.Err()
	}
	if f.sandbox.Revision().Version == 0 {
		return status.Error(codes.FailedPrecondition, f.LoadError().Error())
	}
	return nil
}

// LoadError says why the latest revision is not in force, or is nil.
func (f *Feed) LoadError() error {
	f.loading.Lock()
	defer f.loading.Unlock()
	return f.loadErr
}

func (f *Feed) watch(ctx context.Context) {
	watching := sync.OnceFunc(func() { close(f.watching) })
	request := &controlv1.WatchPolicyRequest{SandboxId: f.sandbox.ID, AgentId: f.link.AgentID}
	for retry := f.link.backoff(); ctx.Err() == nil; retry.Wait(ctx) {
		stream, err := f.link.Gateway.WatchPolicy(ctx, request, grpc.WaitForReady(true))
		for acknowledged := [2]uint32{}; err == nil; {
			var push *controlv1.WatchPolicyResponse
			if push, err = stream.Recv(); err != nil {
				break
			}
			config := push.GetConfig()
			f.load(config)
			if versions := [2]uint32{config.GetVersion(), config.GetRefusalsVersion()}; versions != acknowledged {
				acknowledged = versions
				f.unacknowledged.Store(f.acknowledge(ctx) != nil)
			}
			watching()
			if retry.Reset(); f.link.Remote && len(config.GetUncheckedGrants()) > 0 {
				select {
				case f.unchecked <- struct{}{}:
				default:
				}
			}
		}
		if status.Code(err) == codes.NotFound {
			f.events.Deleted()
			return
		}
	}
}

func (f *Feed) poll(ctx context.Context) error {
	f.loading.Lock()
	request := &sandboxv1.GetSandboxConfigRequest{SandboxId: f.sandbox.ID, KnownVersion: f.tried, KnownRefusalsVersion: f.sandbox.Revision().RefusalsVersion}
	f.loading.Unlock()
	call, cancel := context.WithTimeout(ctx, callTimeout)
	defer cancel()
	config, err := f.link.Gateway.GetSandboxConfig(call, request, grpc.WaitForReady(true))
	if status.Code(err) == codes.NotFound {
		f.events.Deleted()
	}
	if err == nil && (f.load(config) || f.unacknowledged.Load()) {
		err = f.acknowledge(ctx)
		f.unacknowledged.Store(err != nil)
	}
	return err
}

// load reports whether anything was new.
func (f *Feed) load(config *sandboxv1.GetSandboxConfigResponse) (isNew bool) {
	f.loading.Lock()
	defer f.loading.Unlock()
	// A revoked chunk must be known as rejected by the time that it is denied, or it would be held or learned.
	isNew = f.sandbox.LoadRefusals(config)
	if config.GetVersion() > f.tried {
		f.loadPolicy(config)
		isNew = true
	}
	if isNew {
		f.events.Loaded()
	}
	return isNew
}

func (f *Feed) loadPolicy(config *sandboxv1.GetSandboxConfigResponse) {
	f.tried = config.GetVersion()
	failures := f.link.Registry.Metrics.ReloadFailures.WithLabelValues(f.sandbox.Name) // shows as 0 until then
	if f.loadErr = f.sandbox.Load(config); f.loadErr != nil {
		f.loadErr = fmt.Errorf("policy version %d cannot be loaded: %w", f.tried, f.loadErr)
		failures.Inc()
		f.link.log().Error("policy not loaded", "sandbox", f.sandbox.Name, "error", f.loadErr)
		return
	}
	f.link.log().Info("policy loaded", "sandbox", f.sandbox.Name, "version", f.tried)
	f.policyChanged.Store(true)
}

func (f *Feed) acknowledge(ctx context.Context) error {
	report := &openshellv1.ReportPolicyStatusRequest{SandboxId: f.sandbox.ID, AgentId: f.link.AgentID, Status: openshellv1.PolicyStatus_POLICY_STATUS_LOADED}
	report.RefusalsVersion = f.sandbox.Revision().RefusalsVersion
	f.loading.Lock()
	if report.Version = f.tried; f.loadErr != nil {
		report.Status, report.LoadError = openshellv1.PolicyStatus_POLICY_STATUS_FAILED, f.loadErr.Error()
	}
	f.loading.Unlock()
	ctx, cancel := context.WithTimeout(ctx, callTimeout)
	defer cancel()
	_, err := f.link.Gateway.ReportPolicyStatus(ctx, report)
	return err
}

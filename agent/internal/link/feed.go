package link

import (
	"context"
	"sync"
	"sync/atomic"
	"time"

	"google.golang.org/grpc"
	"google.golang.org/grpc/codes"
	"google.golang.org/grpc/status"

	"github.com/openshell/openshell/agent/internal/sandbox"
	controlv1 "github.com/openshell/openshell/proto/openshell/control/v1"
	sandboxv1 "github.com/openshell/openshell/proto/openshell/sandbox/v1"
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
	submitErr, watchErr           atomic.Pointer[error]
	holds                         heldReports
	advice                        advice

	loading   sync.Mutex
	tried     uint32 // the latest version, whether it loaded or not
	triedHash string
	loadErr   error
}

// Follow returns a feed that does nothing until Run.
func (l *Link) Follow(s *sandbox.Sandbox, events Events) *Feed {
	f := &Feed{link: l, sandbox: s, events: events, watching: make(chan struct{}),
		unchecked: make(chan struct{}, 1), flushes: make(chan chan struct{}), tried: s.Revision().Version, triedHash: s.Revision().Hash}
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
			if tryAgain := f.link.check(ctx, f.sandbox.ID); tryAgain {
				time.AfterFunc(recheckPause, f.checkSoon)
			}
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
	if _, err := f.load(ctx, latest); err != nil { // the push of the same revision acknowledges it
		return err
	}
	select {
	case <-f.watching:
	case <-ctx.Done():
		if last := f.watchErr.Load(); last != nil {
			return *last
		}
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
			if _, err = f.load(ctx, config); err != nil {
				break
			}
			if versions := [2]uint32{config.GetVersion(), config.GetRefusalsVersion()}; versions != acknowledged {
				acknowledged = versions
				f.unacknowledged.Store(f.acknowledge(ctx) != nil)
			}
			watching()
			retry.Reset()
			if f.link.Remote && len(config.GetUncheckedGrants()) > 0 {
				f.checkSoon()
			}
		}
		f.watchErr.Store(&err)
		if status.Code(err) == codes.NotFound {
			f.events.Deleted()
			return
		}
	}
}

func (f *Feed) checkSoon() {
	select {
	case f.unchecked <- struct{}{}:
	default:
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
	if err != nil {
		return err
	}
	isNew, err := f.load(ctx, config)
	if err == nil && (isNew || f.unacknowledged.Load()) {
		err = f.acknowledge(ctx)
		f.unacknowledged.Store(err != nil)
	}
	return err
}

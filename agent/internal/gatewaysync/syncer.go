package gatewaysync

import (
	"context"
	"sync"
	"sync/atomic"
	"time"

	"google.golang.org/grpc"
	"google.golang.org/grpc/codes"
	"google.golang.org/grpc/status"

	"github.com/openshell/openshell/agent/internal/enforce"
	"github.com/openshell/openshell/agent/internal/report"
	"github.com/openshell/openshell/policy"
	controlv1 "github.com/openshell/openshell/proto/openshell/control/v1"
	sandboxv1 "github.com/openshell/openshell/proto/openshell/sandbox/v1"
)

// Runs is what a syncer needs of a sandbox's runs on this host. Its methods may be called at the same time.
type Runs interface {
	// PolicyChanged follows each new snapshot, before the gateway hears of it.
	PolicyChanged()
	// SandboxDeleted says that the gateway no longer has the sandbox.
	SandboxDeleted()
	// Checkpoint marks the denials so far. commit is called once the gateway has them.
	Checkpoint() (commit func())
	// LinkCheck returns nil, unless some rule names a symbolic link. Then it returns a function like [enforce.Run.CoversByLink].
	LinkCheck() func(policy.Connection) bool
}

// Syncer keeps one sandbox and the gateway in step. It is safe for concurrent use.
type Syncer struct {
	client   *Client
	enforcer *enforce.Enforcer
	reports  *report.Sandbox
	runs     Runs
	loader   loader

	registration registration

	// watching is closed once the gateway pushes each change here, and stopped when Run returns.
	watching, stopped chan struct{}
	// deleted is closed when the gateway's stream says that the sandbox is gone.
	deleted chan struct{}
	// unchecked gets a value when approvals wait for their look-ups.
	unchecked chan struct{}
	// flushes takes a channel, which is closed after the next flush.
	flushes                       chan chan struct{}
	policyChanged, unacknowledged atomic.Bool
	submitErr, watchErr           atomic.Pointer[error]

	// Only submitLoop uses these.
	holds  heldReports
	advice adviceState
}

func (c *Client) newSyncer(enforcer *enforce.Enforcer, reports *report.Sandbox, runs Runs) *Syncer {
	return &Syncer{
		client: c, enforcer: enforcer, reports: reports, runs: runs,
		watching: make(chan struct{}), stopped: make(chan struct{}), deleted: make(chan struct{}),
		unchecked: make(chan struct{}, 1), flushes: make(chan chan struct{}),
	}
}

// NewSyncer returns a syncer that does nothing until Run.
func (c *Client) NewSyncer(enforcer *enforce.Enforcer, reports *report.Sandbox, runs Runs) *Syncer {
	s := c.newSyncer(enforcer, reports, runs)
	s.registration.id, s.registration.name = reports.ID, reports.Name
	c.markActive(reports.Name, reports.ID)
	saved := enforcer.Current()
	s.loader.version, s.loader.hash = saved.Version, saved.Hash
	if saved.Version > 0 {
		c.Metrics.PolicyVersion.WithLabelValues(reports.Name).Set(float64(saved.Version))
	}
	s.policyChanged.Store(true)
	return s
}

// Run returns when ctx ends.
func (s *Syncer) Run(ctx context.Context) {
	if s.registration.wanted != nil {
		s.submitLoop(ctx)
		close(s.stopped)
		s.client.Metrics.Forget(s.reports.Name)
		return
	}
	var loops sync.WaitGroup
	loops.Go(func() { s.watchLoop(ctx) })
	loops.Go(func() { s.submitLoop(ctx) })
	for polls := time.Tick(s.client.PollInterval); ctx.Err() == nil; {
		select {
		case <-polls:
			s.poll(ctx)
		case <-s.unchecked:
			if tryAgain := s.client.check(ctx, s.reports.ID); tryAgain {
				time.AfterFunc(recheckPause, s.checkSoon)
			}
		case <-ctx.Done():
		}
	}
	loops.Wait()
	close(s.stopped)
	s.leave(ctx)
	s.client.markIdle(s.reports.Name, s.requestForNews())
}

// leave tells the gateway to wait for this agent no longer. It does not while runs go on, for the next agent has yet to load what changes.
func (s *Syncer) leave(ctx context.Context) {
	if !s.client.Remote || s.reports.HasRuns() {
		return
	}
	ctx, cancel := context.WithTimeout(context.WithoutCancel(ctx), leaveTimeout)
	defer cancel()
	request := &controlv1.LeaveSandboxRequest{SandboxId: s.reports.ID, AgentId: s.client.AgentID}
	_, _ = s.client.Gateway.LeaveSandbox(ctx, request) // or it counts as absent for a while
}

// Sync returns once a revision or a later one is in force, and the gateway waits
// for this agent on every change. It fails if no policy is in force.
func (s *Syncer) Sync(ctx context.Context, latest *sandboxv1.GetSandboxConfigResponse) error {
	if _, err := s.load(ctx, latest); err != nil { // the push of the same revision acknowledges it
		return err
	}
	select {
	case <-s.watching:
	case <-s.deleted:
		return lastOr(&s.watchErr, nil)
	case <-ctx.Done():
		return lastOr(&s.watchErr, ctx.Err())
	}
	if err := s.LoadError(); err != nil && s.enforcer.Current().Version == 0 {
		return status.Error(codes.FailedPrecondition, err.Error())
	}
	return nil
}

// Deleted returns a channel that is closed once the gateway has said that the sandbox is gone.
func (s *Syncer) Deleted() <-chan struct{} { return s.deleted }

func lastOr(last *atomic.Pointer[error], otherwise error) error {
	if err := last.Load(); err != nil {
		return *err
	}
	return otherwise
}

func (s *Syncer) watchLoop(ctx context.Context) {
	markWatching := sync.OnceFunc(func() { close(s.watching) })
	for retry := s.client.backoff(); ctx.Err() == nil; retry.Wait(ctx) {
		err := s.watch(ctx, func() {
			markWatching()
			retry.Reset()
		})
		s.watchErr.Store(&err)
		if status.Code(err) == codes.NotFound {
			close(s.deleted)
			s.runs.SandboxDeleted()
			return
		}
	}
}

// watch loads and acknowledges each push of one stream, and then calls pushed.
func (s *Syncer) watch(ctx context.Context, pushed func()) error {
	ctx, cancel := context.WithCancel(ctx)
	defer cancel()
	request := &controlv1.WatchPolicyRequest{SandboxId: s.reports.ID, AgentId: s.client.AgentID}
	stream, err := s.client.Gateway.WatchPolicy(ctx, request, grpc.WaitForReady(true))
	if err != nil {
		return err
	}
	var acknowledged [2]uint32
	for {
		push, err := stream.Recv()
		if err != nil {
			return err
		}
		config := push.GetConfig()
		if _, err := s.load(ctx, config); err != nil {
			return err
		}
		if versions := [2]uint32{config.GetVersion(), config.GetRefusalsVersion()}; versions != acknowledged {
			acknowledged = versions
			s.acknowledge(ctx)
		}
		pushed()
		if s.client.Remote && len(config.GetUncheckedGrants()) > 0 {
			s.checkSoon()
		}
	}
}

func (s *Syncer) checkSoon() {
	select {
	case s.unchecked <- struct{}{}:
	default:
	}
}

// poll finds what a push has missed. If it fails, the client's state says that the gateway is away.
func (s *Syncer) poll(ctx context.Context) {
	ctx, cancel := context.WithTimeout(ctx, callTimeout)
	defer cancel()
	config, err := s.client.Gateway.GetSandboxConfig(ctx, s.requestForNews(), grpc.WaitForReady(true))
	if status.Code(err) == codes.NotFound {
		s.runs.SandboxDeleted()
	}
	if err != nil {
		return
	}
	isNew, err := s.load(ctx, config)
	if err == nil && (isNew || s.unacknowledged.Load()) {
		s.acknowledge(ctx)
	}
}

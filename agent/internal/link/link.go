// Package link is the agent's side of the gateway: it follows policies, submits
// proposals, and looks up what has been approved.
package link

import (
	"context"
	"log/slog"
	"sync/atomic"
	"time"

	"google.golang.org/grpc"
	"google.golang.org/grpc/codes"
	"google.golang.org/grpc/health/grpc_health_v1"
	"google.golang.org/grpc/status"

	"github.com/openshell/openshell/agent/internal/advisor"
	"github.com/openshell/openshell/agent/internal/inference"
	"github.com/openshell/openshell/agent/internal/sandbox"
	"github.com/openshell/openshell/internal/client"
	controlv1 "github.com/openshell/openshell/proto/openshell/control/v1"
)

const (
	callTimeout    = 30 * time.Second
	recheckTimeout = 5 * time.Second
	recheckPause   = time.Second
	leaveTimeout   = 2 * time.Second
)

// Link serves all of an agent's sandboxes.
type Link struct {
	Gateway *client.Gateway
	// AgentID is new for each process, because batches are numbered from 1.
	AgentID  string
	Registry *sandbox.Registry
	Mapper   advisor.Mapper
	// Remote means that the gateway serves other hosts too.
	Remote bool
	// Model is nil unless one is set.
	Model                       *inference.Server
	FlushInterval, PollInterval time.Duration

	consultations consultations
	batches       atomic.Uint64
	connected     atomic.Bool
	lastCode      *codes.Code // only Run uses it
}

// Connected reports whether the gateway answers.
func (l *Link) Connected() bool { return l.connected.Load() }

func (l *Link) log() *slog.Logger { return l.Registry.Logger }

func (l *Link) setConnected(err error) {
	up := err == nil
	if up {
		l.Registry.Metrics.LinkUp.Set(1)
	} else {
		l.Registry.Metrics.LinkUp.Set(0)
	}
	l.connected.Store(up)
	switch code := status.Code(err); {
	case code == codes.Canceled, l.lastCode != nil && *l.lastCode == code:
	case up:
		l.log().Info("gateway link", "up", true)
	default:
		l.log().Warn("gateway link", "up", false, "error", status.Convert(err).Message())
	}
	l.lastCode = new(status.Code(err))
}

func (l *Link) backoff() *client.Backoff {
	if l.Remote {
		return &client.Backoff{}
	}
	return &client.Backoff{Longest: 200 * time.Millisecond}
}

// Run keeps track of the gateway until ctx ends. With a local one it checks the approvals of
// every sandbox. In a fleet that is left to the agents that run the sandbox.
func (l *Link) Run(ctx context.Context) {
	for retry := l.backoff(); ctx.Err() == nil; retry.Wait(ctx) {
		if l.Remote {
			l.watchHealth(ctx, retry)
		} else {
			l.watchUnchecked(ctx)
		}
	}
}

// watchUnchecked checks approvals until the stream fails, or the gateway cannot store a check.
// The next stream begins with all that is still unchecked.
func (l *Link) watchUnchecked(ctx context.Context) {
	ctx, cancel := context.WithCancel(ctx)
	defer cancel()
	request := &controlv1.WatchChangesRequest{AgentId: l.AgentID}
	stream, err := l.Gateway.WatchChanges(ctx, request, grpc.WaitForReady(true))
	for err == nil {
		var change *controlv1.WatchChangesResponse
		change, err = stream.Recv()
		l.setConnected(err)
		for _, id := range change.GetUncheckedSandboxIds() {
			if tryAgain := l.check(ctx, id); tryAgain {
				pause(ctx, recheckPause)
				return
			}
		}
	}
}

func (l *Link) watchHealth(ctx context.Context, retry *client.Backoff) {
	stream, err := grpc_health_v1.NewHealthClient(l.Gateway).Watch(ctx, &grpc_health_v1.HealthCheckRequest{})
	for err == nil {
		if _, err = stream.Recv(); err == nil {
			l.setConnected(nil)
			retry.Reset()
		}
	}
	l.setConnected(err)
}

// check looks up a sandbox's approved hosts. It reports whether that failed only because the gateway is unavailable.
func (l *Link) check(ctx context.Context, sandboxID string) (tryAgain bool) {
	err := l.checkGrants(ctx, sandboxID)
	if status.Code(err) == codes.Unavailable {
		return true
	}
	if err != nil && ctx.Err() == nil {
		l.log().Warn("approved hosts were not looked up", "sandbox_id", sandboxID, "error", err)
	}
	return false
}

func pause(ctx context.Context, length time.Duration) {
	select {
	case <-time.After(length):
	case <-ctx.Done():
	}
}

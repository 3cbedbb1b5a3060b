// Package link is the agent's side of the gateway: it follows policies, submits
// proposals, and looks up what has been approved.
package link

import (
	"context"
	"log/slog"
	"sync/atomic"
	"time"

	"google.golang.org/grpc"

	"github.com/openshell/openshell/agent/internal/advisor"
	"github.com/openshell/openshell/agent/internal/inference"
	"github.com/openshell/openshell/agent/internal/sandbox"
	"github.com/openshell/openshell/internal/client"
	controlv1 "github.com/openshell/openshell/proto/openshell/control/v1"
)

const (
	callTimeout = 30 * time.Second
	retryPause  = 200 * time.Millisecond
)

// Link serves all of an agent's sandboxes.
type Link struct {
	Gateway *client.Gateway
	// AgentID is new for each process, because batches are numbered from 1.
	AgentID  string
	Registry *sandbox.Registry
	Mapper   advisor.Mapper
	// Model is nil unless one is set.
	Model                       *inference.Server
	FlushInterval, PollInterval time.Duration

	consultations consultations
	batches       atomic.Uint64
	connected     atomic.Bool
}

// Connected reports whether the gateway answers.
func (l *Link) Connected() bool { return l.connected.Load() }

func (l *Link) log() *slog.Logger { return l.Registry.Logger }

func (l *Link) setConnected(up bool) {
	if up {
		l.Registry.Metrics.LinkUp.Set(1)
	} else {
		l.Registry.Metrics.LinkUp.Set(0)
	}
	if l.connected.Swap(up) != up {
		l.log().Info("gateway link", "up", up)
	}
}

// Run checks approvals, in sandboxes with runs and without, until ctx ends.
func (l *Link) Run(ctx context.Context) {
	for ; ctx.Err() == nil; pause(ctx, retryPause) {
		stream, err := l.Gateway.WatchChanges(ctx, &controlv1.WatchChangesRequest{AgentId: l.AgentID}, grpc.WaitForReady(true))
		for err == nil {
			var change *controlv1.WatchChangesResponse
			change, err = stream.Recv()
			l.setConnected(err == nil)
			for _, id := range change.GetUncheckedSandboxIds() {
				if err := l.checkGrants(ctx, id); err != nil && ctx.Err() == nil {
					l.log().Warn("approved hosts were not looked up", "sandbox_id", id, "error", err)
				}
			}
		}
	}
}

func pause(ctx context.Context, length time.Duration) {
	select {
	case <-time.After(length):
	case <-ctx.Done():
	}
}

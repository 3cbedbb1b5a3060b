// Package gatewaysync is the agent's side of the gateway. Policies come down
// from it, and proposals, held connections and the results of look-ups go up.
package gatewaysync

import (
	"context"
	"log/slog"
	"sync"
	"sync/atomic"
	"time"

	"google.golang.org/grpc"
	"google.golang.org/grpc/codes"
	"google.golang.org/grpc/health/grpc_health_v1"
	"google.golang.org/grpc/status"

	"github.com/openshell/openshell/agent/internal/advisor"
	"github.com/openshell/openshell/agent/internal/advisor/llm"
	"github.com/openshell/openshell/agent/internal/report"
	"github.com/openshell/openshell/internal/client"
	controlv1 "github.com/openshell/openshell/proto/openshell/control/v1"
	sandboxv1 "github.com/openshell/openshell/proto/openshell/sandbox/v1"
)

const (
	callTimeout    = 30 * time.Second
	recheckTimeout = 5 * time.Second
	recheckPause   = time.Second
	leaveTimeout   = 2 * time.Second
)

// Client serves all of an agent's sandboxes. It is safe for concurrent use.
type Client struct {
	Gateway *client.Gateway
	// AgentID is new for each process, because batches are numbered from 1.
	AgentID string
	// Remote means that the gateway serves other hosts too.
	Remote                      bool
	FlushInterval, PollInterval time.Duration
	Mapper                      advisor.Mapper
	Model                       *llm.Queue
	Metrics                     *report.Metrics
	Logger                      *slog.Logger

	batches   atomic.Uint64
	connected atomic.Bool
	lastCode  *codes.Code // only Run uses it
	idle      idleSandboxes
}

// Connected reports whether the gateway answers.
func (c *Client) Connected() bool { return c.connected.Load() }

// FetchConfig returns a sandbox's latest revision. It waits for a gateway that is away.
func (c *Client) FetchConfig(ctx context.Context, sandboxID string) (*sandboxv1.GetSandboxConfigResponse, error) {
	return c.Gateway.GetSandboxConfig(ctx, &sandboxv1.GetSandboxConfigRequest{SandboxId: sandboxID}, grpc.WaitForReady(true))
}

// setConnected takes the result of a call, and logs it if it differs from the last.
func (c *Client) setConnected(err error) {
	c.connected.Store(err == nil)
	if err == nil {
		c.Metrics.GatewayUp.Set(1)
	} else {
		c.Metrics.GatewayUp.Set(0)
	}
	code := status.Code(err)
	switch {
	case code == codes.Canceled, c.lastCode != nil && *c.lastCode == code:
	case err == nil:
		c.Logger.Info("gateway link", "up", true)
	default:
		c.Logger.Warn("gateway link", "up", false, "error", status.Convert(err).Message())
	}
	c.lastCode = &code
}

func (c *Client) backoff() *client.Backoff {
	if c.Remote {
		return &client.Backoff{}
	}
	return &client.Backoff{Longest: 200 * time.Millisecond}
}

// Run keeps track of the gateway until ctx ends. With a local one it checks the approvals of
// every sandbox. In a fleet that is left to the agents that run the sandbox.
func (c *Client) Run(ctx context.Context) {
	var loops sync.WaitGroup
	defer loops.Wait()
	loops.Go(func() { c.Model.Run(ctx, c.storeAdvice) })
	loops.Go(func() {
		for sleep(ctx, time.Minute) {
			c.ForgetDeleted(ctx)
		}
	})
	for retry := c.backoff(); ctx.Err() == nil; retry.Wait(ctx) {
		if c.Remote {
			c.watchHealth(ctx, retry)
		} else {
			c.watchUnchecked(ctx)
		}
	}
}

// watchUnchecked checks approvals until the stream fails, or the gateway cannot store a check.
// The next stream begins with all that is still unchecked.
func (c *Client) watchUnchecked(ctx context.Context) {
	ctx, cancel := context.WithCancel(ctx)
	defer cancel()
	request := &controlv1.WatchChangesRequest{AgentId: c.AgentID}
	stream, err := c.Gateway.WatchChanges(ctx, request, grpc.WaitForReady(true))
	for err == nil {
		var change *controlv1.WatchChangesResponse
		change, err = stream.Recv()
		c.setConnected(err)
		for _, id := range change.GetUncheckedSandboxIds() {
			if tryAgain := c.check(ctx, id); tryAgain {
				sleep(ctx, recheckPause)
				return
			}
		}
	}
}

func (c *Client) watchHealth(ctx context.Context, retry *client.Backoff) {
	stream, err := grpc_health_v1.NewHealthClient(c.Gateway).Watch(ctx, &grpc_health_v1.HealthCheckRequest{})
	for err == nil {
		_, err = stream.Recv()
		if err == nil {
			c.setConnected(nil)
			retry.Reset()
		}
	}
	c.setConnected(err)
}

// sleep returns false if ctx ends first.
func sleep(ctx context.Context, length time.Duration) bool {
	select {
	case <-time.After(length):
		return true
	case <-ctx.Done():
		return false
	}
}

package gatewaysync

import (
	"context"
	"maps"
	"sync"
	"time"

	"google.golang.org/grpc/codes"
	"google.golang.org/grpc/status"

	sandboxv1 "github.com/openshell/openshell/proto/openshell/sandbox/v1"
)

// idleSandboxes are those that have had runs here, and so have metrics, but have no syncer that would hear of their deletion.
type idleSandboxes struct {
	mu sync.Mutex
	// byName has the request that asks for each, and gets the least in return.
	byName map[string]*sandboxv1.GetSandboxConfigRequest
}

func (c *Client) markIdle(name string, request *sandboxv1.GetSandboxConfigRequest) {
	c.idle.mu.Lock()
	defer c.idle.mu.Unlock()
	if c.idle.byName == nil {
		c.idle.byName = map[string]*sandboxv1.GetSandboxConfigRequest{}
	}
	c.idle.byName[name] = request
}

// markActive also drops the metrics of an earlier sandbox of the same name.
func (c *Client) markActive(name, id string) {
	c.idle.mu.Lock()
	defer c.idle.mu.Unlock()
	if earlier := c.idle.byName[name]; earlier != nil && earlier.GetSandboxId() != id {
		c.Metrics.Forget(name)
	}
	delete(c.idle.byName, name)
}

// ForgetDeleted asks the gateway about some idle sandboxes, chosen at random, and drops the metrics of those that are gone.
func (c *Client) ForgetDeleted(ctx context.Context) {
	const maxCalls, timeout = 64, time.Second
	ctx, cancel := context.WithTimeout(ctx, timeout)
	defer cancel()
	c.idle.mu.Lock()
	idle := maps.Clone(c.idle.byName)
	c.idle.mu.Unlock()
	calls := 0
	for name, request := range idle {
		calls++
		if calls > maxCalls {
			return
		}
		_, err := c.Gateway.GetSandboxConfig(ctx, request)
		if status.Code(err) == codes.NotFound {
			c.forgetIdle(name, request)
		}
	}
}

// forgetIdle does nothing if the name has had a run since request was made.
func (c *Client) forgetIdle(name string, request *sandboxv1.GetSandboxConfigRequest) {
	c.idle.mu.Lock()
	defer c.idle.mu.Unlock()
	if c.idle.byName[name] == request {
		delete(c.idle.byName, name)
		c.Metrics.Forget(name)
	}
}

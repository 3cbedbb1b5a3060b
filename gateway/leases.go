package gateway

import (
	"context"
	"crypto/rand"
	"slices"
	"sync"
	"time"

	"github.com/openshell/openshell/gateway/internal/auth"
	"github.com/openshell/openshell/gateway/internal/review"
	"github.com/openshell/openshell/gateway/internal/store"
	"github.com/openshell/openshell/gateway/internal/watch"
	controlv1 "github.com/openshell/openshell/proto/openshell/control/v1"
)

// gatewayLease is how long a gateway's agents count as connected after it last renewed its lease.
const gatewayLease = 6 * time.Second

// agentLeases tells the database which agents watch on this gateway.
type agentLeases struct {
	mu      sync.Mutex
	streams int
	// departed holds the writes for streams that have ended. They go together, and wait out a lost database.
	departed []departure
}

type departure struct {
	store.Watcher
	// A remote agent goes on running its sandbox, unless it says that it has left.
	mayGoOn bool
}

// registerAgent records that an agent watches a sandbox, until unregister is called. It stores nothing for
// a local agent on SQLite, since the hub knows all there is to know of that one.
func (s *service) registerAgent(ctx context.Context, sandboxID, agentID string) (unregister func(), err error) {
	isRemote := auth.CallerOf(ctx).IsRemote()
	if agentID == "" || (!isRemote && !s.store.IsShared()) {
		return func() {}, nil
	}
	w := store.Watcher{
		SandboxID: sandboxID, AgentID: agentID, GatewayID: s.id, StreamID: rand.Text(), SeenAtMs: time.Now().UnixMilli(),
	}
	p := &s.leases
	p.mu.Lock()
	p.streams++
	p.mu.Unlock()
	unregister = func() {
		p.mu.Lock()
		defer p.mu.Unlock()
		w.SeenAtMs = time.Now().UnixMilli()
		p.streams, p.departed = p.streams-1, append(p.departed, departure{w, isRemote})
		signal(s.resyncNow)
	}
	if err = s.store.Update(ctx, func(tx store.Tx) error { return tx.AddWatcher(w) }); err != nil {
		unregister() // it may be stored all the same
	}
	return unregister, err
}

// renewLease renews this gateway's lease, and stores the ends of streams.
func (g *Gateway) renewLease(ctx context.Context) error {
	const mostAtOnce = 2000
	p := &g.leases
	p.mu.Lock()
	streams, departed := p.streams, slices.Clone(p.departed[:min(len(p.departed), mostAtOnce)])
	p.mu.Unlock()
	if streams+len(departed) == 0 {
		return nil
	}
	err := g.store.Update(ctx, func(tx store.Tx) error {
		if err := tx.RenewGateway(g.id, time.Now().UnixMilli()); err != nil {
			return err
		}
		for _, d := range departed {
			end := tx.RemoveWatcher
			if d.mayGoOn {
				end = tx.LoseWatcher
			}
			if err := end(d.Watcher); err != nil {
				return err
			}
		}
		return nil
	})
	if err != nil {
		return err
	}
	for _, d := range departed {
		g.hub.Notify(d.SandboxID, watch.Agents)
	}
	p.mu.Lock()
	defer p.mu.Unlock()
	p.departed = slices.Delete(p.departed, 0, len(departed))
	return nil
}

// watchersOf returns the agents that run a sandbox, sorted: those with a stream, and those that have lost it.
func watchersOf(tx store.Tx, sandboxID string) (connected, absent []string, err error) {
	watchers, err := tx.Watchers(sandboxID)
	for _, w := range watchers {
		if w.GatewayID != "" && time.Since(time.UnixMilli(w.SeenAtMs)) < gatewayLease {
			connected = append(connected, w.AgentID)
		} else {
			absent = append(absent, w.AgentID)
		}
	}
	slices.Sort(connected)
	slices.Sort(absent)
	return connected, absent, err
}

func (s *service) LeaveSandbox(
	ctx context.Context, request *controlv1.LeaveSandboxRequest,
) (*controlv1.LeaveSandboxResponse, error) {
	id, err := s.idOf(ctx, review.WithID(request.GetSandboxId()))
	if err == nil {
		err = review.CheckAgentID(request.GetAgentId())
	}
	if err != nil {
		return nil, err
	}
	defer s.hub.Notify(id, watch.Agents)
	return &controlv1.LeaveSandboxResponse{}, s.store.Update(ctx, func(tx store.Tx) error {
		return tx.RemoveWatcher(store.Watcher{SandboxID: id, AgentID: request.GetAgentId()})
	})
}

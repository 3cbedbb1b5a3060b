package gateway

import (
	"context"
	"crypto/rand"
	"slices"
	"sync"
	"time"

	"github.com/openshell/openshell/gateway/internal/access"
	"github.com/openshell/openshell/gateway/internal/review"
	"github.com/openshell/openshell/gateway/internal/store"
	"github.com/openshell/openshell/gateway/internal/watch"
	controlv1 "github.com/openshell/openshell/proto/openshell/control/v1"
)

// A gateway that has given no sign of life for this long is taken to have lost its agents.
const gatewayLease = 6 * time.Second

// presence tells the database which agents watch on this gateway.
type presence struct {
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

// arrive stores nothing where this process alone can know of the agent.
func (s *service) arrive(ctx context.Context, sandboxID, agentID string) (depart func(), err error) {
	isRemote := access.CallerOf(ctx).IsRemote()
	if agentID == "" || (!isRemote && !s.store.IsShared()) {
		return func() {}, nil
	}
	w, p := store.Watcher{SandboxID: sandboxID, AgentID: agentID, GatewayID: s.id, StreamID: rand.Text(), SeenAtMs: time.Now().UnixMilli()}, &s.presence
	p.mu.Lock()
	p.streams++
	p.mu.Unlock()
	depart = func() {
		p.mu.Lock()
		defer p.mu.Unlock()
		w.SeenAtMs = time.Now().UnixMilli()
		p.streams, p.departed = p.streams-1, append(p.departed, departure{w, isRemote})
		signal(s.healNow)
	}
	if err = s.store.Update(ctx, func(tx store.Tx) error { return tx.AddWatcher(w) }); err != nil {
		depart() // it may be stored all the same
	}
	return depart, err
}

func (g *Gateway) renewPresence(ctx context.Context) error {
	const mostAtOnce = 2000
	p := &g.presence
	p.mu.Lock()
	streams, departed := p.streams, slices.Clone(p.departed[:min(len(p.departed), mostAtOnce)])
	p.mu.Unlock()
	if streams+len(departed) == 0 {
		return nil
	}
	err := g.store.Update(ctx, func(tx store.Tx) error {
		err := tx.RenewGateway(g.id, time.Now().UnixMilli())
		for _, d := range departed {
			if err == nil && d.mayGoOn {
				err = tx.LoseWatcher(d.Watcher)
			} else if err == nil {
				err = tx.RemoveWatcher(d.Watcher)
			}
		}
		return err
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

// watchersOf returns the agents in order.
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

func (s *service) LeaveSandbox(ctx context.Context, request *controlv1.LeaveSandboxRequest) (*controlv1.LeaveSandboxResponse, error) {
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

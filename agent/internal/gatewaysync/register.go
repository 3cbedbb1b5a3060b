package gatewaysync

import (
	"context"
	"sync"

	"github.com/openshell/openshell/agent/internal/enforce"
	"github.com/openshell/openshell/agent/internal/report"
	agentv1 "github.com/openshell/openshell/proto/openshell/agent/v1"
	controlv1 "github.com/openshell/openshell/proto/openshell/control/v1"
)

// A registration is the gateway's id and name for a syncer's sandbox.
type registration struct {
	// wanted is nil unless the sandbox's runs began while the gateway was away. The id is then empty until that has answered.
	wanted *agentv1.WantedSandbox

	mu       sync.Mutex
	id, name string
}

func (r *registration) get() (id, name string) {
	r.mu.Lock()
	defer r.mu.Unlock()
	return r.id, r.name
}

// NewUnregisteredSyncer is like NewSyncer, for locked runs that began while the gateway was away.
// It loads no policy. It opens the wanted sandbox once it has proposals for that.
func (c *Client) NewUnregisteredSyncer(enforcer *enforce.Enforcer, reports *report.Sandbox, runs Runs, wanted *agentv1.WantedSandbox) *Syncer {
	s := c.newSyncer(enforcer, reports, runs)
	s.registration.wanted = wanted
	return s
}

// register returns the sandbox's id and name at the gateway, and first opens it there if it has none.
func (s *Syncer) register(ctx context.Context) (id, name string, _ error) {
	r := &s.registration
	if id, name = r.get(); id != "" {
		return id, name, nil
	}
	place := &controlv1.Place{Directory: r.wanted.GetDirectory(), Repository: r.wanted.GetRepository(), OwnerUid: r.wanted.GetOwnerUid()}
	opened, err := s.client.Gateway.OpenSandbox(ctx, &controlv1.OpenSandboxRequest{Name: r.wanted.GetName(), Place: place})
	if err != nil {
		return "", "", err
	}
	r.mu.Lock()
	defer r.mu.Unlock()
	r.id, r.name = opened.GetSandbox().GetMetadata().GetId(), opened.GetSandbox().GetMetadata().GetName()
	return r.id, r.name, nil
}

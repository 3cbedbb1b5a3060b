package review

import (
	"context"
	"slices"
	"strings"

	"github.com/openshell/openshell/gateway/internal/store"
	"github.com/openshell/openshell/policy"
	sandboxv1 "github.com/openshell/openshell/proto/openshell/sandbox/v1"
)

// dropCovered deletes the pending chunks that the active policy allows now that
// it has gained some rules.
func (c *change) dropCovered(active *activePolicy, gained *sandboxv1.SandboxPolicy) error {
	if len(gained.GetNetworkPolicies()) == 0 {
		return nil
	}
	pending, err := c.tx.Chunks(c.sandbox.ID, store.Pending)
	if err != nil || len(pending) == 0 {
		return err
	}
	sieve, err := newSieve(gained, c.network)
	if err != nil {
		return err
	}
	for _, chunk := range slices.Backward(pending) {
		if passes, err := sieve.passes(c.ctx, chunk); err != nil {
			return err
		} else if !passes {
			continue
		}
		rule, err := active.ruleCovering(c.ctx, chunk)
		if err == nil && rule != "" {
			err = c.drop(chunk, store.EventCovered, ": rule "+quote(rule)+" allows it")
		}
		if err != nil {
			return err
		}
	}
	return nil
}

// drop deletes a pending chunk, and says so in the history.
func (c *change) drop(chunk *store.Chunk, event store.EventType, why string) error {
	if err := c.tx.DeleteChunk(chunk.ID); err != nil {
		return err
	}
	return c.record(event, chunk.ID, describe(chunk)+why)
}

// A sieve rules out, cheaply, the chunks that some rules have nothing to do with.
type sieve struct {
	engine     *policy.Engine
	programs   map[string]bool
	anyProgram bool
	ports      map[string][]uint16 // by host, as they are asked for
}

func newSieve(rules *sandboxv1.SandboxPolicy, network policy.Network) (*sieve, error) {
	engine, err := policy.NewEngine(rules, network)
	s := &sieve{engine: engine, programs: map[string]bool{}, ports: map[string][]uint16{}}
	for _, rule := range rules.GetNetworkPolicies() {
		for _, binary := range rule.GetBinaries() {
			s.programs[binary.GetPath()] = true
			s.anyProgram = s.anyProgram || strings.Contains(binary.GetPath(), "*")
		}
	}
	return s, err
}

func (s *sieve) passes(ctx context.Context, chunk *store.Chunk) (_ bool, err error) {
	listed := func(path string) bool { return s.programs[path] }
	if !s.anyProgram && !listed(chunk.Binary) && !slices.ContainsFunc(chunk.CommonAncestors, listed) {
		return false, nil
	}
	ports, asked := s.ports[chunk.Host]
	if !asked {
		if ports, err = s.engine.Ports(ctx, chunk.Host); err != nil {
			return false, err
		}
		s.ports[chunk.Host] = ports
	}
	_, found := slices.BinarySearch(ports, chunk.Port)
	return found, nil
}

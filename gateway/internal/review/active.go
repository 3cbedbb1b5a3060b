package review

import (
	"context"
	"net/netip"
	"slices"
	"sync"

	"github.com/openshell/openshell/gateway/internal/store"
	"github.com/openshell/openshell/policy"
	sandboxv1 "github.com/openshell/openshell/proto/openshell/sandbox/v1"
)

// An activePolicy is a merged policy and its judge. It does not change.
type activePolicy struct {
	hash    string
	policy  *sandboxv1.SandboxPolicy
	network policy.Network
	engine  func() (*policy.Engine, error)
}

// remember caches a sandbox's policy. An entry is used only for its own hash, so
// one from a transaction that fails does no harm.
func (d *Desk) remember(sandboxID, hash string, merged *sandboxv1.SandboxPolicy) *activePolicy {
	engine := sync.OnceValues(func() (*policy.Engine, error) { return policy.NewEngine(merged, d.network) })
	active := &activePolicy{hash, merged, d.network, engine}
	d.active.Add(sandboxID, active)
	return active
}

func (d *Desk) activePolicy(tx store.Tx, sandbox store.Sandbox) (*activePolicy, error) {
	if active, ok := d.active.Get(sandbox.ID); ok && active.hash == sandbox.PolicyHash {
		return active, nil
	}
	base, err := tx.Base(sandbox.ID, sandbox.PolicyVersion)
	if err != nil {
		return nil, err
	}
	approved, err := tx.ApprovedRules(sandbox.ID)
	if err != nil {
		return nil, err
	}
	return d.remember(sandbox.ID, sandbox.PolicyHash, policy.Merge(base, approved)), nil
}

// Policy returns the merged policy of a revision, which the caller must not change.
func (d *Desk) Policy(tx store.Tx, sandbox store.Sandbox, version uint32) (*sandboxv1.SandboxPolicy, error) {
	if version == sandbox.PolicyVersion {
		active, err := d.activePolicy(tx, sandbox)
		if err != nil {
			return nil, err
		}
		return active.policy, nil
	}
	base, err := tx.Base(sandbox.ID, version)
	if err != nil {
		return nil, err
	}
	granted, err := tx.GrantedRules(sandbox.ID, version)
	if err != nil {
		return nil, err
	}
	return policy.Merge(base, granted), nil
}

func (a *activePolicy) decide(ctx context.Context, chunk *store.Chunk, addresses []policy.Address) (policy.Decision, error) {
	engine, err := a.engine()
	if err != nil {
		return policy.Decision{}, err
	}
	if !engine.Names(chunk.Host) { // most proposals match no rule at all, which this finds at no cost
		if ports, err := engine.Ports(ctx, chunk.Host); err != nil || len(ports) == 0 {
			return policy.Decision{}, err
		}
	}
	return engine.Decide(ctx, policy.Connection{
		Host: chunk.Host, Port: chunk.Port, Program: chunk.Binary, Ancestors: chunk.CommonAncestors, Addresses: addresses,
	})
}

// allowsName reports whether a chunk's connection is allowed, its reasons aside.
func (a *activePolicy) allowsName(ctx context.Context, chunk *store.Chunk) (bool, error) {
	decision, err := a.decide(ctx, chunk, nil)
	return decision.Allows(), err
}

// ruleCovering replays a chunk's denials, and returns a rule that now allows them, or "".
func (a *activePolicy) ruleCovering(ctx context.Context, chunk *store.Chunk) (string, error) {
	if !isExact(chunk) {
		return "", nil
	}
	var addresses []policy.Address
	for _, entry := range chunk.Endpoint().GetAllowedIps() {
		ip, _ := netip.ParseAddr(entry) // isExact has parsed it
		addresses = append(addresses, policy.Address{IP: ip, Class: a.network.Classify(ip)})
	}
	decision, err := a.decide(ctx, chunk, addresses)
	if err != nil || !decision.Allows() {
		return "", err
	}
	// The verdict is on the connection. A request counts as covered only where a rule spells it out.
	if requests := chunk.Endpoint().GetRules(); len(requests) > 0 {
		granted := reasonsOf(decision.Granting...)
		if slices.ContainsFunc(requests, func(request *sandboxv1.L7Rule) bool { return !granted[policy.Hash(request)] }) {
			return "", nil
		}
	}
	return decision.Rule, nil
}

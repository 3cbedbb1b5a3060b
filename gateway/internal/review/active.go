package review

import (
	"context"
	"net/netip"
	"strings"
	"sync"

	"github.com/openshell/openshell/gateway/internal/store"
	"github.com/openshell/openshell/policy"
	sandboxv1 "github.com/openshell/openshell/proto/openshell/sandbox/v1"
)

// An activePolicy is a merged policy and its judge. It does not change.
type activePolicy struct {
	Parts
	hash string
	// version tells apart equal policies whose parts differ.
	version uint32
	network policy.Network
	// engine judges by the whole policy, and baseEngine by its base alone.
	engine, baseEngine func() (*policy.Engine, error)
}

// Parts is a revision's policy, which the caller must not change.
type Parts struct {
	Whole *sandboxv1.SandboxPolicy
	// Lasting is Whole without Timed. It is nil if nothing is timed.
	Lasting *sandboxv1.SandboxPolicy
	Timed   []*sandboxv1.TimedRule

	base *sandboxv1.SandboxPolicy
}

func partsOf(base *sandboxv1.SandboxPolicy, grants []store.Grant) (parts Parts) {
	parts.base = base
	var all, lasting []*sandboxv1.NetworkPolicyRule
	for _, grant := range grants {
		if all = append(all, grant.Rule); grant.ExpiresAtMs == 0 {
			lasting = append(lasting, grant.Rule)
		} else {
			parts.Timed = append(parts.Timed, &sandboxv1.TimedRule{Rule: grant.Rule, ExpiresAtMs: grant.ExpiresAtMs})
		}
	}
	if parts.Whole = policy.Merge(base, all); len(parts.Timed) > 0 {
		parts.Lasting = policy.Merge(base, lasting)
	}
	return parts
}

func (d *Desk) newActive(parts Parts, hash string, version uint32) *activePolicy {
	engine := sync.OnceValues(func() (*policy.Engine, error) { return policy.NewEngine(parts.Whole, d.network) })
	baseEngine := sync.OnceValues(func() (*policy.Engine, error) { return policy.NewEngine(parts.base, d.network) })
	return &activePolicy{parts, hash, version, d.network, engine, baseEngine}
}

// activePolicy of a change sees what that change has made, which is cached only once it is committed.
func (c *change) activePolicy() (*activePolicy, error) {
	if c.revised != nil {
		return c.revised, nil
	}
	return c.storedPolicy(c.tx, c.sandbox)
}

func (d *Desk) storedPolicy(tx store.Tx, sandbox store.Sandbox) (*activePolicy, error) {
	if active, ok := d.active.Get(sandbox.ID); ok && active.hash == sandbox.PolicyHash && active.version == sandbox.PolicyVersion {
		return active, nil
	}
	parts, err := readParts(tx, sandbox.ID, sandbox.PolicyVersion)
	if err != nil {
		return nil, err
	}
	active := d.newActive(parts, sandbox.PolicyHash, sandbox.PolicyVersion)
	d.active.Add(sandbox.ID, active)
	return active, nil
}

func readParts(tx store.Tx, sandboxID string, version uint32) (Parts, error) {
	base, err := tx.Base(sandboxID, version)
	if err != nil {
		return Parts{}, err
	}
	grants, err := tx.Grants(sandboxID, version)
	return partsOf(base, grants), err
}

// Policy returns a revision's policy.
func (d *Desk) Policy(tx store.Tx, sandbox store.Sandbox, version uint32) (Parts, error) {
	if version != sandbox.PolicyVersion {
		return readParts(tx, sandbox.ID, version)
	}
	active, err := d.storedPolicy(tx, sandbox)
	if err != nil {
		return Parts{}, err
	}
	return active.Parts, nil
}

func (a *activePolicy) decide(ctx context.Context, chunk *store.Chunk, addresses []policy.Address, request *policy.Request) (policy.Decision, error) {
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
		Host: chunk.Host, Port: chunk.Port, Program: chunk.Binary, Ancestors: chunk.CommonAncestors, Addresses: addresses, Request: request,
	})
}

// allowsName reports whether a chunk's connection is allowed, its reasons aside.
func (a *activePolicy) allowsName(ctx context.Context, chunk *store.Chunk) (bool, error) {
	decision, err := a.decide(ctx, chunk, nil, nil)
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
	decision, err := a.decide(ctx, chunk, addresses, nil)
	if err != nil || !decision.Allows() {
		return "", err
	}
	if chunk.Inherited { // only its connection was denied
		return decision.Rule, nil
	}
	spelledOut := reasonsOf(decision.Granting...)
	for _, rule := range chunk.Endpoint().GetRules() {
		allow := rule.GetAllow()
		// One request can stand for a path, or for one that ends in an id, but not for a wider pattern.
		if len(allow.GetQuery()) > 0 || strings.ContainsAny(strings.TrimSuffix(allow.GetPath(), "/*"), `*?[{\`) {
			if !spelledOut[policy.Hash(rule)] {
				return "", nil
			}
		} else if decision, err = a.decide(ctx, chunk, addresses, &policy.Request{Method: allow.GetMethod(), Path: allow.GetPath()}); !decision.Allows() || decision.Audit != "" {
			return "", err
		}
	}
	return decision.Rule, nil
}

package review

import (
	"context"
	"net/netip"
	"slices"
	"strings"
	"sync"

	lru "github.com/hashicorp/golang-lru/v2"

	"github.com/openshell/openshell/gateway/internal/store"
	"github.com/openshell/openshell/policy"
	sandboxv1 "github.com/openshell/openshell/proto/openshell/sandbox/v1"
)

// An activePolicy is a merged policy, and the engines that evaluate it. It does not change.
type activePolicy struct {
	Parts
	hash string
	// version tells apart equal policies whose parts differ.
	version uint32
	network policy.Network
	// engine judges by the whole policy, and baseEngine by its base and the user's layer alone.
	engine, baseEngine func() (*policy.Engine, error)
}

// Parts is a revision's policy, which the caller must not change.
type Parts struct {
	Whole *sandboxv1.SandboxPolicy
	// Lasting is Whole without Timed, and without the file grants that end. It is nil if nothing is timed.
	Lasting *sandboxv1.SandboxPolicy
	Timed   []*sandboxv1.TimedRule
	// BaseFiles and FileGrants are what Whole's files are merged from. The grants are in a fixed order.
	BaseFiles  *sandboxv1.FileRules
	FileGrants []*sandboxv1.FileGrant
	// UserFiles are those of BaseFiles that the user's layer has.
	UserFiles *sandboxv1.FileRules
	// NestedUntilMs is zero unless only a timed approval allows inner sandboxes.
	NestedUntilMs int64

	base *sandboxv1.SandboxPolicy
}

// partsOf merges a base, a user's layer and some grants. Each may be nil.
func partsOf(base, layer *sandboxv1.SandboxPolicy, grants []store.Grant) (parts Parts) {
	base, parts.UserFiles = underlay(base, layer), layer.GetFiles()
	parts.base, parts.BaseFiles, parts.FileGrants = base, base.GetFiles(), fileGrantsOf(grants)
	var all, lasting []*sandboxv1.NetworkPolicyRule
	for _, grant := range grants {
		if !grant.HasRule() {
			continue
		}
		all = append(all, grant.Rule)
		if grant.ExpiresAtMs == 0 {
			lasting = append(lasting, grant.Rule)
		} else {
			parts.Timed = append(parts.Timed, &sandboxv1.TimedRule{Rule: grant.Rule, ExpiresAtMs: grant.ExpiresAtMs})
		}
	}
	parts.Whole = policy.Merge(base, all)
	parts.Whole.Files = policy.MergeFiles(parts.BaseFiles, parts.FileGrants)
	alwaysNested, nestedUntilMs := nestingOf(base, grants)
	parts.Whole.Nested, parts.NestedUntilMs = alwaysNested || nestedUntilMs > 0, nestedUntilMs
	lastingFiles := slices.DeleteFunc(slices.Clone(parts.FileGrants), func(grant *sandboxv1.FileGrant) bool {
		return grant.GetExpiresAtMs() > 0
	})
	if len(parts.Timed) > 0 || len(lastingFiles) < len(parts.FileGrants) || nestedUntilMs > 0 {
		parts.Lasting = policy.Merge(base, lasting)
		parts.Lasting.Nested = alwaysNested
		parts.Lasting.Files = policy.MergeFiles(parts.BaseFiles, lastingFiles)
	}
	return parts
}

func newActive(parts Parts, network policy.Network, hash string, version uint32) *activePolicy {
	engine := sync.OnceValues(func() (*policy.Engine, error) { return policy.NewEngine(parts.Whole, network) })
	baseEngine := sync.OnceValues(func() (*policy.Engine, error) { return policy.NewEngine(parts.base, network) })
	return &activePolicy{parts, hash, version, network, engine, baseEngine}
}

// activePolicy returns the policy as this change has left it. A new one is cached only once it is committed.
func (c *change) activePolicy() (*activePolicy, error) {
	if c.revised != nil {
		return c.revised, nil
	}
	return c.policies.load(c.tx, c.sandbox)
}

// A policyCache keeps the latest policy of the sandboxes that were used last.
type policyCache struct {
	network policy.Network
	latest  *lru.Cache[string, *activePolicy] // by sandbox id
}

func newPolicyCache(network policy.Network) *policyCache {
	const size = 256
	latest, _ := lru.New[string, *activePolicy](size) // fails only for a size below 1
	return &policyCache{network, latest}
}

// load returns a sandbox's latest policy, from the cache or else from the store.
func (c *policyCache) load(tx store.Tx, sandbox store.Sandbox) (*activePolicy, error) {
	active, ok := c.latest.Get(sandbox.ID)
	if ok && active.hash == sandbox.PolicyHash && active.version == sandbox.PolicyVersion {
		return active, nil
	}
	parts, err := readParts(tx, sandbox.ID, sandbox.PolicyVersion)
	if err != nil {
		return nil, err
	}
	active = newActive(parts, c.network, sandbox.PolicyHash, sandbox.PolicyVersion)
	c.latest.Add(sandbox.ID, active)
	return active, nil
}

func readParts(tx store.Tx, sandboxID string, version uint32) (Parts, error) {
	base, err := tx.Base(sandboxID, version)
	if err != nil {
		return Parts{}, err
	}
	revision, err := tx.Revision(sandboxID, version)
	if err != nil {
		return Parts{}, err
	}
	layer, err := tx.Layer(sandboxID, revision.LayerHash)
	if err != nil {
		return Parts{}, err
	}
	grants, err := tx.Grants(sandboxID, version)
	return partsOf(base, layer, grants), err
}

// Policy returns a revision's policy.
func (s *Service) Policy(tx store.Tx, sandbox store.Sandbox, version uint32) (Parts, error) {
	if version != sandbox.PolicyVersion {
		return readParts(tx, sandbox.ID, version)
	}
	active, err := s.policies.load(tx, sandbox)
	if err != nil {
		return Parts{}, err
	}
	return active.Parts, nil
}

// decide evaluates a proposal's connection, or one request on it.
func (a *activePolicy) decide(
	ctx context.Context, proposal *store.Proposal, addresses []policy.Address, request *policy.Request,
) (policy.Decision, error) {
	engine, err := a.engine()
	if err != nil {
		return policy.Decision{}, err
	}
	if !engine.Names(proposal.Host) { // most hosts match no rule, which is cheap to find out
		ports, err := engine.PortRanges(ctx, proposal.Host)
		if err != nil || len(ports) == 0 {
			return policy.Decision{}, err
		}
	}
	return engine.Decide(ctx, policy.Connection{
		Host: proposal.Host, Port: proposal.Port, Program: proposal.Binary, Ancestors: proposal.CommonAncestors,
		Addresses: addresses, Request: request,
	})
}

// allowsName reports whether a proposal's connection is allowed, whatever its addresses and requests.
func (a *activePolicy) allowsName(ctx context.Context, proposal *store.Proposal) (bool, error) {
	decision, err := a.decide(ctx, proposal, nil, nil)
	return decision.Allows(), err
}

// ruleCovering replays a proposal's denials, and returns a rule that now allows them, or "".
func (a *activePolicy) ruleCovering(ctx context.Context, proposal *store.Proposal) (string, error) {
	if !proposal.HasRule() {
		return a.grantCovering(proposal.Key), nil
	}
	if !isExact(proposal) {
		return "", nil
	}
	var addresses []policy.Address
	for _, entry := range proposal.Endpoint().GetAllowedIps() {
		ip, _ := netip.ParseAddr(entry) // isExact has parsed it
		addresses = append(addresses, policy.Address{IP: ip, Class: a.network.Classify(ip)})
	}
	decision, err := a.decide(ctx, proposal, addresses, nil)
	if err != nil || !decision.Allows() {
		return "", err
	}
	if proposal.Inherited { // only its connection was denied
		return decision.Rule, nil
	}
	if isInspected(proposal.Endpoint()) && policy.ProtocolOf(proposal.Endpoint()) != policy.REST {
		return a.ruleCoveringOperation(ctx, proposal, addresses)
	}
	spelledOut := permissionsOf(decision.Granting...)
	for _, rule := range proposal.Endpoint().GetRules() {
		allow := rule.GetAllow()
		// One request can stand for a path, or for one that ends in an id, but not for a wider pattern.
		if len(allow.GetQuery()) > 0 || strings.ContainsAny(strings.TrimSuffix(allow.GetPath(), "/*"), `*?[{\`) {
			if !spelledOut[policy.Hash(rule)] {
				return "", nil
			}
			continue
		}
		request := &policy.Request{Method: allow.GetMethod(), Path: allow.GetPath()}
		decision, err = a.decide(ctx, proposal, addresses, request)
		if err != nil || !decision.Allows() || decision.Audit != "" {
			return "", err
		}
	}
	return decision.Rule, nil
}

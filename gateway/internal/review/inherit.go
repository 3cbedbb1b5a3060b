package review

import (
	"slices"

	"google.golang.org/protobuf/proto"

	"github.com/openshell/openshell/gateway/internal/store"
	"github.com/openshell/openshell/policy"
	sandboxv1 "github.com/openshell/openshell/proto/openshell/sandbox/v1"
)

// A proposal for a denied connection inherits its request rules from the programs that the policy lists
// for that host and port. Nobody chose those rules, so they are kept within the base policy's: when the
// chunk is stored, when it is approved, and when the base changes. They never grow back after an approval.

// inherits reports whether a new proposal is for a connection, and not for requests that were seen or asked for.
func inherits(p *store.Chunk) bool {
	if needsOwnApproval(p) {
		return false
	}
	deniedConnection := slices.Contains([]string{"connect", "forward", "socket", stageAddress}, p.Stage)
	return deniedConnection || p.Origin == store.Suggested || !isInspected(p.Endpoint())
}

func isInspected(endpoint *sandboxv1.NetworkEndpoint) bool { return policy.ProtocolOf(endpoint) != "" }

// combine returns one endpoint for a chunk and a later proposal of its key, and whether its request
// rules are inherited. Inherited rules are never mixed with chosen ones, or they could not be taken back.
func combine(older, newer *store.Chunk) (_ *sandboxv1.NetworkEndpoint, inherited bool) {
	switch {
	case older.Inherited && (!newer.Inherited || isInspected(newer.Endpoint())):
		return unite(addressesOf(older.Endpoint()), newer.Endpoint()), newer.Inherited
	case newer.Inherited:
		return unite(older.Endpoint(), addressesOf(newer.Endpoint())), older.Inherited
	}
	return unite(older.Endpoint(), newer.Endpoint()), false
}

// addressesOf returns an endpoint without its request keys.
func addressesOf(e *sandboxv1.NetworkEndpoint) *sandboxv1.NetworkEndpoint {
	return &sandboxv1.NetworkEndpoint{Host: e.GetHost(), Port: e.GetPort(), Ports: e.GetPorts(), AllowedIps: e.GetAllowedIps()}
}

// restrict returns an endpoint within the current base, and whether that lists its host and port.
func (c *change) restrict(endpoint *sandboxv1.NetworkEndpoint) (_ *sandboxv1.NetworkEndpoint, listed bool, err error) {
	active, err := c.activePolicy()
	if err != nil {
		return nil, false, err
	}
	base, err := active.baseEngine()
	if err != nil {
		return nil, false, err
	}
	return base.Restrict(c.ctx, endpoint)
}

// restrictNew restricts a proposal that is about to become a chunk.
func (c *change) restrictNew(p *store.Chunk) error {
	if !p.Inherited {
		return nil
	}
	restricted, _, err := c.restrict(p.Endpoint())
	if err != nil {
		return err
	}
	if !sameEndpoint(restricted, p.Endpoint()) {
		p.Rule, p.Validation = ruleWith(p.Rule, restricted), "" // another rule was replayed
	}
	return nil
}

// restrictForApproval restricts a chunk that may have waited since an earlier base. If there is
// nothing to inherit, the reviewer grants the host as a whole, and later bases leave that alone.
func (c *change) restrictForApproval(chunk *store.Chunk) error {
	if !chunk.Inherited || chunk.Status == store.Approved {
		return nil
	}
	restricted, listed, err := c.restrict(chunk.Endpoint())
	if err != nil {
		return err
	}
	chunk.Inherited = listed || isInspected(restricted)
	return c.narrow(chunk, restricted)
}

// restrictAll keeps the chunks of one status within a new base. For approved ones, a revision must follow.
func (c *change) restrictAll(status store.Status, base *sandboxv1.SandboxPolicy) error {
	if len(base.GetNetworkPolicies()) == 0 {
		return nil
	}
	chunks, err := c.tx.Chunks(c.sandbox.ID, status)
	if err != nil || len(chunks) == 0 {
		return err
	}
	engine, err := policy.NewEngine(base, c.network)
	if err != nil {
		return err
	}
	enforced := map[store.Key]bool{}
	for _, chunk := range chunks {
		if status == store.Approved && !chunk.Inherited && enforces(chunk.Endpoint()) {
			enforced[chunk.Key] = true
		}
	}
	for _, chunk := range slices.Backward(chunks) {
		if !chunk.Inherited {
			continue
		}
		restricted, _, err := engine.Restrict(c.ctx, chunk.Endpoint())
		if err != nil {
			return err
		}
		// Beside a grant that enforces, this one allowed no request. Once it enforces too, its rules would count.
		if enforced[chunk.Key] && !enforces(chunk.Endpoint()) && enforces(restricted) {
			restricted.Access, restricted.Rules = "none", nil
		}
		if err := c.narrow(chunk, restricted); err != nil {
			return err
		}
	}
	return nil
}

// narrow stores a chunk's restricted endpoint, if that is a change.
func (c *change) narrow(chunk *store.Chunk, restricted *sandboxv1.NetworkEndpoint) error {
	if sameEndpoint(restricted, chunk.Endpoint()) {
		return nil
	}
	return c.replaceRule(chunk, ruleWith(chunk.Rule, restricted), "narrowed to the base policy")
}

// replaceRule stores another rule for a chunk, with a line in the history. For an approved one, a revision must follow.
func (c *change) replaceRule(chunk *store.Chunk, rule *sandboxv1.NetworkPolicyRule, why string) error {
	c.changeRule(chunk, rule)
	if chunk.Status == store.Approved {
		c.replaced = append(c.replaced, chunk)
	}
	if err := c.tx.SaveEvidence(chunk); err != nil {
		return err
	}
	return c.record(store.EventEdited, chunk.ID, why+": now "+describe(chunk))
}

// renewGrants puts replaced rules in force from the latest revision on. Earlier revisions keep the old ones.
func (c *change) renewGrants() error {
	for _, chunk := range c.replaced {
		if err := c.tx.EndGrant(chunk, c.sandbox.PolicyVersion); err != nil {
			return err
		}
		if err := c.tx.StartGrant(chunk, c.sandbox.PolicyVersion); err != nil {
			return err
		}
	}
	c.replaced = nil
	return nil
}

func sameEndpoint(a, b *sandboxv1.NetworkEndpoint) bool {
	return proto.Equal(a, b) || policy.Hash(a) == policy.Hash(b)
}

func ruleWith(rule *sandboxv1.NetworkPolicyRule, endpoint *sandboxv1.NetworkEndpoint) *sandboxv1.NetworkPolicyRule {
	return &sandboxv1.NetworkPolicyRule{
		Name: rule.GetName(), Endpoints: []*sandboxv1.NetworkEndpoint{endpoint}, Binaries: rule.GetBinaries(),
	}
}

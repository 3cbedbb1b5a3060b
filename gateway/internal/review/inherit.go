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
// proposal is stored, when it is approved, and when the base changes. They never grow back after an approval.

// inherits reports whether a new candidate is for a connection, and not for requests that were seen or asked for.
func inherits(candidate *store.Proposal) bool {
	if needsOwnApproval(candidate) || candidate.Operation != "" {
		return false
	}
	deniedConnection := slices.Contains([]string{"connect", "forward", "socket", stageAddress}, candidate.Stage)
	return deniedConnection || candidate.Origin == store.Suggested || !isInspected(candidate.Endpoint())
}

func isInspected(endpoint *sandboxv1.NetworkEndpoint) bool { return policy.ProtocolOf(endpoint) != "" }

// combine returns one endpoint for a proposal and a later candidate of its key, and whether its request
// rules are inherited. Inherited rules are never mixed with chosen ones, or they could not be taken back.
func combine(older, newer *store.Proposal) (_ *sandboxv1.NetworkEndpoint, inherited bool) {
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
	return &sandboxv1.NetworkEndpoint{
		Host: e.GetHost(), Port: e.GetPort(), Ports: e.GetPorts(), PortRanges: e.GetPortRanges(), AllowedIps: e.GetAllowedIps(),
	}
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

// restrictNew restricts a candidate that is about to become a proposal.
func (c *change) restrictNew(candidate *store.Proposal) error {
	if !candidate.Inherited {
		return nil
	}
	restricted, _, err := c.restrict(candidate.Endpoint())
	if err != nil {
		return err
	}
	if !sameEndpoint(restricted, candidate.Endpoint()) {
		candidate.Rule, candidate.Validation = ruleWith(candidate.Rule, restricted), "" // another rule was replayed
	}
	return nil
}

// restrictForApproval restricts a proposal that may have waited since an earlier base. If there is
// nothing to inherit, the reviewer grants the host as a whole, and later bases leave that alone.
func (c *change) restrictForApproval(proposal *store.Proposal) error {
	if !proposal.Inherited || proposal.Status == store.Approved {
		return nil
	}
	restricted, listed, err := c.restrict(proposal.Endpoint())
	if err != nil {
		return err
	}
	proposal.Inherited = listed || isInspected(restricted)
	return c.narrow(proposal, restricted)
}

// restrictAll keeps the proposals of one status within a new base. For approved ones, a revision must follow.
func (c *change) restrictAll(status store.Status, base *sandboxv1.SandboxPolicy) error {
	if len(base.GetNetworkPolicies()) == 0 {
		return nil
	}
	proposals, err := c.tx.Proposals(c.sandbox.ID, status)
	if err != nil || len(proposals) == 0 {
		return err
	}
	engine, err := policy.NewEngine(base, c.network)
	if err != nil {
		return err
	}
	enforced := map[store.Key]bool{}
	for _, proposal := range proposals {
		if status == store.Approved && !proposal.Inherited && enforces(proposal.Endpoint()) {
			enforced[proposal.Key] = true
		}
	}
	for _, proposal := range slices.Backward(proposals) {
		if !proposal.Inherited {
			continue
		}
		restricted, _, err := engine.Restrict(c.ctx, proposal.Endpoint())
		if err != nil {
			return err
		}
		// Beside a grant that enforces, this one allowed no request. Once it enforces too, its rules would count.
		if enforced[proposal.Key] && !enforces(proposal.Endpoint()) && enforces(restricted) {
			restricted.Access, restricted.Rules = "none", nil
		}
		if err := c.narrow(proposal, restricted); err != nil {
			return err
		}
	}
	return nil
}

// narrow stores a proposal's restricted endpoint, if that is a change.
func (c *change) narrow(proposal *store.Proposal, restricted *sandboxv1.NetworkEndpoint) error {
	if sameEndpoint(restricted, proposal.Endpoint()) {
		return nil
	}
	return c.replaceRule(proposal, ruleWith(proposal.Rule, restricted), "narrowed to the base policy")
}

// replaceRule stores another rule for a proposal, with a line in the history.
// For an approved one, a revision must follow.
func (c *change) replaceRule(proposal *store.Proposal, rule *sandboxv1.NetworkPolicyRule, why string) error {
	c.changeRule(proposal, rule)
	if proposal.Status == store.Approved {
		c.replaced = append(c.replaced, proposal)
	}
	if err := c.tx.SaveEvidence(proposal); err != nil {
		return err
	}
	return c.record(store.EventEdited, proposal.ID, why+": now "+describe(proposal))
}

// renewGrants puts replaced rules in force from the latest revision on. Earlier revisions keep the old ones.
func (c *change) renewGrants() error {
	for _, proposal := range c.replaced {
		if err := c.tx.EndGrant(proposal, c.sandbox.PolicyVersion); err != nil {
			return err
		}
		if err := c.tx.StartGrant(proposal, c.sandbox.PolicyVersion); err != nil {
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

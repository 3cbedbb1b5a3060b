package amend

import (
	"fmt"
	"maps"
	"slices"

	"google.golang.org/protobuf/proto"

	"github.com/openshell/openshell/policy"
	sandboxv1 "github.com/openshell/openshell/proto/openshell/sandbox/v1"
)

// A draft is a policy in the middle of an amendment.
type draft struct {
	*sandboxv1.SandboxPolicy
	warnings []string
}

// Apply returns a changed copy of a normalised policy, and the warnings that the change brings.
func (a Amendment) Apply(base *sandboxv1.SandboxPolicy) (_ *sandboxv1.SandboxPolicy, warnings []string, err error) {
	d := &draft{SandboxPolicy: policy.Merge(proto.CloneOf(base), nil)}
	for _, key := range a.removeRules {
		if base.GetNetworkPolicies()[key] == nil {
			return nil, nil, fmt.Errorf("the base policy has no rule %q", key)
		}
		delete(d.NetworkPolicies, key)
	}
	for _, to := range a.remove {
		if len(endpointsAt(base, to)) == 0 {
			return nil, nil, fmt.Errorf("the base policy has no endpoint %s", to)
		}
		d.removeEndpoint(to)
	}
	for _, rule := range a.rules {
		if err := d.addRule(proto.CloneOf(rule), a.byName); err != nil {
			return nil, nil, err
		}
	}
	for _, rule := range a.requests {
		if err := d.addRequestRule(rule); err != nil {
			return nil, nil, err
		}
	}
	_, known, _ := policy.Normalize(base, a.network) // its faults are the result's too
	next, problems, err := policy.Normalize(d.SandboxPolicy, a.network)
	old := map[policy.Problem]bool{}
	for _, problem := range known {
		old[problem] = true
	}
	for _, problem := range problems {
		if problem.Warning && !old[problem] {
			d.warnings = append(d.warnings, problem.Message)
		}
	}
	return next, d.warnings, err
}

// Removes reports whether a rule has a name or an endpoint that is to go.
func (a Amendment) Removes(rule *sandboxv1.NetworkPolicyRule) bool {
	return slices.Contains(a.removeRules, rule.GetName()) ||
		slices.ContainsFunc(a.remove,
			func(to destination) bool { return slices.ContainsFunc(rule.GetEndpoints(), to.isIn) })
}

func endpointsAt(p *sandboxv1.SandboxPolicy, to destination) (found []*sandboxv1.NetworkEndpoint) {
	for _, rule := range p.GetNetworkPolicies() {
		for _, e := range rule.GetEndpoints() {
			if to.isIn(e) {
				found = append(found, e)
			}
		}
	}
	return found
}

func (d *draft) removeEndpoint(to destination) {
	for key, rule := range d.NetworkPolicies {
		if !slices.ContainsFunc(rule.Endpoints, to.isIn) {
			continue
		}
		for _, e := range rule.Endpoints {
			if to.isIn(e) {
				policy.SetPorts(e, without(policy.PortsOf(e), to.ports)...)
			}
		}
		rule.Endpoints = slices.DeleteFunc(rule.Endpoints,
			func(e *sandboxv1.NetworkEndpoint) bool { return len(policy.PortsOf(e)) == 0 })
		if len(rule.Endpoints) == 0 {
			delete(d.NetworkPolicies, key)
		}
	}
}

func (d *draft) addRule(added *sandboxv1.NetworkPolicyRule, byName bool) error {
	keys := []string{added.Name}
	if !byName {
		keys = slices.AppendSeq(keys, slices.Values(slices.Sorted(maps.Keys(d.NetworkPolicies))))
	}
	for _, key := range keys {
		existing := d.NetworkPolicies[key]
		if existing == nil || (!byName && !slices.ContainsFunc(existing.Endpoints, sameAs(added.Endpoints[0]))) {
			continue
		}
		merged, warnings, err := unite(existing, added)
		if err == nil {
			d.NetworkPolicies[key], d.warnings = merged, append(d.warnings, warnings...)
			return nil
		}
		if byName {
			return fmt.Errorf("rule %q cannot take this: %w; add that to the flags, or choose another --rule-name", key,
				err)
		}
	}
	d.SandboxPolicy = policy.Merge(d.SandboxPolicy, []*sandboxv1.NetworkPolicyRule{added})
	return nil
}

func (d *draft) addRequestRule(r requestRule) error {
	found := endpointsAt(d.SandboxPolicy, r.destination)
	switch {
	case len(found) != 1:
		return fmt.Errorf("a request rule needs exactly one endpoint %s in the base policy, which has %d",
			r.destination, len(found))
	case !takesRequestRules(found[0], r.deny):
		return fmt.Errorf("%s takes no request rules; first add it as %[1]s:read-only", r.destination)
	case !r.isWithin(found[0]):
		return fmt.Errorf("the base policy has only some ports of %s", r.destination)
	case len(without(policy.PortsOf(found[0]), r.ports)) > 0 && !r.deny:
		return fmt.Errorf("%s shares its request rules with other ports; give it an endpoint of its own", r.destination)
	}
	e := found[0]
	if r.deny {
		e.DenyRules = withOne(e.DenyRules, &sandboxv1.L7DenyRule{Method: r.method, Path: r.path})
		return nil
	}
	e.Access, e.Rules = "", withOne(policy.AllowRules(e),
		&sandboxv1.L7Rule{Allow: &sandboxv1.L7Allow{Method: r.method, Path: r.path}})
	return nil
}

// takesRequestRules is true of an inspected HTTP endpoint. A deny rule also makes one of access: full.
func takesRequestRules(e *sandboxv1.NetworkEndpoint, deny bool) bool {
	protocol := policy.ProtocolOf(e)
	return protocol == "rest" || protocol == "websocket" || (protocol == "" && deny && e.Access == "full")
}

func has[M proto.Message](list []M, item M) bool {
	return slices.ContainsFunc(list, func(other M) bool { return proto.Equal(other, item) })
}

func withOne[M proto.Message](list []M, item M) []M {
	if has(list, item) {
		return list
	}
	return append(list, item)
}

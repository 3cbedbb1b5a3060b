package amend

import (
	"cmp"
	"fmt"
	"slices"

	"google.golang.org/protobuf/proto"

	"github.com/openshell/openshell/internal/ruletext"
	"github.com/openshell/openshell/policy"
	sandboxv1 "github.com/openshell/openshell/proto/openshell/sandbox/v1"
)

// sameAs takes an endpoint with one port, or one range.
func sameAs(added *sandboxv1.NetworkEndpoint) func(*sandboxv1.NetworkEndpoint) bool {
	return func(e *sandboxv1.NetworkEndpoint) bool {
		return e.GetPath() == "" && destination{added.GetHost(), policy.PortsOf(added)[0]}.isWithin(e)
	}
}

// unite returns one rule for two. It fails if a program would gain what the added rule does not spell out.
func unite(
	existing, added *sandboxv1.NetworkPolicyRule,
) (merged *sandboxv1.NetworkPolicyRule, warnings []string, err error) {
	merged = proto.CloneOf(existing)
	for _, endpoint := range added.Endpoints {
		at := slices.IndexFunc(merged.Endpoints, sameAs(endpoint))
		if at < 0 {
			merged.Endpoints = append(merged.Endpoints, endpoint)
			continue
		}
		united, kept := uniteEndpoints(merged.Endpoints[at], endpoint)
		warnings = append(warnings, kept...)
		others := without(policy.PortsOf(united), policy.PortsOf(endpoint)...)
		if len(others) == 0 {
			merged.Endpoints[at] = united
		} else if !proto.Equal(united, merged.Endpoints[at]) { // the other ports stay as they are
			policy.SetPorts(merged.Endpoints[at], others...)
			policy.SetPorts(united, policy.PortsOf(endpoint)...)
			merged.Endpoints = append(merged.Endpoints, united)
		}
	}
	other := slices.IndexFunc(existing.Binaries, func(b *sandboxv1.NetworkBinary) bool { return !has(added.Binaries, b) })
	if other >= 0 && !proto.Equal(merged, existing) {
		return nil, nil, fmt.Errorf("it would also apply to %s", existing.Binaries[other].GetPath())
	}
	for _, binary := range added.Binaries {
		merged.Binaries = withOne(merged.Binaries, binary)
	}
	if beyond := unspelled(existing, added); beyond != "" && len(merged.Binaries) > len(existing.Binaries) {
		return nil, nil, fmt.Errorf("a new program would also reach %s", beyond)
	}
	return merged, warnings, nil
}

// unspelled returns something that one rule reaches and another does not name, or "".
func unspelled(existing, added *sandboxv1.NetworkPolicyRule) string {
	for _, e := range existing.Endpoints {
		for _, port := range policy.PortsOf(e) {
			at := slices.IndexFunc(added.Endpoints, destination{e.Host, port}.isWithin)
			if at < 0 {
				return ruletext.Endpoint(cmp.Or(e.Host, "any host"), port)
			}
			for _, addresses := range e.AllowedIps {
				if !slices.Contains(added.Endpoints[at].AllowedIps, addresses) {
					return addresses
				}
			}
			wanted := added.Endpoints[at].Access
			if wanted != "" && (e.Access != "" || len(e.Rules) > 0) && e.Access != wanted {
				return ruletext.Endpoint(e.Host, port) + " with " + cmp.Or(e.Access, "other") + " access"
			}
		}
	}
	return ""
}

// uniteEndpoints keeps the inspection that an endpoint has, and says where the added one differs.
func uniteEndpoints(existing, added *sandboxv1.NetworkEndpoint) (e *sandboxv1.NetworkEndpoint, warnings []string) {
	e = proto.CloneOf(existing)
	keep := func(key, is, wanted string) string {
		if is != "" && wanted != "" && is != wanted {
			warnings = append(warnings, fmt.Sprintf("%s keeps its %s, %s; to change that, also give --remove-endpoint",
				ruletext.Endpoint(e.Host, policy.PortsOf(added)[0]), key, is))
		}
		return cmp.Or(is, wanted)
	}
	// What an endpoint does by default is kept like what it spells out, and stays unwritten.
	protocol := keep("protocol", cmp.Or(existing.Protocol, policy.ProtocolOf(existing)), added.Protocol)
	if protocol == added.Protocol {
		e.Protocol = protocol
	}
	enforcement := existing.Enforcement
	if policy.InspectionOf(existing) == policy.Enforced {
		enforcement = string(policy.Enforced)
	}
	enforcement = keep("enforcement", enforcement, cmp.Or(added.Enforcement, string(policy.InspectionOf(added))))
	if enforcement == added.Enforcement {
		e.Enforcement = enforcement
	}
	if len(e.Rules) > 0 {
		keep("access", "a list of rules", added.Access)
	} else {
		e.Access = keep("access", e.Access, added.Access)
	}
	for _, addresses := range added.AllowedIps {
		if !slices.Contains(e.AllowedIps, addresses) {
			e.AllowedIps = append(e.AllowedIps, addresses)
		}
	}
	e.WebsocketCredentialRewrite = e.WebsocketCredentialRewrite || added.WebsocketCredentialRewrite
	e.RequestBodyCredentialRewrite = e.RequestBodyCredentialRewrite || added.RequestBodyCredentialRewrite
	e.AllowUninspectedCredentials = e.AllowUninspectedCredentials || added.AllowUninspectedCredentials
	return e, warnings
}

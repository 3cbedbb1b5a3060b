package review

import (
	"cmp"
	"maps"
	"slices"

	"google.golang.org/protobuf/proto"

	"github.com/openshell/openshell/gateway/internal/store"
	"github.com/openshell/openshell/policy"
	sandboxv1 "github.com/openshell/openshell/proto/openshell/sandbox/v1"
)

// permissions is a set of the addresses, and the hashes of the request rules, that an
// endpoint adds to a bare connection.
type permissions map[string]bool

func permissionsOf(endpoints ...*sandboxv1.NetworkEndpoint) permissions {
	set := permissions{}
	for _, endpoint := range endpoints {
		for _, address := range endpoint.GetAllowedIps() {
			set[address] = true
		}
		for _, request := range endpoint.GetRules() {
			set[policy.Hash(request)] = true
		}
	}
	return set
}

// permissionsFor returns what a proposal asks for. Request rules that it has inherited are no part of that.
func permissionsFor(proposal *store.Proposal) permissions {
	if proposal.Inherited {
		return permissionsOf(addressesOf(proposal.Endpoint()))
	}
	return permissionsOf(proposal.Endpoint())
}

func (r permissions) without(other permissions) permissions {
	rest := maps.Clone(r)
	maps.DeleteFunc(rest, func(reason string, _ bool) bool { return other[reason] })
	return rest
}

func (r permissions) within(other permissions) bool { return len(r.without(other)) == 0 }

func (r permissions) meets(other permissions) bool { return len(r.without(other)) < len(r) }

// leaveOut takes permissions off an endpoint. Without a rule left, it may not be valid.
func leaveOut(endpoint *sandboxv1.NetworkEndpoint, unwanted permissions) {
	endpoint.AllowedIps = slices.DeleteFunc(endpoint.AllowedIps, func(address string) bool { return unwanted[address] })
	endpoint.Rules = slices.DeleteFunc(endpoint.Rules,
		func(request *sandboxv1.L7Rule) bool { return unwanted[policy.Hash(request)] })
}

// unite returns a new endpoint with the permissions of both. It is inspected if either
// is, and keeps the deny rules of both.
func unite(older, newer *sandboxv1.NetworkEndpoint) *sandboxv1.NetworkEndpoint {
	united := proto.CloneOf(older)
	if len(newer.GetRules()) > 0 || (policy.ProtocolOf(older) == "" && policy.ProtocolOf(newer) != "") {
		united = proto.CloneOf(newer)
		united.Protocol = cmp.Or(newer.GetProtocol(), older.GetProtocol())
		if enforces(older) {
			united.Enforcement = older.GetEnforcement()
			united.AllowEncodedSlash = older.GetAllowEncodedSlash() || newer.GetAllowEncodedSlash()
		}
	}
	united.AllowedIps = slices.Concat(older.GetAllowedIps(), newer.GetAllowedIps())
	slices.Sort(united.AllowedIps)
	united.AllowedIps = slices.Compact(united.AllowedIps)
	united.DenyRules = distinct(older.GetDenyRules(), newer.GetDenyRules())
	if united.GetAccess() == "" {
		united.Rules = distinct(older.GetRules(), newer.GetRules())
		slices.SortStableFunc(united.Rules, func(a, b *sandboxv1.L7Rule) int {
			return cmp.Or(cmp.Compare(a.GetAllow().GetMethod(), b.GetAllow().GetMethod()),
				cmp.Compare(a.GetAllow().GetPath(), b.GetAllow().GetPath()))
		})
	}
	return united
}

func distinct[M proto.Message](first, second []M) []M {
	seen := map[string]bool{}
	return slices.DeleteFunc(slices.Concat(first, second), func(message M) bool {
		hash := policy.Hash(message)
		repeat := seen[hash]
		seen[hash] = true
		return repeat
	})
}

func enforces(endpoint *sandboxv1.NetworkEndpoint) bool {
	return policy.InspectionOf(endpoint) == policy.Enforced
}

// withEndpoint returns a checked copy of a rule with another endpoint, or a badProposal.
func (c *change) withEndpoint(
	rule *sandboxv1.NetworkPolicyRule, endpoint *sandboxv1.NetworkEndpoint,
) (*sandboxv1.NetworkPolicyRule, error) {
	return normalizeRule(rule.GetName(), ruleWith(rule, endpoint), c.network)
}

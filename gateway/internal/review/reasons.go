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

// reasons is a set of the addresses, and the hashes of the request rules, that an
// endpoint adds to a bare connection.
type reasons map[string]bool

func reasonsOf(endpoints ...*sandboxv1.NetworkEndpoint) reasons {
	set := reasons{}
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

// reasonsFor returns what a chunk asks for. Request rules that it has inherited are no part of that.
func reasonsFor(chunk *store.Chunk) reasons {
	if chunk.Inherited {
		return reasonsOf(addressesOf(chunk.Endpoint()))
	}
	return reasonsOf(chunk.Endpoint())
}

func (r reasons) without(other reasons) reasons {
	rest := maps.Clone(r)
	maps.DeleteFunc(rest, func(reason string, _ bool) bool { return other[reason] })
	return rest
}

func (r reasons) within(other reasons) bool { return len(r.without(other)) == 0 }

func (r reasons) meets(other reasons) bool { return len(r.without(other)) < len(r) }

// leaveOut takes reasons off an endpoint. Without a rule left, it may not be valid.
func leaveOut(endpoint *sandboxv1.NetworkEndpoint, unwanted reasons) {
	endpoint.AllowedIps = slices.DeleteFunc(endpoint.AllowedIps, func(address string) bool { return unwanted[address] })
	endpoint.Rules = slices.DeleteFunc(endpoint.Rules, func(request *sandboxv1.L7Rule) bool { return unwanted[policy.Hash(request)] })
}

// unite returns a new endpoint with the reasons of both. It is inspected if either
// is, and keeps the deny rules of both.
func unite(older, newer *sandboxv1.NetworkEndpoint) *sandboxv1.NetworkEndpoint {
	united := proto.CloneOf(older)
	if len(newer.GetRules()) > 0 || (policy.ProtocolOf(older) == "" && policy.ProtocolOf(newer) != "") {
		united = proto.CloneOf(newer)
		united.Protocol = cmp.Or(newer.GetProtocol(), older.GetProtocol())
		if enforces(older) {
			united.Enforcement, united.AllowEncodedSlash = older.GetEnforcement(), older.GetAllowEncodedSlash() || newer.GetAllowEncodedSlash()
		}
	}
	united.AllowedIps = slices.Compact(slices.Sorted(slices.Values(slices.Concat(older.GetAllowedIps(), newer.GetAllowedIps()))))
	united.DenyRules = distinct(older.GetDenyRules(), newer.GetDenyRules())
	if united.GetAccess() == "" {
		united.Rules = distinct(older.GetRules(), newer.GetRules())
		slices.SortStableFunc(united.Rules, func(a, b *sandboxv1.L7Rule) int {
			return cmp.Or(cmp.Compare(a.GetAllow().GetMethod(), b.GetAllow().GetMethod()), cmp.Compare(a.GetAllow().GetPath(), b.GetAllow().GetPath()))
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

// withEndpoint returns a checked copy of a rule with another endpoint, or a refusal.
func (d *Desk) withEndpoint(rule *sandboxv1.NetworkPolicyRule, endpoint *sandboxv1.NetworkEndpoint) (*sandboxv1.NetworkPolicyRule, error) {
	return normalizeRule(rule.GetName(), ruleWith(rule, endpoint), d.network)
}

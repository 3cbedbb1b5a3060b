package policy

import (
	"cmp"
	"crypto/sha256"
	"encoding/hex"
	"fmt"
	"maps"
	"slices"

	"google.golang.org/protobuf/proto"

	sandboxv1 "github.com/openshell/openshell/proto/openshell/sandbox/v1"
)

// Hash returns the SHA-256 of a policy or a rule, in hex. Neither the order of a
// list nor a repeated entry changes it.
func Hash(part proto.Message) string {
	sum := sha256.Sum256(appendJSON(nil, messageNode(part.ProtoReflect()), true))
	return hex.EncodeToString(sum[:])
}

// Merge returns the active policy: the base, and the approved rules under their
// names. Rules with one name and identical endpoints share their binaries. Where
// a name is taken by other endpoints, the rule gets a suffix made from its own.
// The order of approved does not matter. The result shares memory with the
// arguments, which it does not change.
func Merge(base *sandboxv1.SandboxPolicy, approved []*sandboxv1.NetworkPolicyRule) *sandboxv1.SandboxPolicy {
	rules := make(map[string]*sandboxv1.NetworkPolicyRule, len(base.GetNetworkPolicies())+len(approved))
	maps.Copy(rules, base.GetNetworkPolicies())
	addRules(rules, approved)
	return &sandboxv1.SandboxPolicy{
		Version:            cmp.Or(base.GetVersion(), 1),
		Filesystem:         base.GetFilesystem(),
		Landlock:           base.GetLandlock(),
		Process:            base.GetProcess(),
		NetworkPolicies:    rules,
		NetworkMiddlewares: base.GetNetworkMiddlewares(),
		Files:              base.GetFiles(),
		Nested:             base.GetNested(),
	}
}

type ruleGroup struct{ name, endpoints string }

func endpointsHash(rule *sandboxv1.NetworkPolicyRule) string {
	return Hash(&sandboxv1.NetworkPolicyRule{Endpoints: rule.GetEndpoints()})
}

func addRules(rules map[string]*sandboxv1.NetworkPolicyRule, added []*sandboxv1.NetworkPolicyRule) {
	groups := map[ruleGroup][]*sandboxv1.NetworkPolicyRule{}
	for _, rule := range added {
		group := ruleGroup{rule.GetName(), endpointsHash(rule)}
		groups[group] = append(groups[group], rule)
	}
	inOrder := func(a, b ruleGroup) int {
		return cmp.Or(cmp.Compare(a.name, b.name), cmp.Compare(a.endpoints, b.endpoints))
	}
	hashes := map[string]string{}
	fits := func(key string, group ruleGroup) bool {
		if rules[key] != nil && hashes[key] == "" {
			hashes[key] = endpointsHash(rules[key])
		}
		return rules[key] == nil || hashes[key] == group.endpoints
	}
	for _, group := range slices.SortedFunc(maps.Keys(groups), inOrder) {
		key := group.name
		for !fits(key, group) {
			key += "_" + group.endpoints[:8]
		}
		rules[key] = withBinariesOf(rules[key], key, groups[group])
	}
}

// withBinariesOf returns a new rule, with the binaries of members after those of
// existing, which may be nil.
func withBinariesOf(existing *sandboxv1.NetworkPolicyRule, key string, members []*sandboxv1.NetworkPolicyRule) *sandboxv1.NetworkPolicyRule {
	if existing == nil {
		existing = &sandboxv1.NetworkPolicyRule{Name: key, Endpoints: members[0].GetEndpoints()}
	}
	missing := map[string]bool{}
	for _, member := range members {
		for _, binary := range member.GetBinaries() {
			missing[binary.GetPath()] = true
		}
	}
	for _, binary := range existing.GetBinaries() {
		delete(missing, binary.GetPath())
	}
	rule := &sandboxv1.NetworkPolicyRule{Name: existing.GetName(), Endpoints: existing.GetEndpoints(), Binaries: slices.Clone(existing.GetBinaries())}
	for _, path := range slices.Sorted(maps.Keys(missing)) {
		rule.Binaries = append(rule.Binaries, &sandboxv1.NetworkBinary{Path: path})
	}
	return rule
}

// Combine returns one policy that allows what either of two does, and hides what either hides.
// Rules with one key are treated as in [Merge]. It fails if the two disagree on the user or
// group, or on a middleware.
func Combine(first, second *sandboxv1.SandboxPolicy) (*sandboxv1.SandboxPolicy, error) {
	for _, ids := range [][2]string{
		{first.GetProcess().GetRunAsUser(), second.GetProcess().GetRunAsUser()},
		{first.GetProcess().GetRunAsGroup(), second.GetProcess().GetRunAsGroup()},
	} {
		if ids[0] != "" && ids[1] != "" && ids[0] != ids[1] {
			return nil, fmt.Errorf("they disagree under process: %s and %s", quote(ids[0]), quote(ids[1]))
		}
	}
	for key, middleware := range second.GetNetworkMiddlewares() {
		if other := first.GetNetworkMiddlewares()[key]; other != nil && !proto.Equal(other, middleware) {
			return nil, fmt.Errorf("they disagree on middleware %s", quote(key))
		}
	}
	combined, rest := proto.CloneOf(first), proto.CloneOf(second)
	var clashing []*sandboxv1.NetworkPolicyRule
	for key, rule := range rest.GetNetworkPolicies() {
		if combined.GetNetworkPolicies()[key] != nil {
			rule.Name = key
			clashing = append(clashing, rule)
			delete(rest.NetworkPolicies, key)
		}
	}
	proto.Merge(combined, rest)
	addRules(combined.NetworkPolicies, clashing)
	if first.GetLandlock().GetCompatibility() == "hard_requirement" {
		combined.Landlock.Compatibility = "hard_requirement"
	}
	if fs := combined.GetFilesystem(); fs != nil {
		fs.ReadOnly, fs.ReadWrite = withoutRepeats(fs.ReadOnly), withoutRepeats(fs.ReadWrite)
	}
	for _, list := range listsOf(combined.GetFiles()) {
		*list.paths = withoutRepeats(*list.paths)
	}
	return combined, CheckLimits(combined)
}

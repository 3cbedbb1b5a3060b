package cli

import (
	"maps"
	"slices"

	"google.golang.org/protobuf/proto"

	"github.com/openshell/openshell/internal/ruletext"
	"github.com/openshell/openshell/internal/text"
	"github.com/openshell/openshell/policy"
	sandboxv1 "github.com/openshell/openshell/proto/openshell/sandbox/v1"
)

// A rule has as many pairs as its ports times its programs. Past this many, the rules are only named.
const maxComparedPairs = 200_000

// describeAccessChange returns at most three lines: the pairs of an endpoint and a program that a new policy
// has lost, those that it has gained, and those whose limits differ. The names of rules play no part.
// Files, sockets and inner sandboxes are among the lost and the gained, where a hide counts the other way round.
func describeAccessChange(before, after *sandboxv1.SandboxPolicy) (lines []string) {
	if countPairs(before)+countPairs(after) > maxComparedPairs {
		var keys []string
		for _, rule := range compare("", before, "", after).Rules {
			keys = append(keys, rule.Key)
		}
		lines = appendList(lines, "changed rules: ", keys)
		return appendList(lines, "changed files: ", slices.Concat(filesOnlyIn(before, after), filesOnlyIn(after, before)))
	}
	was, is := limitsByPair(before), limitsByPair(after)
	var lost, gained, limited []string
	for _, pair := range slices.Sorted(maps.Keys(was)) {
		if is[pair] == nil {
			lost = append(lost, pair)
		} else if !maps.Equal(was[pair], is[pair]) {
			limited = append(limited, pair)
		}
	}
	for _, pair := range slices.Sorted(maps.Keys(is)) {
		if was[pair] == nil {
			gained = append(gained, pair)
		}
	}
	lines = appendList(lines, "lost: ", append(lost, filesOnlyIn(before, after)...))
	lines = appendList(lines, "gained: ", append(gained, filesOnlyIn(after, before)...))
	return appendList(lines, "with other request rules or addresses: ", limited)
}

// filesOnlyIn describes the files, sockets and inner sandboxes that one policy lets a run use, and another does not.
func filesOnlyIn(one, other *sandboxv1.SandboxPolicy) (uses []string) {
	without := func(paths, others []string) []string {
		return slices.DeleteFunc(slices.Clone(paths), func(path string) bool { return slices.Contains(others, path) })
	}
	has, lacks := one.GetFiles(), other.GetFiles()
	only := &sandboxv1.FileRules{
		Write:   without(has.GetWrite(), lacks.GetWrite()),
		Read:    append(without(has.GetRead(), lacks.GetRead()), without(lacks.GetHide(), has.GetHide())...),
		Sockets: without(has.GetSockets(), lacks.GetSockets()),
	}
	for _, grant := range grantsIn(only) {
		uses = append(uses, ruletext.File(grant.GetKind(), grant.GetAccess(), grant.GetPath()))
	}
	if one.GetNested() && !other.GetNested() {
		uses = append(uses, "inner sandboxes")
	}
	return uses
}

func appendList(lines []string, label string, items []string) []string {
	if len(items) == 0 {
		return lines
	}
	return append(lines, label+text.Abridged(items))
}

func countPairs(p *sandboxv1.SandboxPolicy) (count int) {
	for _, rule := range p.GetNetworkPolicies() {
		for _, endpoint := range rule.GetEndpoints() {
			count += len(policy.PortsOf(endpoint)) * len(rule.GetBinaries())
		}
	}
	return count
}

// limitsByPair maps "HOST:PORT for PROGRAM" to the hashes of all else that its endpoints say.
func limitsByPair(p *sandboxv1.SandboxPolicy) map[string]map[string]bool {
	pairs := map[string]map[string]bool{}
	for _, rule := range p.GetNetworkPolicies() {
		for _, endpoint := range rule.GetEndpoints() {
			limits := hashOfLimits(endpoint)
			for _, destination := range destinationsOf(endpoint) {
				for _, program := range rule.GetBinaries() {
					pair := destination + " for " + program.GetPath()
					if pairs[pair] == nil {
						pairs[pair] = map[string]bool{}
					}
					pairs[pair][limits] = true
				}
			}
		}
	}
	return pairs
}

func hashOfLimits(endpoint *sandboxv1.NetworkEndpoint) string {
	limits := proto.CloneOf(endpoint)
	limits.Host = ""
	policy.SetPorts(limits)
	return policy.Hash(limits)
}

// destinationsOf writes an endpoint that has no host by its addresses.
func destinationsOf(endpoint *sandboxv1.NetworkEndpoint) (destinations []string) {
	host := endpoint.GetHost()
	if host == "" {
		host = text.Abridged(endpoint.GetAllowedIps())
	}
	for _, port := range policy.PortsOf(endpoint) {
		destinations = append(destinations, ruletext.Endpoint(host, port))
	}
	return destinations
}

package review

import (
	"cmp"
	"math"
	"net/netip"
	"path"
	"slices"
	"strings"

	"google.golang.org/protobuf/proto"

	"github.com/openshell/openshell/gateway/internal/store"
	"github.com/openshell/openshell/internal/text"
	"github.com/openshell/openshell/policy"
	sandboxv1 "github.com/openshell/openshell/proto/openshell/sandbox/v1"
	openshellv1 "github.com/openshell/openshell/proto/openshell/v1"
)

const (
	stageAddress = "ssrf"
	stageRequest = "l7"
	maxStageSize = 64
)

// readProposal checks what an agent sent, and returns it as a chunk that has no
// id yet. Every error is a refusal.
func readProposal(sent *openshellv1.PolicyChunk, byProgram bool, network policy.Network, nowMs int64) (*store.Chunk, error) {
	kind := cmp.Or(store.Kind(sent.GetKind()), store.Network)
	if kind != store.Network {
		return nil, refuse("unknown kind %s; this gateway takes only proposals of the kind network", quote(sent.GetKind()))
	}
	p := &store.Chunk{
		Origin:    cmp.Or(store.Origin(sent.GetOrigin()), store.FromDenial),
		Rationale: shorten(sent.GetRationale()),
		Stage:     sent.GetDenialStage(),
		Ancestors: nearest(sent.GetAncestors()), CommonAncestors: nearest(sent.GetCommonAncestors()),
	}
	if !slices.Contains([]store.Origin{store.FromDenial, store.Suggested, store.FromProgram, store.Offered}, p.Origin) {
		return nil, refuse("unknown origin %s; want denial, suggested, program or offer", quote(sent.GetOrigin()))
	}
	if byProgram {
		p.Origin = store.FromProgram
	}
	if p.Validation = shorten(sent.GetValidationResult()); !needsOwnApproval(p) {
		p.GroupTitle = sent.GetGroupTitle()
	}
	err := asRefusal(
		checkText("the rationale", p.Rationale, maxProseBytes),
		checkText("the validation result", p.Validation, maxProseBytes),
		checkText("the group's title", p.GroupTitle, maxTitleBytes),
		checkText("the stage", p.Stage, maxStageSize),
		checkText("an ancestor", strings.Join(slices.Concat(p.Ancestors, p.CommonAncestors), ""), 2*maxAncestorBytes))
	if err != nil {
		return nil, err
	}
	if p.Rule, err = readRule(sent.GetRuleName(), sent.GetProposedRule(), network); err != nil {
		return nil, err
	}
	if err := readKey(p, sent); err != nil {
		return nil, err
	}
	if err := readCounters(p, sent, nowMs); err != nil {
		return nil, err
	}
	said, err := readFindings(sent)
	if err != nil {
		return nil, err
	}
	setFindings(p, network, said)
	p.Inherited = inherits(p)
	return p, nil
}

func readRule(name string, sent *sandboxv1.NetworkPolicyRule, network policy.Network) (*sandboxv1.NetworkPolicyRule, error) {
	switch {
	case name == "":
		return nil, refuse("the proposal has no rule name")
	case len(name) > maxRuleNameBytes || text.Printable(name) != name:
		return nil, refuse("a rule name must be printable, and within the limit of %d bytes", maxRuleNameBytes)
	case sent == nil:
		return nil, refuse("the proposal has no rule")
	case len(sent.GetEndpoints()) != 1 || len(sent.GetBinaries()) != 1:
		return nil, refuse("the rule must have exactly one endpoint and one program")
	case len(sent.GetEndpoints()[0].GetPorts()) > 1:
		return nil, refuse("the rule must have exactly one port")
	}
	if err := asRefusal(checkText("the program's path", sent.GetBinaries()[0].GetPath(), maxBinaryBytes)); err != nil {
		return nil, err
	}
	rule, err := normalizeRule(name, sent, network)
	if err != nil {
		return nil, err
	}
	endpoint := rule.Endpoints[0]
	if port := sent.GetEndpoints()[0].GetPort(); port != 0 && port != endpoint.Port {
		return nil, refuse("the rule must have exactly one port")
	}
	if host, _ := policy.NormalizeHost(endpoint.Host); host == policy.Localhost {
		endpoint.Host, endpoint.AllowedIps = host, nil
	}
	// One order, so that chunks for the same addresses are shown alike.
	endpoint.AllowedIps = slices.Compact(slices.Sorted(slices.Values(endpoint.AllowedIps)))
	return rule, nil
}

// normalizeRule returns a checked copy of a rule, under a name.
func normalizeRule(name string, rule *sandboxv1.NetworkPolicyRule, network policy.Network) (*sandboxv1.NetworkPolicyRule, error) {
	if proto.Size(rule) > maxRuleBytes {
		return nil, refuse("the rule is over the limit of 16 KiB")
	}
	normal, _, err := policy.Normalize(&sandboxv1.SandboxPolicy{NetworkPolicies: map[string]*sandboxv1.NetworkPolicyRule{name: rule}}, network)
	if err != nil {
		first, _, _ := strings.Cut(err.Error(), "\n")
		return nil, refusal(text.Printable(first))
	}
	rule = normal.NetworkPolicies[name]
	rule.Name = name
	return rule, nil
}

// readKey takes the key from the rule, and holds the one that was sent to it.
func readKey(p *store.Chunk, sent *openshellv1.PolicyChunk) error {
	p.Key = store.Key{
		Kind: store.Network, Host: p.Endpoint().GetHost(), Port: uint16(p.Endpoint().GetPort()),
		Binary: p.Rule.GetBinaries()[0].GetPath(),
	}
	sentHost, _ := policy.NormalizeHost(sent.GetHost())
	switch {
	case sent.GetHost() != "" && p.Host != cmp.Or(sentHost, sent.GetHost()),
		sent.GetPort() != 0 && sent.GetPort() != uint32(p.Port),
		sent.GetBinary() != "" && sent.GetBinary() != p.Binary && path.Clean(sent.GetBinary()) != p.Binary:
		return refuse("the rule is for another host, port or program than the proposal")
	case !path.IsAbs(p.Binary) && !strings.HasPrefix(p.Binary, "**"):
		return refuse("the program %s is not an absolute path", quote(p.Binary))
	case !needsOwnApproval(p) && !isExact(p):
		return refuse("a proposal of origin %s needs an exact host, program and addresses, not a pattern or a range", p.Origin)
	}
	return nil
}

func readCounters(p *store.Chunk, sent *openshellv1.PolicyChunk, nowMs int64) error {
	if p.Hits = max(1, int64(sent.GetHitCount())); sent.TotalHits != nil {
		p.Hits = sent.GetTotalHits()
	}
	if min(p.Hits, int64(sent.GetHitCount()), sent.GetFirstSeenMs(), sent.GetLastSeenMs()) < 0 {
		return refuse("counts and times cannot be negative")
	}
	last := cmp.Or(sent.GetLastSeenMs(), nowMs)
	first := cmp.Or(sent.GetFirstSeenMs(), last)
	p.FirstSeenMs, p.LastSeenMs = min(first, last), max(first, last)
	p.Confidence = confidence(p)
	return nil
}

// nearest keeps the ancestors that fit. With fewer, a chunk is only less likely to count as covered.
func nearest(ancestors []string) store.Paths {
	size := 0
	for i, ancestor := range ancestors {
		if size += len(ancestor); i == maxAncestors || size > maxAncestorBytes {
			return ancestors[:i]
		}
	}
	return ancestors
}

// needsOwnApproval reports whether a chunk may ask for more than was seen.
func needsOwnApproval(chunk *store.Chunk) bool {
	return chunk.Origin == store.FromProgram || chunk.Origin == store.Offered
}

// isExact reports whether a chunk is about one host, one program and single addresses.
func isExact(chunk *store.Chunk) bool {
	isRange := func(entry string) bool { return !isAddress(entry) }
	return chunk.Host != "" && !strings.Contains(chunk.Host+chunk.Binary, "*") && !slices.ContainsFunc(chunk.Endpoint().GetAllowedIps(), isRange)
}

func isAddress(host string) bool {
	_, err := netip.ParseAddr(host)
	return err == nil
}

func confidence(chunk *store.Chunk) float32 {
	return policy.Confidence(chunk.Hits, chunk.Port, chunk.Stage == stageAddress)
}

// addHits counts a proposal's denials on a chunk.
func addHits(chunk, p *store.Chunk) {
	if p.Hits > 0 {
		chunk.Hits += min(p.Hits, math.MaxInt64-chunk.Hits)
		chunk.FirstSeenMs, chunk.LastSeenMs = min(chunk.FirstSeenMs, p.FirstSeenMs), max(chunk.LastSeenMs, p.LastSeenMs)
	}
	chunk.Confidence = confidence(chunk)
}

func moreSerious(stage, other string) string {
	rank := func(stage string) int { return slices.Index([]string{stageRequest, stageAddress}, stage) }
	if stage == "" || rank(other) > rank(stage) {
		return other
	}
	return stage
}

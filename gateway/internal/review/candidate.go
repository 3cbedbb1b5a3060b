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
	"github.com/openshell/openshell/internal/apiconst"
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

// readCandidate checks one item of a batch, and returns it as a candidate: a proposal that is not
// stored yet, and has no id. Every error is a badProposal.
func readCandidate(
	sent *openshellv1.PolicyChunk, byProgram bool, network policy.Network, nowMs int64,
) (*store.Proposal, error) {
	kind := cmp.Or(store.Kind(sent.GetKind()), store.Network)
	if kind != store.Network && kind != store.Capability && !apiconst.IsFileKind(string(kind)) {
		return nil, badProposalf("unknown kind %s; want network, file, socket or capability", quote(sent.GetKind()))
	}
	candidate := &store.Proposal{
		Origin:    cmp.Or(store.Origin(sent.GetOrigin()), store.FromDenial),
		Rationale: shorten(sent.GetRationale()),
		Stage:     sent.GetDenialStage(),
		Ancestors: nearest(sent.GetAncestors()), CommonAncestors: nearest(sent.GetCommonAncestors()),
	}
	origins := []store.Origin{store.FromDenial, store.Suggested, store.FromProgram, store.Offered}
	if !slices.Contains(origins, candidate.Origin) {
		return nil, badProposalf("unknown origin %s; want denial, suggested, program or offer", quote(sent.GetOrigin()))
	}
	if byProgram {
		candidate.Origin = store.FromProgram
	}
	candidate.Validation = shorten(sent.GetValidationResult())
	if !needsOwnApproval(candidate) {
		candidate.GroupTitle = sent.GetGroupTitle()
	}
	err := checkTexts(candidate)
	if err != nil {
		return nil, err
	}
	switch kind {
	case store.Network:
		err = readNetworkAccess(candidate, sent, network)
	case store.Capability:
		err = readCapability(candidate, sent)
	default:
		err = readFileAccess(candidate, sent)
	}
	if err != nil {
		return nil, err
	}
	if err := readCounters(candidate, sent, nowMs); err != nil {
		return nil, err
	}
	said, err := readFindings(sent)
	if err != nil {
		return nil, err
	}
	setFindings(candidate, network, said)
	candidate.Inherited = inherits(candidate)
	return candidate, nil
}

// readNetworkAccess gives a candidate its rule and its key.
func readNetworkAccess(candidate *store.Proposal, sent *openshellv1.PolicyChunk, network policy.Network) (err error) {
	if sent.GetPath() != "" || sent.GetAccess() != "" {
		return badProposalf("a proposal of the kind network has no path or access")
	}
	if candidate.Rule, err = readRule(sent.GetRuleName(), sent.GetProposedRule(), network); err != nil {
		return err
	}
	if err := readKey(candidate, sent); err != nil {
		return err
	}
	candidate.Operation = operationOf(candidate)
	return nil
}

func checkTexts(candidate *store.Proposal) error {
	for _, field := range []struct {
		what, value string
		maxBytes    int
	}{
		{"the rationale", candidate.Rationale, maxProseBytes},
		{"the validation result", candidate.Validation, maxProseBytes},
		{"the group's title", candidate.GroupTitle, maxTitleBytes},
		{"the stage", candidate.Stage, maxStageSize},
		{"an ancestor", strings.Join(slices.Concat(candidate.Ancestors, candidate.CommonAncestors), ""), 2 * maxAncestorBytes},
	} {
		if err := checkProposalText(field.what, field.value, field.maxBytes); err != nil {
			return err
		}
	}
	return nil
}

// readRule checks that a rule is for one endpoint and one program, and returns it in normal form.
func readRule(
	name string, sent *sandboxv1.NetworkPolicyRule, network policy.Network,
) (*sandboxv1.NetworkPolicyRule, error) {
	switch {
	case name == "":
		return nil, badProposalf("the proposal has no rule name")
	case len(name) > maxRuleNameBytes || text.Printable(name) != name:
		return nil, badProposalf("a rule name must be printable, and within the limit of %d bytes", maxRuleNameBytes)
	case sent == nil:
		return nil, badProposalf("the proposal has no rule")
	case len(sent.GetEndpoints()) != 1 || len(sent.GetBinaries()) != 1:
		return nil, badProposalf("the rule must have exactly one endpoint and one program")
	case len(sent.GetEndpoints()[0].GetPorts()) > 1 || len(sent.GetEndpoints()[0].GetPortRanges()) > 0:
		return nil, badProposalf("the rule must have exactly one port")
	}
	if err := checkProposalText("the program's path", sent.GetBinaries()[0].GetPath(), maxBinaryBytes); err != nil {
		return nil, err
	}
	rule, err := normalizeRule(name, sent, network)
	if err != nil {
		return nil, err
	}
	endpoint := rule.Endpoints[0]
	if port := sent.GetEndpoints()[0].GetPort(); port != 0 && port != endpoint.Port {
		return nil, badProposalf("the rule must have exactly one port")
	}
	if host, _ := policy.NormalizeHost(endpoint.Host); host == policy.Localhost {
		endpoint.Host, endpoint.AllowedIps = host, nil
	}
	// One order, so that proposals for the same addresses are shown alike.
	endpoint.AllowedIps = slices.Compact(slices.Sorted(slices.Values(endpoint.AllowedIps)))
	return rule, nil
}

// normalizeRule returns a checked copy of a rule, under a name.
func normalizeRule(
	name string, rule *sandboxv1.NetworkPolicyRule, network policy.Network,
) (*sandboxv1.NetworkPolicyRule, error) {
	if proto.Size(rule) > maxRuleBytes {
		return nil, badProposalf("the rule is over the limit of 16 KiB")
	}
	normal, _, err := policy.Normalize(&sandboxv1.SandboxPolicy{
		NetworkPolicies: map[string]*sandboxv1.NetworkPolicyRule{name: rule},
	}, network)
	if err != nil {
		first, _, _ := strings.Cut(err.Error(), "\n")
		return nil, badProposal(text.Printable(first))
	}
	rule = normal.NetworkPolicies[name]
	rule.Name = name
	return rule, nil
}

// readKey takes the key from the rule, and checks that the host, port and program that were sent agree with it.
func readKey(candidate *store.Proposal, sent *openshellv1.PolicyChunk) error {
	candidate.Key = store.Key{
		Kind: store.Network, Host: candidate.Endpoint().GetHost(), Port: uint16(candidate.Endpoint().GetPort()),
		Binary: candidate.Rule.GetBinaries()[0].GetPath(),
	}
	sentHost, _ := policy.NormalizeHost(sent.GetHost())
	switch {
	case sent.GetHost() != "" && candidate.Host != cmp.Or(sentHost, sent.GetHost()),
		sent.GetPort() != 0 && sent.GetPort() != uint32(candidate.Port),
		sent.GetBinary() != "" && sent.GetBinary() != candidate.Binary && path.Clean(sent.GetBinary()) != candidate.Binary:
		return badProposalf("the rule is for another host, port or program than the proposal")
	case !path.IsAbs(candidate.Binary) && !strings.HasPrefix(candidate.Binary, "**"):
		return badProposalf("the program %s is not an absolute path", quote(candidate.Binary))
	case !needsOwnApproval(candidate) && !isExact(candidate):
		return badProposalf("a proposal of origin %s needs an exact host, program and addresses, not a pattern or a range",
			candidate.Origin)
	}
	return nil
}

func readCounters(candidate *store.Proposal, sent *openshellv1.PolicyChunk, nowMs int64) error {
	candidate.Hits = max(1, int64(sent.GetHitCount()))
	if sent.TotalHits != nil {
		candidate.Hits = sent.GetTotalHits()
	}
	if min(candidate.Hits, int64(sent.GetHitCount()), sent.GetFirstSeenMs(), sent.GetLastSeenMs()) < 0 {
		return badProposalf("counts and times cannot be negative")
	}
	last := cmp.Or(sent.GetLastSeenMs(), nowMs)
	first := cmp.Or(sent.GetFirstSeenMs(), last)
	candidate.FirstSeenMs, candidate.LastSeenMs = min(first, last), max(first, last)
	candidate.Confidence = confidence(candidate)
	return nil
}

// nearest returns the nearest ancestors that fit the limits.
// With fewer, a proposal is only less likely to count as covered.
func nearest(ancestors []string) store.Paths {
	size := 0
	for i, ancestor := range ancestors {
		size += len(ancestor)
		if i == maxAncestors || size > maxAncestorBytes {
			return ancestors[:i]
		}
	}
	return ancestors
}

// needsOwnApproval reports whether a proposal is left out of bulk approvals, as it may ask
// for more than was seen, or is not for the network.
func needsOwnApproval(proposal *store.Proposal) bool {
	return !proposal.HasRule() || proposal.Origin == store.FromProgram || proposal.Origin == store.Offered ||
		proposal.Origin == store.FromPreset
}

// isExact reports whether a proposal is about one host, one program and single addresses.
func isExact(proposal *store.Proposal) bool {
	isRange := func(entry string) bool { return !isAddress(entry) }
	return proposal.Host != "" && !strings.Contains(proposal.Host+proposal.Binary, "*") &&
		!slices.ContainsFunc(proposal.Endpoint().GetAllowedIps(), isRange)
}

func isAddress(host string) bool {
	_, err := netip.ParseAddr(host)
	return err == nil
}

func confidence(proposal *store.Proposal) float32 {
	return policy.Confidence(proposal.Hits, proposal.Port, proposal.Stage == stageAddress)
}

// addHits counts a candidate's denials on a proposal.
func addHits(proposal, candidate *store.Proposal) {
	if candidate.Hits > 0 {
		proposal.Hits += min(candidate.Hits, math.MaxInt64-proposal.Hits)
		proposal.FirstSeenMs = min(proposal.FirstSeenMs, candidate.FirstSeenMs)
		proposal.LastSeenMs = max(proposal.LastSeenMs, candidate.LastSeenMs)
	}
	proposal.Confidence = confidence(proposal)
}

// moreSerious returns the stage that a reviewer should see: an address before a request, and that before others.
func moreSerious(stage, other string) string {
	rank := func(stage string) int { return slices.Index([]string{stageRequest, stageAddress}, stage) }
	if stage == "" || rank(other) > rank(stage) {
		return other
	}
	return stage
}

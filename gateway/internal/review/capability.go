package review

import (
	"github.com/openshell/openshell/gateway/internal/store"
	"github.com/openshell/openshell/internal/apiconst"
	"github.com/openshell/openshell/policy"
	sandboxv1 "github.com/openshell/openshell/proto/openshell/sandbox/v1"
	openshellv1 "github.com/openshell/openshell/proto/openshell/v1"
)

// nestedKey is the key of the capability to make inner sandboxes.
var nestedKey = store.Key{Kind: store.Capability, Access: apiconst.Nested}

// readCapability gives a candidate for a capability its key. Every error is a badProposal.
func readCapability(candidate *store.Proposal, sent *openshellv1.PolicyChunk) error {
	switch {
	case candidate.Origin != store.FromDenial:
		return badProposalf("only a denial can propose a capability")
	case sent.GetCapability() != apiconst.Nested:
		return badProposalf("unknown capability %s; want nested", quote(sent.GetCapability()))
	case sent.GetProposedRule() != nil || sent.GetHost()+sent.GetPath() != "" || sent.GetPort() != 0:
		return badProposalf("a proposal for a capability has no rule, host, port or path")
	}
	candidate.Key = nestedKey
	candidate.Rule, candidate.FileProgram, candidate.GroupTitle = &sandboxv1.NetworkPolicyRule{}, sent.GetBinary(), ""
	return checkProposalText("the program's path", candidate.FileProgram, maxBinaryBytes)
}

func capabilityFindings(key store.Key) []policy.Finding {
	if key != nestedKey {
		return nil
	}
	const text = "Inner sandboxes use user namespaces, which open more of the kernel to the command."
	return []policy.Finding{{Code: "kernel_surface", Severity: policy.Warning, Text: text}}
}

// nestingOf reports whether inner sandboxes are allowed for good. If not, it returns until when they are, or zero.
func nestingOf(base *sandboxv1.SandboxPolicy, grants []store.Grant) (always bool, untilMs int64) {
	if base.GetNested() {
		return true, 0
	}
	for _, grant := range grants {
		if grant.Key != nestedKey {
			continue
		}
		if grant.ExpiresAtMs == 0 {
			return true, 0
		}
		untilMs = max(untilMs, grant.ExpiresAtMs)
	}
	return false, untilMs
}

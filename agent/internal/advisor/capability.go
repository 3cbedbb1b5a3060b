package advisor

import (
	"fmt"
	"path"

	"github.com/openshell/openshell/internal/access"
	"github.com/openshell/openshell/internal/apiconst"
	"github.com/openshell/openshell/internal/findings"
	"github.com/openshell/openshell/internal/text"
	"github.com/openshell/openshell/policy"
	openshellv1 "github.com/openshell/openshell/proto/openshell/v1"
)

// proposeCapability returns the proposal for inner sandboxes. The gateway adds the finding that every host shares.
func proposeCapability(s *access.Aggregate) *openshellv1.PolicyChunk {
	proposal := &openshellv1.PolicyChunk{
		Kind: apiconst.Capability, Capability: s.Capability, Origin: apiconst.FromDenial,
		Ancestors: s.Ancestors, CommonAncestors: s.Common, DenialStage: string(s.Stage),
		TotalHits: new(s.Count), FirstSeenMs: s.First.UnixMilli(), LastSeenMs: s.Last.UnixMilli(),
		Confidence: policy.Confidence(s.Count, 0, false),
	}
	program := "An unknown program"
	if s.Program != "" && access.IsStorable(s.Program) {
		proposal.Binary = s.Program
		program = fmt.Sprintf("%.100s", text.Printable(path.Base(s.Program)))
	}
	proposal.Rationale = program + " tried to make a sandbox of its own. Approving lets every program in the sandbox do so."
	if s.Caveat != "" {
		findings.Add(proposal, warning("weaker_guard", s.Caveat))
	}
	return proposal
}

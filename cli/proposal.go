package cli

import (
	"encoding/json"
	"slices"

	"github.com/openshell/openshell/cli/internal/present"
	"github.com/openshell/openshell/internal/apiconst"
	"github.com/openshell/openshell/internal/findings"
	"github.com/openshell/openshell/policy"
	openshellv1 "github.com/openshell/openshell/proto/openshell/v1"
)

var proposalStatuses = []string{apiconst.Pending, apiconst.Approved, apiconst.Rejected}

type proposalJSON struct {
	ID                   string           `json:"id"`
	Kind                 string           `json:"kind"`
	Status               string           `json:"status"`
	Origin               string           `json:"origin"`
	RuleName             string           `json:"rule_name"`
	Host                 string           `json:"host"`
	Port                 uint32           `json:"port"`
	Path                 string           `json:"path,omitempty"`
	Access               string           `json:"access,omitempty"`
	Capability           string           `json:"capability,omitempty"`
	Everywhere           bool             `json:"everywhere"`
	Binary               string           `json:"binary"`
	Ancestors            []string         `json:"ancestors"`
	DenialStage          string           `json:"denial_stage"`
	HitCount             int64            `json:"hit_count"`
	Confidence           float32          `json:"confidence"`
	Rationale            string           `json:"rationale"`
	SecurityNotes        string           `json:"security_notes"`
	Findings             []policy.Finding `json:"findings"`
	FirstSeenMs          int64            `json:"first_seen_ms"`
	LastSeenMs           int64            `json:"last_seen_ms"`
	DecidedAtMs          int64            `json:"decided_at_ms"`
	RejectionReason      string           `json:"rejection_reason"`
	SupersedesProposalID string           `json:"supersedes_chunk_id"`
	ProposedRule         json.RawMessage  `json:"proposed_rule"`
	ReviewToken          string           `json:"review_token"`
	Edited               bool             `json:"edited"`
	ExpiresAtMs          int64            `json:"expires_at_ms"`
	Expired              bool             `json:"expired"`
	HeldConnections      uint32           `json:"held_connections"`
	ValidationResult     string           `json:"validation_result"`
	Group                string           `json:"group"`
	GroupTitle           string           `json:"group_title"`
}

func toProposalJSON(proposal *openshellv1.PolicyChunk) proposalJSON {
	return proposalJSON{
		ID:                   proposal.GetId(),
		Kind:                 present.Kind(proposal),
		Status:               proposal.GetStatus(),
		Origin:               present.Origin(proposal),
		RuleName:             proposal.GetRuleName(),
		Host:                 proposal.GetHost(),
		Port:                 proposal.GetPort(),
		Path:                 proposal.GetPath(),
		Access:               proposal.GetAccess(),
		Capability:           proposal.GetCapability(),
		Everywhere:           proposal.GetEverywhere(),
		Binary:               proposal.GetBinary(),
		Ancestors:            orEmpty(proposal.GetAncestors()),
		DenialStage:          proposal.GetDenialStage(),
		HitCount:             present.Hits(proposal),
		Confidence:           proposal.GetConfidence(),
		Rationale:            proposal.GetRationale(),
		SecurityNotes:        proposal.GetSecurityNotes(),
		Findings:             orEmpty(findings.Of(proposal)),
		FirstSeenMs:          proposal.GetFirstSeenMs(),
		LastSeenMs:           proposal.GetLastSeenMs(),
		DecidedAtMs:          proposal.GetDecidedAtMs(),
		RejectionReason:      proposal.GetRejectionReason(),
		SupersedesProposalID: proposal.GetSupersedesChunkId(),
		ProposedRule:         policy.EncodeJSON(proposal.GetProposedRule()),
		ReviewToken:          proposal.GetReviewToken(),
		Edited:               proposal.GetEdited(),
		ExpiresAtMs:          proposal.GetExpiresAtMs(),
		Expired:              proposal.GetExpired(),
		HeldConnections:      proposal.GetHeldConnections(),
		ValidationResult:     proposal.GetValidationResult(),
		Group:                proposal.GetGroupId(),
		GroupTitle:           proposal.GetGroupTitle(),
	}
}

func prefix(id string, length int) string { return id[:min(len(id), length)] }

// uniqueIDLength returns how much of their ids tells these proposals apart.
func uniqueIDLength(proposals []*openshellv1.PolicyChunk) int {
	ids := listOf(proposals, (*openshellv1.PolicyChunk).GetId)
	slices.Sort(ids)
	length := present.ShortIDLength
	for i := 1; i < len(ids); i++ {
		for length < len(ids[i]) && prefix(ids[i], length) == prefix(ids[i-1], length) {
			length++
		}
	}
	return length
}

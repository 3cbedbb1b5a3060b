package cli

import (
	"encoding/json"
	"slices"

	"github.com/openshell/openshell/cli/internal/present"
	"github.com/openshell/openshell/internal/findings"
	"github.com/openshell/openshell/policy"
	openshellv1 "github.com/openshell/openshell/proto/openshell/v1"
)

var chunkStatuses = []string{present.Pending, present.Approved, present.Rejected}

type chunkJSON struct {
	ID                string           `json:"id"`
	Status            string           `json:"status"`
	Origin            string           `json:"origin"`
	RuleName          string           `json:"rule_name"`
	Host              string           `json:"host"`
	Port              uint32           `json:"port"`
	Binary            string           `json:"binary"`
	Ancestors         []string         `json:"ancestors"`
	DenialStage       string           `json:"denial_stage"`
	HitCount          int64            `json:"hit_count"`
	Confidence        float32          `json:"confidence"`
	Rationale         string           `json:"rationale"`
	SecurityNotes     string           `json:"security_notes"`
	Findings          []policy.Finding `json:"findings"`
	FirstSeenMs       int64            `json:"first_seen_ms"`
	LastSeenMs        int64            `json:"last_seen_ms"`
	DecidedAtMs       int64            `json:"decided_at_ms"`
	RejectionReason   string           `json:"rejection_reason"`
	SupersedesChunkID string           `json:"supersedes_chunk_id"`
	ProposedRule      json.RawMessage  `json:"proposed_rule"`
	ReviewToken       string           `json:"review_token"`
	Edited            bool             `json:"edited"`
	ExpiresAtMs       int64            `json:"expires_at_ms"`
	Expired           bool             `json:"expired"`
	HeldConnections   uint32           `json:"held_connections"`
	ValidationResult  string           `json:"validation_result"`
	Group             string           `json:"group"`
	GroupTitle        string           `json:"group_title"`
}

func toChunkJSON(chunk *openshellv1.PolicyChunk) chunkJSON {
	return chunkJSON{
		ID:                chunk.GetId(),
		Status:            chunk.GetStatus(),
		Origin:            present.Origin(chunk),
		RuleName:          chunk.GetRuleName(),
		Host:              chunk.GetHost(),
		Port:              chunk.GetPort(),
		Binary:            chunk.GetBinary(),
		Ancestors:         orEmpty(chunk.GetAncestors()),
		DenialStage:       chunk.GetDenialStage(),
		HitCount:          present.Hits(chunk),
		Confidence:        chunk.GetConfidence(),
		Rationale:         chunk.GetRationale(),
		SecurityNotes:     chunk.GetSecurityNotes(),
		Findings:          orEmpty(findings.Of(chunk)),
		FirstSeenMs:       chunk.GetFirstSeenMs(),
		LastSeenMs:        chunk.GetLastSeenMs(),
		DecidedAtMs:       chunk.GetDecidedAtMs(),
		RejectionReason:   chunk.GetRejectionReason(),
		SupersedesChunkID: chunk.GetSupersedesChunkId(),
		ProposedRule:      policy.EncodeJSON(chunk.GetProposedRule()),
		ReviewToken:       chunk.GetReviewToken(),
		Edited:            chunk.GetEdited(),
		ExpiresAtMs:       chunk.GetExpiresAtMs(),
		Expired:           chunk.GetExpired(),
		HeldConnections:   chunk.GetHeldConnections(),
		ValidationResult:  chunk.GetValidationResult(),
		Group:             chunk.GetGroupId(),
		GroupTitle:        chunk.GetGroupTitle(),
	}
}

func prefix(id string, length int) string { return id[:min(len(id), length)] }

// uniqueIDLength returns how much of their ids tells these chunks apart.
func uniqueIDLength(chunks []*openshellv1.PolicyChunk) int {
	ids := listOf(chunks, (*openshellv1.PolicyChunk).GetId)
	slices.Sort(ids)
	length := present.ShortIDLength
	for i := 1; i < len(ids); i++ {
		for length < len(ids[i]) && prefix(ids[i], length) == prefix(ids[i-1], length) {
			length++
		}
	}
	return length
}

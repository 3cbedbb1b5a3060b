package cli

import (
	"cmp"
	"encoding/json"
	"fmt"
	"path"
	"slices"
	"strings"

	"github.com/openshell/openshell/internal/text"
	"github.com/openshell/openshell/policy"
	openshellv1 "github.com/openshell/openshell/proto/openshell/v1"
)

const (
	statusPending  = "pending"
	statusApproved = "approved"
	statusRejected = "rejected"

	shortIDLength = 8
)

var chunkStatuses = []string{statusPending, statusApproved, statusRejected}

type chunkJSON struct {
	ID                string          `json:"id"`
	Status            string          `json:"status"`
	Origin            string          `json:"origin"`
	RuleName          string          `json:"rule_name"`
	Host              string          `json:"host"`
	Port              uint32          `json:"port"`
	Binary            string          `json:"binary"`
	Ancestors         []string        `json:"ancestors"`
	DenialStage       string          `json:"denial_stage"`
	HitCount          int64           `json:"hit_count"`
	Confidence        float32         `json:"confidence"`
	Rationale         string          `json:"rationale"`
	SecurityNotes     string          `json:"security_notes"`
	FirstSeenMs       int64           `json:"first_seen_ms"`
	LastSeenMs        int64           `json:"last_seen_ms"`
	DecidedAtMs       int64           `json:"decided_at_ms"`
	RejectionReason   string          `json:"rejection_reason"`
	SupersedesChunkID string          `json:"supersedes_chunk_id"`
	ProposedRule      json.RawMessage `json:"proposed_rule"`
}

func toChunkJSON(chunk *openshellv1.PolicyChunk) chunkJSON {
	return chunkJSON{
		ID:                chunk.GetId(),
		Status:            chunk.GetStatus(),
		Origin:            originOf(chunk),
		RuleName:          chunk.GetRuleName(),
		Host:              chunk.GetHost(),
		Port:              chunk.GetPort(),
		Binary:            chunk.GetBinary(),
		Ancestors:         orEmpty(chunk.GetAncestors()),
		DenialStage:       chunk.GetDenialStage(),
		HitCount:          hitsOf(chunk),
		Confidence:        chunk.GetConfidence(),
		Rationale:         chunk.GetRationale(),
		SecurityNotes:     chunk.GetSecurityNotes(),
		FirstSeenMs:       chunk.GetFirstSeenMs(),
		LastSeenMs:        chunk.GetLastSeenMs(),
		DecidedAtMs:       chunk.GetDecidedAtMs(),
		RejectionReason:   chunk.GetRejectionReason(),
		SupersedesChunkID: chunk.GetSupersedesChunkId(),
		ProposedRule:      policy.EncodeJSON(chunk.GetProposedRule()),
	}
}

func originOf(chunk *openshellv1.PolicyChunk) string { return cmp.Or(chunk.GetOrigin(), "denial") }

// needsOwnApproval is true of what the sandbox wrote itself, or is wider than what was seen.
func needsOwnApproval(chunk *openshellv1.PolicyChunk) bool {
	return chunk.GetOrigin() == "program" || chunk.GetOrigin() == "offer"
}

func hitsOf(chunk *openshellv1.PolicyChunk) int64 {
	return max(chunk.GetTotalHits(), int64(chunk.GetHitCount()))
}

func confidenceOf(chunk *openshellv1.PolicyChunk) string {
	return fmt.Sprintf("%.0f%%", 100*chunk.GetConfidence())
}

func endpointOf(chunk *openshellv1.PolicyChunk) string {
	return text.Endpoint(chunk.GetHost(), chunk.GetPort())
}

// describeChunk gives the addresses too, since they are what tells a follow-up from its parent.
func describeChunk(chunk *openshellv1.PolicyChunk) string {
	description := endpointOf(chunk) + " for " + chunk.GetBinary()
	if addresses := addressesOf(chunk); addresses != "" {
		description += " at " + addresses
	}
	return description
}

func addressesOf(chunk *openshellv1.PolicyChunk) string {
	var addresses []string
	for _, endpoint := range chunk.GetProposedRule().GetEndpoints() {
		addresses = append(addresses, endpoint.GetAllowedIps()...)
	}
	return strings.Join(addresses, ", ")
}

// shortProgram drops only the system's folders, so that /tmp/curl cannot pass for curl.
func shortProgram(program string) string {
	const keptAtEachEnd = 20
	folder, name := path.Split(program)
	if slices.Contains([]string{"/bin/", "/sbin/", "/usr/bin/", "/usr/sbin/", "/usr/local/bin/"}, folder) {
		program = name
	}
	if runes := []rune(program); len(runes) > 2*keptAtEachEnd+3 {
		return string(runes[:keptAtEachEnd]) + "..." + string(runes[len(runes)-keptAtEachEnd:])
	}
	return program
}

func prefix(id string, length int) string { return id[:min(len(id), length)] }

func shortID(id string) string { return prefix(id, shortIDLength) }

// uniqueIDLength returns how much of their ids tells these chunks apart.
func uniqueIDLength(chunks []*openshellv1.PolicyChunk) int {
	ids := listOf(chunks, (*openshellv1.PolicyChunk).GetId)
	slices.Sort(ids)
	length := shortIDLength
	for i := 1; i < len(ids); i++ {
		for length < len(ids[i]) && prefix(ids[i], length) == prefix(ids[i-1], length) {
			length++
		}
	}
	return length
}

// asShown binds an approval to the rule that the reviewer saw.
func asShown(chunk *openshellv1.PolicyChunk) *openshellv1.DraftChunkApproval {
	return &openshellv1.DraftChunkApproval{ChunkId: chunk.GetId(), ReviewToken: chunk.GetReviewToken()}
}

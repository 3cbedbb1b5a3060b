// Package present puts chunks, denials and times into words, the same for the
// commands and the TUI. Its results are not yet printable.
package present

import (
	"cmp"
	"fmt"
	"path"
	"slices"
	"strconv"
	"strings"

	"github.com/openshell/openshell/internal/ruletext"
	"github.com/openshell/openshell/internal/text"
	controlv1 "github.com/openshell/openshell/proto/openshell/control/v1"
	openshellv1 "github.com/openshell/openshell/proto/openshell/v1"
)

// A chunk's statuses.
const (
	Pending  = "pending"
	Approved = "approved"
	Rejected = "rejected"
)

// ShortIDLength is how much of an id is shown, unless more is needed.
const ShortIDLength = 8

// ShortID returns the start of an id.
func ShortID(id string) string { return id[:min(len(id), ShortIDLength)] }

// Origin says who wrote a chunk.
func Origin(chunk *openshellv1.PolicyChunk) string { return cmp.Or(chunk.GetOrigin(), "denial") }

// NeedsOwnApproval is true of what the sandbox wrote itself, or is wider than what was seen.
func NeedsOwnApproval(chunk *openshellv1.PolicyChunk) bool {
	return chunk.GetOrigin() == "program" || chunk.GetOrigin() == "offer"
}

// AsShown binds an approval to the rule that the reviewer saw.
func AsShown(chunk *openshellv1.PolicyChunk) *openshellv1.DraftChunkApproval {
	return &openshellv1.DraftChunkApproval{ChunkId: chunk.GetId(), ReviewToken: chunk.GetReviewToken()}
}

// Hits is how many denials a chunk stands for.
func Hits(chunk *openshellv1.PolicyChunk) int64 {
	return max(chunk.GetTotalHits(), int64(chunk.GetHitCount()))
}

// Confidence is in percent.
func Confidence(chunk *openshellv1.PolicyChunk) string {
	return fmt.Sprintf("%.0f%%", 100*chunk.GetConfidence())
}

// Endpoint is the host and port that were denied.
func Endpoint(chunk *openshellv1.PolicyChunk) string {
	return text.Endpoint(chunk.GetHost(), chunk.GetPort())
}

// Chunk says what a chunk allows. It gives the addresses too, since they tell a follow-up from its parent.
func Chunk(chunk *openshellv1.PolicyChunk) string {
	description := Endpoint(chunk) + " for " + chunk.GetBinary()
	if chunk.GetEdited() {
		description = ruletext.Summary(chunk.GetProposedRule())
	}
	if addresses := Addresses(chunk); addresses != "" {
		description += " at " + addresses
	}
	return description + ruletext.Inspection(chunk.GetProposedRule())
}

// Addresses lists a chunk's allowed_ips.
func Addresses(chunk *openshellv1.PolicyChunk) string {
	var addresses []string
	for _, endpoint := range chunk.GetProposedRule().GetEndpoints() {
		addresses = append(addresses, endpoint.GetAllowedIps()...)
	}
	return strings.Join(addresses, ", ")
}

// Program drops only the system's folders, so that /tmp/curl cannot pass for curl.
func Program(program string) string {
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

// Requests says what a chunk does about requests. It is empty if it allows all unseen.
func Requests(chunk *openshellv1.PolicyChunk) string {
	return strings.TrimPrefix(ruletext.Inspection(chunk.GetProposedRule()), ", ")
}

// Term says when an approval ends or ended. It is empty for one that lasts.
func Term(chunk *openshellv1.PolicyChunk) string {
	switch end := Timestamp(chunk.GetExpiresAtMs()); {
	case end == "":
		return ""
	case chunk.GetExpired():
		return "expired at " + end
	default:
		return "until " + end
	}
}

// Waiting says how many connections are held for a chunk. It is empty for none.
func Waiting(chunk *openshellv1.PolicyChunk) string {
	if chunk.GetHeldConnections() == 0 {
		return ""
	}
	return text.Count(chunk.GetHeldConnections(), "connection") + " held for a decision"
}

// Group names a chunk's group. It is empty for one that stands alone.
func Group(chunk *openshellv1.PolicyChunk) string {
	if chunk.GetGroupId() == "" {
		return ""
	}
	return ShortID(chunk.GetGroupId()) + ": " + chunk.GetGroupTitle()
}

// Remarks are what a chunk's row leaves out, security notes last.
func Remarks(chunk *openshellv1.PolicyChunk) (remarks []string) {
	add := func(applies bool, remark string) {
		if applies && remark != "" {
			remarks = append(remarks, remark)
		}
	}
	add(true, Waiting(chunk))
	add(chunk.GetEdited(), "edited to "+ruletext.Summary(chunk.GetProposedRule()))
	add(true, Requests(chunk))
	add(true, Term(chunk))
	add(chunk.GetSupersedesChunkId() != "", "follow-up to "+ShortID(chunk.GetSupersedesChunkId()))
	add(Group(chunk) != "", "group "+Group(chunk))
	add(Origin(chunk) != "denial", "origin: "+Origin(chunk))
	add(Addresses(chunk) != "", "allowed_ips: "+Addresses(chunk))
	add(chunk.GetSecurityNotes() != "", "! "+chunk.GetSecurityNotes())
	return remarks
}

// Field is a label and its value.
type Field struct{ Label, Value string }

// Fields gives all that is known of a chunk but its rule, what matters most first.
func Fields(chunk *openshellv1.PolicyChunk) []Field {
	var edited string
	if chunk.GetEdited() {
		edited = ruletext.Summary(chunk.GetProposedRule())
	}
	return slices.DeleteFunc([]Field{
		{"Endpoint", Endpoint(chunk)},
		{"Addresses", Addresses(chunk)},
		{"Program", chunk.GetBinary()},
		{"Ancestors", strings.Join(chunk.GetAncestors(), " < ")},
		{"Edited to", edited},
		{"Requests", Requests(chunk)},
		{"Status", strings.TrimSuffix(chunk.GetStatus()+", "+cmp.Or(Waiting(chunk), Term(chunk)), ", ")},
		{"Reason", chunk.GetRejectionReason()},
		{"Security", chunk.GetSecurityNotes()},
		{"Rationale", chunk.GetRationale()},
		{"Group", Group(chunk)},
		{"Checked", chunk.GetValidationResult()},
		{"Hits", strconv.FormatInt(Hits(chunk), 10)},
		{"Confidence", Confidence(chunk)},
		{"Stage", chunk.GetDenialStage()},
		{"First seen", Timestamp(chunk.GetFirstSeenMs())},
		{"Last seen", Timestamp(chunk.GetLastSeenMs())},
		{"Decided", Timestamp(chunk.GetDecidedAtMs())},
		{"Proposal", chunk.GetId()},
		{"Follow-up to", chunk.GetSupersedesChunkId()},
		{"Origin", Origin(chunk)},
		{"Rule", chunk.GetRuleName()},
	}, func(f Field) bool { return f.Value == "" })
}

// Verb says what a decision did.
func Verb(d *controlv1.Decided) string {
	switch status := d.GetChunk().GetStatus(); {
	case !d.GetChanged():
		return "already " + status
	case d.GetPreviousStatus() == Approved && status == Rejected:
		return "revoked"
	default:
		return status
	}
}

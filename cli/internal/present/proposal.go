// Package present puts proposals, denials and times into words, the same for the
// commands and the TUI. Its results are not yet printable.
package present

import (
	"cmp"
	"fmt"
	"path"
	"slices"
	"strconv"
	"strings"

	"github.com/openshell/openshell/internal/access"
	"github.com/openshell/openshell/internal/apiconst"
	"github.com/openshell/openshell/internal/ruletext"
	"github.com/openshell/openshell/internal/text"
	"github.com/openshell/openshell/policy"
	controlv1 "github.com/openshell/openshell/proto/openshell/control/v1"
	sandboxv1 "github.com/openshell/openshell/proto/openshell/sandbox/v1"
	openshellv1 "github.com/openshell/openshell/proto/openshell/v1"
)

// ShortIDLength is how much of an id is shown, unless more is needed.
const ShortIDLength = 8

// ShortID returns the start of an id.
func ShortID(id string) string { return id[:min(len(id), ShortIDLength)] }

// Origin says who wrote a proposal.
func Origin(proposal *openshellv1.PolicyChunk) string {
	return cmp.Or(proposal.GetOrigin(), apiconst.FromDenial)
}

// Kind says what kind of access a proposal is for.
func Kind(proposal *openshellv1.PolicyChunk) string {
	return cmp.Or(proposal.GetKind(), apiconst.Network)
}

// IsFile reports whether a proposal is for a file or a socket.
func IsFile(proposal *openshellv1.PolicyChunk) bool { return apiconst.IsFileKind(proposal.GetKind()) }

// HasRule reports whether a proposal is for the network, and not for a file, a socket or a capability.
func HasRule(proposal *openshellv1.PolicyChunk) bool {
	return apiconst.IsNetworkKind(proposal.GetKind())
}

// FileLines returns what a proposal with no rule adds to a policy file.
func FileLines(proposal *openshellv1.PolicyChunk) (string, error) {
	if name := proposal.GetCapability(); name != "" {
		return name + ": true\n", nil
	}
	grant := &sandboxv1.FileGrant{Kind: proposal.GetKind(), Access: proposal.GetAccess(), Path: proposal.GetPath()}
	return FilesYAML(policy.MergeFiles(nil, []*sandboxv1.FileGrant{grant}))
}

// FilesYAML returns the key files as a policy file has it.
func FilesYAML(files *sandboxv1.FileRules) (string, error) {
	encoded, err := policy.EncodeYAML(&sandboxv1.SandboxPolicy{Files: files})
	return strings.TrimPrefix(string(encoded), "network_policies: {}\n"), err
}

// NeedsOwnApproval is true of files, sockets, capabilities and presets, and of what the sandbox wrote itself or is wider than what was seen.
func NeedsOwnApproval(proposal *openshellv1.PolicyChunk) bool {
	return !HasRule(proposal) || proposal.GetOrigin() == apiconst.FromPreset ||
		proposal.GetOrigin() == apiconst.FromProgram || proposal.GetOrigin() == apiconst.Offered
}

// AsShown binds an approval to the rule that the reviewer saw.
func AsShown(proposal *openshellv1.PolicyChunk) *openshellv1.DraftChunkApproval {
	return &openshellv1.DraftChunkApproval{ChunkId: proposal.GetId(), ReviewToken: proposal.GetReviewToken()}
}

// Hits is how many denials a proposal stands for.
func Hits(proposal *openshellv1.PolicyChunk) int64 {
	return max(proposal.GetTotalHits(), int64(proposal.GetHitCount()))
}

// ConfidenceMeaning goes with a confidence wherever there is room.
const ConfidenceMeaning = "how surely the rule is needed, not how safe it is"

// Scope says that a proposal is approved everywhere. It is empty for any other.
func Scope(proposal *openshellv1.PolicyChunk) string {
	if proposal.GetEverywhere() {
		return "everywhere: in all of this user's sandboxes"
	}
	return ""
}

// Layer names a layer of the active policy. It is empty for one that is not known.
func Layer(name string) string {
	return map[string]string{
		apiconst.BaseLayer:       "the base policy",
		apiconst.UserLayer:       "the user's openshell/policy.yaml",
		apiconst.ApprovalLayer:   "an approval in this sandbox",
		apiconst.EverywhereLayer: "an approval everywhere",
	}[name]
}

// Confidence is in percent.
func Confidence(proposal *openshellv1.PolicyChunk) string {
	return fmt.Sprintf("%.0f%%", 100*proposal.GetConfidence())
}

// Endpoint is the host and port that were denied, or else the path and its use.
func Endpoint(proposal *openshellv1.PolicyChunk) string {
	if name := proposal.GetCapability(); name != "" {
		return name + " (capability)"
	}
	if IsFile(proposal) {
		return pathAndUse(proposal.GetKind(), proposal.GetAccess(), proposal.GetPath())
	}
	if rule := proposal.GetProposedRule(); !proposal.GetEdited() && !ruletext.IsSingle(rule) {
		return strings.Join(ruletext.Endpoints(rule), ", ")
	}
	return text.Endpoint(proposal.GetHost(), proposal.GetPort())
}

// pathAndUse puts the use last, since a narrow column keeps the end of its text.
func pathAndUse(kind, access, path string) string {
	if kind == apiconst.Socket {
		return path + " (socket)"
	}
	return path + " (" + access + ")"
}

// Proposal says what a proposal allows. It gives the addresses too, since they tell a follow-up from its parent.
func Proposal(proposal *openshellv1.PolicyChunk) string {
	if name := proposal.GetCapability(); name != "" {
		return ruletext.Capability(name)
	}
	if IsFile(proposal) { // its grant is for every program
		return ruletext.File(proposal.GetKind(), proposal.GetAccess(), proposal.GetPath())
	}
	description := Endpoint(proposal) + " for " + proposal.GetBinary()
	if proposal.GetEdited() || !ruletext.IsSingle(proposal.GetProposedRule()) {
		description = ruletext.Summary(proposal.GetProposedRule())
	}
	if addresses := Addresses(proposal); addresses != "" {
		description += " at " + addresses
	}
	return description + ruletext.Inspection(proposal.GetProposedRule())
}

// Addresses lists a proposal's allowed_ips.
func Addresses(proposal *openshellv1.PolicyChunk) string {
	var addresses []string
	for _, endpoint := range proposal.GetProposedRule().GetEndpoints() {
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

// Requests says what a proposal does about requests. It is empty if it allows all unseen.
func Requests(proposal *openshellv1.PolicyChunk) string {
	return strings.TrimPrefix(ruletext.Inspection(proposal.GetProposedRule()), ", ")
}

// OperationName returns the fields, the tool or the method that a proposal is for, or "".
func OperationName(proposal *openshellv1.PolicyChunk) string {
	endpoints := proposal.GetProposedRule().GetEndpoints()
	if len(endpoints) != 1 || proposal.GetEdited() {
		return ""
	}
	operation := access.RequestOf(endpoints[0]).Operation
	return text.Printable(cmp.Or(operation.Names, operation.Verb))
}

// Term says when an approval ends or ended. It is empty for one that lasts.
func Term(proposal *openshellv1.PolicyChunk) string {
	switch end := Timestamp(proposal.GetExpiresAtMs()); {
	case end == "":
		return ""
	case proposal.GetExpired():
		return "expired at " + end
	default:
		return "until " + end
	}
}

// Waiting says how many connections are held for a proposal. It is empty for none.
func Waiting(proposal *openshellv1.PolicyChunk) string {
	if proposal.GetHeldConnections() == 0 {
		return ""
	}
	return text.Count(proposal.GetHeldConnections(), "connection") + " held for a decision"
}

// Group names a proposal's group. It is empty for one that stands alone.
func Group(proposal *openshellv1.PolicyChunk) string {
	if proposal.GetGroupId() == "" {
		return ""
	}
	return ShortID(proposal.GetGroupId()) + ": " + proposal.GetGroupTitle()
}

// Remarks are what a proposal's row leaves out, security notes last.
func Remarks(proposal *openshellv1.PolicyChunk) (remarks []string) {
	programs := ruletext.Programs(proposal.GetProposedRule())
	add := func(applies bool, remark string) {
		if applies && remark != "" {
			remarks = append(remarks, remark)
		}
	}
	add(true, Waiting(proposal))
	add(true, Scope(proposal))
	add(!proposal.GetEdited() && len(programs) > 1, "programs: "+strings.Join(programs, ", "))
	add(proposal.GetEdited(), "edited to "+ruletext.Summary(proposal.GetProposedRule()))
	add(true, Requests(proposal))
	add(true, Term(proposal))
	add(proposal.GetSupersedesChunkId() != "", "follow-up to "+ShortID(proposal.GetSupersedesChunkId()))
	add(Group(proposal) != "", "group "+Group(proposal))
	add(Origin(proposal) != apiconst.FromDenial && Origin(proposal) != apiconst.FromElsewhere, "origin: "+Origin(proposal))
	add(Addresses(proposal) != "", "allowed_ips: "+Addresses(proposal))
	add(proposal.GetSecurityNotes() != "", "! "+proposal.GetSecurityNotes())
	return remarks
}

// Field is a label and its value.
type Field struct{ Label, Value string }

// Fields gives all that is known of a proposal but its rule, what matters most first.
func Fields(proposal *openshellv1.PolicyChunk) []Field {
	var edited string
	if proposal.GetEdited() {
		edited = ruletext.Summary(proposal.GetProposedRule())
	}
	what := Field{"Endpoint", Endpoint(proposal)}
	if IsFile(proposal) {
		what.Label = "Path"
	} else if !HasRule(proposal) {
		what = Field{"Capability", proposal.GetCapability()}
	}
	return slices.DeleteFunc([]Field{
		what,
		{"Addresses", Addresses(proposal)},
		{"Program", proposal.GetBinary()},
		{"Ancestors", strings.Join(proposal.GetAncestors(), " < ")},
		{"Edited to", edited},
		{"Requests", Requests(proposal)},
		{"Status", strings.TrimSuffix(proposal.GetStatus()+", "+cmp.Or(Waiting(proposal), Term(proposal)), ", ")},
		{"Scope", Scope(proposal)},
		{"Reason", proposal.GetRejectionReason()},
		{"Security", proposal.GetSecurityNotes()},
		{"Rationale", proposal.GetRationale()},
		{"Group", Group(proposal)},
		{"Checked", proposal.GetValidationResult()},
		{"Hits", strconv.FormatInt(Hits(proposal), 10)},
		{"Confidence", Confidence(proposal) + " (" + ConfidenceMeaning + ")"},
		{"Stage", proposal.GetDenialStage()},
		{"First seen", Timestamp(proposal.GetFirstSeenMs())},
		{"Last seen", Timestamp(proposal.GetLastSeenMs())},
		{"Decided", Timestamp(proposal.GetDecidedAtMs())},
		{"Proposal", proposal.GetId()},
		{"Follow-up to", proposal.GetSupersedesChunkId()},
		{"Origin", Origin(proposal)},
		{"Rule", proposal.GetRuleName()},
	}, func(f Field) bool { return f.Value == "" })
}

// StillAllowedBy names what allows a rejected proposal's access all the same. It is empty if nothing does.
func StillAllowedBy(d *controlv1.Decided) string {
	from := ""
	if layer := Layer(d.GetStillAllowedIn()); layer != "" {
		from = ", from " + layer
	}
	switch by := d.GetStillAllowedBy(); {
	case by == "":
		return ""
	case !HasRule(d.GetChunk()):
		return "the grant for " + by + from
	default:
		return "rule " + strconv.Quote(by) + from
	}
}

// Verb says what a decision did.
func Verb(d *controlv1.Decided) string {
	switch status := d.GetChunk().GetStatus(); {
	case !d.GetChanged():
		return "already " + status
	case d.GetPreviousStatus() == apiconst.Approved && status == apiconst.Rejected:
		return "revoked"
	default:
		return status
	}
}

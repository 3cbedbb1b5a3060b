package store

import (
	"fmt"
	"slices"
	"strconv"
	"strings"

	"github.com/openshell/openshell/internal/apiconst"
	sandboxv1 "github.com/openshell/openshell/proto/openshell/sandbox/v1"
)

// Status says what a reviewer made of a proposal.
type Status string

// The statuses. A proposal that has left Pending never returns to it.
const (
	Pending  Status = apiconst.Pending
	Approved Status = apiconst.Approved
	Rejected Status = apiconst.Rejected
)

// Origin says what gave rise to a proposal.
type Origin string

// The origins.
const (
	FromDenial    Origin = apiconst.FromDenial
	Suggested     Origin = apiconst.Suggested
	FromProgram   Origin = apiconst.FromProgram
	Offered       Origin = apiconst.Offered
	FromFlag      Origin = apiconst.FromFlag
	FromPreset    Origin = apiconst.FromPreset
	FromElsewhere Origin = apiconst.FromElsewhere
)

// Kind is a kind of access. It says which fields of a [Key] count.
type Kind string

// The kinds.
const (
	// Network is a connection, or a request on one. Its key is the host, the port and the program.
	Network Kind = apiconst.Network
	// File and Socket have an access and a path as their key.
	File   Kind = apiconst.File
	Socket Kind = apiconst.Socket
	// Capability has its name as its key, in Access.
	Capability Kind = apiconst.Capability
)

// Key is the access that a proposal is about.
type Key struct {
	Kind   Kind
	Host   string
	Port   uint16
	Binary string
	// Access is read, write or hide, or the name of a capability.
	Access, Path string
}

// IsFile reports whether the key is that of a file or a socket.
func (k Key) IsFile() bool { return apiconst.IsFileKind(string(k.Kind)) }

// HasRule reports whether the key is the network's, the one kind whose proposals have a rule.
func (k Key) HasRule() bool { return apiconst.IsNetworkKind(string(k.Kind)) }

// text returns the key within its kind, as the column access_key holds it. A host has no spaces.
func (k Key) text() string {
	if !k.HasRule() {
		return k.Access + " " + k.Path
	}
	return fmt.Sprintf("%s %d %s", k.Host, k.Port, k.Binary)
}

// Proposal is a proposed rule, with what was seen and decided.
type Proposal struct {
	ID, SandboxID string
	// DraftVersion orders a sandbox's proposals by age.
	DraftVersion int64
	Status       Status
	Origin       Origin
	// ParentID is set on a follow-up, which has its parent's key.
	ParentID string
	Key
	// Operation is a digest of the one GraphQL, JSON-RPC, MCP or WebSocket operation that it was proposed for, or is empty.
	Operation string
	// Rule has one endpoint and one binary, or if Edited at least one. Once the
	// proposal is decided, it changes only if Inherited. It is empty for a file or a socket.
	Rule *sandboxv1.NetworkPolicyRule
	// FileProgram is the program that was first refused a file or a socket.
	FileProgram string
	// Inherited means that the request rules come from the policy's other programs, and follow them downwards.
	Inherited bool
	// Findings have their texts in SecurityNotes, which in an older proposal may hold more.
	Findings Findings
	// RuleVersion is the sandbox's DraftVersion when Rule last changed.
	RuleVersion                int64
	Edited                     bool
	Rationale, SecurityNotes   string
	Confidence                 float32
	Ancestors, CommonAncestors Paths
	Stage                      string
	Hits                       int64
	FirstSeenMs, LastSeenMs    int64
	CreatedAtMs, DecidedAtMs   int64
	RejectionReason            string
	// Everywhere means that it was last decided for all of its user's sandboxes.
	Everywhere bool
	// EndedWithParent marks a follow-up that is rejected only because its parent was revoked, or
	// a proposal that is so only because it was revoked in another sandbox.
	EndedWithParent bool
	// HostChecked is false while an approved name waits for an agent to look it up.
	HostChecked bool
	// ExpiresAtMs is zero unless the last approval was timed. Expired means that it ended so, and nobody refused.
	ExpiresAtMs                       int64
	Expired                           bool
	Validation, ModelText, GroupTitle string
	// GroupVersion is the sandbox's DraftVersion when it joined its group, if that was after it was made.
	GroupVersion int64
}

// Endpoint returns the first endpoint of the proposal's rule, or nil if it has none.
func (p *Proposal) Endpoint() *sandboxv1.NetworkEndpoint {
	if !p.HasRule() {
		return nil
	}
	return p.Rule.GetEndpoints()[0]
}

// A field pairs a column with a pointer to its value, which serves both to scan and to write it.
type field struct {
	column string
	value  any
}

// fixedFields are written once, when the proposal is inserted.
func (p *Proposal) fixedFields() []field {
	return []field{
		{"id", &p.ID}, {"sandbox_id", &p.SandboxID}, {"draft_version", &p.DraftVersion},
		{"supersedes_chunk_id", &p.ParentID}, {"ancestors", &p.Ancestors}, {"created_at_ms", &p.CreatedAtMs},
		{"kind", &p.Kind}, {"host", &p.Host}, {"port", &p.Port}, {`"binary"`, &p.Binary},
		{"file_access", &p.Access}, {"file_path", &p.Path}, {"file_program", &p.FileProgram}, {"operation", &p.Operation},
	}
}

// evidenceFields are what a submission or an edit can change.
func (p *Proposal) evidenceFields() []field {
	return []field{
		{"origin", &p.Origin}, {"proposed_rule", wire{p.Rule}}, {"rule_version", &p.RuleVersion}, {"edited", &p.Edited},
		{"rationale", &p.Rationale}, {"security_notes", &p.SecurityNotes}, {"findings", &p.Findings},
		{"confidence", &p.Confidence}, {"common_ancestors", &p.CommonAncestors}, {"denial_stage", &p.Stage},
		{"hit_count", &p.Hits}, {"first_seen_ms", &p.FirstSeenMs}, {"last_seen_ms", &p.LastSeenMs},
		{"validation_result", &p.Validation}, {"model_text", &p.ModelText},
		{"group_title", &p.GroupTitle}, {"group_version", &p.GroupVersion},
	}
}

// decisionFields are what a decision can change.
func (p *Proposal) decisionFields() []field {
	return []field{
		{"status", &p.Status}, {"decided_at_ms", &p.DecidedAtMs}, {"rejection_reason", &p.RejectionReason},
		{"ended_with_parent", &p.EndedWithParent}, {"host_checked", &p.HostChecked},
		{"expires_at_ms", &p.ExpiresAtMs}, {"expired", &p.Expired}, {"everywhere", &p.Everywhere},
	}
}

// inheritedField can be changed both by evidence and by a decision.
func (p *Proposal) inheritedField() field { return field{"inherited", &p.Inherited} }

func (p *Proposal) fields() []field {
	return slices.Concat(p.fixedFields(), p.evidenceFields(), p.decisionFields(), []field{p.inheritedField()})
}

func columnsOf(fields []field) string {
	return strings.Join(column(fields, func(f field) string { return f.column }), ", ")
}

func valuesOf(fields []field) []any { return column(fields, func(f field) any { return f.value }) }

// placeholders returns "$1, $2" and so on.
func placeholders(count int) string {
	numbered := make([]string, count)
	for i := range numbered {
		numbered[i] = "$" + strconv.Itoa(i+1)
	}
	return strings.Join(numbered, ", ")
}

var selectProposals = `SELECT ` + columnsOf(new(Proposal).fields()) + ` FROM draft_policy_chunks `

func scanProposal(record **Proposal) []any {
	*record = &Proposal{Rule: &sandboxv1.NetworkPolicyRule{}}
	return valuesOf((*record).fields())
}

// InsertProposal adds a proposal.
func (t Tx) InsertProposal(p *Proposal) error {
	fields := append(p.fields(), field{"access_key", p.text()})
	query := fmt.Sprintf(`INSERT INTO draft_policy_chunks (%s) VALUES (%s)`, columnsOf(fields), placeholders(len(fields)))
	return t.exec(query, valuesOf(fields)...)
}

// SaveEvidence writes what a submission or an edit can change about a proposal.
func (t Tx) SaveEvidence(p *Proposal) error {
	return t.updateProposal(p.ID, append(p.evidenceFields(), p.inheritedField()))
}

// SaveDecision writes what a decision can change about a proposal.
func (t Tx) SaveDecision(p *Proposal) error {
	return t.updateProposal(p.ID, append(p.decisionFields(), p.inheritedField()))
}

func (t Tx) updateProposal(id string, fields []field) error {
	query := fmt.Sprintf(`UPDATE draft_policy_chunks SET (%s) = (%s) WHERE id = $%d`,
		columnsOf(fields), placeholders(len(fields)), len(fields)+1)
	return t.exec(query, append(valuesOf(fields), id)...)
}

// DeleteProposal deletes a proposal that is pending. Revisions refer to the others.
func (t Tx) DeleteProposal(id string) error {
	return t.exec(`DELETE FROM draft_policy_chunks WHERE id = $1 AND status = 'pending'`, id)
}

// Proposals returns a sandbox's proposals, newest first. An empty status means all.
func (t Tx) Proposals(sandboxID string, status Status) ([]*Proposal, error) {
	return t.ProposalsPage(sandboxID, status, Everything)
}

// ProposalsPage returns a page of what Proposals returns.
func (t Tx) ProposalsPage(sandboxID string, status Status, page Page) ([]*Proposal, error) {
	const order = ` AND draft_version < $2 ORDER BY draft_version DESC LIMIT $3`
	before := page.After.descending()
	if status == "" {
		return all(t, scanProposal, selectProposals+`WHERE sandbox_id = $1`+order, sandboxID, before, page.Limit)
	}
	return all(t, scanProposal, selectProposals+`WHERE sandbox_id = $1 AND status = $4`+order,
		sandboxID, before, page.Limit, status)
}

// ProposalsWithKey returns the proposals about one access, newest first.
func (t Tx) ProposalsWithKey(sandboxID string, key Key) ([]*Proposal, error) {
	return all(t, scanProposal, selectProposals+`WHERE kind = $2 AND access_key = $3 AND `+inSandbox+`
		ORDER BY draft_version DESC`, sandboxID, key.Kind, key.text())
}

// inSandbox tests the sandbox in a form that fits no index that starts with it. Without fresh statistics
// the planner would take such an index, and read all of a sandbox's proposals to find one.
const inSandbox = `sandbox_id || '' = $1`

// ProposalsWithPrefix returns up to limit proposals whose ids start with prefix.
func (t Tx) ProposalsWithPrefix(sandboxID, prefix string, limit int) ([]*Proposal, error) {
	const afterEveryID = "~"
	return all(t, scanProposal, selectProposals+`WHERE id >= $2 AND id < $3 AND `+inSandbox+` ORDER BY id LIMIT $4`,
		sandboxID, prefix, prefix+afterEveryID, limit)
}

// CountPending returns the number of a sandbox's pending proposals.
func (t Tx) CountPending(sandboxID string) (int, error) {
	return one(t, onlyColumn[int], `SELECT COUNT(*) FROM draft_policy_chunks
		WHERE sandbox_id = $1 AND status = 'pending'`, sandboxID)
}

// CountPendingFiles returns how many of a sandbox's pending proposals are for files and sockets.
func (t Tx) CountPendingFiles(sandboxID string) (int, error) {
	return one(t, onlyColumn[int], `SELECT COUNT(*) FROM draft_policy_chunks
		WHERE sandbox_id = $1 AND status = 'pending' AND file_path <> ''`, sandboxID)
}

// UncheckedProposals returns the approved proposals whose host no agent has looked up, oldest first.
func (t Tx) UncheckedProposals(sandboxID string) ([]*Proposal, error) {
	return all(t, scanProposal, selectProposals+`WHERE sandbox_id = $1 AND NOT host_checked ORDER BY draft_version`,
		sandboxID)
}

// UncheckedSandboxIDs returns the sandboxes that have such proposals.
func (t Tx) UncheckedSandboxIDs() ([]string, error) {
	return all(t, onlyColumn[string], `SELECT DISTINCT sandbox_id FROM draft_policy_chunks
		WHERE NOT host_checked ORDER BY sandbox_id`)
}

// MarkChecked notes that a proposal's host has been looked up, if the sandbox has that proposal.
func (t Tx) MarkChecked(sandboxID, proposalID string) error {
	return t.exec(`UPDATE draft_policy_chunks SET host_checked = TRUE WHERE id = $2 AND `+inSandbox, sandboxID, proposalID)
}

// NextToExpire returns the timed approval that ends first, in any sandbox, or ErrNotFound.
func (t Tx) NextToExpire() (*Proposal, error) {
	return one(t, scanProposal, selectProposals+`WHERE status = 'approved' AND expires_at_ms > 0
		ORDER BY expires_at_ms LIMIT 1`)
}

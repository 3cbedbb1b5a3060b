package store

import (
	"fmt"
	"slices"
	"strconv"
	"strings"

	sandboxv1 "github.com/openshell/openshell/proto/openshell/sandbox/v1"
)

// Status says what a reviewer made of a chunk.
type Status string

// The statuses. A chunk that has left Pending never returns to it.
const (
	Pending  Status = "pending"
	Approved Status = "approved"
	Rejected Status = "rejected"
)

// Origin says what gave rise to a chunk.
type Origin string

// The origins.
const (
	FromDenial  Origin = "denial"
	Suggested   Origin = "suggested"
	FromProgram Origin = "program"
	Offered     Origin = "offer"
)

// Kind is a kind of access. It says which fields of a [Key] count.
type Kind string

// Network is a connection, or a request on one. Its key is the host, the port and the program.
const Network Kind = "network"

// Key is the access that a proposal is about.
type Key struct {
	Kind   Kind
	Host   string
	Port   uint16
	Binary string
}

// text returns the key within its kind, as the column access_key holds it. A host has no spaces.
func (k Key) text() string { return fmt.Sprintf("%s %d %s", k.Host, k.Port, k.Binary) }

// Chunk is a proposed rule, with what was seen and decided.
type Chunk struct {
	ID, SandboxID string
	// DraftVersion orders a sandbox's chunks by age.
	DraftVersion int64
	Status       Status
	Origin       Origin
	// ParentID is set on a follow-up, which has its parent's key.
	ParentID string
	Key
	// Rule has one endpoint and one binary, or if Edited at least one. Once the
	// chunk is decided, it changes only if Inherited.
	Rule *sandboxv1.NetworkPolicyRule
	// Inherited means that the request rules come from the policy's other programs, and follow them downwards.
	Inherited bool
	// Findings have their texts in SecurityNotes, which in an older chunk may hold more.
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
	// EndedWithParent marks a follow-up that is rejected only because its parent was revoked.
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

// Endpoint returns the first endpoint of the chunk's rule.
func (c *Chunk) Endpoint() *sandboxv1.NetworkEndpoint { return c.Rule.GetEndpoints()[0] }

// A field pairs a column with a pointer to its value, which serves both to scan and to write it.
type field struct {
	column string
	value  any
}

// fixedFields are written once, when the proposal is inserted.
func (c *Chunk) fixedFields() []field {
	return []field{
		{"id", &c.ID}, {"sandbox_id", &c.SandboxID}, {"draft_version", &c.DraftVersion},
		{"supersedes_chunk_id", &c.ParentID}, {"ancestors", &c.Ancestors}, {"created_at_ms", &c.CreatedAtMs},
		{"kind", &c.Kind}, {"host", &c.Host}, {"port", &c.Port}, {`"binary"`, &c.Binary},
	}
}

// evidenceFields are what a submission or an edit can change.
func (c *Chunk) evidenceFields() []field {
	return []field{
		{"origin", &c.Origin}, {"proposed_rule", wire{c.Rule}}, {"rule_version", &c.RuleVersion}, {"edited", &c.Edited},
		{"rationale", &c.Rationale}, {"security_notes", &c.SecurityNotes}, {"findings", &c.Findings},
		{"confidence", &c.Confidence}, {"common_ancestors", &c.CommonAncestors}, {"denial_stage", &c.Stage},
		{"hit_count", &c.Hits}, {"first_seen_ms", &c.FirstSeenMs}, {"last_seen_ms", &c.LastSeenMs},
		{"validation_result", &c.Validation}, {"model_text", &c.ModelText},
		{"group_title", &c.GroupTitle}, {"group_version", &c.GroupVersion},
	}
}

// decisionFields are what a decision can change.
func (c *Chunk) decisionFields() []field {
	return []field{
		{"status", &c.Status}, {"decided_at_ms", &c.DecidedAtMs}, {"rejection_reason", &c.RejectionReason},
		{"ended_with_parent", &c.EndedWithParent}, {"host_checked", &c.HostChecked},
		{"expires_at_ms", &c.ExpiresAtMs}, {"expired", &c.Expired},
	}
}

// inheritedField can be changed both by evidence and by a decision.
func (c *Chunk) inheritedField() field { return field{"inherited", &c.Inherited} }

func (c *Chunk) fields() []field {
	return slices.Concat(c.fixedFields(), c.evidenceFields(), c.decisionFields(), []field{c.inheritedField()})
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

var selectChunks = `SELECT ` + columnsOf(new(Chunk).fields()) + ` FROM draft_policy_chunks `

func scanChunk(record **Chunk) []any {
	*record = &Chunk{Rule: &sandboxv1.NetworkPolicyRule{}}
	return valuesOf((*record).fields())
}

// InsertChunk adds a proposal.
func (t Tx) InsertChunk(c *Chunk) error {
	fields := append(c.fields(), field{"access_key", c.text()})
	query := fmt.Sprintf(`INSERT INTO draft_policy_chunks (%s) VALUES (%s)`, columnsOf(fields), placeholders(len(fields)))
	return t.exec(query, valuesOf(fields)...)
}

// SaveEvidence writes what a submission or an edit can change about a proposal.
func (t Tx) SaveEvidence(c *Chunk) error {
	return t.updateChunk(c.ID, append(c.evidenceFields(), c.inheritedField()))
}

// SaveDecision writes what a decision can change about a proposal.
func (t Tx) SaveDecision(c *Chunk) error {
	return t.updateChunk(c.ID, append(c.decisionFields(), c.inheritedField()))
}

func (t Tx) updateChunk(id string, fields []field) error {
	query := fmt.Sprintf(`UPDATE draft_policy_chunks SET (%s) = (%s) WHERE id = $%d`,
		columnsOf(fields), placeholders(len(fields)), len(fields)+1)
	return t.exec(query, append(valuesOf(fields), id)...)
}

// DeleteChunk deletes a chunk that is pending. Revisions refer to the others.
func (t Tx) DeleteChunk(id string) error {
	return t.exec(`DELETE FROM draft_policy_chunks WHERE id = $1 AND status = 'pending'`, id)
}

// Chunks returns a sandbox's proposals, newest first. An empty status means all.
func (t Tx) Chunks(sandboxID string, status Status) ([]*Chunk, error) {
	return t.ChunksPage(sandboxID, status, Everything)
}

// ChunksPage returns a page of what Chunks returns.
func (t Tx) ChunksPage(sandboxID string, status Status, page Page) ([]*Chunk, error) {
	const order = ` AND draft_version < $2 ORDER BY draft_version DESC LIMIT $3`
	before := page.After.descending()
	if status == "" {
		return all(t, scanChunk, selectChunks+`WHERE sandbox_id = $1`+order, sandboxID, before, page.Limit)
	}
	return all(t, scanChunk, selectChunks+`WHERE sandbox_id = $1 AND status = $4`+order,
		sandboxID, before, page.Limit, status)
}

// ChunksWithKey returns the chunks about one access, newest first.
func (t Tx) ChunksWithKey(sandboxID string, key Key) ([]*Chunk, error) {
	return all(t, scanChunk, selectChunks+`WHERE kind = $2 AND access_key = $3 AND `+inSandbox+`
		ORDER BY draft_version DESC`, sandboxID, key.Kind, key.text())
}

// inSandbox tests the sandbox in a form that fits no index that starts with it. Without fresh statistics
// the planner would take such an index, and read all of a sandbox's proposals to find one.
const inSandbox = `sandbox_id || '' = $1`

// ChunksWithPrefix returns up to limit chunks whose ids start with prefix.
func (t Tx) ChunksWithPrefix(sandboxID, prefix string, limit int) ([]*Chunk, error) {
	const afterEveryID = "~"
	return all(t, scanChunk, selectChunks+`WHERE id >= $2 AND id < $3 AND `+inSandbox+` ORDER BY id LIMIT $4`,
		sandboxID, prefix, prefix+afterEveryID, limit)
}

// CountPending returns the number of a sandbox's pending chunks.
func (t Tx) CountPending(sandboxID string) (int, error) {
	return one(t, onlyColumn[int], `SELECT COUNT(*) FROM draft_policy_chunks WHERE sandbox_id = $1 AND status = 'pending'`, sandboxID)
}

// UncheckedChunks returns the approved chunks whose host no agent has looked up, oldest first.
func (t Tx) UncheckedChunks(sandboxID string) ([]*Chunk, error) {
	return all(t, scanChunk, selectChunks+`WHERE sandbox_id = $1 AND NOT host_checked ORDER BY draft_version`, sandboxID)
}

// UncheckedSandboxIDs returns the sandboxes that have such chunks.
func (t Tx) UncheckedSandboxIDs() ([]string, error) {
	return all(t, onlyColumn[string], `SELECT DISTINCT sandbox_id FROM draft_policy_chunks WHERE NOT host_checked ORDER BY sandbox_id`)
}

// MarkChecked notes that a chunk's host has been looked up, if the sandbox has that chunk.
func (t Tx) MarkChecked(sandboxID, chunkID string) error {
	return t.exec(`UPDATE draft_policy_chunks SET host_checked = TRUE WHERE id = $2 AND `+inSandbox, sandboxID, chunkID)
}

// NextToExpire returns the timed approval that ends first, in any sandbox, or ErrNotFound.
func (t Tx) NextToExpire() (*Chunk, error) {
	return one(t, scanChunk, selectChunks+`WHERE status = 'approved' AND expires_at_ms > 0 ORDER BY expires_at_ms LIMIT 1`)
}

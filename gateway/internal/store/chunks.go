package store

import (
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

// Key is the access that a chunk is about.
type Key struct {
	Host   string
	Port   uint16
	Binary string
}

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

const (
	chunkColumns = `id, sandbox_id, draft_version, status, origin, supersedes_chunk_id, host, port, "binary",
		proposed_rule, rationale, security_notes, confidence, ancestors, common_ancestors, denial_stage, hit_count,
		first_seen_ms, last_seen_ms, created_at_ms, decided_at_ms, rejection_reason, ended_with_parent, host_checked,
		rule_version, edited, expires_at_ms, expired, validation_result, model_text, group_title, group_version,
		findings, inherited`
	selectChunks = `SELECT ` + chunkColumns + ` FROM draft_policy_chunks `
)

func scanChunk(record **Chunk) []any {
	c := &Chunk{}
	*record = c
	return []any{
		&c.ID, &c.SandboxID, &c.DraftVersion, &c.Status, &c.Origin, &c.ParentID, &c.Host, &c.Port, &c.Binary,
		into(&c.Rule), &c.Rationale, &c.SecurityNotes, &c.Confidence, &c.Ancestors, &c.CommonAncestors, &c.Stage, &c.Hits,
		&c.FirstSeenMs, &c.LastSeenMs, &c.CreatedAtMs, &c.DecidedAtMs, &c.RejectionReason, &c.EndedWithParent, &c.HostChecked,
		&c.RuleVersion, &c.Edited, &c.ExpiresAtMs, &c.Expired, &c.Validation, &c.ModelText, &c.GroupTitle, &c.GroupVersion,
		&c.Findings, &c.Inherited,
	}
}

// InsertChunk adds a pending chunk.
func (t Tx) InsertChunk(c *Chunk) error {
	return t.exec(`INSERT INTO draft_policy_chunks (`+chunkColumns+`, rule_name) VALUES
		($1, $2, $3, 'pending', $4, $5, $6, $7, $8, $9, $10, $11, $12, $13, $14, $15, $16, $17, $18, $19, 0, '', FALSE, TRUE, $3, FALSE, 0, FALSE, $21, '', $22, 0, $23, $24, $20)`,
		c.ID, c.SandboxID, c.DraftVersion, c.Origin, c.ParentID, c.Host, c.Port, c.Binary,
		wire{c.Rule}, c.Rationale, c.SecurityNotes, c.Confidence, c.Ancestors, c.CommonAncestors, c.Stage, c.Hits,
		c.FirstSeenMs, c.LastSeenMs, c.CreatedAtMs, c.Rule.GetName(), c.Validation, c.GroupTitle, c.Findings, c.Inherited)
}

// SaveEvidence writes what a submission or an edit can change about a chunk.
func (t Tx) SaveEvidence(c *Chunk) error {
	return t.exec(`UPDATE draft_policy_chunks SET proposed_rule = $2, rationale = $3, security_notes = $4, confidence = $5,
		common_ancestors = $6, denial_stage = $7, hit_count = $8, first_seen_ms = $9, last_seen_ms = $10,
		rule_version = $11, edited = $12, rule_name = $13,
		origin = $14, validation_result = $15, model_text = $16, group_title = $17, group_version = $18,
		findings = $19, inherited = $20 WHERE id = $1`,
		c.ID, wire{c.Rule}, c.Rationale, c.SecurityNotes, c.Confidence, c.CommonAncestors, c.Stage, c.Hits, c.FirstSeenMs, c.LastSeenMs,
		c.RuleVersion, c.Edited, c.Rule.GetName(), c.Origin, c.Validation, c.ModelText, c.GroupTitle, c.GroupVersion, c.Findings, c.Inherited)
}

// SaveDecision writes what a decision can change about a chunk.
func (t Tx) SaveDecision(c *Chunk) error {
	return t.exec(`UPDATE draft_policy_chunks SET status = $2, decided_at_ms = $3, rejection_reason = $4,
		ended_with_parent = $5, host_checked = $6, expires_at_ms = $7, expired = $8, inherited = $9 WHERE id = $1`,
		c.ID, c.Status, c.DecidedAtMs, c.RejectionReason, c.EndedWithParent, c.HostChecked, c.ExpiresAtMs, c.Expired, c.Inherited)
}

// DeleteChunk deletes a chunk that is pending. Revisions refer to the others.
func (t Tx) DeleteChunk(id string) error {
	return t.exec(`DELETE FROM draft_policy_chunks WHERE id = $1 AND status = 'pending'`, id)
}

// Chunks returns a sandbox's chunks, newest first. An empty status means all.
func (t Tx) Chunks(sandboxID string, status Status) ([]*Chunk, error) {
	if status == "" {
		return all(t, scanChunk, selectChunks+`WHERE sandbox_id = $1 ORDER BY draft_version DESC`, sandboxID)
	}
	return all(t, scanChunk, selectChunks+`WHERE sandbox_id = $1 AND status = $2 ORDER BY draft_version DESC`, sandboxID, status)
}

// ChunksWithKey returns the chunks about one access, newest first.
func (t Tx) ChunksWithKey(sandboxID string, key Key) ([]*Chunk, error) {
	return all(t, scanChunk, selectChunks+`WHERE host = $2 AND port = $3 AND "binary" = $4 AND `+inSandbox+`
		ORDER BY draft_version DESC`, sandboxID, key.Host, key.Port, key.Binary)
}

// Hides the column from the planner. Without fresh statistics it would take the
// index by sandbox, and read all of a sandbox's chunks to find one.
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

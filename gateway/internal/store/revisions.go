package store

import (
	sandboxv1 "github.com/openshell/openshell/proto/openshell/sandbox/v1"
)

// Revision is one version of a sandbox's active policy: a base, and the grants in force.
type Revision struct {
	Version              uint32
	PolicyHash, BaseHash string
	// LayerHash is empty if no user's layer lies under the base.
	LayerHash string
	// LoadError is set if the last report on this version was a failure.
	LoadError               string
	CreatedAtMs, LoadedAtMs int64
}

const selectRevisions = `SELECT version, policy_hash, base_hash, layer_hash, load_error, created_at_ms, loaded_at_ms
	FROM policy_revisions `

func (r *Revision) columns() []any {
	return []any{&r.Version, &r.PolicyHash, &r.BaseHash, &r.LayerHash, &r.LoadError, &r.CreatedAtMs, &r.LoadedAtMs}
}

// Revision returns one revision, or ErrNotFound.
func (t Tx) Revision(sandboxID string, version uint32) (Revision, error) {
	return one(t, (*Revision).columns, selectRevisions+`WHERE sandbox_id = $1 AND version = $2`, sandboxID, version)
}

// Revisions returns a page of revisions, highest version first.
func (t Tx) Revisions(sandboxID string, page Page) ([]Revision, error) {
	return all(t, (*Revision).columns, selectRevisions+`WHERE sandbox_id = $1 AND version < $2
		ORDER BY version DESC LIMIT $3 OFFSET $4`, sandboxID, page.After.descending(), page.Limit, page.Offset)
}

// InsertRevision adds a revision. A version that exists is a conflict.
func (t Tx) InsertRevision(sandboxID string, r Revision) error {
	return t.exec(`INSERT INTO policy_revisions
		(sandbox_id, version, policy_hash, base_hash, load_error, created_at_ms, loaded_at_ms, layer_hash)
		VALUES ($1, $2, $3, $4, '', $5, 0, $6)`, sandboxID, r.Version, r.PolicyHash, r.BaseHash, r.CreatedAtMs, r.LayerHash)
}

// SaveRevision writes what can change about a revision.
func (t Tx) SaveRevision(sandboxID string, r Revision) error {
	return t.exec(`UPDATE policy_revisions SET base_hash = $3, load_error = $4, loaded_at_ms = $5, layer_hash = $6
		WHERE sandbox_id = $1 AND version = $2`,
		sandboxID, r.Version, r.BaseHash, r.LoadError, r.LoadedAtMs, r.LayerHash)
}

// SaveBase stores a base policy, which revisions name by its hash.
func (t Tx) SaveBase(sandboxID, hash string, base *sandboxv1.SandboxPolicy) error {
	return t.exec(`INSERT INTO base_policies (sandbox_id, hash, policy) VALUES ($1, $2, $3) ON CONFLICT DO NOTHING`,
		sandboxID, hash, wire{base})
}

// Base returns a revision's base policy, or ErrNotFound.
func (t Tx) Base(sandboxID string, version uint32) (*sandboxv1.SandboxPolicy, error) {
	return one(t, func(base **sandboxv1.SandboxPolicy) []any { return []any{into(base)} },
		`SELECT b.policy FROM policy_revisions r JOIN base_policies b ON b.sandbox_id = r.sandbox_id AND b.hash = r.base_hash
		WHERE r.sandbox_id = $1 AND r.version = $2`, sandboxID, version)
}

// Layer returns a user's layer that SaveBase has stored, or nil for an empty hash.
func (t Tx) Layer(sandboxID, hash string) (*sandboxv1.SandboxPolicy, error) {
	if hash == "" {
		return nil, nil
	}
	return one(t, func(layer **sandboxv1.SandboxPolicy) []any { return []any{into(layer)} },
		`SELECT policy FROM base_policies WHERE sandbox_id = $1 AND hash = $2`, sandboxID, hash)
}

// StartGrant puts a proposal in force from a version on.
func (t Tx) StartGrant(c *Proposal, version uint32) error {
	return t.exec(`INSERT INTO grants (sandbox_id, chunk_id, from_version, expires_at_ms, granted_rule)
		VALUES ($1, $2, $3, $4, $5)`,
		c.SandboxID, c.ID, version, c.ExpiresAtMs, wire{c.Rule})
}

// EndGrant takes a proposal out of force from a version on.
func (t Tx) EndGrant(c *Proposal, version uint32) error {
	return t.exec(`UPDATE grants SET until_version = $2 WHERE chunk_id = $1 AND until_version IS NULL`, c.ID, version)
}

// Grant is an approved proposal's part of a revision.
type Grant struct {
	ProposalID string
	// Key has only the kind and, for a file or a socket, the access and the path.
	Key
	Rule *sandboxv1.NetworkPolicyRule
	// ExpiresAtMs is zero if it lasts.
	ExpiresAtMs int64
}

func (g *Grant) columns() []any {
	return []any{&g.ProposalID, &g.Kind, &g.Access, &g.Path, into(&g.Rule), &g.ExpiresAtMs}
}

// Approvals returns the proposals that are approved now.
func (t Tx) Approvals(sandboxID string) ([]Grant, error) {
	return all(t, (*Grant).columns, `SELECT id, kind, file_access, file_path, proposed_rule, expires_at_ms
		FROM draft_policy_chunks WHERE sandbox_id = $1 AND status = 'approved'`, sandboxID)
}

// Grants returns the proposals in force in a revision.
func (t Tx) Grants(sandboxID string, version uint32) ([]Grant, error) {
	return all(t, (*Grant).columns, `SELECT chunk_id, kind, file_access, file_path,
		COALESCE(granted_rule, proposed_rule), g.expires_at_ms FROM grants g JOIN draft_policy_chunks ON id = chunk_id
		WHERE g.sandbox_id = $1 AND from_version <= $2 AND (until_version IS NULL OR until_version > $2)`, sandboxID, version)
}

// PruneRevisions deletes the revisions below a version, and what only they refer to.
func (t Tx) PruneRevisions(sandboxID string, oldestKept uint32) error {
	err := t.exec(`DELETE FROM policy_revisions WHERE sandbox_id = $1 AND version < $2`, sandboxID, oldestKept)
	if err != nil {
		return err
	}
	err = t.exec(`DELETE FROM grants WHERE sandbox_id = $1 AND until_version <= $2`, sandboxID, oldestKept)
	if err != nil {
		return err
	}
	return t.exec(`DELETE FROM base_policies WHERE sandbox_id = $1
		AND hash NOT IN (SELECT base_hash FROM policy_revisions WHERE sandbox_id = $1)
		AND hash NOT IN (SELECT layer_hash FROM policy_revisions WHERE sandbox_id = $1)`, sandboxID)
}

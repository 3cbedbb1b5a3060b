package store

import (
	"fmt"

	sandboxv1 "github.com/openshell/openshell/proto/openshell/sandbox/v1"
)

// UserVersion returns a number that grows with each change of a user's decisions. It is zero before the first.
func (t Tx) UserVersion(user string) (int64, error) {
	return one(t, onlyColumn[int64], `SELECT COALESCE(MAX(version), 0) FROM users WHERE user_key = $1`, user)
}

// NextUserVersion raises a user's version, and holds off others who do so until the transaction ends.
func (t Tx) NextUserVersion(user string) (int64, error) {
	return one(t, onlyColumn[int64], `INSERT INTO users (user_key, version) VALUES ($1, 1)
		ON CONFLICT (user_key) DO UPDATE SET version = users.version + 1 RETURNING version`, user)
}

// A UserDecision is a decided proposal that each of a user's sandboxes gets a copy of. It has no evidence.
type UserDecision struct {
	Proposal
	// Version is the user's when it was last decided.
	Version int64
}

func (u *UserDecision) storedFields() []field {
	return []field{
		{"id", &u.ID}, {"supersedes_chunk_id", &u.ParentID}, {"version", &u.Version}, {"status", &u.Status},
		{"expires_at_ms", &u.ExpiresAtMs}, {"origin", &u.Origin},
		{"kind", &u.Kind}, {"host", &u.Host}, {"port", &u.Port}, {`"binary"`, &u.Binary},
		{"file_access", &u.Access}, {"file_path", &u.Path}, {"file_program", &u.FileProgram}, {"operation", &u.Operation},
		{"proposed_rule", wire{u.Rule}}, {"edited", &u.Edited}, {"inherited", &u.Inherited}, {"rationale", &u.Rationale},
		{"security_notes", &u.SecurityNotes}, {"findings", &u.Findings}, {"group_title", &u.GroupTitle},
	}
}

// UserDecisions returns a user's decisions that have not run out, with parents before their follow-ups.
func (t Tx) UserDecisions(user string, nowMs int64) ([]UserDecision, error) {
	scan := func(u *UserDecision) []any {
		u.Rule = &sandboxv1.NetworkPolicyRule{}
		return valuesOf(u.storedFields())
	}
	return all(t, scan, `SELECT `+columnsOf(new(UserDecision).storedFields())+` FROM user_decisions
		WHERE user_key = $1 AND (expires_at_ms = 0 OR expires_at_ms > $2)
		ORDER BY supersedes_chunk_id <> '', version, id`, user, nowMs)
}

// SaveUserDecision adds a decision, or replaces the one with its id.
func (t Tx) SaveUserDecision(user string, u *UserDecision) error {
	if err := t.exec(`DELETE FROM user_decisions WHERE user_key = $1 AND id = $2`, user, u.ID); err != nil {
		return err
	}
	fields := append(u.storedFields(), field{"user_key", user})
	query := fmt.Sprintf(`INSERT INTO user_decisions (%s) VALUES (%s)`, columnsOf(fields), placeholders(len(fields)))
	return t.exec(query, valuesOf(fields)...)
}

// DeleteUserApproval deletes one of a user's approvals, with its follow-ups.
func (t Tx) DeleteUserApproval(user, id string) error {
	return t.exec(`DELETE FROM user_decisions
		WHERE user_key = $1 AND status = 'approved' AND (id = $2 OR supersedes_chunk_id = $2)`, user, id)
}

// PruneUserDecisions deletes a user's approvals that have run out.
func (t Tx) PruneUserDecisions(user string, nowMs int64) error {
	return t.exec(`DELETE FROM user_decisions WHERE user_key = $1 AND expires_at_ms BETWEEN 1 AND $2`, user, nowMs)
}

// SandboxesOf returns the ids of a user's sandboxes.
func (t Tx) SandboxesOf(user string) ([]string, error) {
	return all(t, onlyColumn[string], `SELECT id FROM sandboxes WHERE user_key = $1 ORDER BY last_used_ms DESC`, user)
}

// SandboxesBehind returns the ids of the sandboxes that have yet to take their user's latest decisions.
func (t Tx) SandboxesBehind() ([]string, error) {
	return all(t, onlyColumn[string], `SELECT id FROM sandboxes LEFT JOIN users USING (user_key)
		WHERE user_version <> COALESCE(version, 0)`)
}

// SandboxesWithOtherLayer returns the ids of the sandboxes that have another version of one's layer.
func (t Tx) SandboxesWithOtherLayer(s Sandbox) ([]string, error) {
	return all(t, onlyColumn[string], `SELECT id FROM sandboxes WHERE user_key = $1 AND layer_file = $2 AND layer_hash <> $3
		ORDER BY last_used_ms DESC`, s.UserKey, s.LayerFile, s.LayerHash)
}

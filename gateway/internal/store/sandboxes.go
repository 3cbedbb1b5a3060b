package store

import openshellv1 "github.com/openshell/openshell/proto/openshell/v1"

// Sandbox is a named record that owns proposals, revisions and history.
type Sandbox struct {
	ID, Name string
	// ProjectKey is the key of the project that the sandbox was made for, or empty.
	ProjectKey string
	// Directory and OwnerUID are those of the last run.
	Directory       string
	OwnerUID        uint32
	ResourceVersion int64
	// DraftVersion grows with each new proposal, and each change of a proposal's rule.
	DraftVersion int64
	// PolicyVersion and PolicyHash are those of the latest revision.
	PolicyVersion uint32
	PolicyHash    string
	// LoadedVersion is the highest that an agent has loaded.
	LoadedVersion uint32
	// RefusalsVersion grows whenever the set of rejected proposals changes.
	RefusalsVersion         uint32
	CreatedAtMs, LastUsedMs int64
	// UserKey names the user of the last run, or is empty. UserVersion is that user's when the sandbox last took their decisions.
	UserKey     string
	UserVersion int64
	// LayerFile is that user's own policy file. LayerHash is empty unless it lies under the base.
	LayerFile, LayerHash string
}

const sandboxColumns = `id, name, COALESCE(home, ''), directory, owner_uid, resource_version, draft_version,
	policy_version, policy_hash, loaded_version, refusals_version, created_at_ms, last_used_ms,
	user_key, user_version, layer_file, layer_hash`

func (s *Sandbox) columns() []any {
	return []any{
		&s.ID, &s.Name, &s.ProjectKey, &s.Directory, &s.OwnerUID, &s.ResourceVersion, &s.DraftVersion,
		&s.PolicyVersion, &s.PolicyHash, &s.LoadedVersion, &s.RefusalsVersion, &s.CreatedAtMs, &s.LastUsedMs,
		&s.UserKey, &s.UserVersion, &s.LayerFile, &s.LayerHash,
	}
}

// A Selector picks one sandbox.
type Selector struct{ column, value string }

// ByID picks a sandbox by its id.
func ByID(id string) Selector { return Selector{"id", id} }

// ByName picks a sandbox by its name.
func ByName(name string) Selector { return Selector{"name", name} }

// ByProjectKey picks the sandbox that was made for a project.
func ByProjectKey(project string) Selector { return Selector{"home", project} }

// Sandbox returns a sandbox, or ErrNotFound.
func (t Tx) Sandbox(which Selector) (Sandbox, error) {
	return one(t, (*Sandbox).columns, `SELECT `+sandboxColumns+` FROM sandboxes WHERE `+which.column+` = $1`, which.value)
}

// LockSandbox is like Sandbox, and holds off others who lock it until the transaction ends.
func (t Tx) LockSandbox(which Selector) (Sandbox, error) {
	sandbox, err := one(t, (*Sandbox).columns,
		`UPDATE sandboxes SET draft_version = draft_version WHERE `+which.column+` = $1 RETURNING `+sandboxColumns, which.value)
	if err != nil {
		return sandbox, t.rowLocks.mark(which, err)
	}
	t.rowLocks.add(t.tx, sandbox)
	return sandbox, nil
}

// InsertSandbox adds a sandbox that has no revision yet.
func (t Tx) InsertSandbox(s Sandbox) error {
	return t.exec(`INSERT INTO sandboxes (id, name, home, directory, owner_uid, resource_version, draft_version,
		policy_version, policy_hash, loaded_version, refusals_version, created_at_ms, last_used_ms)
		VALUES ($1, $2, NULLIF($3, ''), '', $4, 0, 0, 0, '', 0, 1, $5, 0)`,
		s.ID, s.Name, s.ProjectKey, s.OwnerUID, s.CreatedAtMs)
}

// SaveSandbox writes what can change about a sandbox.
func (t Tx) SaveSandbox(s Sandbox) error {
	return t.exec(`UPDATE sandboxes SET directory = $2, owner_uid = $3, resource_version = $4, draft_version = $5,
		policy_version = $6, policy_hash = $7, loaded_version = $8, last_used_ms = $9, refusals_version = $10,
		user_key = $11, user_version = $12, layer_file = $13, layer_hash = $14 WHERE id = $1`,
		s.ID, s.Directory, s.OwnerUID, s.ResourceVersion, s.DraftVersion, s.PolicyVersion, s.PolicyHash,
		s.LoadedVersion, s.LastUsedMs, s.RefusalsVersion, s.UserKey, s.UserVersion, s.LayerFile, s.LayerHash)
}

// Sockets returns the host's sockets that a sandbox may reach.
func (t Tx) Sockets(sandboxID string) (*openshellv1.HostSockets, error) {
	columns := func(sockets **openshellv1.HostSockets) []any { return []any{into(sockets)} }
	return one(t, columns, `SELECT sockets FROM sandboxes WHERE id = $1`, sandboxID)
}

// SaveSockets replaces what Sockets returns.
func (t Tx) SaveSockets(sandboxID string, sockets *openshellv1.HostSockets) error {
	return t.exec(`UPDATE sandboxes SET sockets = $2 WHERE id = $1`, sandboxID, wire{sockets})
}

// DeleteSandbox deletes a sandbox and all that it owns, and remembers that it has.
func (t Tx) DeleteSandbox(id string) error {
	if err := t.exec(`DELETE FROM sandboxes WHERE id = $1`, id); err != nil {
		return err
	}
	if err := t.exec(`DELETE FROM offers WHERE scope = $1`, id); err != nil {
		return err
	}
	return t.recordDeletion(id)
}

// Summary is a sandbox with the number of its proposals.
type Summary struct {
	Sandbox
	Pending, Approved uint32
}

const selectSummaries = `SELECT ` + sandboxColumns + `,
	(SELECT COUNT(*) FROM draft_policy_chunks WHERE sandbox_id = sandboxes.id AND status = 'pending'),
	(SELECT COUNT(*) FROM draft_policy_chunks WHERE sandbox_id = sandboxes.id AND status = 'approved')
	FROM sandboxes `

func (s *Summary) columns() []any { return append(s.Sandbox.columns(), &s.Pending, &s.Approved) }

// Summary returns one sandbox's summary, or ErrNotFound.
func (t Tx) Summary(sandboxID string) (Summary, error) {
	return one(t, (*Summary).columns, selectSummaries+`WHERE id = $1`, sandboxID)
}

// Summaries returns a page of sandboxes, in the order of their names.
func (t Tx) Summaries(page Page) ([]Summary, error) {
	return all(t, (*Summary).columns, selectSummaries+`WHERE name > $1 ORDER BY name LIMIT $2 OFFSET $3`,
		page.After.Name, page.Limit, page.Offset)
}

// LastUseMs returns when any sandbox was last used, or 0.
func (t Tx) LastUseMs() (int64, error) {
	return one(t, onlyColumn[int64], `SELECT COALESCE(MAX(last_used_ms), 0) FROM sandboxes`)
}

// RecordUse notes that a sandbox's last run was from a project.
func (t Tx) RecordUse(s Sandbox, project string) error {
	return t.exec(`INSERT INTO sandbox_uses (sandbox_id, place, owner_uid, last_used_ms) VALUES ($1, $2, $3, $4)
		ON CONFLICT (sandbox_id, place) DO UPDATE SET last_used_ms = excluded.last_used_ms`,
		s.ID, project, s.OwnerUID, s.LastUsedMs)
}

const selectUsedName = `SELECT s.name FROM sandbox_uses u JOIN sandboxes s ON s.id = u.sandbox_id `

// NamesLastUsedFrom returns the sandboxes that were run from a project, the latest first.
func (t Tx) NamesLastUsedFrom(project string) ([]string, error) {
	return all(t, onlyColumn[string], selectUsedName+`WHERE u.place = $1 ORDER BY u.last_used_ms DESC`, project)
}

// NamesLastUsed returns the sandboxes that an owner has used, and then those that anyone has, the latest first.
func (t Tx) NamesLastUsed(ownerUID uint32) ([]string, error) {
	return all(t, onlyColumn[string], selectUsedName+`ORDER BY u.owner_uid = $1 DESC, u.last_used_ms DESC`, ownerUID)
}

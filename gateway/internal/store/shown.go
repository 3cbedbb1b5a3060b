package store

// SaveShownVersion records that a reviewer saw a proposal, or with an empty id all pending ones, at a draft version.
func (t Tx) SaveShownVersion(sandboxID, actor, proposalID string, draftVersion int64) error {
	return t.exec(`INSERT INTO showings (sandbox_id, actor, chunk_id, draft_version) VALUES ($1, $2, $3, $4)
		ON CONFLICT (sandbox_id, actor, chunk_id) DO UPDATE SET draft_version = excluded.draft_version
		WHERE excluded.draft_version > showings.draft_version`, sandboxID, actor, proposalID, draftVersion)
}

// ShownVersion returns the latest draft version at which a reviewer saw a proposal, or 0.
func (t Tx) ShownVersion(c *Proposal, actor string) (int64, error) {
	return one(t, onlyColumn[int64], `SELECT COALESCE(MAX(draft_version), 0) FROM showings
		WHERE sandbox_id = $1 AND actor = $2 AND chunk_id IN ('', $3)`,
		c.SandboxID, actor, c.ID)
}

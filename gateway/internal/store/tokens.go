package store

// Token is all that is kept of a bearer token.
type Token struct {
	Hash, Name, Role string
	Sandboxes        Paths
	CreatedBy        string
	// The last two are zero for never.
	CreatedAtMs, ExpiresAtMs, RevokedAtMs int64
}

const tokenColumns = `hash, name, role, sandboxes, created_by, created_at_ms, expires_at_ms, revoked_at_ms`

func (k *Token) columns() []any {
	return []any{&k.Hash, &k.Name, &k.Role, &k.Sandboxes, &k.CreatedBy, &k.CreatedAtMs, &k.ExpiresAtMs, &k.RevokedAtMs}
}

// InsertToken adds a token. It returns ErrNotFound if a token that is not revoked has the name.
func (t Tx) InsertToken(k Token) error {
	_, err := one(t, onlyColumn[string], `INSERT INTO tokens (`+tokenColumns+`)
		VALUES ($1, $2, $3, $4, $5, $6, $7, 0) ON CONFLICT DO NOTHING RETURNING name`,
		k.Hash, k.Name, k.Role, k.Sandboxes, k.CreatedBy, k.CreatedAtMs, k.ExpiresAtMs)
	return err
}

// Token returns the token with a hash, unless it is revoked, or ErrNotFound.
func (t Tx) Token(hash string) (Token, error) {
	return one(t, (*Token).columns, `SELECT `+tokenColumns+` FROM tokens WHERE hash = $1 AND revoked_at_ms = 0`, hash)
}

// Tokens returns a page of the tokens, revoked ones too, oldest first.
func (t Tx) Tokens(page Page) ([]Token, error) {
	return all(t, (*Token).columns, `SELECT `+tokenColumns+` FROM tokens WHERE (created_at_ms, name) > ($1, $2)
		ORDER BY created_at_ms, name LIMIT $3`, page.After.Number, page.After.Name, page.Limit)
}

// RevokeToken revokes a token. It returns the token's hash, or ErrNotFound.
func (t Tx) RevokeToken(name string, nowMs int64) (string, error) {
	return one(t, onlyColumn[string], `UPDATE tokens SET revoked_at_ms = $2
		WHERE name = $1 AND revoked_at_ms = 0 RETURNING hash`, name, nowMs)
}

// RevokedHashes returns the hashes of the tokens that were revoked after a time.
func (t Tx) RevokedHashes(afterMs int64) ([]string, error) {
	return all(t, onlyColumn[string], `SELECT hash FROM tokens WHERE revoked_at_ms > 0 AND revoked_at_ms > $1`, afterMs)
}

package store

// Offer is a preset, or a project's policy file, that has been put to a user.
type Offer struct {
	// Scope is a sandbox's id, or a user's key.
	Scope, Name, Digest string
	// GroupTitle is that of a preset's proposals. Pending means that none of them has been decided.
	GroupTitle string
	Pending    bool
}

// Offers returns the offers of a sandbox, and those of its user.
func (t Tx) Offers(s Sandbox) ([]Offer, error) {
	columns := func(o *Offer) []any { return []any{&o.Scope, &o.Name, &o.Digest, &o.GroupTitle, &o.Pending} }
	return all(t, columns, `SELECT scope, name, digest, group_title, pending FROM offers
		WHERE scope IN ($1, $2) ORDER BY name, digest, scope`, s.ID, s.UserKey)
}

// SaveOffer adds an offer. One that has been decided stays so.
func (t Tx) SaveOffer(o Offer) error {
	return t.exec(`INSERT INTO offers (scope, name, digest, group_title, pending) VALUES ($1, $2, $3, $4, $5)
		ON CONFLICT (scope, name, digest) DO UPDATE SET pending = offers.pending AND excluded.pending`,
		o.Scope, o.Name, o.Digest, o.GroupTitle, o.Pending)
}

// DeleteOffers deletes the offers under a name.
func (t Tx) DeleteOffers(scope, name string) error {
	return t.exec(`DELETE FROM offers WHERE scope = $1 AND name = $2`, scope, name)
}

package store

// EventType says what happened.
type EventType string

// The event types. All but the last two are about one proposal.
const (
	EventProposed   EventType = "proposed"
	EventApproved   EventType = "approved"
	EventRejected   EventType = "rejected"
	EventRevoked    EventType = "revoked"
	EventCleared    EventType = "cleared"
	EventCovered    EventType = "covered"
	EventEdited     EventType = "edited"
	EventExpired    EventType = "expired"
	EventPolicySet  EventType = "policy_set"
	EventRolledBack EventType = "rolled_back"
)

// Event is one line of a sandbox's history.
type Event struct {
	id                             int64
	TimestampMs                    int64
	Type                           EventType
	ProposalID, Actor, Description string
}

// AppendEvent adds a line to a sandbox's history.
func (t Tx) AppendEvent(sandboxID string, e Event) error {
	return t.exec(`INSERT INTO history (sandbox_id, timestamp_ms, event_type, chunk_id, actor, description)
		VALUES ($1, $2, $3, $4, $5, $6)`,
		sandboxID, e.TimestampMs, e.Type, e.ProposalID, e.Actor, e.Description)
}

// History returns a page of a sandbox's history, oldest first.
func (t Tx) History(sandboxID string, page Page) ([]Event, error) {
	columns := func(e *Event) []any {
		return []any{&e.id, &e.TimestampMs, &e.Type, &e.ProposalID, &e.Actor, &e.Description}
	}
	return all(t, columns, `SELECT id, timestamp_ms, event_type, chunk_id, actor, description FROM history
		WHERE sandbox_id = $1 AND id > $2 ORDER BY id LIMIT $3`, sandboxID, page.After.Number, page.Limit)
}

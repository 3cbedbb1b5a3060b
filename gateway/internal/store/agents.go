package store

// Acknowledgement is an agent's report on a revision.
type Acknowledgement struct {
	AgentID                  string
	Version, RefusalsVersion uint32
	// LoadError is empty if the agent loaded the revision.
	LoadError string
}

// SaveAcknowledgement keeps a report, unless the agent has reported on a later version.
func (t Tx) SaveAcknowledgement(sandboxID string, a Acknowledgement, nowMs int64) error {
	return t.exec(`INSERT INTO acknowledgements
		(sandbox_id, agent_id, version, load_error, updated_at_ms, refusals_version) VALUES ($1, $2, $3, $4, $5, $6)
		ON CONFLICT (sandbox_id, agent_id) DO UPDATE
		SET version = excluded.version, load_error = excluded.load_error, updated_at_ms = excluded.updated_at_ms,
			refusals_version = excluded.refusals_version
		WHERE excluded.version >= acknowledgements.version
			AND excluded.refusals_version >= acknowledgements.refusals_version`,
		sandboxID, a.AgentID, a.Version, a.LoadError, nowMs, a.RefusalsVersion)
}

// Acknowledgements returns the reports on a version or a later one.
func (t Tx) Acknowledgements(sandboxID string, version uint32) ([]Acknowledgement, error) {
	return all(t, func(a *Acknowledgement) []any { return []any{&a.AgentID, &a.Version, &a.RefusalsVersion, &a.LoadError} },
		`SELECT agent_id, version, refusals_version, load_error FROM acknowledgements
		WHERE sandbox_id = $1 AND version >= $2 ORDER BY agent_id`, sandboxID, version)
}

// ForgetAgents deletes the batches and acknowledgements of agents that have been silent since a time.
// They would pile up, since each start of an agent has a new id.
func (t Tx) ForgetAgents(beforeMs int64) error {
	if err := t.exec(`DELETE FROM batches WHERE updated_at_ms < $1`, beforeMs); err != nil {
		return err
	}
	return t.exec(`DELETE FROM acknowledgements AS a WHERE updated_at_ms < $1 AND NOT EXISTS
		(SELECT 1 FROM watchers w WHERE w.sandbox_id = a.sandbox_id AND w.agent_id = a.agent_id)`, beforeMs)
}

// Hold is the connections that wait for one proposal.
type Hold struct {
	ProposalID  string
	Connections uint32
	UntilMs     int64
}

// ReplaceHolds replaces one agent's holds, and forgets everyone's that have run out.
func (t Tx) ReplaceHolds(sandboxID, agentID string, holds []Hold, nowMs int64) error {
	err := t.exec(`DELETE FROM holds WHERE sandbox_id = $1 AND (agent_id = $2 OR until_ms <= $3)`, sandboxID, agentID, nowMs)
	for _, h := range holds {
		if err == nil {
			err = t.exec(`INSERT INTO holds (sandbox_id, agent_id, chunk_id, connections, until_ms)
				VALUES ($1, $2, $3, $4, $5) ON CONFLICT DO NOTHING`,
				sandboxID, agentID, h.ProposalID, h.Connections, h.UntilMs)
		}
	}
	return err
}

// Holds returns how many connections wait for each proposal.
func (t Tx) Holds(sandboxID string, nowMs int64) (map[string]uint32, error) {
	holds, err := all(t, func(h *Hold) []any { return []any{&h.ProposalID, &h.Connections} },
		`SELECT chunk_id, connections FROM holds WHERE sandbox_id = $1 AND until_ms > $2`, sandboxID, nowMs)
	counts := map[string]uint32{}
	for _, h := range holds {
		counts[h.ProposalID] += h.Connections
	}
	return counts, err
}

package store

import (
	"strings"
)

// Watcher is an agent that runs a sandbox, and the stream on which it gets the policy.
type Watcher struct {
	SandboxID, AgentID string
	// GatewayID is empty once the stream is lost.
	GatewayID, StreamID string
	// SeenAtMs is when the stream began or was lost, or its gateway last renewed its lease.
	SeenAtMs int64
}

// AddWatcher records an agent's stream, and forgets the lost streams of earlier agents on its host.
// An agent's id is its host, a dash and a suffix.
func (t Tx) AddWatcher(w Watcher) error {
	host := w.AgentID[:strings.LastIndex(w.AgentID, "-")+1]
	err := t.exec(`DELETE FROM watchers WHERE sandbox_id = $1 AND host = $2 AND host <> '' AND gateway_id = ''`,
		w.SandboxID, host)
	if err != nil {
		return err
	}
	return t.exec(`INSERT INTO watchers (sandbox_id, agent_id, host, gateway_id, stream_id, since_ms)
		VALUES ($1, $2, $3, $4, $5, $6) ON CONFLICT (sandbox_id, agent_id) DO UPDATE
		SET gateway_id = excluded.gateway_id, stream_id = excluded.stream_id, since_ms = excluded.since_ms`,
		w.SandboxID, w.AgentID, host, w.GatewayID, w.StreamID, w.SeenAtMs)
}

// LoseWatcher notes the end of a stream, unless the agent has a later one.
func (t Tx) LoseWatcher(w Watcher) error {
	return t.exec(`UPDATE watchers SET gateway_id = '', since_ms = $4
		WHERE sandbox_id = $1 AND agent_id = $2 AND stream_id = $3`, w.SandboxID, w.AgentID, w.StreamID, w.SeenAtMs)
}

// RemoveWatcher forgets an agent's stream. An empty StreamID matches any.
func (t Tx) RemoveWatcher(w Watcher) error {
	return t.exec(`DELETE FROM watchers WHERE sandbox_id = $1 AND agent_id = $2 AND $3 IN ('', stream_id)`, w.SandboxID,
		w.AgentID, w.StreamID)
}

// Watchers returns the agents that run a sandbox.
func (t Tx) Watchers(sandboxID string) ([]Watcher, error) {
	return all(t, func(w *Watcher) []any { return []any{&w.AgentID, &w.GatewayID, &w.SeenAtMs} },
		`SELECT agent_id, gateway_id, CASE WHEN seen_at_ms > since_ms THEN seen_at_ms ELSE since_ms END
		FROM watchers LEFT JOIN gateways ON id = gateway_id WHERE sandbox_id = $1`, sandboxID)
}

// RenewGateway renews a gateway's lease, which covers all of its watchers.
func (t Tx) RenewGateway(id string, nowMs int64) error {
	return t.exec(`INSERT INTO gateways (id, seen_at_ms) VALUES ($1, $2)
		ON CONFLICT (id) DO UPDATE SET seen_at_ms = excluded.seen_at_ms`, id, nowMs)
}

// ForgetWatchers deletes the gateways and watchers that have not been seen since a time.
func (t Tx) ForgetWatchers(beforeMs int64) error {
	if err := t.exec(`DELETE FROM gateways WHERE seen_at_ms < $1`, beforeMs); err != nil {
		return err
	}
	return t.exec(`DELETE FROM watchers WHERE since_ms < $1 AND gateway_id NOT IN (SELECT id FROM gateways)`, beforeMs)
}

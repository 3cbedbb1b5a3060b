// Package watch wakes those who wait for a sandbox to change. A signal carries no
// data: whoever gets one reads the store again.
package watch

import (
	"slices"
	"sync"
)

// Topics is a set of kinds of change.
type Topics uint8

// The kinds of change.
const (
	// Records is anything that a reviewer could see.
	Records Topics = 1 << iota
	// Policy is a new revision, or the sandbox's end.
	Policy
	// Unchecked is an approval whose host an agent should look up.
	Unchecked
	// Refusals is a change in what reviewers have rejected.
	Refusals
	// Timed is an approval with an end.
	Timed
	// Agents is an agent's report, or the end of its stream.
	Agents
)

// Interest says what a watcher wants to hear of.
type Interest struct {
	// SandboxID is empty for every sandbox.
	SandboxID string
	Topics    Topics
	// AgentID is set if the watcher is an agent.
	AgentID string
}

// Hub connects changes to watchers. The zero value is ready, and safe for concurrent use.
type Hub struct {
	mu       sync.Mutex
	watchers map[chan struct{}]Interest
}

// Watch returns a channel that holds a signal after any change of interest, until
// stop is called. Changes that come before the signal is taken share it.
func (h *Hub) Watch(interest Interest) (changed <-chan struct{}, stop func()) {
	signal := make(chan struct{}, 1)
	h.mu.Lock()
	defer h.mu.Unlock()
	if h.watchers == nil {
		h.watchers = map[chan struct{}]Interest{}
	}
	h.watchers[signal] = interest
	return signal, func() {
		h.mu.Lock()
		delete(h.watchers, signal)
		h.mu.Unlock()
		if interest.AgentID != "" {
			h.Notify(interest.SandboxID, Agents)
		}
	}
}

// Notify signals a change in one sandbox, or with an empty id in all. It never blocks.
func (h *Hub) Notify(sandboxID string, topics Topics) {
	h.mu.Lock()
	defer h.mu.Unlock()
	for signal, interest := range h.watchers {
		if interest.Topics&topics != 0 && (sandboxID == "" || interest.includes(sandboxID)) {
			select {
			case signal <- struct{}{}:
			default:
			}
		}
	}
}

// AgentsWatching returns the agents that would hear of such a change, in order.
func (h *Hub) AgentsWatching(sandboxID string, topics Topics) []string {
	h.mu.Lock()
	defer h.mu.Unlock()
	var ids []string
	for _, interest := range h.watchers {
		if interest.AgentID != "" && interest.Topics&topics != 0 && interest.includes(sandboxID) {
			ids = append(ids, interest.AgentID)
		}
	}
	slices.Sort(ids)
	return slices.Compact(ids)
}

func (i Interest) includes(sandboxID string) bool {
	return i.SandboxID == "" || i.SandboxID == sandboxID
}

// Package watch wakes those who wait for a sandbox to change. A signal carries no
// data: whoever gets one reads the store again.
package watch

import (
	"maps"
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
	// Forward, if it is set before any use, hears of each Notify. It must not block.
	Forward func(sandboxID string, topics Topics)

	mu       sync.Mutex
	watchers map[string]map[chan struct{}]Interest // by sandbox id
}

// Watch returns a channel that holds a signal after any change of interest, until
// stop is called. Changes that come before the signal is taken share it.
func (h *Hub) Watch(interest Interest) (changed <-chan struct{}, stop func()) {
	signal, id := make(chan struct{}, 1), interest.SandboxID
	h.mu.Lock()
	defer h.mu.Unlock()
	if h.watchers == nil {
		h.watchers = map[string]map[chan struct{}]Interest{}
	}
	if h.watchers[id] == nil {
		h.watchers[id] = map[chan struct{}]Interest{}
	}
	h.watchers[id][signal] = interest
	return signal, func() {
		h.mu.Lock()
		delete(h.watchers[id], signal)
		if len(h.watchers[id]) == 0 {
			delete(h.watchers, id)
		}
		h.mu.Unlock()
		if interest.AgentID != "" {
			h.Wake(id, Agents)
		}
	}
}

// Notify signals a change that this gateway has made.
func (h *Hub) Notify(sandboxID string, topics Topics) {
	h.Wake(sandboxID, topics)
	if h.Forward != nil && topics != 0 {
		h.Forward(sandboxID, topics)
	}
}

// Wake signals this gateway's watchers of one sandbox, or with an empty id of all. It never blocks.
func (h *Hub) Wake(sandboxID string, topics Topics) {
	h.each(sandboxID, topics, func(signal chan struct{}, _ Interest) {
		select {
		case signal <- struct{}{}:
		default:
		}
	})
}

func (h *Hub) each(sandboxID string, topics Topics, visit func(chan struct{}, Interest)) {
	h.mu.Lock()
	defer h.mu.Unlock()
	ids := []string{sandboxID, ""}
	if sandboxID == "" {
		ids = slices.Collect(maps.Keys(h.watchers))
	}
	for _, id := range ids {
		for signal, interest := range h.watchers[id] {
			if interest.Topics&topics != 0 {
				visit(signal, interest)
			}
		}
	}
}

// AgentsWatching returns the agents that would hear of such a change, in order.
func (h *Hub) AgentsWatching(sandboxID string, topics Topics) (ids []string) {
	h.each(sandboxID, topics, func(_ chan struct{}, interest Interest) {
		if interest.AgentID != "" {
			ids = append(ids, interest.AgentID)
		}
	})
	slices.Sort(ids)
	return slices.Compact(ids)
}

// Sandboxes returns those that are watched by their id.
func (h *Hub) Sandboxes() []string {
	h.mu.Lock()
	defer h.mu.Unlock()
	return slices.DeleteFunc(slices.Collect(maps.Keys(h.watchers)), func(id string) bool { return id == "" })
}

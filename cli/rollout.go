package cli

import (
	"fmt"
	"strings"

	"github.com/openshell/openshell/internal/text"
	openshellv1 "github.com/openshell/openshell/proto/openshell/v1"
)

type rolloutJSON struct {
	Version      uint32   `json:"version"`
	Hash         string   `json:"hash"`
	Changed      bool     `json:"changed"`
	SilentAgents []string `json:"silent_agents"`
	LoadError    string   `json:"load_error"`
	LoadedAgents []string `json:"loaded_agents"`
	FailedAgents []string `json:"failed_agents"`
	AbsentAgents []string `json:"absent_agents"`
}

func toRolloutJSON(r *openshellv1.Rollout) rolloutJSON {
	return rolloutJSON{
		r.GetVersion(), r.GetPolicyHash(), r.GetChanged(), orEmpty(r.GetSilentAgents()), r.GetLoadError(),
		orEmpty(r.GetLoadedAgents()), orEmpty(r.GetFailedAgents()), orEmpty(r.GetAbsentAgents()),
	}
}

func describeRollout(r *openshellv1.Rollout) string {
	if r.GetChanged() {
		return fmt.Sprintf("policy version %d", r.GetVersion())
	}
	return fmt.Sprintf("policy version %d, unchanged", r.GetVersion())
}

// checkRollout warns of agents that are late, and fails if one could not load the change.
func (a *app) checkRollout(r *openshellv1.Rollout) error {
	if loaded := r.GetLoadedAgents(); len(loaded) > 1 || (len(loaded) > 0 && a.choice.isRemote()) {
		a.notice("loaded on %s: %s", text.Count(len(loaded), "host"), text.Abridged(loaded))
	}
	if absent := r.GetAbsentAgents(); len(absent) > 0 {
		a.notice("warning: not loaded on %s that lost the gateway, and may still go by an older policy: %s",
			text.Count(len(absent), "host"), strings.Join(absent, ", "))
	}
	if silent := r.GetSilentAgents(); len(silent) > 0 {
		a.notice("warning: policy version %d is stored, but may not be in force yet: no answer from agent %s; check it with: %s",
			r.GetVersion(), strings.Join(silent, ", "), a.commandLine("status"))
	}
	if r.GetLoadError() != "" {
		return fmt.Errorf("policy version %d is stored, but an agent could not load it and keeps the one before: %q, on %s",
			r.GetVersion(), r.GetLoadError(), text.Abridged(r.GetFailedAgents()))
	}
	return nil
}

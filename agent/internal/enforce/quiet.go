package enforce

import (
	"context"

	"github.com/openshell/openshell/policy"
	sandboxv1 "github.com/openshell/openshell/proto/openshell/sandbox/v1"
)

// quietEngine returns an engine that allows what the rejected rules of presets would, or nil if there are none.
func quietEngine(rejections []*sandboxv1.Refusal, site policy.Network) *policy.Engine {
	var rules []*sandboxv1.NetworkPolicyRule
	for _, rejection := range rejections {
		if rejection.GetRule() != nil {
			rules = append(rules, rejection.GetRule())
		}
	}
	if len(rules) == 0 {
		return nil
	}
	engine, err := policy.NewEngine(policy.Merge(nil, rules), site)
	if err != nil { // their denials are then only louder
		return nil
	}
	return engine
}

// isQuiet reports whether a preset's rejected rule names a query's host and its own program or script.
// Ancestors do not count: git must still be proposed a host from which its parent would only fetch updates.
func (r *Run) isQuiet(snapshot *Snapshot, q query) bool {
	if snapshot.quiet == nil {
		return false
	}
	own := policy.Connection{Host: q.Host, Port: q.Port, Program: q.Program}
	if q.subject.Script != "" {
		own.Ancestors = []string{q.subject.Script}
	}
	own.Aliases = r.Links.Aliases(append([]string{own.Program}, own.Ancestors...))
	decision, _ := snapshot.quiet.Decide(context.Background(), own) // an error allows nothing
	return decision.Allows()
}

package enforce

import (
	"errors"
	"fmt"
	"slices"
	"sync"

	"github.com/openshell/openshell/internal/access"
	"github.com/openshell/openshell/policy"
	sandboxv1 "github.com/openshell/openshell/proto/openshell/sandbox/v1"
)

const maxRunRules = 1000

// A runRule is a proposal's rule that a person has allowed for one run. attempt is what was held for the proposal.
type runRule struct {
	rule    *sandboxv1.NetworkPolicyRule
	attempt access.Denial
}

// isRejectedIn reports whether a reviewer has rejected the rule's proposal.
func (r runRule) isRejectedIn(snapshot *Snapshot) bool {
	key := r.attempt.Key()
	if len(r.attempt.Requests) > 0 {
		return snapshot.rejectsRequest(key, r.attempt.Requests[0])
	}
	return snapshot.rejectsConnection(key, nil) || snapshot.rejectsConnection(key, r.attempt.Addresses)
}

// runRules are the rules of one run. The zero value has none, and is safe for concurrent use.
type runRules struct {
	mu    sync.Mutex
	rules []runRule
	// merged returns base with the rules. It compiles them at its first call, which is outside the lock.
	base   *Snapshot
	merged func() (*Snapshot, error)
}

// addedTo returns a snapshot with the rules. It returns nil if there are
// none, or if they no longer fit its policy.
func (r *runRules) addedTo(snapshot *Snapshot, site policy.Network) *Snapshot {
	r.mu.Lock()
	if len(r.rules) == 0 {
		r.mu.Unlock()
		return nil
	}
	if r.base != snapshot {
		rules := slices.Clone(r.rules)
		r.base = snapshot
		r.merged = sync.OnceValues(func() (*Snapshot, error) { return snapshot.withRunRules(rules, site) })
	}
	merge := r.merged
	r.mu.Unlock()
	merged, err := merge()
	if err != nil {
		return nil
	}
	return merged
}

func (s *Snapshot) withRunRules(added []runRule, site policy.Network) (*Snapshot, error) {
	var rules []*sandboxv1.NetworkPolicyRule
	for _, r := range added {
		rules = append(rules, r.rule)
	}
	return s.withPolicy(policy.Merge(s.lasting, rules), s.timed, s.files, site)
}

// dropRejected ends the rules that a snapshot rejects. They stay ended if the rejection goes.
func (r *runRules) dropRejected(snapshot *Snapshot) {
	r.mu.Lock()
	defer r.mu.Unlock()
	r.rules = slices.DeleteFunc(r.rules, func(rule runRule) bool { return rule.isRejectedIn(snapshot) })
}

func (r *runRules) add(rule runRule) error {
	r.mu.Lock()
	defer r.mu.Unlock()
	if len(r.rules) >= maxRunRules {
		return fmt.Errorf("a run can have %d rules of its own", maxRunRules)
	}
	r.rules, r.base = append(r.rules, rule), nil
	return nil
}

// AllowForRun puts a rule in force for this run alone, until it ends or the proposal of a held attempt is rejected.
func (r *Run) AllowForRun(rule *sandboxv1.NetworkPolicyRule, attempt access.Denial) error {
	if len(rule.GetEndpoints()) == 0 {
		return errors.New("the rule has no endpoint")
	}
	e, added := r.enforcer, runRule{rule, attempt}
	e.loading.Lock()
	defer e.loading.Unlock()
	merged, err := e.Current().withRunRules([]runRule{added}, e.site)
	if err != nil {
		return err
	}
	r.Links.Pin(merged.programs)
	if err := r.ownRules.add(added); err != nil {
		return err
	}
	same := *e.Current()
	e.replace(&same) // held attempts are judged again at each swap
	return nil
}

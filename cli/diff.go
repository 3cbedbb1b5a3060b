package cli

import (
	"encoding/json"
	"maps"
	"slices"
	"strings"

	"github.com/sergi/go-diff/diffmatchpatch"
	"google.golang.org/protobuf/proto"

	"github.com/openshell/openshell/policy"
	sandboxv1 "github.com/openshell/openshell/proto/openshell/sandbox/v1"
)

// A difference is between two policies, rule by rule. The order of a list makes none.
type difference struct {
	From    string       `json:"from"`
	To      string       `json:"to"`
	Changed bool         `json:"changed"`
	Rules   []ruleChange `json:"rules"`
	// OtherKeys is set if the policies differ outside network_policies.
	OtherKeys *change `json:"other_keys,omitempty"`

	before, after *sandboxv1.SandboxPolicy
}

type change struct {
	Before json.RawMessage `json:"before,omitempty"`
	After  json.RawMessage `json:"after,omitempty"`
}

type ruleChange struct {
	Key  string `json:"key"`
	Kind string `json:"change"`
	change
}

func compare(from string, before *sandboxv1.SandboxPolicy, to string, after *sandboxv1.SandboxPolicy) difference {
	d := difference{From: from, To: to, Rules: []ruleChange{}, before: before, after: after}
	keys := slices.AppendSeq(slices.Collect(maps.Keys(before.GetNetworkPolicies())), maps.Keys(after.GetNetworkPolicies()))
	slices.Sort(keys)
	for _, key := range slices.Compact(keys) {
		switch was, is := before.GetNetworkPolicies()[key], after.GetNetworkPolicies()[key]; {
		case was == nil:
			d.Rules = append(d.Rules, ruleChange{key, "added", change{After: policy.EncodeJSON(is)}})
		case is == nil:
			d.Rules = append(d.Rules, ruleChange{key, "removed", change{Before: policy.EncodeJSON(was)}})
		case policy.Hash(was) != policy.Hash(is):
			d.Rules = append(d.Rules, ruleChange{key, "modified", change{policy.EncodeJSON(was), policy.EncodeJSON(is)}})
		}
	}
	if was, is := withoutRules(before), withoutRules(after); policy.Hash(was) != policy.Hash(is) {
		d.OtherKeys = &change{policy.EncodeJSON(was), policy.EncodeJSON(is)}
	}
	d.Changed = len(d.Rules) > 0 || d.OtherKeys != nil
	return d
}

func withoutRules(p *sandboxv1.SandboxPolicy) *sandboxv1.SandboxPolicy {
	rest := proto.CloneOf(p)
	rest.NetworkPolicies = nil
	return rest
}

func (a *app) printDifference(d difference) error {
	if a.wantsJSON() {
		return a.printJSON(d)
	}
	if !d.Changed {
		a.notice("there is no difference between %s and %s", d.From, d.To)
		return nil
	}
	a.result("--- %s", d.From)
	a.result("+++ %s", d.To)
	if d.OtherKeys != nil {
		if err := a.printMarked(otherKeysYAML, d.before, d.after); err != nil {
			return err
		}
	}
	if len(d.Rules) > 0 {
		a.write(" network_policies:\n")
	}
	for _, rule := range d.Rules {
		only := func(p *sandboxv1.SandboxPolicy) (string, error) {
			if p.GetNetworkPolicies()[rule.Key] == nil {
				return "", nil
			}
			return rulesYAML(ruleSet{rule.Key: p.GetNetworkPolicies()[rule.Key]})
		}
		if err := a.printMarked(only, d.before, d.after); err != nil {
			return err
		}
	}
	return nil
}

func otherKeysYAML(p *sandboxv1.SandboxPolicy) (string, error) {
	encoded, err := policy.EncodeYAML(withoutRules(p))
	return strings.Replace(string(encoded), "\nnetwork_policies: {}\n", "\n", 1), err
}

func (a *app) printMarked(
	part func(*sandboxv1.SandboxPolicy) (string, error), before, after *sandboxv1.SandboxPolicy,
) error {
	was, err := part(before)
	if err != nil {
		return err
	}
	is, err := part(after)
	if err == nil {
		a.write(diffLines(was, is))
	}
	return err
}

// diffLines shows every line of both texts, marked as diff -u marks them.
func diffLines(before, after string) string {
	marks := map[diffmatchpatch.Operation]string{
		diffmatchpatch.DiffDelete: "-", diffmatchpatch.DiffEqual: " ", diffmatchpatch.DiffInsert: "+",
	}
	differ := diffmatchpatch.New()
	from, to, lines := differ.DiffLinesToRunes(before, after)
	var b strings.Builder
	for _, change := range differ.DiffCharsToLines(differ.DiffMainRunes(from, to, false), lines) {
		for line := range strings.Lines(change.Text) {
			b.WriteString(marks[change.Type] + line)
		}
	}
	return b.String()
}

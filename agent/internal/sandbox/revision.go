package sandbox

import (
	"cmp"
	"errors"
	"maps"
	"net/netip"
	"slices"
	"sync"
	"time"

	"github.com/openshell/openshell/agent/internal/advisor"
	"github.com/openshell/openshell/policy"
	sandboxv1 "github.com/openshell/openshell/proto/openshell/sandbox/v1"
)

// Revision is a policy that has been loaded, with what reviewers have rejected. It does not change.
type Revision struct {
	Version, RefusalsVersion uint32
	Hash                     string
	// Policy leaves out the timed rules that had ended when it was loaded.
	Policy *sandboxv1.SandboxPolicy
	Engine *policy.Engine
	Known  *advisor.Known
	// YAML is Policy as a file.
	YAML func() ([]byte, error)

	lasting  *sandboxv1.SandboxPolicy
	timed    []*sandboxv1.TimedRule
	nextEnd  time.Time
	programs []string // the distinct paths that the rules give
	refusals map[advisor.Key][]*sandboxv1.Refusal
	// replaced is closed when another takes its place.
	replaced chan struct{}
}

// withPolicy returns a copy with another policy, as it is now.
func (r Revision) withPolicy(lasting *sandboxv1.SandboxPolicy, timed []*sandboxv1.TimedRule, site policy.Network) (_ *Revision, err error) {
	if lasting == nil {
		return nil, errors.New("the revision holds no policy")
	}
	r.lasting, r.timed, r.nextEnd, r.replaced = lasting, nil, time.Time{}, make(chan struct{})
	var rules []*sandboxv1.NetworkPolicyRule
	for _, grant := range timed {
		if end := time.UnixMilli(grant.GetExpiresAtMs()); end.After(time.Now()) {
			if rules, r.timed = append(rules, grant.GetRule()), append(r.timed, grant); r.nextEnd.IsZero() || end.Before(r.nextEnd) {
				r.nextEnd = end
			}
		}
	}
	if len(rules) > 0 {
		lasting = policy.Merge(lasting, rules)
	}
	if r.Policy, _, err = policy.Normalize(lasting, site); err != nil {
		return nil, err
	}
	programs := map[string]struct{}{}
	for _, rule := range r.Policy.GetNetworkPolicies() {
		for _, binary := range rule.GetBinaries() {
			programs[binary.GetPath()] = struct{}{}
		}
	}
	r.programs = slices.Collect(maps.Keys(programs))
	r.Engine, err = policy.NewEngine(r.Policy, site)
	r.Known, r.YAML = advisor.NewKnown(r.Engine, r.Policy), sync.OnceValues(func() ([]byte, error) { return policy.EncodeYAML(r.Policy) })
	return &r, err
}

func (r Revision) withRefusals(version uint32, refusals []*sandboxv1.Refusal) *Revision {
	r.RefusalsVersion, r.refusals, r.replaced = version, map[advisor.Key][]*sandboxv1.Refusal{}, make(chan struct{})
	for _, refusal := range refusals {
		key := advisor.Key{Host: refusal.GetHost(), Port: uint16(refusal.GetPort()), Program: refusal.GetBinary()}
		r.refusals[key] = append(r.refusals[key], refusal)
	}
	return &r
}

// Config returns what Load and LoadRefusals need to make the revision again.
func (r *Revision) Config() *sandboxv1.GetSandboxConfigResponse {
	return &sandboxv1.GetSandboxConfigResponse{
		Version: r.Version, PolicyHash: r.Hash, LastingPolicy: r.lasting, TimedRules: r.timed,
		RefusalsVersion: r.RefusalsVersion, Refusals: slices.Concat(slices.Collect(maps.Values(r.refusals))...),
	}
}

// rejects reports whether a reviewer has refused an access, or if only a request or addresses stand in its way, those.
func (r *Revision) rejects(key advisor.Key, addresses []netip.Addr, requests []advisor.Request) bool {
	var refused []string
	for _, refusal := range r.refusals[key] {
		if len(requests) > 0 {
			general, _ := requests[0].General()
			if slices.ContainsFunc(refusal.GetRequests(), func(rule *sandboxv1.L7Rule) bool {
				return general == advisor.Request{Method: rule.GetAllow().GetMethod(), Path: rule.GetAllow().GetPath()}
			}) {
				return true
			}
			continue
		}
		if len(addresses) == 0 && !refusal.GetFollowUp() {
			return true
		}
		refused = append(append(refused, refusal.GetHost()), refusal.GetAllowedIps()...)
	}
	return len(addresses) > 0 && !slices.ContainsFunc(addresses, func(ip netip.Addr) bool { return !slices.Contains(refused, ip.String()) })
}

// Load puts a policy in force, and cuts the connections that it denies. If it
// fails, the policy before stays.
func (s *Sandbox) Load(config *sandboxv1.GetSandboxConfigResponse) error {
	s.loading.Lock()
	defer s.loading.Unlock()
	next, err := s.Revision().withPolicy(cmp.Or(config.GetLastingPolicy(), config.GetPolicy()), config.GetTimedRules(), s.registry.Network.Site)
	if err != nil {
		return err
	}
	next.Version, next.Hash = config.GetVersion(), config.GetPolicyHash()
	if err := s.enforce(s.shared, next); err != nil {
		return err
	}
	s.setAlarm(next.nextEnd)
	s.registry.Metrics.PolicyVersion.WithLabelValues(s.Name).Set(float64(next.Version))
	return nil
}

// LoadRefusals takes the list of rejected chunks.
func (s *Sandbox) LoadRefusals(config *sandboxv1.GetSandboxConfigResponse) {
	s.loading.Lock()
	defer s.loading.Unlock()
	s.replace(s.shared, s.Revision().withRefusals(config.GetRefusalsVersion(), config.GetRefusals()))
}

// setAlarm takes the zero time for none. It looks at the clock every second, because timers stop while a machine sleeps.
func (s *Sandbox) setAlarm(end time.Time) {
	if s.alarm != nil {
		s.alarm.Stop()
	}
	if s.alarm = nil; !end.IsZero() {
		s.alarm = time.AfterFunc(min(time.Until(end), time.Second), s.dropEndedRules)
	}
}

func (r *Revision) isOverdue() bool { return !r.nextEnd.IsZero() && !time.Now().Before(r.nextEnd) }

// dropEndedRules needs no gateway.
func (s *Sandbox) dropEndedRules() {
	s.loading.Lock()
	defer s.loading.Unlock()
	if last, site := s.Revision(), s.registry.Network.Site; last.isOverdue() {
		next, err := last.withPolicy(last.lasting, last.timed, site)
		if err == nil {
			err = s.enforce(s.shared, next)
		}
		if err != nil {
			s.registry.Logger.Error("a timed rule could not be taken out, so everything is denied", "sandbox", s.Name, "error", err)
			next, _ = last.withPolicy(&sandboxv1.SandboxPolicy{}, nil, site) // as in openScope, where it worked
			s.replace(s.shared, next)
		}
	}
	if s.alarm != nil {
		s.setAlarm(s.Revision().nextEnd)
	}
}

package sandbox

import (
	"context"
	"fmt"
	"hash/maphash"
	"net/netip"
	"slices"
	"time"

	"github.com/openshell/openshell/agent/internal/advisor"
	"github.com/openshell/openshell/agent/internal/metrics"
	"github.com/openshell/openshell/bpf"
	"github.com/openshell/openshell/internal/text"
	"github.com/openshell/openshell/policy"
	agentv1 "github.com/openshell/openshell/proto/openshell/agent/v1"
)

// What one run may have the agent remember.
const (
	maxNotices = 1000
	maxSeen    = 20_000
)

// Refusal is a denial that has been recorded.
type Refusal struct {
	advisor.Denial
	// Reason is a few words for a person.
	Reason string
	// Proposed says that a rule can fix it, and has been proposed.
	Proposed bool
	udp      bool
}

func (r *Refusal) Error() string {
	return fmt.Sprintf("%s is denied: %s", text.Endpoint(r.Host, r.Port), r.Reason)
}

func newRefusal(by bpf.Attempt, host string, port uint16, stage advisor.Stage, reason policy.Reason) *Refusal {
	r := &Refusal{
		Denial:   advisor.Denial{Key: advisor.Key{Host: host, Port: port, Program: by.Program}, Stage: stage, Count: 1, Ancestors: by.Ancestors},
		Reason:   reason.Explain(),
		Proposed: reason == policy.NoRule || reason == policy.ProgramNotListed || reason == policy.AddressRefused,
	}
	if reason == policy.AddressRefused || reason == policy.Forbidden {
		r.Stage = advisor.SSRF
	}
	if why := advisor.WhyNotProposable(by.Program); r.Proposed && why != "" {
		r.Reason, r.Proposed = r.Reason+"; "+why, false
	}
	return r
}

func (p *Passage) refuse(decision policy.Decision, stage advisor.Stage) *Refusal {
	r := newRefusal(p.caller.attempt, p.Host, p.Port, stage, decision.Reason)
	switch decision.Reason {
	case policy.Allowed:
		r.Stage, r.Reason = advisor.L7, "its rule has request rules, which this version cannot enforce"
	case policy.Unenforceable:
		r.Stage = advisor.L7
	case policy.AddressRefused:
		r.Addresses = slices.SortedFunc(slices.Values(ipsOf(p.addresses)), netip.Addr.Compare)
	}
	p.caller.Run.record(r)
	return r
}

// Refuse records that what was sent over an allowed connection is not allowed.
func (p *Passage) Refuse(reason string) {
	p.caller.Run.record(&Refusal{Denial: advisor.Denial{Key: p.key(), Stage: advisor.L7, Count: 1}, Reason: reason})
}

// Denied records what the kernel refused by itself.
func (r *Registry) Denied(d bpf.Denial) {
	run := r.run(d.Run)
	if run == nil {
		return
	}
	s := run.Sandbox
	if d.Lost {
		r.Metrics.Denials.WithLabelValues(s.Name, string(advisor.Socket)).Add(float64(d.Count))
		s.shed(metrics.ShedDetail, d.Count)
		run.mu.Lock()
		defer run.mu.Unlock()
		run.tally.denials += d.Count
		run.tally.unnoticed += d.Count
		return
	}
	to := policy.Connection{Host: s.hostBehind(d.To.Addr().String()), Port: d.To.Port(), Program: d.Program}
	to.Addresses, _ = s.literalAddresses(to.Host, to.Port) // without them the engine classes the host itself
	decision, _ := s.Revision().Engine.Decide(context.Background(), to)
	// Any other answer comes from a policy that was loaded after the attempt.
	if decision.Reason != policy.Forbidden && decision.Reason != policy.UnknownProgram {
		decision.Reason = policy.NoRule
	}
	refusal := newRefusal(d.Attempt, to.Host, to.Port, advisor.Socket, decision.Reason)
	refusal.Stage, refusal.Count = advisor.Socket, int64(d.Count)
	switch {
	case d.UDP:
		refusal.Reason, refusal.Proposed, refusal.udp = "only TCP can be allowed", false, true
	case to.Port == 0:
		refusal.Reason, refusal.Proposed = policy.Forbidden.Explain(), false
	}
	run.record(refusal)
}

func (run *Run) record(r *Refusal) {
	s := run.Sandbox
	s.registry.Metrics.Denials.WithLabelValues(s.Name, string(r.Stage)).Add(float64(r.Count))
	run.log("denied", r.Key, r.Stage, "reason", r.Reason)
	if r.Proposed {
		r.Replaceable = run.canReplace(r.Program)
		if r.Proposed = s.Denials.Add(r.Denial, run.ID, time.Now()); !r.Proposed {
			s.shed(metrics.ShedProposal, uint64(r.Count))
		}
	}
	if run.notice(r) && r.Proposed {
		select {
		case s.Urgent <- struct{}{}:
		default:
		}
	}
}

var seenSeed = maphash.MakeSeed()

// notice counts a refusal, and reports whether it is the first of its kind in the run.
func (run *Run) notice(r *Refusal) (isNew bool) {
	kind := maphash.String(seenSeed, fmt.Sprint(r.Key, r.Reason, r.Addresses))
	run.mu.Lock()
	defer run.mu.Unlock()
	run.tally.denials += uint64(r.Count)
	if _, seen := run.seen[kind]; seen {
		return false
	}
	if isNew = len(run.seen) < maxSeen; isNew {
		run.seen[kind] = struct{}{}
	}
	if len(run.notices) >= maxNotices {
		run.tally.unnoticed += uint64(r.Count)
		return isNew
	}
	run.notices = append(run.notices, &agentv1.Denial{
		Host: r.Host, Port: uint32(r.Port), Binary: text.Printable(r.Program), Stage: string(r.Stage), Reason: r.Reason, Proposed: r.Proposed, Udp: r.udp,
	})
	run.announce()
	return isNew
}

func (run *Run) canReplace(program string) bool {
	run.mu.Lock()
	replaceable, known := run.replaceable[program]
	run.mu.Unlock()
	if known {
		return replaceable
	}
	replaceable = run.links.CanReplace(program)
	run.mu.Lock()
	defer run.mu.Unlock()
	if len(run.replaceable) < maxNotices {
		run.replaceable[program] = replaceable
	}
	return replaceable
}

func (run *Run) log(verdict string, key advisor.Key, stage advisor.Stage, label, detail string) {
	if s := run.Sandbox; s.logRate.Allow() {
		s.registry.Logger.Info(verdict, "sandbox", s.Name, "run", run.ID, "host", key.Host, "port", key.Port, "program", key.Program, "stage", stage, label, detail)
	} else {
		s.shed(metrics.ShedLogLine, 1)
	}
}

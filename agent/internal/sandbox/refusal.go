package sandbox

import (
	"cmp"
	"context"
	"fmt"
	"slices"
	"strings"
	"time"

	"github.com/openshell/openshell/agent/internal/advisor"
	"github.com/openshell/openshell/agent/internal/metrics"
	"github.com/openshell/openshell/bpf"
	"github.com/openshell/openshell/internal/runmode"
	"github.com/openshell/openshell/internal/text"
	"github.com/openshell/openshell/policy"
	agentv1 "github.com/openshell/openshell/proto/openshell/agent/v1"
)

// Refusal is an attempt that no rule allows.
type Refusal struct {
	advisor.Denial
	// Reason is a few words for a person.
	Reason  string
	Outcome string
	// Proposed says that a rule can fix it.
	Proposed bool
	// Rule is the key of the rule that refused a request.
	Rule string
	// Cause is empty if it was not the policy's rules that refused.
	Cause policy.Reason

	udp     bool
	counted bool // by the aggregator
	chunkID string
}

func (r *Refusal) Error() string {
	return fmt.Sprintf("%s is denied: %s", text.Endpoint(r.Host, r.Port), r.Reason)
}

func (r *Refusal) stops() bool {
	return r != nil && (r.Outcome == runmode.Denied || r.Outcome == runmode.Rejected || r.Outcome == runmode.Expected)
}

func (r *Refusal) message() *agentv1.Denial {
	d := &agentv1.Denial{
		Host: r.Host, Port: uint32(r.Port), Binary: text.Printable(r.Program), Stage: string(r.Stage), Reason: r.Reason, Proposed: r.Proposed,
		Udp: r.udp, Outcome: r.Outcome, Count: uint64(r.Count), TimeMs: time.Now().UnixMilli(), ChunkId: r.chunkID,
	}
	if len(r.Requests) > 0 {
		const longest = 300
		d.Method, d.Path = r.Requests[0].Method, r.Requests[0].Path
		if len(d.Path) > longest {
			d.Path = d.Path[:longest] + "..."
		}
	}
	return d
}

func (run *Run) newRefusal(by bpf.Attempt, to policy.Connection, stage advisor.Stage, decision policy.Decision, revision *Revision) *Refusal {
	own, reason := advisor.Key{Host: to.Host, Port: to.Port, Program: by.Program}, cmp.Or(decision.Audit, decision.Reason)
	r := &Refusal{
		Denial: advisor.Denial{Key: own, Stage: stage, Count: 1, Ancestors: by.Ancestors, Script: by.Script, Scripts: by.Scripts},
		Reason: reason.Explain(), Outcome: runmode.Denied, Cause: reason,
		Proposed: reason == policy.NoRule || reason == policy.ProgramNotListed || reason == policy.AddressRefused,
	}
	switch reason {
	case policy.AddressRefused, policy.Forbidden:
		r.Stage = advisor.SSRF
	case policy.Unenforceable:
		r.Stage = advisor.L7
	}
	if to.Request != nil && decision.Rule != "" && r.Stage != advisor.SSRF {
		r.addRequests(to.Request, decision)
	}
	if r.Proposed && run.mode.IsUnstable(by.Program) {
		r.Unstable = by.Program
		if at := slices.IndexFunc(by.Ancestors, func(path string) bool { return !run.mode.IsUnstable(path) }); at >= 0 {
			r.Program, r.Ancestors = by.Ancestors[at], by.Ancestors[at+1:]
		}
	}
	if to.Host == PolicySite {
		r.Reason, r.Proposed = "it is served only as http://"+PolicySite, false
	}
	if why := advisor.WhyNotProposable(r.Program); r.Proposed && why != "" {
		r.Reason, r.Proposed = r.Reason+"; "+why, false
	}
	switch {
	case decision.Audit != "":
		r.Outcome = runmode.Audited
	case run.mode.Expects(to.Host, to.Port):
		r.Outcome = runmode.Expected
	case r.Proposed && (revision.rejects(own, decision.Refused, r.Requests) || revision.rejects(r.Key, decision.Refused, r.Requests)):
		r.Outcome, r.Reason = runmode.Rejected, "its proposal was rejected"
	}
	return r
}

// addRequests names the readings of a request that were denied.
func (r *Refusal) addRequests(request *policy.Request, decision policy.Decision) {
	r.Stage, r.Rule = advisor.L7, decision.Rule
	denied := decision.Denied
	if len(denied) == 0 { // its connection was
		denied = []policy.Request{*request}
	}
	for _, reading := range denied {
		r.Requests = append(r.Requests, advisor.Request{Method: reading.Method, Path: reading.Path})
	}
	r.Proposed = r.Cause == policy.RequestNotListed && (decision.Audit == "" || advisor.CanEndAudit(decision.Granting))
	if _, ok := r.Requests[0].General(); r.Proposed && !ok {
		r.Reason, r.Proposed = r.Reason+"; it is too long for a proposal, or has a * that would be a pattern", false
	}
}

// kind tells apart the refusals that each get a notice.
func (r *Refusal) kind() string {
	requests := slices.Clone(r.Requests)
	for i, request := range requests {
		if general, ok := request.General(); ok {
			requests[i] = general
		}
	}
	return fmt.Sprint(r.Key, r.Outcome, r.Reason, r.Addresses, requests)
}

// Refuse records that what was sent over an allowed connection is not allowed.
func (p *Passage) Refuse(reason string) { p.caller.Run.record(p.refusal(reason)) }

func (p *Passage) refusal(reason string) *Refusal {
	r := &Refusal{Denial: advisor.Denial{Key: p.key(), Stage: advisor.L7, Count: 1}, Reason: reason, Outcome: runmode.Denied}
	if p.caller.Run.mode.Expects(p.Host, p.Port) {
		r.Outcome = runmode.Expected
	}
	return r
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
		run.ledger.addUnknown(d.Count)
		return
	}
	revision := run.scope.revision.Load()
	to := policy.Connection{Host: s.hostBehind(d.To.Addr().String()), Port: d.To.Port(), Program: d.Program}
	to.Addresses, _ = s.literalAddresses(to.Host, to.Port) // without them the engine classes the host itself
	decision, _ := revision.Engine.Decide(context.Background(), to)
	if to.Port == 0 || r.Network.IsForbidden(to.Host, to.Port) {
		decision.Reason = policy.Forbidden
	} else if decision.Reason != policy.Forbidden && decision.Reason != policy.UnknownProgram {
		decision = policy.Decision{Reason: policy.NoRule} // any other answer comes from a policy that was loaded after the attempt
	}
	refusal := run.newRefusal(d.Attempt, to, advisor.Socket, decision, revision)
	if refusal.Stage, refusal.Count = advisor.Socket, int64(d.Count); d.UDP {
		// Clients try QUIC and then fall back, so this is no cause for alarm.
		refusal.Program, refusal.Reason, refusal.Outcome, refusal.Proposed, refusal.udp = d.Program, "only TCP can be allowed", runmode.Expected, false, true
	}
	run.record(refusal)
}

func (run *Run) record(r *Refusal) {
	s := run.Sandbox
	message := r.message()
	run.log(r.Outcome, r.Key, r.Stage, "reason", strings.TrimPrefix(message.GetMethod()+" "+message.GetPath()+": "+r.Reason, " : "))
	run.propose(r)
	if r.stops() {
		s.registry.Metrics.Denials.WithLabelValues(s.Name, string(r.Stage)).Add(float64(r.Count))
	}
	isNew := run.ledger.add(r)
	if r.stops() || (isNew && r.Outcome == runmode.Audited) || r.Outcome == runmode.Undelivered {
		s.registry.Journal.add(s.ID, message)
	}
	if isNew && r.Proposed {
		s.urge()
	}
}

func (run *Run) propose(r *Refusal) {
	if !r.Proposed || r.counted {
		return
	}
	r.counted, r.Replaceable = true, run.canReplace(r.Program)
	if r.Proposed = run.Sandbox.Denials.Add(r.Denial, run.ID, time.Now()); !r.Proposed {
		run.Sandbox.shed(metrics.ShedProposal, uint64(r.Count))
	}
}

func (run *Run) canReplace(program string) bool {
	replaceable, known := run.replaceable.Get(program)
	if !known {
		replaceable = run.links.CanReplace(program)
		run.replaceable.Add(program, replaceable)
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

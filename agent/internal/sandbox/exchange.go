package sandbox

import (
	"context"
	"fmt"
	"iter"
	"time"

	"github.com/openshell/openshell/agent/internal/advisor"
	"github.com/openshell/openshell/policy"
)

// Content is how much the agent sees of what goes over a passage.
type Content int

// The zero value is a passage whose every request is put to Ask.
const (
	Opaque Content = iota + 1
	// OpaqueTLS is what tls: skip lets through.
	OpaqueTLS
)

func (c Content) mayPass(d policy.Decision) bool {
	return c == 0 || d.Inspection != policy.Enforced || (c == OpaqueTLS && d.SkipsTLS)
}

// PassUnread reports whether bytes may go over an inspected passage without being judged.
// If so, it is cut when a later policy enforces request rules on it.
func (p *Passage) PassUnread(content Content) bool {
	p.mu.Lock()
	defer p.mu.Unlock()
	decision, refusal, err := p.judge(context.Background(), p.caller.Run.scope.revision.Load(), nil)
	if err != nil || refusal.stops() || !content.mayPass(decision) {
		return false
	}
	p.content = content
	return true
}

// An Exchange is a request that the policy allows, for as long as it does.
type Exchange struct {
	// IsInspected is false if the endpoint has no rules for requests.
	IsInspected bool

	passage *Passage
	parsed  *policy.Request
	flaw    error // why parsed is nil
	cut     func()
}

// Ask judges a request, and in a run that asks, waits for a decision. A denial is recorded,
// and is a [*Refusal]. cut is called if a later policy denies the request before Close.
func (p *Passage) Ask(ctx context.Context, method, target string, header iter.Seq2[string, string], cut func()) (*Exchange, error) {
	run, e := p.caller.Run, &Exchange{passage: p, cut: cut}
	if p.isOwn {
		return e, nil
	}
	e.parsed, e.flaw = parseRequest(method, target, header)
	wait := waiter{caller: p.caller, deadline: time.Now().Add(run.mode.Ask)}
	defer wait.leave()
	for {
		revision := run.Revision()
		asked := question{p.caller.attempt.Chain, p.Host, p.Port, digestOf(fmt.Sprintf("%q", e.parsed))}
		if v := run.verdicts.get(asked, revision); v != nil && e.open(revision, v.inspection) {
			return e, nil
		}
		decision, refusal, err := e.judge(ctx, revision)
		switch {
		case err != nil:
			return nil, err
		case refusal.stops():
			if !wait.forChange(ctx, refusal, revision) {
				run.record(refusal)
				return nil, refusal
			}
		case e.open(revision, decision.Inspection):
			if refusal == nil {
				run.verdicts.add(asked, newVerdict(revision, decision, destination{}))
			} else if refusal.Stage == advisor.L7 { // Admit has recorded the connection
				run.record(refusal)
			}
			return e, nil
		}
	}
}

func parseRequest(method, target string, header iter.Seq2[string, string]) (*policy.Request, error) {
	request, err := policy.ParseRequest(method, target)
	if err != nil {
		return nil, err
	}
	for name, value := range header {
		if err := request.AddHeader(name, value); err != nil {
			return nil, err
		}
	}
	return request, nil
}

func (e *Exchange) judge(ctx context.Context, revision *Revision) (policy.Decision, *Refusal, error) {
	decision, refusal, err := e.passage.judge(ctx, revision, e.parsed)
	if e.flaw != nil && err == nil && !refusal.stops() && decision.Inspection == policy.Enforced {
		refusal = e.passage.refusal(e.flaw.Error())
	}
	return decision, refusal, err
}

// open fails if the revision that allowed the request has been replaced meanwhile.
func (e *Exchange) open(allowedBy *Revision, inspection policy.Inspection) bool {
	p := e.passage
	p.mu.Lock()
	defer p.mu.Unlock()
	if p.caller.Run.scope.revision.Load() != allowedBy {
		return false
	}
	e.IsInspected = inspection != policy.NotInspected
	if p.exchanges == nil {
		p.exchanges = map[*Exchange]struct{}{}
	}
	p.exchanges[e] = struct{}{}
	return true
}

// Close is called when the answer has ended.
func (e *Exchange) Close() {
	e.passage.mu.Lock()
	defer e.passage.mu.Unlock()
	delete(e.passage.exchanges, e)
}

func (e *Exchange) review(revision *Revision) {
	if _, refusal, err := e.judge(context.Background(), revision); err != nil || refusal.stops() {
		e.cut()
		e.passage.caller.Run.log("cut", e.passage.key(), advisor.L7, "reason", "the policy changed")
	}
}

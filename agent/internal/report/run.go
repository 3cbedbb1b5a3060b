package report

import (
	"strings"
	"time"

	lru "github.com/hashicorp/golang-lru/v2"

	"github.com/openshell/openshell/agent/internal/state"
	"github.com/openshell/openshell/internal/access"
	"github.com/openshell/openshell/internal/apiconst"
	"github.com/openshell/openshell/internal/text"
	agentv1 "github.com/openshell/openshell/proto/openshell/agent/v1"
)

// RunSetup is what the reports need to know of a run.
type RunSetup struct {
	ID string
	// Expects reports whether the caller has said that a host and port will be denied.
	Expects func(host string, port uint16) bool
	// CanReplace reports whether the run could overwrite a program. It does not wait for long.
	CanReplace func(program string) bool
	// Saved is nil, or the summary that an earlier agent has left.
	Saved *state.Summary
}

// Run takes the reports of one run.
type Run struct {
	sandbox     *Sandbox
	id          string
	expects     func(host string, port uint16) bool
	canReplace  func(program string) bool
	replaceable *lru.Cache[string, bool]
	summary     *summary
}

// AddRun returns the reports of a run. Its Remove must be called in the end.
func (s *Sandbox) AddRun(setup RunSetup) *Run {
	const cachedPrograms = 1000
	r := &Run{sandbox: s, id: setup.ID, expects: setup.Expects, canReplace: setup.CanReplace, summary: newSummary(setup.Saved)}
	r.replaceable, _ = lru.New[string, bool](cachedPrograms) // fails only for a size below one
	s.mu.Lock()
	defer s.mu.Unlock()
	s.runs[r.id] = r
	return r
}

// Remove says that the run needs to hear of no more proposals.
func (r *Run) Remove() {
	r.sandbox.mu.Lock()
	defer r.sandbox.mu.Unlock()
	delete(r.sandbox.runs, r.id)
}

// Allowed counts a connection. It logs one that a rule has allowed.
func (r *Run) Allowed(subject access.Subject, what access.Access, rule string) {
	r.sandbox.sink.Metrics.Allowed.WithLabelValues(r.sandbox.Name).Inc()
	if rule != "" {
		r.log("allowed", subject, what, "rule", rule)
	}
}

// AllowedDirect counts connections that have passed by the agent.
func (r *Run) AllowedDirect(count uint64) {
	r.sandbox.sink.Metrics.Allowed.WithLabelValues(r.sandbox.Name).Add(float64(count))
	r.sandbox.sink.Metrics.Direct.WithLabelValues(r.sandbox.Name).Add(float64(count))
}

// UsedSecret counts and logs a request that has been given a secret.
func (r *Run) UsedSecret(subject access.Subject, what access.Access, name string) {
	r.sandbox.sink.Metrics.SecretUses.WithLabelValues(r.sandbox.Name, name).Inc()
	r.log("secret used", subject, what, "secret", name)
}

// Revoked logs a connection or a request that a new policy has ended.
func (r *Run) Revoked(subject access.Subject, what access.Access) {
	r.log("cut", subject, what, "reason", "the policy changed")
}

// Report takes a denial.
func (r *Run) Report(d access.Denial) {
	if d.File.IsSet() && d.Proposable {
		if why := access.WhyNotGrantable(d.File.Path); why != "" {
			d.Proposable, d.Reason = false, d.Reason+"; it cannot be proposed, as "+why
		}
	}
	if d.Unverified != "" {
		d.Reason += "; it was tried by " + shownPath(d.Unverified) + " in an inner sandbox, which is not that file outside"
	}
	s, message := r.sandbox, messageOf(d)
	reason := d.Reason
	if len(d.Requests) > 0 {
		reason = message.GetMethod() + " " + message.GetPath() + ": " + reason
	}
	if operation := message.GetOperation(); operation != "" {
		reason = operation + " in " + reason
	}
	r.log(d.Outcome, d.Subject, d.Access, "reason", reason)
	if d.Proposable && !d.WasHeld {
		d.Proposable = r.propose(d)
		message.Proposed = d.Proposable
	}
	if d.Blocks() {
		s.sink.Metrics.Denials.WithLabelValues(s.Name, string(d.Stage)).Add(float64(d.Count))
	}
	if d.Outcome == access.Undelivered {
		s.Dropped(DroppedUpload, 1)
	}
	isNew := r.summary.add(d, "")
	if d.Blocks() || d.Outcome == access.Undelivered || (isNew && (d.Outcome == access.Audited || d.Outcome == access.Stray)) {
		s.sink.Recent.add(s.ID, message)
	}
	if isNew && d.Proposable {
		s.flushSoon()
	}
}

// ReportLost counts denials of which the kernel could keep no details.
func (r *Run) ReportLost(count uint64) {
	r.sandbox.sink.Metrics.Denials.WithLabelValues(r.sandbox.Name, string(access.Socket)).Add(float64(count))
	r.sandbox.Dropped(DroppedDetail, count)
	r.summary.update(func(counts *agentv1.RunSummary) {
		counts.Denials += count
		counts.Unexpected += count
		counts.NoticesShed += count
	})
}

// OverLimit counts a connection or a query that was refused for a limit, and not by the policy.
func (r *Run) OverLimit(kind string) {
	r.sandbox.Dropped(kind, 1)
	r.summary.update(func(counts *agentv1.RunSummary) { counts.OverLimit++ })
}

// propose passes a denial to the aggregator, and reports whether that had room.
func (r *Run) propose(d access.Denial) bool {
	replaceable, isCached := r.replaceable.Get(d.Program)
	if !isCached && d.IsNetwork() { // other grants are not tied to the program
		replaceable = r.canReplace(d.Program)
		r.replaceable.Add(d.Program, replaceable)
	}
	d.Replaceable = replaceable
	if !r.sandbox.Denials.Add(d, r.id, time.Now()) {
		r.sandbox.Dropped(DroppedProposal, uint64(d.Count))
		return false
	}
	return true
}

func (r *Run) log(verdict string, subject access.Subject, what access.Access, label, detail string) {
	s := r.sandbox
	if !s.logRate.Allow() {
		s.Dropped(DroppedLogLine, 1)
		return
	}
	if what.Capability != "" {
		s.sink.Logger.Info(verdict, "sandbox", s.Name, "run", r.id, "kind", apiconst.Capability, "capability", what.Capability,
			"program", subject.Program, "stage", what.Stage, label, detail)
		return
	}
	if file := what.File; file.IsSet() {
		s.sink.Logger.Info(verdict, "sandbox", s.Name, "run", r.id, "kind", file.Kind(), "access", file.Access(),
			"path", shownPath(file.Path), "program", subject.Program, "stage", what.Stage, label, detail)
		return
	}
	logger := s.sink.Logger
	if by := subject.GrantedBy; by != "" && by != subject.Program {
		logger = logger.With("granted_by", by)
	}
	logger.Info(verdict, "sandbox", s.Name, "run", r.id,
		"host", what.Host, "port", what.Port, "program", subject.Program, "stage", what.Stage, label, detail)
}

func shorten(text string) string {
	const maxTextBytes = 300
	if len(text) > maxTextBytes {
		return strings.ToValidUTF8(text[:maxTextBytes], "") + "..."
	}
	return text
}

// shownPath returns a file's path whole if a grant could name it, and else escaped and short.
func shownPath(path string) string {
	if access.WhyNotGrantable(path) == "" {
		return path
	}
	return shorten(text.Printable(path))
}

// messageOf returns a denial in the form that commands are sent.
func messageOf(d access.Denial) *agentv1.Denial {
	message := &agentv1.Denial{
		Host: d.Host, Port: uint32(d.Port), Udp: d.UDP, Binary: text.Printable(d.Program),
		Stage: string(d.Stage), Outcome: d.Outcome, Reason: shorten(text.Printable(d.Reason)), Proposed: d.Proposable,
		Count: uint64(d.Count), TimeMs: time.Now().UnixMilli(),
	}
	if len(d.Requests) > 0 {
		message.Method, message.Path = d.Requests[0].Method, shorten(d.Requests[0].Path)
		message.Operation = shorten(text.Printable(d.Requests[0].Operation.String()))
	}
	if d.File.IsSet() {
		message.Kind, message.Access, message.Path = d.File.Kind(), d.File.Access(), shownPath(d.File.Path)
	}
	if d.Capability != "" {
		message.Kind, message.Access = apiconst.Capability, d.Capability
	}
	return message
}

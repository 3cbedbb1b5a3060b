package enforce

import (
	"cmp"
	"net/netip"
	"slices"

	"github.com/openshell/openshell/internal/access"
	"github.com/openshell/openshell/policy"
)

// explain turns a decision that does not plainly allow into a denial: why, whether a rule can fix it, and what the run's mode makes of it.
func (r *Run) explain(snapshot *Snapshot, q query, decision policy.Decision) *access.Denial {
	cause := cmp.Or(decision.Audit, decision.Reason)
	d := &access.Denial{
		Subject: q.subject, Access: q.access(), Count: 1, Outcome: access.Denied, Reason: cause.Explain(), Cause: cause,
		Proposable: cause == policy.NoRule || cause == policy.ProgramNotListed || cause == policy.AddressRefused,
	}
	switch cause {
	case policy.AddressRefused, policy.Forbidden:
		d.Stage = access.SSRF
	case policy.Unenforceable:
		d.Stage = access.L7
	}
	if q.Request != nil && decision.Rule != "" && d.Stage != access.SSRF {
		addRequests(d, q.Request, decision)
	}
	// A rule for a request must not lift the allowed_ips of the rule beside it.
	if !arePublic(q.Addresses) || isPinned(decision) || cause == policy.AddressRefused {
		d.Addresses = slices.SortedFunc(slices.Values(ipsOf(q.Addresses)), netip.Addr.Compare)
	}
	if q.Host == policy.PolicySite {
		d.Reason, d.Proposable = "it is served only as http://"+policy.PolicySite, false
	}
	d.Secrets, d.SecretsAt = r.secretsAt(q), r.SecretsAt
	connected := d.Key()
	if r.Installs != nil {
		d.Packages = r.Installs.Packages(q.subject, q.Host)
	}
	if r.Members != nil {
		d.Container = r.Members.ContainerOf(q.subject.Cgroup)
	}
	// More requests or addresses for an interpreter's rule are proposed for that interpreter.
	if d.Proposable && (decision.Rule == "" || r.grantedBy(snapshot, q, decision.Rule) != q.Program) {
		r.nameScript(d)
	}
	r.chooseProgram(d)
	isRejected := func(key access.Key) bool {
		if len(d.Requests) > 0 {
			return snapshot.rejectsRequest(key, d.Requests[0])
		}
		return snapshot.rejectsConnection(key, decision.Refused)
	}
	switch {
	case decision.Audit != "":
		d.Outcome = access.Audited
	case q.UDP, r.Mode.Expects(q.Host, q.Port): // clients try QUIC, and then fall back
		d.Outcome = access.Expected
	case !d.Proposable:
	case isRejected(connected) || isRejected(d.Key()):
		d.Outcome, d.Reason = access.Rejected, "its proposal was rejected"
	case cause != policy.AddressRefused && r.isQuiet(snapshot, q): // the preset's proposal has another key, so this would be a new one
		d.Outcome, d.Reason, d.Proposable = access.Rejected, "its proposal was rejected", false
	case decision.Learnable:
		d.Outcome = access.Learned
	case q.Learning != nil && q.Host != policy.InferenceSite:
		d.Reason += "; it is private, so learning it takes --learn-private"
	}
	return d
}

// chooseProgram picks the program that a rule would name.
func (r *Run) chooseProgram(d *access.Denial) {
	if !d.Proposable {
		return
	}
	if r.Mode.IsUnstable(d.Program) {
		d.Unstable = d.Program
		stable := slices.IndexFunc(d.Ancestors, func(path string) bool { return !r.Mode.IsUnstable(path) })
		if stable >= 0 {
			d.Program, d.Ancestors = d.Ancestors[stable], d.Ancestors[stable+1:]
		}
	}
	if why := access.WhyNotProposable(d.Program); why != "" {
		d.Reason += "; " + why
		d.Proposable = false
	}
}

// Violation returns the denial for something that was sent over an allowed connection, and that no rule can allow.
func (r *Run) Violation(subject access.Subject, what access.Access, reason string) access.Denial {
	d := access.Denial{Subject: subject, Access: what, Count: 1, Outcome: access.Denied, Reason: reason}
	d.Stage = access.L7
	if r.Mode.Expects(what.Host, what.Port) {
		d.Outcome = access.Expected
	}
	return d
}

// ReportRefused reports attempts that the kernel has refused by itself, for want of a route. It reads no file.
func (r *Run) ReportRefused(subject access.Subject, to netip.AddrPort, udp bool, count uint64) {
	snapshot := r.Snapshot()
	what := access.Access{Port: to.Port(), UDP: udp, Stage: access.Socket}
	q, _ := r.newQuery(subject, r.HostBehind(to.Addr().String()), what) // without addresses, the engine classes the host itself
	q.Learning = nil
	decision, _ := snapshot.decide(q.Connection)
	if !slices.Contains([]policy.Reason{policy.NotTCP, policy.Forbidden, policy.UnknownProgram}, decision.Reason) {
		decision = policy.Decision{Reason: policy.NoRule} // any other answer is from a policy that was loaded after the attempt
	}
	q.Addresses = nil
	denial := r.explain(snapshot, q, decision)
	denial.Stage, denial.Count = access.Socket, int64(count)
	r.Reporter.Report(*denial)
}

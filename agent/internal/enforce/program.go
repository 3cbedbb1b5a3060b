package enforce

import (
	"slices"
	"strings"

	"github.com/openshell/openshell/internal/access"
)

// Installs tells the install scripts of packages from other programs.
type Installs interface {
	// NoteNow looks at the run's processes, while an attempt waits. It does not wait for long.
	NoteNow(subject access.Subject, host string)
	// Packages returns those whose install script may have made an attempt. It reads no file.
	Packages(subject access.Subject, host string) []string
}

// grantedBy returns the nearest of a query's programs that a rule lists, or "". It reads no file.
func (r *Run) grantedBy(snapshot *Snapshot, q query, rule string) string {
	listed, links := snapshot.Engine.Programs(q.Host, q.Port), r.linksOf(q.subject)
	for _, program := range append([]string{q.Program}, q.Ancestors...) {
		alone := []string{program}
		if snapshot.Engine.RuleLists(rule, program, links.Aliases(alone), links.Leading(listed, alone)) {
			return program
		}
	}
	return ""
}

// nameScript puts a denial's script in the place of its interpreter, which becomes its first ancestor.
// It does not where the script will have another path the next time.
func (r *Run) nameScript(d *access.Denial) {
	isFleeting := slices.ContainsFunc([]string{"/tmp/", "/var/tmp/", "/dev/", "/proc/"}, func(folder string) bool {
		return strings.HasPrefix(d.Script, folder)
	})
	if d.Script == "" || isFleeting || r.Mode.IsUnstable(d.Script) || access.WhyNotProposable(d.Script) != "" {
		return
	}
	d.Interpreter = d.Program
	d.Program, d.Ancestors = d.Script, append([]string{d.Program}, d.Ancestors...)
}

// AuthorizeLookUp reports whether the records of a host's service may be looked up: if a connection
// to the host's name would be allowed, or learned. A refusal has been reported.
func (r *Run) AuthorizeLookUp(subject access.Subject, host string, port uint16) bool {
	q, err := r.newQuery(subject, host, access.Access{Port: port, Stage: access.Socket})
	if err != nil {
		return false
	}
	snapshot := r.Snapshot()
	r.followLinks(&q, snapshot)
	_, denial, err := r.judge(snapshot, q)
	if denial != nil {
		denial.Reason += " (it looked up the host's SRV records)"
		r.Reporter.Report(*denial)
	}
	return err == nil && !denial.Blocks()
}

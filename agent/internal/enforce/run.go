package enforce

import (
	"context"
	"net/netip"
	"slices"

	"github.com/openshell/openshell/agent/internal/egress"
	"github.com/openshell/openshell/internal/access"
	"github.com/openshell/openshell/internal/runmode"
	"github.com/openshell/openshell/policy"
)

// Reporter hears what becomes of a run's attempts. Nothing that it learns flows back.
type Reporter interface {
	Allowed(subject access.Subject, what access.Access, rule string)
	Revoked(subject access.Subject, what access.Access)
	Report(access.Denial)
	// Hold proposes a rule for an attempt that waits for it, until release is called. release is nil if that is not possible.
	Hold(access.Denial) (release func())
}

// Resolver looks names up on the host.
type Resolver interface {
	Resolve(ctx context.Context, name string) (egress.Answer, error)
	// Forget drops a cached answer.
	Forget(name string)
}

// Links follows the symbolic links among paths, in a run's own files.
type Links interface {
	// Pin follows those of a policy's paths that have not been followed yet. It does not wait for long.
	Pin(paths []string)
	// Leading returns those of the pinned paths that are links to one of the programs. It reads no file.
	Leading(paths, programs []string) []string
	// Aliases returns how a rule can write some programs from the home folder or the project. It reads no file.
	Aliases(programs []string) []string
	// WithTargets adds to scripts the files that they lead to.
	WithTargets(scripts []string) []string
}

// Members are the cgroups of an attached workload. Each may be a container, with files of its own.
type Members interface {
	// LinksOf follows links in the files of a cgroup's processes.
	LinksOf(cgroup uint64) Links
	// ContainerOf describes the container that a cgroup is, or returns "". It does not wait for long.
	ContainerOf(cgroup uint64) string
}

// Setup is what an enforcer needs to know of a run.
type Setup struct {
	Mode     runmode.Mode
	Network  *egress.Network
	Resolver Resolver
	Links    Links
	// Members is nil for a command. Otherwise it has the links, and Links serves only where no process is known.
	Members Members
	// Installs may be nil.
	Installs Installs
	Reporter Reporter
	// HostBehind takes an address or a normalised host, and returns the host that is judged, such as a synthetic address's name.
	HostBehind func(given string) string
	// OwnsListener reports whether a loopback address leads to a server of the run's own sandbox.
	OwnsListener func(netip.AddrPort) bool
	// SecretsAt is nil, or returns the names of the secrets that are bound to a host and port.
	SecretsAt func(host string, port uint16) []string
}

// Run judges the attempts of one command or attached workload. It is safe for concurrent use.
type Run struct {
	Setup
	enforcer *Enforcer
	cache    verdictCache
	ownRules runRules
	holds    holds
}

// AddRun returns a run that goes by the enforcer's policy, until its Close.
func (e *Enforcer) AddRun(setup Setup) *Run {
	run := &Run{Setup: setup, enforcer: e}
	e.mu.Lock()
	e.runs[run] = struct{}{}
	e.mu.Unlock()
	run.Links.Pin(e.Current().programs)
	return run
}

// Close stops following the links in new policies.
func (r *Run) Close() {
	r.enforcer.mu.Lock()
	defer r.enforcer.mu.Unlock()
	delete(r.enforcer.runs, r)
}

// Snapshot returns the policy in force for the run.
func (r *Run) Snapshot() *Snapshot { return r.enforcer.Current() }

// Forget drops what is cached of a host whose address has led nowhere.
func (r *Run) Forget(host string) {
	r.Resolver.Forget(host)
	r.cache.clear()
}

// A query is an attempt with all that the engine is told of it.
type query struct {
	subject access.Subject
	stage   access.Stage
	policy.Connection
}

func (q query) access() access.Access {
	return access.Access{Host: q.Host, Port: q.Port, UDP: q.UDP, Stage: q.stage}
}

// newQuery reads no file. Its addresses are set only for a host that needs no look-up.
func (r *Run) newQuery(subject access.Subject, host string, what access.Access) (query, error) {
	q := query{subject, what.Stage, policy.Connection{
		Host: host, Port: what.Port, UDP: what.UDP, Program: subject.Program, Ancestors: subject.Ancestors,
		Learning: r.Mode.Learning, Reserved: r.Network.IsReserved(host, what.Port),
	}}
	var err error
	q.Addresses, err = r.Network.Classify(egress.Literal(host), what.Port)
	return q, err
}

// followLinks looks at the run's files, for the scripts and links that stand for the query's programs.
func (r *Run) followLinks(q *query, snapshot *Snapshot) {
	links := r.linksOf(q.subject)
	q.Ancestors = slices.Concat(q.subject.Ancestors, links.WithTargets(q.subject.Scripts))
	links.Pin(snapshot.Engine.Programs(q.Host, q.Port))
}

func (r *Run) linksOf(subject access.Subject) Links {
	if r.Members == nil {
		return r.Links
	}
	return r.Members.LinksOf(subject.Cgroup)
}

// judge asks the engine, and reads no file. The denial is nil if a rule allows the query.
// The run's own rules count only for what the policy denies and nobody has rejected.
func (r *Run) judge(snapshot *Snapshot, q query) (policy.Decision, *access.Denial, error) {
	decision, denial, err := r.judgeBy(snapshot, q)
	if denial == nil || denial.Outcome != access.Denied {
		return decision, denial, err
	}
	if merged := r.ownRules.addedTo(snapshot, r.enforcer.site); merged != nil {
		return r.judgeBy(merged, q)
	}
	return decision, denial, nil
}

func (r *Run) judgeBy(snapshot *Snapshot, q query) (policy.Decision, *access.Denial, error) {
	addOtherPaths(&q.Connection, snapshot, r.linksOf(q.subject))
	decision, err := snapshot.decide(q.Connection)
	if err != nil || (decision.Allows() && decision.Audit == "") {
		return decision, nil, err
	}
	return decision, r.explain(snapshot, q, decision), nil
}

// addOtherPaths adds the paths by which a rule may mean a connection's programs. It reads no file.
func addOtherPaths(c *policy.Connection, snapshot *Snapshot, links Links) {
	programs := append([]string{c.Program}, c.Ancestors...)
	c.Links = links.Leading(snapshot.Engine.Programs(c.Host, c.Port), programs)
	c.Aliases = links.Aliases(programs)
}

// CoversByLink reports whether the policy allows a program that a rule may name by a link, or from ~/ or ./.
func (r *Run) CoversByLink(c policy.Connection) bool {
	snapshot := r.Snapshot()
	addOtherPaths(&c, snapshot, r.Links)
	if len(c.Links)+len(c.Aliases) == 0 {
		return false
	}
	decision, _ := snapshot.decide(c) // an error denies
	return decision.Allows() && decision.Inspection == policy.NotInspected
}

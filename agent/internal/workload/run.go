package workload

import (
	"context"
	"crypto/x509"
	"slices"
	"sync"
	"sync/atomic"

	"github.com/openshell/openshell/agent/internal/advisor/selfservice"
	"github.com/openshell/openshell/agent/internal/ca"
	"github.com/openshell/openshell/agent/internal/capture"
	"github.com/openshell/openshell/agent/internal/dns"
	"github.com/openshell/openshell/agent/internal/egress"
	"github.com/openshell/openshell/agent/internal/enforce"
	"github.com/openshell/openshell/agent/internal/fastpath"
	"github.com/openshell/openshell/agent/internal/fileview"
	"github.com/openshell/openshell/agent/internal/identity"
	"github.com/openshell/openshell/agent/internal/proxy"
	"github.com/openshell/openshell/agent/internal/report"
	"github.com/openshell/openshell/agent/internal/secrets"
	"github.com/openshell/openshell/agent/internal/state"
	"github.com/openshell/openshell/bpf"
	"github.com/openshell/openshell/internal/runmode"
	"github.com/openshell/openshell/internal/supervisor"
	sandboxv1 "github.com/openshell/openshell/proto/openshell/sandbox/v1"
)

// A run is one command, or one attached workload, with the parts that serve it.
type run struct {
	id     string
	cgroup bpf.RunID
	// setup is what was fixed at its start.
	setup   *state.Run
	env     *shared
	sandbox *sandbox

	// files is nil for an attached workload.
	files    *runFiles
	links    *identity.Links
	installs *identity.Installs
	enforcer *enforce.Enforcer
	policy   *enforce.Run
	reports  *report.Run
	direct   *fastpath.Run
	target   capture.Target
	// secrets is nil if it has none. caller gives the values of those that its caller has bound.
	secrets *secrets.Store
	caller  *secrets.Caller
	// cleanups undo the above, last first.
	cleanups []func()

	// detached is done when an attached run is to end. It has no supervisor that would say so.
	detached context.Context
	detach   context.CancelFunc
	// isSealed means that an attached run has lost its policy, and so its connections.
	isSealed atomic.Bool
	// finished is closed once the run has its summary, and the kernel has forgotten it.
	finished chan struct{}

	// isRevoked means that a nested run has been ended for what it has lost.
	isRevoked atomic.Bool
	// ownView is openOwnView, once.
	ownView func() (supervisor.View, error)

	file runFile
}

// openRun puts a run together, and adds it to the kernel and the registry. The run owns the lease, also if this fails.
func openRun(owner lease, files *runFiles, setup *state.Run) (*run, error) {
	r := &run{
		id: setup.GetId(), cgroup: bpf.RunID(setup.GetCgroupId()), setup: setup, env: owner.env, sandbox: owner.sandbox,
		files: files, links: linksOf(setup), cleanups: []func(){owner.release}, finished: make(chan struct{}),
	}
	r.ownView = sync.OnceValues(r.openOwnView)
	r.detached, r.detach = context.WithCancel(r.env.ctx)
	r.cleanups = append(r.cleanups, r.detach)
	if err := r.assemble(); err != nil {
		r.cleanUp()
		return nil, err
	}
	if files != nil {
		r.cleanups = append(r.cleanups, r.closeFiles)
	}
	r.env.runs.add(r)
	return r, nil
}

func (r *run) assemble() error {
	env, s := r.env, r.sandbox
	mode, err := runmode.Parse(r.setup.GetMode(), env.Network.Site)
	if err != nil {
		return err
	}
	enforcer, routes := s.enforcer, s.kernelID
	if r.isLocked() {
		routes = privateKernelID(r.cgroup)
		enforcer, err = r.openLockedPolicy(routes)
		if err != nil {
			return err
		}
	}
	r.enforcer = enforcer
	r.reports = s.reports.AddRun(report.RunSetup{
		ID: r.id, Expects: mode.Expects, CanReplace: r.links.CanReplace, Saved: r.setup.GetSummary(),
	})
	r.installs = &identity.Installs{Processes: env.layout.commands().Child(r.id).Processes} // an attached workload has none there
	r.openSecrets()
	judging := enforce.Setup{
		Mode: mode, Network: env.Network, Resolver: s.answers, Links: r.links, Installs: r.installs, Reporter: r.reports,
		HostBehind: s.zone.HostBehind, OwnsListener: env.hooks.Table(s.kernelID).OwnsListener, SecretsAt: r.secrets.NamesAt,
	}
	if r.setup.GetAttached() {
		members := newMembers(env.layout.hierarchy, r.newResolver)
		judging.Members, r.target.ResolverIn = members, members.resolverIn
	}
	r.policy = enforcer.AddRun(judging)
	r.direct = env.direct.AddRun(fastpath.RunSetup{ID: r.cgroup, Policy: r.policy, Reporter: r.reports, Reserve: r.reserve})
	stopFollowing := enforcer.AddFollower(r.direct)
	stopWatching := s.zone.AddWatcher(r.direct)
	r.target.Proxy = r.newSession()
	r.target.Resolver = r.newResolver(dns.Search{Domains: state.Strings(r.setup.GetSearchDomains()), Dots: int(r.setup.GetSearchDots())})
	r.cleanups = append(r.cleanups, r.policy.Close, stopFollowing, stopWatching, r.direct.Close, r.target.Proxy.Close)

	err = env.hooks.AddRun(r.cgroup, bpf.Run{
		Sandbox: s.kernelID, Routes: routes, ProxyPort: uint16(r.setup.GetProxyPort()),
		RelayAll: mode.Ask > 0 || mode.Learning != nil, Attached: r.setup.GetAttached(),
		IsNested: r.isNested(), ReportsForbiddenFiles: r.files != nil && r.files.view.Mode == fileview.Listed,
	})
	if err != nil {
		r.reports.Remove()
		env.warn("run not removed", env.hooks.RemoveRun(r.cgroup))
	}
	return err
}

func (r *run) isLocked() bool { return r.setup.GetMode().GetLockedPolicy() != nil }

// openLockedPolicy returns an enforcer that only this run goes by.
func (r *run) openLockedPolicy(routes bpf.SandboxID) (*enforce.Enforcer, error) {
	enforcer, err := enforce.New(r.env.Network.Site, r.env.Logger)
	if err != nil {
		return nil, err
	}
	if err := enforcer.Load(&sandboxv1.GetSandboxConfigResponse{Policy: r.setup.GetMode().GetLockedPolicy()}); err != nil {
		return nil, err
	}
	closeRoutes, err := r.sandbox.openRoutes(routes, enforcer)
	if err != nil {
		return nil, err
	}
	r.cleanups = append(r.cleanups, closeRoutes)
	return enforcer, nil
}

func (r *run) newSession() *proxy.Session {
	env, s := r.env, r.sandbox
	site := selfservice.Run{
		SandboxID: s.id, SandboxName: s.name, Limits: s.siteLimits, Snapshot: r.policy.Snapshot, Asked: r.reports.Asked,
	}
	return env.Proxy.NewSession(proxy.Workload{
		Policy: r.policy, Direct: r.direct, Report: r.reports.Report, Reserve: r.reserve,
		Secrets: r.secrets, UsedSecret: r.reports.UsedSecret, IsSandboxed: env.isSandboxed,
		Certify:    s.authority.Certify,
		CertifyRSA: s.authority.CertifyRSA,
		Roots:      sync.OnceValues(func() (*x509.CertPool, error) { return ca.Roots(r.setup.GetExtraRoots()) }),
		PolicySite: env.PolicySite.Handler(site), ReviewCommand: env.CommandLine("rule", "get", s.name),
	})
}

func (r *run) newResolver(search dns.Search) *dns.Resolver {
	resolver := &dns.Resolver{
		Zone:      r.sandbox.zone,
		Search:    search,
		RuleGives: func(name string) bool { return r.policy.Snapshot().Engine.Names(name) },
		OnlyIPv6:  r.env.Network.OnlyIPv6,
		Forward:   egress.Query,
		OverLimit: func() { r.reports.OverLimit(report.DroppedQuery) },

		AuthorizeLookUp: r.policy.AuthorizeLookUp, Loopback: r.policy.LoopbackOf, OnUnlisted: r.installs.Note,
	}
	if r.env.AsksRuntimes {
		resolver.IsInternal = func(name string) bool { return egress.IsInternal(name, r.env.Network.InternalDomains) }
	}
	return resolver
}

// reserve takes a share of the sandbox's limit of connections. It returns nil at the limit.
func (r *run) reserve() (release func()) {
	connections := r.sandbox.connections
	if !connections.TryAcquire(1) {
		r.reports.OverLimit(report.DroppedConnection)
		return nil
	}
	return sync.OnceFunc(func() { connections.Release(1) })
}

func (r *run) cleanUp() {
	for _, cleanup := range slices.Backward(r.cleanups) {
		cleanup()
	}
}

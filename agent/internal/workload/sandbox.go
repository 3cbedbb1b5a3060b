package workload

import (
	"context"
	"errors"
	"fmt"
	"hash/fnv"
	"io/fs"
	"net/netip"
	"os"
	"slices"
	"sync"

	"golang.org/x/sync/semaphore"
	"google.golang.org/protobuf/proto"

	"github.com/openshell/openshell/agent/internal/advisor/selfservice"
	"github.com/openshell/openshell/agent/internal/ca"
	"github.com/openshell/openshell/agent/internal/dns"
	"github.com/openshell/openshell/agent/internal/egress"
	"github.com/openshell/openshell/agent/internal/enforce"
	"github.com/openshell/openshell/agent/internal/fastpath"
	"github.com/openshell/openshell/agent/internal/gatewaysync"
	"github.com/openshell/openshell/agent/internal/report"
	"github.com/openshell/openshell/agent/internal/state"
	"github.com/openshell/openshell/bpf"
	"github.com/openshell/openshell/policy"
	agentv1 "github.com/openshell/openshell/proto/openshell/agent/v1"
)

// maxConnections is how many connections a sandbox may have open through the agent.
const maxConnections = 4096

// A sandbox is what the runs under one policy share on this host.
type sandbox struct {
	id, name string
	kernelID bpf.SandboxID
	env      *shared
	// wanted is nil unless the sandbox is unregistered.
	wanted *agentv1.WantedSandbox

	enforcer    *enforce.Enforcer
	zone        *dns.Zone
	reports     *report.Sandbox
	syncer      *gatewaysync.Syncer
	authority   *ca.Authority
	answers     *egress.Cache
	connections *semaphore.Weighted
	siteLimits  *selfservice.Limits

	closeRoutes, stopSyncing func()
	// saving is held while its files are written, so that the last policy is written last.
	saving sync.Mutex
}

// A sandbox's id in the kernel is odd. One that a single run has for itself is even, so they never meet.
func kernelIDOf(sandboxID string) bpf.SandboxID {
	digest := fnv.New64a()
	digest.Write([]byte(sandboxID))
	return bpf.SandboxID(digest.Sum64() | 1)
}

func privateKernelID(run bpf.RunID) bpf.SandboxID { return bpf.SandboxID(run << 1) }

// newSandbox returns one that denies everything until its syncer has loaded a policy.
func newSandbox(env *shared, id, name string, wanted *agentv1.WantedSandbox) (*sandbox, error) {
	authority, err := ca.New(name)
	if err != nil {
		return nil, fmt.Errorf("make the sandbox's certificate authority: %w", err)
	}
	enforcer, err := enforce.New(env.Network.Site, env.Logger)
	if err != nil {
		return nil, err
	}
	return openSandbox(env, id, name, wanted, authority, enforcer)
}

// restoreSandbox returns one with the policy that an earlier agent had in force, and the authority that its runs trust.
func restoreSandbox(env *shared, id string) (*sandbox, error) {
	var saved state.Sandbox
	err := state.Load(env.layout.sandboxFile(id), &saved)
	if errors.Is(err, fs.ErrNotExist) {
		err = state.Load(env.layout.keptSandboxFile(id), &saved)
	}
	if err != nil {
		return nil, err
	}
	authority, err := ca.Load(saved.GetAuthorityCertificate(), saved.GetAuthorityKey())
	if err != nil {
		return nil, err
	}
	enforcer, err := enforce.New(env.Network.Site, env.Logger)
	if err != nil {
		return nil, err
	}
	enforcer.LoadRejections(saved.GetConfig())
	env.warn("saved policy not loaded", enforcer.Load(saved.GetConfig())) // then it denies everything
	if saved.GetCeiling() != nil {
		enforcer.LoadCeiling(saved.GetCeiling())
	}
	return openSandbox(env, id, saved.GetConfig().GetSandboxName(), saved.GetWanted(), authority, enforcer)
}

func openSandbox(env *shared, id, name string, wanted *agentv1.WantedSandbox, authority *ca.Authority, enforcer *enforce.Enforcer) (*sandbox, error) {
	s := &sandbox{
		id: id, name: name, kernelID: kernelIDOf(id), env: env, wanted: wanted,
		enforcer: enforcer, reports: env.Reports.NewSandbox(id, name), authority: authority, answers: egress.NewCache(),
		connections: semaphore.NewWeighted(maxConnections), siteLimits: selfservice.NewLimits(),
	}
	table := env.hooks.Table(s.kernelID)
	names, err := leftIn(env.hooks, table.Names)
	if err != nil {
		enforcer.Close()
		return nil, err
	}
	s.zone = dns.NewZone(env.Network.Site.StandIns, names, func() { s.reports.Dropped(report.DroppedName, 1) })
	s.zone.AddWatcher(savedNames{table})
	s.closeRoutes, err = s.openRoutes(s.kernelID, enforcer)
	if err != nil {
		enforcer.Close()
		return nil, err
	}
	if wanted == nil {
		s.syncer = env.Gateway.NewSyncer(enforcer, s.reports, s)
	} else {
		s.syncer = env.Gateway.NewUnregisteredSyncer(enforcer, s.reports, s, wanted)
	}
	ctx, cancel := context.WithCancel(env.ctx)
	stopped := make(chan struct{})
	env.work.Go(func() {
		s.syncer.Run(ctx)
		enforcer.Close()
		close(stopped)
	})
	s.stopSyncing = func() {
		cancel()
		<-stopped
	}
	return s, nil
}

// leftIn returns what an earlier agent has left in a kernel table. To walk one takes a millisecond, even if it is empty.
func leftIn[T []netip.AddrPort | map[netip.Addr]string](hooks *bpf.Hooks, walk func() (T, error)) (none T, _ error) {
	if hooks.IsFresh {
		return none, nil
	}
	return walk()
}

// openRoutes has a table in the kernel follow a policy and the sandbox's names, until closeRoutes empties it.
func (s *sandbox) openRoutes(id bpf.SandboxID, enforcer *enforce.Enforcer) (closeRoutes func(), err error) {
	table := s.env.hooks.Table(id)
	present, err := leftIn(s.env.hooks, table.Routes)
	if err != nil {
		return nil, err
	}
	routes := fastpath.NewRoutes(table, present, func(err error) { s.env.warn("routes not updated", err) })
	stopWatching := s.zone.AddWatcher(routes)
	stopFollowing := enforcer.AddFollower(routes)
	return func() {
		stopFollowing()
		stopWatching()
		routes.Close()
	}, nil
}

// close removes the sandbox from the kernel and from the disk, unless the next agent is to take it over.
func (s *sandbox) close() {
	s.stopSyncing()
	if s.env.ctx.Err() != nil {
		return
	}
	s.closeRoutes()
	names := savedNames{s.env.hooks.Table(s.kernelID)}
	for synthetic := range s.zone.All() {
		names.RemoveName(synthetic)
	}
	os.Remove(s.env.layout.sandboxFile(s.id))
}

// savedNames keeps a zone's names in the kernel, for the next agent. It denies an address whose name is missing there.
type savedNames struct{ table bpf.Table }

func (n savedNames) AddName(synthetic netip.Addr, name string) { _ = n.table.SaveName(synthetic, name) }
func (n savedNames) RemoveName(synthetic netip.Addr)           { _ = n.table.RemoveName(synthetic) }

// PolicyChanged saves the policy, so that the next agent can enforce it while the gateway is away.
func (s *sandbox) PolicyChanged() {
	_, err := os.Stat(s.env.layout.keptSandboxFile(s.id))
	s.env.warn("policy not saved", s.save(err == nil))
}

// keep has the policy and the authority outlast a reboot, from now until the file is removed.
func (s *sandbox) keep() error { return s.save(true) }

// save leaves no earlier policy behind if it fails, since that may allow what has been revoked.
func (s *sandbox) save(isKept bool) error {
	s.saving.Lock()
	defer s.saving.Unlock()
	snapshot := s.enforcer.Current()
	saved := &state.Sandbox{
		Config: snapshot.Config(), Ceiling: snapshot.Ceiling, Wanted: s.wanted,
		AuthorityCertificate: s.authority.Certificate, AuthorityKey: s.authority.Key,
	}
	saved.Config.SandboxName = s.name
	path, keptPath := s.env.layout.sandboxFile(s.id), s.env.layout.keptSandboxFile(s.id)
	err := state.Save(path, saved)
	if err != nil {
		os.Remove(path)
	}
	// A copy that is up to date is left alone, so that a full disk does not cost it.
	if kept := new(state.Sandbox); !isKept || state.Load(keptPath, kept) == nil && proto.Equal(kept, saved) {
		return err
	}
	keptErr := state.SaveDurably(keptPath, saved)
	if keptErr != nil {
		_ = os.Truncate(keptPath, 0) // it stays, so that the next policy is kept again
	}
	return errors.Join(err, keptErr)
}

// SandboxDeleted ends the runs. Its attachments stay closed, also after a reboot.
func (s *sandbox) SandboxDeleted() {
	os.Remove(s.env.layout.keptSandboxFile(s.id))
	for _, r := range s.env.runs.liveIn(s) {
		r.kill()
	}
}

// Checkpoint returns a function that has the next agent leave out the denials so far.
func (s *sandbox) Checkpoint() (commit func()) {
	settles := map[*run]func() error{}
	for _, r := range s.env.runs.liveIn(s) {
		settles[r] = s.env.hooks.Checkpoint(r.cgroup)
	}
	return func() {
		for r, settle := range settles {
			s.env.warn("denials not marked as submitted", settle())
			s.env.warn("run not saved", r.save())
		}
	}
}

// LinkCheck asks a run that has found a link among the paths in the sandbox's rules.
func (s *sandbox) LinkCheck() func(policy.Connection) bool {
	runs := s.env.runs.liveIn(s)
	at := slices.IndexFunc(runs, func(r *run) bool { return !r.isLocked() && !r.setup.GetAttached() && r.links.HasLinks() })
	if at < 0 {
		return nil
	}
	return runs[at].policy.CoversByLink
}

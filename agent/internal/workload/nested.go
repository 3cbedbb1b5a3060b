package workload

import (
	"cmp"
	"fmt"
	"slices"

	"google.golang.org/grpc/codes"
	"google.golang.org/grpc/status"

	"github.com/openshell/openshell/agent/internal/caller"
	"github.com/openshell/openshell/agent/internal/enforce"
	"github.com/openshell/openshell/agent/internal/fileview"
	"github.com/openshell/openshell/internal/access"
	"github.com/openshell/openshell/internal/apiconst"
	"github.com/openshell/openshell/internal/confine"
	"github.com/openshell/openshell/internal/supervisor"
	"github.com/openshell/openshell/internal/text"
	agentv1 "github.com/openshell/openshell/proto/openshell/agent/v1"
	sandboxv1 "github.com/openshell/openshell/proto/openshell/sandbox/v1"
)

const sysctls = "/proc/sys"

// whyNotNested says why no grant gives a run inner sandboxes, or returns "".
func whyNotNested(uid uint32, hasFilesystemPolicy bool) string {
	switch {
	case uid == 0:
		return "root never gets inner sandboxes, as it could steer the kernel from one; choose another user with --user"
	case hasFilesystemPolicy:
		return "inner sandboxes do not go with a filesystem_policy, as Landlock then forbids their mounts; use the key files instead"
	}
	return ""
}

// obstacleFor returns what keeps a caller's runs from making user namespaces, whatever they are granted, or nil.
func obstacleFor(c *caller.Caller) *confine.Obstacle {
	return cmp.Or(confine.CallersObstacle(c.View, c.Inherited), confine.HostObstacle(sysctls))
}

// chooseNesting decides whether the run may make inner sandboxes. If it cannot, a caller who has asked for
// them gets an error. One whose policy merely allows them gets a warning, and a run without them.
func (l *launch) chooseNesting(p *sandboxv1.SandboxPolicy, snapshot *enforce.Snapshot) error {
	isAllowed := snapshot.AllowsNested()
	if locked := l.request.GetMode().GetLockedPolicy(); locked != nil {
		isAllowed = locked.GetNested()
	}
	asked, nesting := l.request.GetNesting(), agentv1.Nesting_NESTING_BY_POLICY
	why := whyNotNested(l.spec.User.Uid, listsFiles(p.GetFilesystem()))
	switch {
	case asked == agentv1.Nesting_NESTING_BY_CALLER:
		nesting = asked
	case asked == agentv1.Nesting_NESTING_UNSPECIFIED && !isAllowed && why == "" && l.presetNests(snapshot):
		nesting = agentv1.Nesting_NESTING_BY_PRESET
	case asked == agentv1.Nesting_NESTING_UNSPECIFIED && !isAllowed:
		return nil
	case !isAllowed:
		why = cmp.Or(why, "the sandbox's policy in force does not allow inner sandboxes")
	}
	if why != "" && asked != agentv1.Nesting_NESTING_UNSPECIFIED {
		return status.Error(codes.FailedPrecondition, "--nested: "+why)
	}
	if why != "" {
		l.warnCaller(why)
		return nil
	}
	if obstacle := obstacleFor(l.caller); obstacle != nil {
		l.warnCaller(fmt.Sprintf("inner sandboxes may fail, because %s; fix: %s", obstacle.Cause, obstacle.Remedy))
	}
	l.nesting, l.spec.Nested, l.spec.CoverSockets = nesting, true, !l.features.lsm
	return nil
}

func (r *run) isNested() bool { return r.setup.GetNesting() != agentv1.Nesting_NESTING_UNSPECIFIED }

// followNesting ends a nested run when its policy takes that back. It starts once the run has a supervisor.
func (r *run) followNesting() (stop func()) {
	if !r.isNested() {
		return func() {}
	}
	go r.ownView() //nolint:errcheck // those who need it ask again
	stopTracing := r.env.guards.watcher.TraceInnerWrites()
	stopFollowing := r.enforcer.AddFollower(nestingFollower{r})
	return func() {
		stopFollowing()
		stopTracing()
		view, _ := r.ownView() // after an error it has no files
		view.Close()
	}
}

// nestingFollower is an [enforce.Follower].
type nestingFollower struct{ *run }

// Follow ends the run, because a seccomp filter cannot be added to a running command.
func (r nestingFollower) Follow(snapshot *enforce.Snapshot) {
	if r.setup.GetNesting() == agentv1.Nesting_NESTING_BY_POLICY && !snapshot.AllowsNested() {
		r.endCommand("its sandbox no longer allows inner sandboxes")
	}
}

// keepCopiedGrants notes the grants of a nested run, and ends it if it has lost one. An inner sandbox
// has copies of the run's mounts, which nothing else can take away. Its caller holds the files' mutex.
func (r *run) keepCopiedGrants(grants []access.File) {
	if !r.isNested() {
		return
	}
	f := r.files
	for _, earlier := range f.copied {
		if !isGranted(grants, earlier) && (earlier.Use == access.Reach || f.view.Opens(earlier)) {
			r.endCommand(text.Printable(earlier.Path) + " is no longer shared, and an inner sandbox could have kept it")
		}
	}
	if !slices.Equal(f.copied, grants) {
		f.copied = grants
		r.saveCopied(grants)
	}
}

// endCommand kills the run's processes but its supervisor, so that the caller is told why.
func (r *run) endCommand(why string) {
	if !supervisor.Alive(r.env.layout.runFolder(r.id)) || r.isRevoked.Swap(true) {
		return
	}
	r.env.Logger.Warn("run ended", "sandbox", r.sandbox.name, "run", r.id, "reason", why)
	r.reports.FileWarnings([]string{"the command was killed, because " + why})
	if r.env.layout.commands().Child(r.id).Destroy() != nil {
		r.kill()
	}
}

// reportNamespace reports that a run was refused a user namespace. It is quiet, because many programs only probe for them.
func (r *run) reportNamespace(subject access.Subject, count int64) {
	if r.isNested() { // the host or an inner sandbox has refused it
		return
	}
	d := access.Denial{
		Subject: subject, Access: access.Access{Capability: apiconst.Nested, Stage: access.Capabilities},
		Count: count, Outcome: access.Hidden, Reason: whyNotNested(r.setup.GetView().GetUid(), r.files.view.Mode == fileview.Listed),
	}
	switch snapshot := r.policy.Snapshot(); {
	case d.Reason != "":
	case snapshot.AllowsNested():
		d.Reason = "inner sandboxes are allowed only from the next run"
	case snapshot.RejectsCapability(apiconst.Nested):
		d.Outcome, d.Reason = access.Rejected, "its proposal was rejected"
	default:
		d.Reason, d.Proposable = "inner sandboxes need --nested", true
		if !r.env.guardsSocketsByLSM {
			d.Caveat = "A Unix socket that the host makes during such a run is within its reach, unless it is in the private copy or in /run."
		}
	}
	r.reports.Report(d)
}

// nestingProtection says whether the host lets runs make inner sandboxes. obstacle may be nil.
func nestingProtection(obstacle *confine.Obstacle) *agentv1.Protection {
	const name = "inner sandboxes"
	if obstacle != nil {
		return &agentv1.Protection{Name: name, Detail: "they fail even with --nested, because " + obstacle.Cause, Remedy: obstacle.Remedy}
	}
	return &agentv1.Protection{Name: name, Active: true, Detail: "user namespaces, for runs that have --nested"}
}

package workload

import (
	"cmp"
	"fmt"

	"google.golang.org/grpc/codes"
	"google.golang.org/grpc/status"

	"github.com/openshell/openshell/agent/internal/caller"
	"github.com/openshell/openshell/agent/internal/enforce"
	"github.com/openshell/openshell/internal/confine"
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

package workload

import (
	"fmt"
	"slices"

	"github.com/openshell/openshell/agent/internal/enforce"
	"github.com/openshell/openshell/agent/internal/fileview"
	"github.com/openshell/openshell/internal/access"
	"github.com/openshell/openshell/internal/apiconst"
	"github.com/openshell/openshell/internal/project"
	"github.com/openshell/openshell/policy"
	agentv1 "github.com/openshell/openshell/proto/openshell/agent/v1"
	sandboxv1 "github.com/openshell/openshell/proto/openshell/sandbox/v1"
)

// fileRules are a policy's rules for files. base comes from a file, and granted from people's decisions.
type fileRules struct {
	base, granted *sandboxv1.FileRules
	// own has those of base that the user's own policy file lists.
	own *sandboxv1.FileRules
	// network tells whether a preset is approved. A locked run has none.
	network map[string]*sandboxv1.NetworkPolicyRule
}

func rulesOf(snapshot *enforce.Snapshot, mode *agentv1.RunMode) fileRules {
	if locked := mode.GetLockedPolicy(); locked != nil {
		return fileRules{base: locked.GetFiles()}
	}
	granted := &sandboxv1.FileRules{}
	for _, grant := range snapshot.FileGrants {
		switch path := grant.GetPath(); {
		case grant.GetKind() == apiconst.Socket:
			granted.Sockets = append(granted.Sockets, path)
		case grant.GetAccess() == apiconst.Write:
			granted.Write = append(granted.Write, path)
		case grant.GetAccess() == apiconst.Read:
			granted.Read = append(granted.Read, path)
		case grant.GetAccess() == apiconst.Hide:
			granted.Hide = append(granted.Hide, path)
		}
	}
	return fileRules{snapshot.BaseFiles, granted, snapshot.UserFiles, snapshot.Policy.GetNetworkPolicies()}
}

// grantsOf returns what some rules open, with the paths as they are written.
func grantsOf(rules *sandboxv1.FileRules) (grants []access.File) {
	add := func(use access.Use, paths []string) {
		for _, path := range paths {
			grants = append(grants, access.File{Path: path, Use: use})
		}
	}
	add(access.Write, rules.GetWrite())
	add(access.Read, rules.GetRead())
	add(access.Reach, rules.GetSockets())
	return grants
}

func isGranted(grants []access.File, file access.File) bool {
	return slices.Contains(grants, file) || (file.Use == access.Read && slices.Contains(grants, access.File{Path: file.Path, Use: access.Write}))
}

// grants returns what the run may have now, by paths without links. The warnings say what a base policy does not get.
func (f *runFiles) grants(rules fileRules) (grants []access.File, warnings []string) {
	isLive := func(grant access.File) bool { return grant.Use == access.Reach || !f.isFixed }
	grants = slices.Clone(f.given)
	for _, grant := range grantsOf(rules.granted) {
		if isLive(grant) {
			grants = append(grants, grant)
		}
	}
	var written []access.File
	for _, entry := range grantsOf(rules.base) {
		entry.Path = policy.ResolvePath(entry.Path, f.view.Home, f.view.Project)
		isHidden := slices.ContainsFunc(rules.base.GetHide(), func(path string) bool {
			return policy.ResolvePath(path, f.view.Home, f.view.Project) == entry.Path
		})
		if entry.Path != "" && !isHidden && isLive(entry) {
			written = append(written, entry)
		}
	}
	var shared []string
	for _, grant := range slices.Concat(grants, written) {
		if grant.Use == access.Write {
			shared = append(shared, grant.Path)
		}
	}
	own := grantsOf(rules.own)
	for i := range own {
		own[i].Path = policy.ResolvePath(own[i].Path, f.view.Home, f.view.Project)
	}
	for _, entry := range written {
		real, err := f.view.RealPath(entry.Path, shared)
		file := access.File{Path: real, Use: entry.Use}
		switch {
		case err != nil:
			warnings = append(warnings, fmt.Sprintf("%s in the policy is left out: %v", entry.Path, err))
		case isGranted(grants, file), f.view.Mode == fileview.Private && !f.view.Opens(file):
		case slices.ContainsFunc(rules.granted.GetHide(), func(hidden string) bool { return project.Holds(hidden, real) }):
		case f.isInProject(file), slices.Contains(own, entry), f.isConfirmed(file):
			grants = append(grants, file)
		default:
			warnings = append(warnings, unconfirmed(file))
		}
	}
	if rules.approves(f.presetRule) && !f.isFixed {
		grants = append(grants, f.view.LoginGrants(grants)...)
	}
	return grants, warnings
}

// isInProject reports whether a policy file may open something with no confirmation.
func (f *runFiles) isInProject(file access.File) bool {
	return file.Use != access.Reach && f.view.Project != "" && project.Holds(f.view.Project, file.Path) && !f.view.IsWithheld(file)
}

// isConfirmed takes an entry of a policy without its links, so that a link which now leads elsewhere needs a new confirmation.
func (f *runFiles) isConfirmed(real access.File) bool {
	return f.env.guards.trust.Confirms(f.callerUID, f.view.Project, real)
}

func unconfirmed(file access.File) string {
	flag := map[access.Use]string{access.Read: "--read", access.Write: "--write", access.Reach: "--allow-socket"}[file.Use]
	return fmt.Sprintf(`the policy opens %s, which it does not get until you confirm that, with "openshell policy trust FILE" or with %s`, file.Path, flag)
}

package cli

import (
	"context"
	"os"
	"slices"

	"github.com/openshell/openshell/internal/apiconst"
	"github.com/openshell/openshell/internal/project"
	"github.com/openshell/openshell/policy"
	sandboxv1 "github.com/openshell/openshell/proto/openshell/sandbox/v1"
	openshellv1 "github.com/openshell/openshell/proto/openshell/v1"
)

// anchors are the folders that a policy's ~ and relative paths start at. They have no links, and either may be empty.
type anchors struct{ home, project string }

// anchorsAt returns the caller's home folder, and the project of a directory.
func anchorsAt(directory string) anchors {
	var found anchors
	if home, err := os.UserHomeDir(); err == nil {
		found.home = realPath(home)
	}
	if directory != "" {
		found.project = project.Find(directory, found.home).Root
	}
	return found
}

// callerAnchors returns those of a run that would start here.
func callerAnchors() anchors {
	directory, _ := os.Getwd() // without one there is no project
	return anchorsAt(directory)
}

// anchors returns those of the caller's runs in the sandbox's folder.
func (t target) anchors(ctx context.Context) (anchors, error) {
	found, err := t.GetSandbox(ctx, &openshellv1.GetSandboxRequest{Name: t.name})
	return anchorsAt(found.GetSandbox().GetStatus().GetDirectory()), err
}

func (a anchors) resolve(path string) string { return policy.ResolvePath(path, a.home, a.project) }

// grantsIn returns a grant for each entry under the key files.
func grantsIn(files *sandboxv1.FileRules) (grants []*sandboxv1.FileGrant) {
	add := func(kind, access string, paths []string) {
		for _, path := range paths {
			grants = append(grants, &sandboxv1.FileGrant{Kind: kind, Access: access, Path: path})
		}
	}
	add(apiconst.File, apiconst.Write, files.GetWrite())
	add(apiconst.File, apiconst.Read, files.GetRead())
	add(apiconst.File, apiconst.Hide, files.GetHide())
	add(apiconst.Socket, apiconst.Write, files.GetSockets())
	return grants
}

// portableFiles rewrites what approvals have added to a base's files, so that it fits another machine.
// A path that the base or like has keeps that spelling. like may be nil.
func (a anchors) portableFiles(merged, base, like *sandboxv1.FileRules) *sandboxv1.FileRules {
	spellings := map[string]string{}
	for _, entry := range slices.Concat(grantsIn(like), grantsIn(base)) {
		spellings[a.resolve(entry.GetPath())] = entry.GetPath()
	}
	written := grantsIn(base)
	added := slices.DeleteFunc(grantsIn(merged), func(entry *sandboxv1.FileGrant) bool {
		return slices.ContainsFunc(written, func(other *sandboxv1.FileGrant) bool {
			return other.GetPath() == entry.GetPath() && other.GetKind() == entry.GetKind() && other.GetAccess() == entry.GetAccess()
		})
	})
	for _, grant := range added {
		if spelling, isKnown := spellings[grant.GetPath()]; isKnown {
			grant.Path = spelling
		} else {
			grant.Path = policy.PortablePath(grant.GetPath(), a.home, a.project)
		}
	}
	kept := policy.IntersectFiles(base, merged)
	if kept != nil {
		kept.Hide = slices.DeleteFunc(slices.Clone(base.GetHide()), func(path string) bool { return !slices.Contains(merged.GetHide(), path) })
	}
	return policy.MergeFiles(kept, added)
}

// entryGiving returns an entry under the key files that gives what a proposal asks for, or "".
func (a anchors) entryGiving(files *sandboxv1.FileRules, proposal *openshellv1.PolicyChunk) string {
	for _, entry := range grantsIn(files) {
		path := a.resolve(entry.GetPath())
		if path == "" || entry.GetKind() != proposal.GetKind() || entry.GetAccess() != proposal.GetAccess() {
			continue
		}
		if path == proposal.GetPath() || (entry.GetAccess() != apiconst.Read && project.Holds(path, proposal.GetPath())) {
			return entry.GetPath()
		}
	}
	return ""
}

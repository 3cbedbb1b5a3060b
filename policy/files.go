package policy

import (
	"errors"
	"fmt"
	"path"
	"slices"
	"strings"
	"unicode/utf8"

	sandboxv1 "github.com/openshell/openshell/proto/openshell/sandbox/v1"
)

// MaxFilePaths is how many entries each list under the key files may have.
const MaxFilePaths = 256

// The kinds and accesses of a FileGrant.
const (
	kindFile, kindSocket             = "file", "socket"
	grantRead, grantWrite, grantHide = "read", "write", "hide"
)

// A fileList is one of the lists under the key files.
type fileList struct {
	key   string
	paths *[]string
}

func listsOf(files *sandboxv1.FileRules) []fileList {
	if files == nil {
		return nil
	}
	return []fileList{{"write", &files.Write}, {"read", &files.Read}, {"hide", &files.Hide}, {"sockets", &files.Sockets}}
}

// orNil returns nil for rules that list nothing, so that they hash as no rules do.
func orNil(files *sandboxv1.FileRules) *sandboxv1.FileRules {
	if slices.ContainsFunc(listsOf(files), func(list fileList) bool { return len(*list.paths) > 0 }) {
		return files
	}
	return nil
}

// CheckFilePath says why a path cannot be listed under the key files, or returns nil.
func CheckFilePath(p string) error {
	switch err := checkPath(p); {
	case err != nil:
		return err
	case isPattern(p):
		return errors.New(quote(p) + " has a *, but files takes no patterns; list the folder, or each file")
	case !utf8.ValidString(p):
		return errors.New(quote(p) + " is not UTF-8")
	}
	return nil
}

// files checks the lists, and leaves their paths clean and distinct.
func (c checker) files(files *sandboxv1.FileRules) {
	if err := checkFileLimits(files); err != nil {
		c.fail(at(files, ""), err.Error())
		return
	}
	for _, list := range listsOf(files) {
		for i, p := range *list.paths {
			where := place{files, list.key, i + 1}
			if err := CheckFilePath(p); err != nil {
				c.fail(where, err.Error())
			} else if path.Clean(p) == "/" {
				c.fail(where, "/ cannot be listed under "+list.key+"; list the paths that are meant")
			}
			(*list.paths)[i] = cleanPath(p)
		}
	}
	for i, p := range files.GetHide() {
		if slices.Contains(files.Read, p) || slices.Contains(files.Write, p) {
			c.warn(place{files, "hide", i + 1}, quote(p)+" is also listed under read or write; it stays hidden")
		}
	}
	for _, list := range listsOf(files) {
		*list.paths = withoutRepeats(*list.paths)
	}
}

func checkFileLimits(files *sandboxv1.FileRules) error {
	for _, list := range listsOf(files) {
		if count := len(*list.paths); count > MaxFilePaths {
			return fmt.Errorf("files.%s has %d paths, over the limit of %d", list.key, count, MaxFilePaths)
		}
	}
	return nil
}

// EffectiveGrants returns grants without each hide of a path that another grant opens.
// Such a hide stays approved, so that it holds again when the other grant ends.
func EffectiveGrants(grants []*sandboxv1.FileGrant) []*sandboxv1.FileGrant {
	opened := map[string]bool{}
	for _, grant := range grants {
		if grant.GetKind() == kindFile && grant.GetAccess() != grantHide {
			opened[grant.GetPath()] = true
		}
	}
	return slices.DeleteFunc(slices.Clone(grants), func(grant *sandboxv1.FileGrant) bool {
		return grant.GetAccess() == grantHide && opened[grant.GetPath()]
	})
}

// MergeFiles returns a base policy's files with what some grants add, or nil if that lists nothing.
// A grant replaces an entry of the base that says the opposite of the same path.
// The order of grants does not matter, and the arguments are not changed.
func MergeFiles(base *sandboxv1.FileRules, grants []*sandboxv1.FileGrant) *sandboxv1.FileRules {
	granted := &sandboxv1.FileRules{}
	for _, grant := range EffectiveGrants(grants) {
		switch kind, access := grant.GetKind(), grant.GetAccess(); {
		case kind == kindSocket:
			granted.Sockets = append(granted.Sockets, grant.GetPath())
		case kind != kindFile:
		case access == grantWrite:
			granted.Write = append(granted.Write, grant.GetPath())
		case access == grantRead:
			granted.Read = append(granted.Read, grant.GetPath())
		case access == grantHide:
			granted.Hide = append(granted.Hide, grant.GetPath())
		}
	}
	merge := func(listed, opposite, added []string) []string {
		kept := slices.DeleteFunc(slices.Clone(listed), func(p string) bool { return slices.Contains(opposite, p) })
		return withoutRepeats(append(kept, slices.Sorted(slices.Values(added))...))
	}
	return orNil(&sandboxv1.FileRules{
		Write:   merge(base.GetWrite(), granted.Hide, granted.Write),
		Read:    merge(base.GetRead(), granted.Hide, granted.Read),
		Hide:    merge(base.GetHide(), slices.Concat(granted.Read, granted.Write), granted.Hide),
		Sockets: merge(base.GetSockets(), nil, granted.Sockets),
	})
}

// IntersectFiles returns rules that open only the paths that both list, and hide all that either does.
// It returns nil if that is nothing.
func IntersectFiles(a, b *sandboxv1.FileRules) *sandboxv1.FileRules {
	inBoth := func(first, second []string) []string {
		return slices.DeleteFunc(slices.Clone(first), func(p string) bool { return !slices.Contains(second, p) })
	}
	return orNil(&sandboxv1.FileRules{
		Write:   inBoth(a.GetWrite(), b.GetWrite()),
		Read:    inBoth(a.GetRead(), b.GetRead()),
		Hide:    withoutRepeats(slices.Concat(a.GetHide(), b.GetHide())),
		Sockets: inBoth(a.GetSockets(), b.GetSockets()),
	})
}

// checkPath refuses what no list of paths takes.
func checkPath(p string) error {
	switch {
	case p == "":
		return errors.New(`a path cannot be empty; the project is ".", and the home folder "~"`)
	case len(p) > maxPathLength:
		return fmt.Errorf("the path is over the limit of %d bytes", maxPathLength)
	case strings.ContainsRune(p, 0):
		return errors.New(quote(p) + " must not hold NUL")
	case strings.HasPrefix(p, "~") && !startsAtHome(p):
		return errors.New(quote(p) + ": ~ stands only for the caller's own home folder; give the full path")
	case strings.HasPrefix(p, "$"):
		return errors.New(quote(p) + ": variables are not expanded; start with ~/ for the home folder, or ./ for the project")
	case slices.Contains(strings.Split(p, "/"), ".."):
		return errors.New(quote(p) + " must not hold ..")
	}
	return nil
}

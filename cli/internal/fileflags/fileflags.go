// Package fileflags turns the paths of --write, --read and --hide into rules.
package fileflags

import (
	"errors"
	"fmt"
	"os"
	"path/filepath"
	"slices"
	"strings"
	"unicode/utf8"

	"github.com/openshell/openshell/internal/confine"
	"github.com/openshell/openshell/internal/project"
	sandboxv1 "github.com/openshell/openshell/proto/openshell/sandbox/v1"
)

// Paths are as they were typed.
type Paths struct{ Write, Read, Hide []string }

// Rules returns the paths as absolute ones without links, or nil if there are none. It follows no link in the
// project or in a folder of Write, where an earlier run could have put one in the place of what is meant.
func (p Paths) Rules(directory, home string) (*sandboxv1.FileRules, error) {
	if len(p.Write)+len(p.Read)+len(p.Hide) == 0 {
		return nil, nil
	}
	shared := []string{project.Find(directory, home).Root}
	for _, written := range p.Write {
		real, _ := filepath.EvalSymlinks(Absolute(written, directory, home))
		shared = append(shared, real)
	}
	isShared := func(folder string) bool {
		return slices.ContainsFunc(shared, func(top string) bool { return top != "" && project.Holds(top, folder) })
	}
	rules := &sandboxv1.FileRules{}
	for _, flag := range []struct {
		name      string
		paths     []string
		into      *[]string
		isSuspect func(folder string) bool
	}{
		{"write", p.Write, &rules.Write, isShared},
		{"read", p.Read, &rules.Read, isShared},
		{"hide", p.Hide, &rules.Hide, func(string) bool { return false }}, // to hide more does no harm
	} {
		for _, written := range flag.paths {
			path, err := confine.RealPath(Absolute(written, directory, home), flag.isSuspect)
			if err == nil {
				err = check(flag.name, written, path)
			}
			if err != nil {
				return nil, fmt.Errorf("--%s %q: %w", flag.name, written, err)
			}
			*flag.into = append(*flag.into, path)
		}
	}
	return rules, nil
}

// Absolute returns a path that was typed in a directory. It also takes a ~ that no shell has replaced, as in --write=~/out.
func Absolute(path, directory, home string) string {
	if home != "" && (path == "~" || strings.HasPrefix(path, "~/")) {
		path = home + path[1:]
	}
	if !filepath.IsAbs(path) {
		return directory + "/" + path
	}
	return path
}

func check(flag, written, path string) error {
	switch {
	case written == "":
		return errors.New("the path is empty")
	case !utf8.ValidString(path):
		return errors.New("a policy can hold only paths that are UTF-8")
	case path == "/" && flag == "write":
		return errors.New("to give a run all of the host's files, use --host-files")
	case path == "/" && flag == "hide":
		return errors.New("no command could run; to list all that it may use, write a filesystem_policy")
	}
	if _, err := os.Stat(path); flag == "read" && err != nil {
		return errors.Unwrap(err)
	}
	return nil
}

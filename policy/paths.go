package policy

import (
	"path"
	"strings"
)

// ResolvePath returns the clean, absolute form of a path in a policy: ~ stands for home, and a relative
// path starts at project. It returns "" if the folder that it needs is not absolute. It reads no file.
func ResolvePath(p, home, project string) string {
	start := project
	switch {
	case p == "":
		return ""
	case path.IsAbs(p):
		return path.Clean(p)
	case startsAtHome(p):
		start, p = home, p[len("~"):]
	}
	if !path.IsAbs(start) {
		return ""
	}
	return path.Join(start, p)
}

// PortablePath is the inverse of [ResolvePath]: it writes a clean, absolute path relative to the project
// or to the home folder, whichever is nearer. Either may be empty. Any other path is returned as it is.
func PortablePath(p, home, project string) string {
	inHome, isInHome := below(home, p)
	inProject, isInProject := below(project, p)
	switch {
	case isInProject && (!isInHome || len(inProject) < len(inHome)):
		return cleanPath("." + inProject)
	case isInHome:
		return "~" + inHome
	}
	return p
}

// below returns the rest of a path after a folder other than /. The rest is empty, or starts with a slash.
func below(folder, p string) (rest string, ok bool) {
	folder = path.Clean(folder)
	rest, ok = strings.CutPrefix(p, folder)
	return rest, ok && path.IsAbs(folder) && folder != "/" && (rest == "" || rest[0] == '/')
}

func startsAtHome(p string) bool { return p == "~" || strings.HasPrefix(p, "~/") }

// cleanPath is [path.Clean], but keeps the ./ before a name that would read as something else without it.
func cleanPath(p string) string {
	clean := path.Clean(p)
	if strings.HasPrefix(p, "./") && strings.ContainsAny(clean[:1], "~$") {
		return "./" + clean
	}
	return clean
}

// IsAnchored reports whether the path of a binary starts at the home folder or at the project.
func IsAnchored(binary string) bool {
	return strings.HasPrefix(binary, "~/") || strings.HasPrefix(binary, "./")
}

// Aliases returns the other ways in which a rule can write some programs: from ~/ for those in
// the home folder, and from ./ for those in the project. Either folder may be empty.
func Aliases(programs []string, home, project string) []string {
	var aliases []string
	for _, program := range programs {
		if rest, ok := below(home, program); ok && rest != "" {
			aliases = append(aliases, "~"+rest)
		}
		if rest, ok := below(project, program); ok && rest != "" {
			aliases = append(aliases, "."+rest)
		}
	}
	return aliases
}

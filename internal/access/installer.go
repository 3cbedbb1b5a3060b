package access

import (
	"path"
	"slices"
	"strings"
)

// installers are the file names of the programs that run their packages' install scripts, less any version.
var installers = []string{
	"npm", "npm-cli.js", "npx", "npx-cli.js", "pnpm", "pnpm.js", "pnpm.cjs", "pnpm.mjs", "yarn", "yarnpkg", "yarn.js", "bun", "pip", "pipx",
}

// IsInstaller reports whether a program is, by its name, one that runs install scripts.
func IsInstaller(program string) bool {
	return slices.Contains(installers, strings.TrimRight(path.Base(program), "0123456789."))
}

// IsStartedByInstaller reports whether an installer is among the subject's ancestors.
func (s Subject) IsStartedByInstaller() bool {
	scripts := s.Scripts
	if s.Script != "" && len(scripts) > 0 { // its own comes first
		scripts = scripts[1:]
	}
	return slices.ContainsFunc(scripts, IsInstaller) || slices.ContainsFunc(s.Ancestors, IsInstaller)
}

package cli

import (
	"path"
	"regexp"
	"slices"
	"strings"
	"sync"

	"github.com/openshell/openshell/policy"
	sandboxv1 "github.com/openshell/openshell/proto/openshell/sandbox/v1"
)

// versionedPaths match the places where only a program's version varies. In each, the group is that version.
// A number anywhere else may tell two programs apart, and is kept.
var versionedPaths = sync.OnceValue(func() (patterns []*regexp.Regexp) {
	for _, pattern := range []string{
		`/(?:\.?nvm/versions/node|fnm/node-versions|\.volta/tools/image/[^/]+)/(v?\d[\d.]*)/`,
		`/\.(?:pyenv|rbenv|nodenv|goenv)/versions/(\d[\d.]*)/`,
		`/(?:\.asdf/installs|mise/installs|\.sdkman/candidates|Cellar|hostedtoolcache)/[^/]+/(\d[^/]*)/`,
		`/\.rustup/toolchains/([^/]+)/`,
		`/uv/python/cpython-(\d[^/]*)/`,
		`/claude/versions/(\d[\d.]*)$`,
		`^/usr/lib/jvm/(?:java|temurin)-(\d[^/]*)/`,
		`^/usr/lib/(?:postgresql/|go-|llvm-)(\d[\d.]*)/`,
		`/bin/(?:python3|pip3|pypy3|ruby\d|php\d|perl5|lua5)\.(\d[\d.]*)$`,
	} {
		patterns = append(patterns, regexp.MustCompile(pattern))
	}
	return patterns
})

// portableProgram writes a program's path so that it matches the same program for another user, and in another version.
func (a anchors) portableProgram(program string) string {
	if !path.IsAbs(program) {
		return program
	}
	if !strings.ContainsAny(program, `*?\[{`) { // in a glob, some of these would mean something else
		for _, pattern := range versionedPaths() {
			if at := pattern.FindStringSubmatchIndex(program); at != nil {
				program = program[:at[2]] + "*" + program[at[3]:]
			}
		}
	}
	portable := policy.PortablePath(program, a.home, a.project)
	if path.IsAbs(portable) || policy.IsAnchored(portable) {
		return portable
	}
	return "./" + portable
}

// makeProgramsPortable rewrites the programs that approvals have added to a policy.
// A path that a rule of the same key has in one of the written policies stays as it is.
func (a anchors) makeProgramsPortable(p *sandboxv1.SandboxPolicy, written ...*sandboxv1.SandboxPolicy) {
	for key, rule := range p.GetNetworkPolicies() {
		isWritten, seen := map[string]bool{}, map[string]bool{}
		for _, other := range written {
			for _, binary := range other.GetNetworkPolicies()[key].GetBinaries() {
				isWritten[binary.GetPath()] = true
			}
		}
		rule.Binaries = slices.DeleteFunc(rule.Binaries, func(binary *sandboxv1.NetworkBinary) bool {
			if !isWritten[binary.GetPath()] {
				binary.Path = a.portableProgram(binary.GetPath())
			}
			isRepeat := seen[binary.GetPath()]
			seen[binary.GetPath()] = true
			return isRepeat
		})
	}
}

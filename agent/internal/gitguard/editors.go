package gitguard

import (
	"bytes"
	"crypto/sha256"
	"fmt"
	"maps"
	"os"
	"path/filepath"
	"slices"
	"strings"

	"github.com/openshell/openshell/agent/internal/filewatch"
	"github.com/openshell/openshell/agent/internal/state"
)

// toolSettings are the files and folders of a work tree from which editors, coding agents, shells and hook managers run commands unasked.
var toolSettings = []string{
	".vscode", ".idea", ".zed", ".helix", ".devcontainer", ".devcontainer.json", ".nvim.lua", ".nvimrc", ".exrc", ".dir-locals.el",
	".claude", ".mcp.json", ".codex", ".cursor", ".gemini", ".windsurf", ".continue", ".opencode", "opencode.json", ".aider.conf.yml",
	".husky", ".githooks", ".git-hooks", ".pre-commit-config.yaml", ".pre-commit-config.yml", ".overcommit.yml", ".lefthook",
	"lefthook.yml", "lefthook.yaml", "lefthook.toml", "lefthook.json", "lefthook-local.yml",
	".lefthook.yml", ".lefthook.yaml", ".lefthook.toml", ".lefthook.json", ".lefthook-local.yml",
	".envrc", ".mise.toml", "mise.toml", "mise.local.toml",
}

const (
	// maxToolFiles bounds the files that are compared, in each of those and in all. Writes to others are still noticed.
	maxToolFilesEach = 64
	maxToolFiles     = 512
	maxDigestedBytes = 64 << 10
)

// isToolSetting reports whether a path, relative to a work tree, is in one of those at any depth.
func isToolSetting(name string) bool {
	parts := strings.Split(name, "/")
	if slices.Contains(parts, "node_modules") || slices.Contains(parts, ".git") {
		return false
	}
	if at := strings.LastIndex(name, worktreesOfAgent); at >= 0 {
		parts = strings.Split(name[at+len(worktreesOfAgent):], "/")
	}
	return slices.ContainsFunc(parts, func(part string) bool { return slices.Contains(toolSettings, part) })
}

// worktreesOfAgent has whole checkouts, and no settings.
const worktreesOfAgent = ".claude/worktrees/"

// toolFiles returns a digest of each file of the settings in some work trees, and of each hook that lives in one.
func (g *guard) toolFiles() map[string][]byte {
	tops := slices.Clone(g.hookPaths)
	for _, tree := range g.startFolders {
		for _, name := range toolSettings {
			tops = append(tops, filepath.Join(tree, name))
		}
	}
	digests := map[string][]byte{}
	for _, top := range tops {
		queue := []string{top}
		for i := 0; i < len(queue) && len(digests) < maxToolFiles; i++ {
			stamp, err := filewatch.Lstat(queue[i])
			switch {
			case err != nil, strings.HasSuffix(queue[i]+"/", worktreesOfAgent):
			case stamp.IsDir():
				entries, _, _ := filewatch.List(queue[i], max(0, maxToolFilesEach-len(queue))) // an error hides only deletions
				for _, entry := range entries {
					queue = append(queue, filepath.Join(queue[i], entry.Name()))
				}
			default:
				digests[queue[i]] = g.service.digestOf(queue[i], stamp)
			}
		}
	}
	return digests
}

func (s *Service) digestOf(path string, stamp filewatch.Stamp) []byte {
	if digest, found := s.digests.Get(stamp); found {
		return digest
	}
	isSettled := stamp.IsSettled()
	content, _, err := filewatch.Read(path, maxDigestedBytes)
	if stamp.IsLink() {
		var target string
		target, err = os.Readlink(path)
		content = []byte(target)
	}
	if err != nil {
		content = stampIdentity(stamp)
	}
	digest := sha256.Sum256(fmt.Append(content, stamp.Mode&0o170100))
	if isSettled {
		s.digests.Add(stamp, digest[:])
	}
	return digest[:]
}

// toolWarnings names the settings that differ from those at a run's start, but for what the host has written.
func (g *guard) toolWarnings(run *state.GuardedRun, written writes) (warnings []string) {
	before, now := map[string][]byte{}, g.toolFiles()
	for _, file := range run.GetSettings() {
		before[string(file.GetPath())] = file.GetDigest()
	}
	paths := slices.Concat(slices.Collect(maps.Keys(before)), slices.Collect(maps.Keys(now)), slices.Collect(maps.Keys(written)))
	paths = slices.DeleteFunc(paths, func(path string) bool { return !isBelow(string(run.GetRoot()), path) }) // another run's worktree
	slices.Sort(paths)
	for _, path := range slices.Compact(paths) {
		stamp, err := filewatch.Lstat(path)
		was, verb := before[path], "changed"
		switch {
		case err != nil && was != nil:
			verb = "removed"
		case err != nil, stamp.IsDir(), bytes.Equal(was, g.service.digestOf(path, stamp)):
			continue
		case !written[path] && g.service.watcher.AuthorOf(path, stamp, 0) == filewatch.Host:
			continue
		case was == nil && !written[path] && !g.mayHaveArrived(path, run.GetBegan()): // it was past the bound at the start
			continue
		case was == nil:
			verb = "wrote"
		}
		warnings = append(warnings, fmt.Sprintf("the command %s %s, from which a tool on the host may run things unasked; this is not undone", verb, showIn(string(run.GetRoot()), path)))
	}
	return warnings
}

// mayHaveArrived reports whether a file, or a folder of settings above it, has changed since some time.
func (g *guard) mayHaveArrived(path string, since int64) bool {
	for ; g.canWrite(filepath.Dir(path)) && !slices.Contains(g.startFolders, path) && path != "/"; path = filepath.Dir(path) {
		stamp, err := filewatch.Lstat(path)
		wasMoved := !stamp.IsDir() || stamp.Changed != stamp.Modified
		if err != nil || (stamp.Latest() >= since && wasMoved) {
			return true
		}
	}
	return false
}

package project

import (
	"os"
	"path/filepath"
	"slices"
)

// maxModuleFolders bounds the search for submodules, and so the mounts of a run. The agent
// takes hooks out of the git folders past it, as it does for those that are made in mid-run.
const maxModuleFolders = 64

// Guards are the mounts that keep a run from changing what git runs. All paths exist, and have no links.
type Guards struct {
	// Pinned paths are mounted on themselves, so that they cannot be renamed or replaced. Parents come first.
	Pinned []string
	// ReadOnly paths are mounted read-only, after those.
	ReadOnly []string
}

// Guards returns the mounts for a project. Git's settings stay writable, since git replaces
// that file to add a remote. Nothing inside a git folder is pinned, since git renames across it.
func (p Project) Guards() Guards {
	if p.Root == "" {
		return Guards{}
	}
	var guards Guards
	var gitDirs []string
	dotGit := filepath.Join(p.Root, ".git")
	info, err := os.Lstat(dotGit)
	switch {
	case err != nil:
		if isGitDir(p.Root) {
			gitDirs = []string{p.Root}
		}
	case info.IsDir():
		gitDirs = []string{dotGit}
		guards.Pinned = []string{dotGit}
	default:
		guards.ReadOnly = []string{dotGit}
		gitDirs = slices.Clone(p.GitDirs)
		for _, folder := range gitDirs {
			guards.ReadOnly = append(guards.ReadOnly, filepath.Join(folder, "commondir"), filepath.Join(folder, "gitdir"))
		}
	}
	for _, folder := range withModules(gitDirs) {
		for _, hooks := range p.hookFolders(folder) {
			isAbove := func(gitDir string) bool { return Holds(gitDir, hooks) && gitDir != hooks }
			if slices.ContainsFunc(gitDirs, isAbove) && !slices.Contains(guards.ReadOnly, hooks) {
				guards.ReadOnly = append(guards.ReadOnly, hooks)
			}
		}
	}
	guards.ReadOnly = slices.DeleteFunc(guards.ReadOnly, func(path string) bool { return !existsWithoutLinks(path) })
	return guards
}

// hookFolders returns the folders that git may take a repository's hooks from, without links.
func (p Project) hookFolders(gitDir string) (folders []string) {
	candidates := []string{filepath.Join(gitDir, "hooks")}
	if path := setting(filepath.Join(gitDir, "config"), "core.hookspath"); path != "" {
		candidates = append(candidates, join(p.Root, path))
	}
	for _, path := range candidates {
		if resolved, err := filepath.EvalSymlinks(path); err == nil {
			folders = append(folders, resolved)
		}
	}
	return folders
}

// withModules adds the git folders of submodules, at any depth. A submodule's name may have slashes.
func withModules(gitDirs []string) []string {
	found := slices.Clone(gitDirs)
	var queue []string
	for _, folder := range gitDirs {
		queue = append(queue, subfolders(filepath.Join(folder, "modules"), maxModuleFolders)...)
	}
	for i := 0; i < min(len(queue), maxModuleFolders); i++ {
		folder := queue[i]
		if isGitDir(folder) {
			found = append(found, folder)
			folder = filepath.Join(folder, "modules")
		}
		queue = append(queue, subfolders(folder, maxModuleFolders)...)
	}
	return found
}

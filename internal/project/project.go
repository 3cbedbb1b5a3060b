// Package project finds the folder that a run may really write, and what in it must stay as it is.
// An earlier run may have left anything there, so nothing in it is taken at its word.
// It is not part of the module's Go API.
package project

import (
	"os"
	"path/filepath"
	"slices"
	"strings"

	"github.com/openshell/openshell/internal/gitconfig"
)

// Project is what a run may write on the host without a grant.
type Project struct {
	// Root has no links. It is empty if there is no project.
	Root string
	// GitDirs are the git folders outside Root that the run may write: a submodule's own,
	// or a linked worktree's common folder and then its own.
	GitDirs []string
}

// Find returns the project of a working directory: its git root, or else the directory itself.
// homes are the home folders of the caller and of the run's user.
func Find(directory string, homes ...string) Project {
	directory, err := filepath.EvalSymlinks(directory)
	if err != nil || !filepath.IsAbs(directory) {
		return Project{}
	}
	homes = withoutLinks(homes)
	if p := repositoryOf(directory); p.Root != "" && canBeRoot(p.Root, homes) {
		p.GitDirs = slices.DeleteFunc(p.GitDirs, func(folder string) bool {
			return Holds(p.Root, folder) || isShared(folder, homes)
		})
		return p
	}
	if canBeRoot(directory, homes) {
		return Project{Root: directory}
	}
	return Project{}
}

// Holds reports whether path is folder, or is below it. It compares clean paths by their text.
func Holds(folder, path string) bool {
	rest, found := strings.CutPrefix(path, folder)
	return found && folder != "" && (rest == "" || rest[0] == '/' || folder == "/")
}

func withoutLinks(homes []string) (resolved []string) {
	for _, home := range homes {
		if !filepath.IsAbs(home) {
			continue
		}
		if target, err := filepath.EvalSymlinks(home); err == nil {
			home = target
		}
		resolved = append(resolved, filepath.Clean(home))
	}
	return resolved
}

func canBeRoot(folder string, homes []string) bool {
	isDotFolder := strings.HasPrefix(filepath.Base(folder), ".") && slices.Contains(homes, filepath.Dir(folder))
	return !isDotFolder && !isShared(folder, homes)
}

// isShared reports whether a folder holds a home or a temporary folder, or is the kernel's.
func isShared(folder string, homes []string) bool {
	isBelow := func(path string) bool { return Holds(folder, path) }
	isAbove := func(path string) bool { return Holds(path, folder) }
	return slices.ContainsFunc(homes, isBelow) ||
		slices.ContainsFunc([]string{"/tmp", "/var/tmp", "/run"}, isBelow) ||
		slices.ContainsFunc([]string{"/proc", "/sys", "/dev"}, isAbove)
}

// repositoryOf looks no further than the nearest .git. If it went past one that does not
// count, a run could gain the repository around its own by spoiling that file.
func repositoryOf(directory string) Project {
	for folder := directory; folder != "/"; folder = filepath.Dir(folder) {
		info, err := os.Lstat(filepath.Join(folder, ".git"))
		if err != nil {
			continue
		}
		if info.IsDir() {
			return Project{Root: folder}
		}
		if gitDirs := linkedGitDirs(folder); gitDirs != nil {
			return Project{Root: folder, GitDirs: gitDirs}
		}
		break
	}
	return Project{}
}

// linkedGitDirs returns the git folders that a work tree's .git file leads to, if they point back at it.
func linkedGitDirs(workTree string) []string {
	dotGit := filepath.Join(workTree, ".git")
	target, isGitFile := strings.CutPrefix(readLine(dotGit), "gitdir: ")
	if !isGitFile {
		return nil
	}
	own, err := filepath.EvalSymlinks(join(workTree, target))
	if err != nil {
		return nil
	}
	// The way back is compared by its text, as git writes it without links. The common folder is
	// found by its place, since a run can write the commondir file.
	worktrees := filepath.Dir(own)
	common := filepath.Dir(worktrees)
	if filepath.Base(worktrees) == "worktrees" && isGitDir(common) && join(own, readLine(filepath.Join(own, "gitdir"))) == dotGit {
		return []string{common, own}
	}
	for _, file := range []string{"config", "config.worktree"} {
		if back := setting(filepath.Join(own, file), "core.worktree"); back != "" && join(own, back) == workTree && isGitDir(own) {
			return []string{own}
		}
	}
	return nil
}

func isGitDir(folder string) bool {
	return exists(filepath.Join(folder, "HEAD")) && exists(filepath.Join(folder, "objects"))
}

func setting(file, name string) string {
	entries, _ := gitconfig.Parse(readFile(file, gitconfig.MaxBytes)) // git refuses the rest
	return gitconfig.Last(entries, name)
}

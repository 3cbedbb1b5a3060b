package project

import (
	"os"
	"path/filepath"
)

// MainFolder returns the main work tree of the repository that a folder is a linked worktree of, or for a bare
// repository its own folder. It returns "" for any other folder, and for one that the repository does not point back at.
func MainFolder(workTree string) string {
	if info, err := os.Lstat(filepath.Join(workTree, ".git")); err != nil || !info.Mode().IsRegular() {
		return ""
	}
	gitDirs := linkedGitDirs(workTree)
	if len(gitDirs) < 2 { // a submodule has one, and is a project of its own
		return ""
	}
	common := gitDirs[0]
	if filepath.Base(common) == ".git" {
		return filepath.Dir(common)
	}
	return common
}

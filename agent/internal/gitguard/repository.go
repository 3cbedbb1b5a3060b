package gitguard

import (
	"crypto/sha256"
	"errors"
	"path/filepath"
	"regexp"
	"slices"
	"strings"
	"sync"

	"github.com/openshell/openshell/agent/internal/filewatch"
	"github.com/openshell/openshell/agent/internal/state"
	"github.com/openshell/openshell/internal/gitconfig"
	"github.com/openshell/openshell/internal/project"
)

// maxKeptBytes is the size of the largest file, other than a configuration, that can be restored.
const maxKeptBytes = 64 << 10

// all checks each repository of the guard. What was there at the start is checked even if nothing leads to it any more.
func (s *sweep) all() {
	for _, tree := range state.Strings(s.record.GetWorkTrees()) {
		if s.openFolder(tree) == nil {
			s.workTree(tree)
		}
	}
	for _, path := range state.Strings(s.record.GetGitDirs()) {
		if gitDir, found := s.reach(path); found {
			s.gitDir(gitDir, "")
		}
	}
}

// workTree checks what git would use if it were started in a folder.
func (s *sweep) workTree(tree string) {
	if !s.isFirst("work tree", tree) {
		return
	}
	s.watch(tree, false)
	dotGit, stamp, found := s.enter(filepath.Join(tree, ".git"))
	if found && stamp.IsDir() {
		s.gitDir(dotGit, tree)
	} else if found {
		s.gitFile(dotGit, tree)
	}
	// If .git is spoilt, git takes the folder itself for a repository.
	if !s.isGitDir(tree) {
		return
	}
	head := filepath.Join(tree, "HEAD")
	stamp, err := s.lstat(head)
	if err == nil && found && s.judge(head, stamp, []byte("head")) == planted {
		s.undoFile(head, "a second repository in the work tree")
		return
	}
	s.gitDir(tree, "")
}

func (s *sweep) isGitDir(folder string) bool {
	return s.exists(folder, "HEAD") && (s.exists(folder, "commondir") || (s.exists(folder, "objects") && s.exists(folder, "refs")))
}

// gitFile lets a run's .git file lead only to a submodule or worktree of a repository that is checked.
func (s *sweep) gitFile(path, tree string) {
	targetOf := func(text []byte) string { return strings.TrimPrefix(trimLine(text), "gitdir: ") }
	text, found := s.vet(path, "a .git file that leads to another repository", func(text []byte) bool {
		gitDir, isPlain := plainPath(tree, targetOf(text))
		return isPlain && slices.ContainsFunc(s.gitDirs, func(outer string) bool {
			return isBelow(outer+"/modules", gitDir) || isBelow(outer+"/worktrees", gitDir)
		})
	})
	if !found {
		return
	}
	if gitDir, found := s.reachFrom(tree, targetOf(text)); found {
		s.gitDir(gitDir, tree)
	}
}

func isBelow(folder, path string) bool { return project.Holds(folder, path) && folder != path }

func trimLine(text []byte) string { return strings.TrimRight(string(text), "\r\n") }

// plainPath resolves a path by its text. It is false if a link could make that wrong, or git would read less of it.
func plainPath(folder, path string) (string, bool) {
	isPlain := filepath.Clean(path) == strings.TrimSuffix(path, "/") && !strings.Contains(path, "\x00")
	if filepath.IsAbs(path) {
		return filepath.Clean(path), isPlain
	}
	return filepath.Join(folder, path), isPlain
}

// reachFrom returns the folder that a path in one of git's files leads to.
func (s *sweep) reachFrom(folder, path string) (real string, found bool) {
	if clean, isPlain := plainPath(folder, path); isPlain {
		return s.reach(clean)
	}
	real, stamp, found := s.resolveFrom(folder, path)
	return real, found && stamp.IsDir()
}

func (s *sweep) resolveFrom(folder, path string) (real string, stamp filewatch.Stamp, found bool) {
	if rest, isInHome := strings.CutPrefix(path, "~/"); isInHome {
		folder, path = string(s.record.GetHome()), rest
	}
	if !filepath.IsAbs(path) {
		path = folder + "/" + path // not cleaned, as ".." may follow a link
	}
	return s.resolve(path)
}

// vet checks a file that is used whole, and returns its text if it may stay. isHarmless may be nil.
func (s *sweep) vet(path, what string, isHarmless func(text []byte) bool) (text []byte, found bool) {
	path, _, found = s.enter(path)
	if !found {
		return nil, false
	}
	text, stamp, err := s.read(path)
	digest := sha256.Sum256(text)
	identity := digest[:]
	switch {
	case isUnreadable(err):
		identity = stampIdentity(stamp)
	case err != nil:
		s.fail(path, err)
		return nil, false
	}
	v := trusted
	if err != nil || isHarmless == nil || !isHarmless(text) {
		v = s.judge(path, stamp, identity)
	}
	if v == planted {
		s.undoFile(path, what)
	}
	if v == trusted && len(text) <= maxKeptBytes {
		s.trust(path, stamp, identity, text)
	}
	return text, v == trusted && err == nil
}

func (s *sweep) read(path string) (text []byte, stamp filewatch.Stamp, err error) {
	err = s.retry(path, func() (err error) {
		text, stamp, err = filewatch.Read(path, gitconfig.MaxBytes)
		return err
	})
	return text, stamp, err
}

func isUnreadable(err error) bool {
	return errors.Is(err, filewatch.ErrNotRegular) || errors.Is(err, filewatch.ErrTooLarge)
}

// gitDir checks a git folder, and what it leads to. tree is its work tree, or "" if that is not known.
func (s *sweep) gitDir(gitDir, tree string) {
	if !s.isFirst("git folder for "+tree, gitDir) {
		return
	}
	if s.isFirst("git folder", gitDir) {
		s.gitDirs = append(s.gitDirs, gitDir)
		s.watch(gitDir, false)
		s.unfinishedCommands(gitDir)
	}
	common := s.commonDir(gitDir)
	settings := s.config(filepath.Join(common, "config"), common, 0)
	settings = slices.Concat(settings, s.config(filepath.Join(gitDir, "config.worktree"), gitDir, 0))
	s.hooks(filepath.Join(common, "hooks"), 0)
	s.followSettings(settings, gitDir, tree)
	if common != gitDir {
		s.gitDir(common, "")
	}
	s.modules(filepath.Join(gitDir, "modules"))
	s.worktrees(gitDir)
	trees := []string{tree}
	if filepath.Base(gitDir) == ".git" {
		trees = append(trees, filepath.Dir(gitDir))
	}
	if path := gitconfig.Last(settings, "core.worktree"); path != "" && common == gitDir {
		if own, _, found := s.resolveFrom(gitDir, path); found {
			trees = append(trees, own)
		}
	}
	for _, tree := range trees {
		if tree != "" && s.isFirst("index for "+tree, gitDir) {
			s.workTree(tree)
			s.submodules(gitDir, tree, s.hashBytes(common))
		}
	}
}

// hashBytes returns the length of a repository's object names. Git follows no include for that.
func (s *sweep) hashBytes(common string) int {
	own := s.config(filepath.Join(common, "config"), common, maxIncludeDepth)
	if gitconfig.Last(own, "extensions.objectformat") == "sha256" && gitconfig.Last(own, "core.repositoryformatversion") == "1" {
		return sha256Bytes
	}
	return sha1Bytes
}

// commonDir returns the folder that has a git folder's settings and hooks. Only a linked worktree's may be another.
func (s *sweep) commonDir(gitDir string) string {
	worktrees := filepath.Dir(gitDir)
	text, found := s.vet(filepath.Join(gitDir, "commondir"), "a file that leads git to other settings", func(text []byte) bool {
		common, isPlain := plainPath(gitDir, trimLine(text))
		return isPlain && filepath.Base(worktrees) == "worktrees" && common == filepath.Dir(worktrees)
	})
	if found {
		if common, found := s.reachFrom(gitDir, trimLine(text)); found {
			return common
		}
	}
	return gitDir
}

// modules checks the git folders of submodules, also of those that are not checked out. Their names may have slashes.
func (s *sweep) modules(path string) {
	folder, stamp, found := s.enter(path)
	if !found || !stamp.IsDir() || !s.canWrite(folder) || !s.isFirst("modules", folder) {
		return
	}
	if s.isGitDir(folder) {
		s.gitDir(folder, "")
		if filepath.Base(folder) != "modules" {
			return
		}
	}
	for _, entry := range s.list(folder, stamp) {
		// Git fills a new folder before it is a repository, and that need not be searched.
		if !entry.Type().IsRegular() && (entry.Name() != "objects" || !s.exists(folder, "config")) {
			s.modules(filepath.Join(folder, entry.Name()))
		}
	}
}

func (s *sweep) worktrees(common string) {
	folder, stamp, found := s.enter(filepath.Join(common, "worktrees"))
	if !found || !stamp.IsDir() || !s.canWrite(folder) || !s.isFirst("worktrees", folder) {
		return
	}
	for _, entry := range s.list(folder, stamp) {
		gitDir, stamp, found := s.enter(filepath.Join(folder, entry.Name()))
		if !found || !stamp.IsDir() {
			continue
		}
		s.gitDir(gitDir, "")
		back, _, _ := s.read(filepath.Join(gitDir, "gitdir")) // without it, git forgets the worktree
		dotGit, _ := plainPath(gitDir, trimLine(back))
		if tree := filepath.Dir(dotGit); filepath.Base(dotGit) == ".git" && s.openFolder(tree) == nil {
			s.addWorkTree(tree)
			s.workTree(tree)
		}
	}
}

// hooks checks a folder of hooks, unless runs have it read-only. Some hooks call those in a subfolder.
func (s *sweep) hooks(path string, depth int) {
	const maxDepth = 2
	folder, stamp, found := s.enter(path)
	if !found || !stamp.IsDir() || !s.canWrite(folder) || !s.isFirst("hooks", folder) {
		return
	}
	if !s.isInGitDir(folder) {
		s.hookPaths = append(s.hookPaths, folder)
		return
	}
	if s.isReadOnly(stamp.ID) && s.purpose != toLearn {
		return
	}
	for _, entry := range s.list(folder, stamp) {
		hook := filepath.Join(folder, entry.Name())
		switch {
		case strings.HasSuffix(hook, ".sample"):
		case entry.IsDir():
			if depth < maxDepth {
				s.hooks(hook, depth+1)
			}
		default:
			s.hook(hook)
		}
	}
}

func (s *sweep) hook(path string) {
	real, stamp, found := s.enter(path)
	switch {
	case !found || stamp.IsDir() || !s.canWrite(real):
	case s.isInGitDir(real):
		s.vet(real, "a hook", nil)
	default:
		s.hookPaths = append(s.hookPaths, real)
	}
}

func (s *sweep) isInGitDir(path string) bool { return isInAny(s.gitDirs, path) }

var (
	execLine        = sync.OnceValue(func() *regexp.Regexp { return regexp.MustCompile(`(?m)^[ \t\r]*(x|exec)\s`) })
	builtinStrategy = []string{"ort", "recursive", "resolve", "octopus", "ours", "subtree"}
)

// unfinishedCommands checks what `--continue` would run for a rebase or a cherry-pick. A run's own must work, so only at the end.
func (s *sweep) unfinishedCommands(gitDir string) {
	if s.purpose == toUndo {
		return
	}
	if folder, _, found := s.enter(filepath.Join(gitDir, "rebase-merge")); found {
		s.vet(filepath.Join(folder, todoFile), "commands in an unfinished rebase", func(text []byte) bool { return !execLine().Match(text) })
		s.vet(filepath.Join(folder, "strategy"), "a merge strategy", func(text []byte) bool { return slices.Contains(builtinStrategy, trimLine(text)) })
	}
	if folder, _, found := s.enter(filepath.Join(gitDir, "sequencer")); found {
		s.vet(filepath.Join(folder, "opts"), "a merge strategy", func(text []byte) bool {
			entries, err := gitconfig.Parse(text)
			strategy := gitconfig.Last(entries, "options.strategy")
			return err == nil && (strategy == "" || slices.Contains(builtinStrategy, strategy))
		})
	}
}

const todoFile = "git-rebase-todo"

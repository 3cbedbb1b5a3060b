package gitguard

import (
	"bytes"
	"fmt"
	"net/url"
	"path/filepath"
	"slices"
	"strings"

	"golang.org/x/sys/unix"

	"github.com/openshell/openshell/agent/internal/filewatch"
	"github.com/openshell/openshell/internal/gitconfig"
	"github.com/openshell/openshell/internal/text"
)

const (
	maxIncludeDepth = 10 // git's own
	// maxUndoneSettings bounds those that are taken out of a file one by one. Past it, the whole file is.
	maxUndoneSettings = 256
)

// A setting is an entry without its place in a file.
type setting struct{ name, value string }

// config checks a configuration file and those that it includes, and returns the entries that may stay.
func (s *sweep) config(path, gitDir string, depth int) (entries []gitconfig.Entry) {
	real, _, found := s.enter(path)
	if !found {
		return nil
	}
	own, isChecked := s.configs[real]
	if !isChecked {
		own = s.checkConfig(real, gitDir)
		s.configs[real] = own
	}
	for _, entry := range own {
		entries = append(entries, entry)
		if (entry.Section != "include" && entry.Section != "includeif") || entry.Key != "path" || depth == maxIncludeDepth {
			continue
		}
		included, _, found := s.resolveFrom(filepath.Dir(path), entry.Value)
		if found && s.isFirst("included for "+gitDir, included) {
			s.watch(filepath.Dir(included), true)
			entries = append(entries, s.config(included, gitDir, depth+1)...)
		}
	}
	return entries
}

func (s *sweep) checkConfig(path, gitDir string) []gitconfig.Entry {
	content, stamp, err := s.read(path)
	if err != nil && !isUnreadable(err) {
		s.fail(path, err)
		return nil
	}
	entries, syntaxErr := gitconfig.Parse(content)
	before, _ := gitconfig.Parse(s.files[path].GetText()) // git refuses what follows an error
	known := settingsOf(before)
	var kept, suspect []gitconfig.Entry
	for _, entry := range entries {
		if known[setting{entry.Name(), entry.Value}] || isHarmless(entry) || s.isSubmoduleTree(entry, gitDir) {
			kept = append(kept, entry)
		} else {
			suspect = append(suspect, entry)
		}
	}
	if err != nil || syntaxErr != nil || len(suspect) > maxUndoneSettings {
		switch s.judge(path, stamp, stampIdentity(stamp)) {
		case planted:
			s.undoFile(path, "settings that cannot be checked")
			return nil
		case trusted:
			s.trust(path, stamp, stampIdentity(stamp), content)
		}
		return kept
	}
	v := trusted
	if len(suspect) > 0 {
		v = s.whoChanged(path, stamp)
	}
	switch v {
	case trusted:
		s.trust(path, stamp, nil, content)
		return entries
	case planted:
		s.undoSettings(path, content, suspect, overwritten(before, entries, suspect))
	}
	return kept
}

func settingsOf(entries []gitconfig.Entry) map[setting]bool {
	settings := map[setting]bool{}
	for _, entry := range entries {
		settings[setting{entry.Name(), entry.Value}] = true
	}
	return settings
}

// overwritten returns the earlier entries that planted ones have taken the place of.
func overwritten(before, now, planted []gitconfig.Entry) []gitconfig.Entry {
	present, names := settingsOf(now), map[string]bool{}
	for _, entry := range planted {
		names[entry.Name()] = true
	}
	return slices.DeleteFunc(before, func(e gitconfig.Entry) bool { return !names[e.Name()] || present[setting{e.Name(), e.Value}] })
}

// isSubmoduleTree reports whether an entry ties a submodule's git folder to a work tree that the run can write anyway.
func (s *sweep) isSubmoduleTree(entry gitconfig.Entry, gitDir string) bool {
	if entry.Name() != "core.worktree" || !slices.ContainsFunc(s.gitDirs, func(outer string) bool { return isBelow(outer+"/modules", gitDir) }) {
		return false
	}
	tree, isPlain := plainPath(gitDir, entry.Value)
	if !isPlain || !s.canWrite(tree) || s.isInGitDir(tree) {
		return false
	}
	// A folder that is missing is git's to make, but a link on the way would lead a checkout elsewhere.
	err := s.openFolder(tree)
	return err == nil || filewatch.IsAbsent(err)
}

// followSettings checks the hooks and the repositories that a git folder's settings name. tree may be "".
func (s *sweep) followSettings(settings []gitconfig.Entry, gitDir, tree string) {
	if tree == "" {
		tree = gitDir
	}
	remotes := map[string]bool{}
	for _, entry := range settings {
		if _, name := pattern(entry); name == "remote.*.url" {
			remotes[entry.Subsection] = true
		}
	}
	for _, entry := range settings {
		switch _, name := pattern(entry); {
		case name == "core.hookspath":
			if folder, _, found := s.resolveFrom(tree, entry.Value); found {
				s.hooks(folder, 0)
			} else if folder, _ := plainPath(tree, entry.Value); s.canWrite(folder) {
				s.hookPaths = append(s.hookPaths, folder)
			}
		case slices.Contains(remoteKeys, name) && (strings.HasSuffix(name, "url") || !remotes[entry.Value]):
			s.localRemote(entry.Value, tree)
		}
	}
}

// localRemote checks a remote that a run can write, since a push runs its hooks.
func (s *sweep) localRemote(address, tree string) {
	if rest, isFile := strings.CutPrefix(address, "file://"); isFile {
		_, path, _ := strings.Cut(rest, "/")
		address = "/" + path
		if decoded, err := url.PathUnescape(address); err == nil {
			address = decoded
		}
	} else if host, _, hasColon := strings.Cut(address, ":"); hasColon && !strings.Contains(host, "/") {
		return
	}
	if !s.isFirst("remote for "+tree, address) {
		return
	}
	for _, suffix := range []string{"", ".git"} {
		path, stamp, found := s.resolveFrom(tree, strings.TrimRight(address, "/")+suffix)
		switch {
		case !found || !s.canWrite(path):
		case stamp.IsDir():
			s.workTree(path)
		case stamp.IsRegular() && stamp.Size <= maxKeptBytes: // git takes a .git file by any name
			if content, _, _ := s.read(path); bytes.HasPrefix(content, []byte("gitdir: ")) {
				s.gitFile(path, filepath.Dir(path))
			}
		}
	}
}

// undoSettings overwrites entries with spaces. A new file would need git's lock, which the run's
// next git command would find taken, or else lose what that command sets. Nor does this need free space.
func (s *sweep) undoSettings(path string, content []byte, planted, restored []gitconfig.Entry) {
	s.found++
	if s.purpose == toReport {
		return
	}
	wasChanged := false
	err := s.retry(path, func() (err error) {
		wasChanged, err = blankOut(path, content, planted, restored)
		return err
	})
	s.fail(path, err)
	if !wasChanged {
		return
	}
	s.blanked[path] = true
	var shown []string
	for _, entry := range planted {
		shown = append(shown, fmt.Sprintf("%s = %s", excerpt(entry.Name()), excerpt(entry.Value)))
	}
	s.warnUndone(text.Abridged(shown)+" in "+s.show(path), func() string { return s.keepText(path, formatEntries(planted)) })
}

// blankOut does nothing if the file is no longer as it was read.
func blankOut(path string, content []byte, planted, restored []gitconfig.Entry) (wasChanged bool, _ error) {
	file, stamp, err := filewatch.OpenRegular(path, unix.O_RDWR)
	if err != nil {
		return false, err
	}
	defer file.Close()
	now := make([]byte, len(content))
	if _, err := file.ReadAt(now, 0); err != nil || stamp.Size != int64(len(content)) || !bytes.Equal(now, content) {
		return false, err
	}
	// First, so that a git that copies the file in between copies these too. The empty line ends a value that was continued.
	var restoreErr error
	if len(restored) > 0 {
		_, restoreErr = file.WriteAt(append([]byte("\n\n"), formatEntries(restored)...), stamp.Size)
	}
	for _, entry := range planted {
		blank := append(bytes.Repeat([]byte(" "), entry.End-entry.Start-1), '\n')
		if _, err := file.WriteAt(blank, int64(entry.Start)); err != nil {
			return true, err
		}
	}
	return true, restoreErr
}

func formatEntries(entries []gitconfig.Entry) (formatted []byte) {
	escape := strings.NewReplacer(`\`, `\\`, `"`, `\"`, "\n", `\n`).Replace
	for _, entry := range entries {
		header := entry.Section
		if entry.Subsection != "" {
			header += ` "` + escape(entry.Subsection) + `"`
		}
		formatted = fmt.Appendf(formatted, "[%s]\n\t%s = \"%s\"\n", header, entry.Key, escape(entry.Value))
	}
	return formatted
}

// tidy takes the lines of spaces out of a configuration file, under git's lock. It may do nothing.
func tidy(path string) {
	lock, err := filewatch.Open(path+".lock", unix.O_WRONLY|unix.O_CREAT|unix.O_EXCL)
	if err != nil {
		return
	}
	defer lock.Close()
	content, stamp, err := filewatch.Read(path, gitconfig.MaxBytes)
	var tidied []byte
	for line := range bytes.Lines(content) {
		if len(bytes.TrimSpace(line)) > 0 || !bytes.HasSuffix(line, []byte(" \n")) {
			tidied = append(tidied, line...)
		}
	}
	before, _ := gitconfig.Parse(content)
	after, syntaxErr := gitconfig.Parse(tidied)
	isSame := err == nil && syntaxErr == nil && bytes.Equal(formatEntries(before), formatEntries(after))
	if !isSame || fill(lock, tidied, stamp.Mode) != nil || rename(path+".lock", path) != nil {
		_ = unlink(path + ".lock") // it was made just now
	}
}

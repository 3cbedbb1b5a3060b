package fileview

import (
	"errors"
	"io"
	"io/fs"
	"os"
	"path/filepath"
	"slices"
	"strings"

	"golang.org/x/sys/unix"

	"github.com/moby/sys/mountinfo"

	"github.com/openshell/openshell/internal/confine"
	"github.com/openshell/openshell/internal/project"
	"github.com/openshell/openshell/internal/secretfiles"
)

// How much of one secret folder a run finds in its place. The rest is missing, so opening it is no denial.
const (
	maxStubs     = 64
	maxKept      = 256
	maxListing   = 4096
	maxKeptBytes = 4 << 20
	// maxSettingsBytes is for a coding agent's own run. Some keep a long history in the file that may hold their key.
	maxSettingsBytes = 64 << 20
)

// A survey looks at the host's secrets, and decides what stands in their place. It must run with the rights of the run's user.
type survey struct {
	uid uint32
	// tree also has the folders above each of its entries.
	tree  tree
	areas []area
	// secrets have no links in their paths. The list grows as links are found in secret folders.
	secrets  []secretfiles.Secret
	lookups  map[string]lookup
	resolved map[string]string
	// mounts are the caller's.
	mounts []*mountinfo.Info
	// changeable are the host's folders that the run can write. masked are the files that it gets with placeholders.
	changeable []string
	masked     []maskedFile
	// maxSearched is the size of the largest file that is searched for a token.
	maxSearched int64
}

type lookup struct {
	info fs.FileInfo
	err  error
}

func newSurvey(uid uint32, mounts []*mountinfo.Info) *survey {
	return &survey{uid: uid, tree: tree{}, lookups: map[string]lookup{}, resolved: map[string]string{}, mounts: mounts, maxSearched: maxKeptBytes}
}

// lstat takes a path with no link before its last name. It asks the kernel once for each, and not below a missing folder.
func (s *survey) lstat(path string) (fs.FileInfo, error) {
	found, isKnown := s.lookups[path]
	if isKnown {
		return found.info, found.err
	}
	if path != "/" {
		_, found.err = s.lstat(filepath.Dir(path))
	}
	if found.err == nil {
		found.info, found.err = os.Lstat(path)
	}
	s.lookups[path] = found
	return found.info, found.err
}

// resolve follows the links in a path, which need not exist.
func (s *survey) resolve(path string) string {
	real, isKnown := s.resolved[path]
	if !isKnown {
		real = s.resolveAnew(path)
		s.resolved[path] = real
	}
	return real
}

func (s *survey) resolveAnew(path string) string {
	if path == "/" {
		return path
	}
	path = filepath.Join(s.resolve(filepath.Dir(path)), filepath.Base(path))
	if info, err := s.lstat(path); err != nil || info.Mode().Type() != fs.ModeSymlink {
		return path
	}
	if real, err := confine.RealPath(path, func(string) bool { return false }); err == nil {
		return real
	}
	return path
}

// add puts an entry into the tree, with the folders above it. Only a stub replaces a stub.
func (s *survey) add(path string, e entry) {
	if s.tree[path].isStub() {
		return
	}
	e.isOpaque = e.isOpaque || s.tree[path].isOpaque
	s.tree[path] = e
	for path = filepath.Dir(path); path != "/" && s.tree[path].mode == 0; path = filepath.Dir(path) {
		if info, err := s.lstat(path); err == nil {
			s.tree[path] = entryLike(info)
		}
	}
}

// addPlaceholder puts an empty file or folder into the tree, on which something else is to be mounted.
func (s *survey) addPlaceholder(path string) {
	info, err := s.lstat(path)
	if err != nil {
		return
	}
	e := entryLike(info)
	if e.isOpaque = info.IsDir(); !e.isOpaque {
		e.mode = unix.S_IFREG | uint32(info.Mode().Perm())
	}
	s.add(path, e)
}

func (s *survey) addLink(path string, info fs.FileInfo) {
	if target, err := os.Readlink(path); err == nil {
		link := entryLike(info)
		link.content = target
		s.add(path, link)
	}
}

// hideAll finds the areas and entries of some secrets.
func (s *survey) hideAll(secrets []secretfiles.Secret) {
	for _, secret := range secrets {
		if secret.Holding != "" && !s.mayHold(s.resolve(secret.Path), secret.Holding) {
			continue
		}
		named := filepath.Join(s.resolve(filepath.Dir(secret.Path)), filepath.Base(secret.Path))
		if secret.Path = s.resolve(named); secret.Path != named {
			info, _ := s.lstat(named)
			s.addLink(named, info) // the host may put the secret itself there
		}
		s.secrets = append(s.secrets, secret)
		for _, alias := range s.aliases(secret.Path) {
			if alias.Of == secret.Path {
				s.secrets = append(s.secrets, secretfiles.Secret{Path: alias.Path, Keep: secret.Keep, Redact: secret.Redact})
			} else if !secret.Keeps(alias.Of) {
				s.secrets = append(s.secrets, secretfiles.Secret{Path: alias.Path})
			}
		}
	}
	seen := map[string]bool{}
	for i := 0; i < len(s.secrets); i++ {
		if path := s.secrets[i].Path; !seen[path] && path != "/" && !isKernels(path) {
			seen[path] = true
			s.hide(path)
		}
	}
}

// mayHold reports whether a file has a text in it, or is too large to tell.
func (s *survey) mayHold(path, text string) bool {
	content, err := readUpTo(path, s.maxSearched)
	return errors.Is(err, unix.EFBIG) || strings.Contains(content, text)
}

// aliases returns the other paths that bind mounts give to a file. WSL, for one, shows the whole system again below /mnt.
func (s *survey) aliases(path string) []confine.Alias {
	if info, err := s.lstat(path); err != nil || (!info.IsDir() && !info.Mode().IsRegular()) {
		return nil
	}
	return confine.Aliases(path, s.mounts)
}

// needsCover marks the staged field of an area until its cover has been made.
const needsCover = "?"

func (s *survey) hide(path string) {
	a := area{path: path, kind: hidden}
	info, err := s.lstat(path)
	switch {
	case err != nil:
		s.hideAbsent(path, err)
	case info.IsDir():
		s.addPlaceholder(path)
		s.mirror(&a)
		if s.mayOpen(path, unix.X_OK) {
			a.staged = needsCover
		}
	case info.Mode().IsRegular():
		s.addFile(&a, path, info)
		if len(a.stubs) > 0 || s.isMasked(path) {
			a.staged = needsCover
		}
	}
	s.areas = append(s.areas, a)
}

// hideInternal hides a folder of openshell's. isCovered says that the supervisor covers it wherever it is the host's.
func (s *survey) hideInternal(path string, isCovered bool) {
	path = s.resolve(path)
	if _, err := s.lstat(path); err != nil {
		s.hideAbsent(path, err)
		s.areas = append(s.areas, area{path: path, kind: internal})
		return
	}
	for _, alias := range append(s.aliases(path), confine.Alias{Path: path}) {
		a := area{path: alias.Path, kind: internal}
		if !isCovered {
			a.staged = needsCover
		}
		s.addPlaceholder(a.path)
		s.areas = append(s.areas, a)
	}
}

// hideAbsent hides what the host may make later. It hides the first name that is
// missing, because a folder of the mask would show in a run although the host lacks it.
func (s *survey) hideAbsent(path string, cause error) {
	parent, err := s.lstat(filepath.Dir(path))
	switch {
	case err != nil:
		s.hideAbsent(filepath.Dir(path), err)
	case errors.Is(cause, fs.ErrNotExist):
		s.add(path, whiteout)
	case parent.IsDir() && entryLike(parent).uid == s.uid: // the run could give itself the permission to look
		s.secrets = append(s.secrets, secretfiles.Secret{Path: filepath.Dir(path)})
	}
}

// mayOpen reports whether the user can open a file, or could after changing its permissions.
func (s *survey) mayOpen(path string, how uint32) bool {
	info, err := s.lstat(path)
	return err == nil && (entryLike(info).uid == s.uid || unix.Faccessat(unix.AT_FDCWD, path, how, unix.AT_EACCESS) == nil)
}

// treatment returns how a file may be shown. Each secret that holds it must agree,
// or a link could make one secret pass as a file of settings.
func (s *survey) treatment(path string) (isShown, isRedacted bool) {
	for _, secret := range s.secrets {
		switch {
		case !project.Holds(secret.Path, path), secret.Keeps(path):
		case secret.Path == path && secret.Redact:
			isRedacted = true
		default:
			return false, false
		}
	}
	return true, isRedacted
}

// addFile adds a stub for a regular file, or as much of it as may be shown.
func (s *survey) addFile(a *area, path string, info fs.FileInfo) {
	e := entryLike(info)
	isShown, isRedacted := s.treatment(path)
	if content, isMasked := s.withPlaceholders(path); isMasked {
		e.content, e.modified = content, stubTime
		s.add(path, e)
		return
	}
	if isShown {
		content, err := readUpTo(path, maxKeptBytes)
		if e.content = content; isRedacted {
			e.content = secretfiles.Redact(content)
		}
		if err == nil && e.content == content {
			s.add(path, e)
			a.kept = append(a.kept, path)
			return
		}
	} else if strings.HasSuffix(path, ".json") {
		e.content = "{}\n" // tools refuse an empty one
	}
	e.modified = stubTime
	s.tree[path] = entry{}
	s.add(path, e)
	if s.mayOpen(path, unix.R_OK) {
		a.stubs = append(a.stubs, path)
	}
}

// mirror adds what is in a secret folder, from the top down.
func (s *survey) mirror(a *area) {
	stubs, kept := 0, 0
	for folders := []string{a.path}; len(folders) > 0; folders = folders[1:] {
		if isShown, _ := s.treatment(folders[0]); !isShown && stubs >= maxStubs {
			continue
		}
		for _, name := range list(folders[0]) {
			path := filepath.Join(folders[0], name)
			isShown, _ := s.treatment(path)
			count, limit := &stubs, maxStubs
			if isShown {
				count, limit = &kept, maxKept
			}
			if *count >= limit {
				continue
			}
			*count++
			if s.mirrorEntry(a, path, isShown) {
				folders = append(folders, path)
			}
		}
	}
}

func (s *survey) mirrorEntry(a *area, path string, isShown bool) (isFolder bool) {
	info, err := s.lstat(path)
	switch {
	case err != nil:
	case info.IsDir():
		s.add(path, entryLike(info))
		return true
	case info.Mode().IsRegular():
		s.addFile(a, path, info)
	case info.Mode().Type() == fs.ModeSymlink:
		s.addLink(path, info)
		if target := s.resolve(path); !isShown && !project.Holds(a.path, target) && !project.Holds(target, a.path) {
			s.secrets = append(s.secrets, secretfiles.Secret{Path: target})
		}
	}
	return false
}

func openWithoutLinks(path string, flags uint64) (*os.File, error) {
	how := &unix.OpenHow{Flags: flags | unix.O_CLOEXEC, Resolve: unix.RESOLVE_NO_SYMLINKS}
	fd, err := unix.Openat2(unix.AT_FDCWD, path, how)
	if err != nil {
		return nil, &fs.PathError{Op: "open", Path: path, Err: err}
	}
	return os.NewFile(uintptr(fd), path), nil
}

// list returns the first names in a folder, in order. It has none for a folder that cannot be read.
func list(path string) []string {
	folder, err := openWithoutLinks(path, unix.O_DIRECTORY)
	if err != nil {
		return nil
	}
	defer folder.Close()
	names, _ := folder.Readdirnames(maxListing)
	slices.Sort(names)
	return names
}

func readUpTo(path string, limit int64) (string, error) {
	file, err := openWithoutLinks(path, unix.O_NONBLOCK|unix.O_NOCTTY)
	if err != nil {
		return "", err
	}
	defer file.Close()
	if info, err := file.Stat(); err != nil || !info.Mode().IsRegular() || info.Size() > limit {
		return "", unix.EFBIG
	}
	content, err := io.ReadAll(io.LimitReader(file, limit))
	return string(content), err
}

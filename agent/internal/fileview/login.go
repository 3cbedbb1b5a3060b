package fileview

import (
	"cmp"
	"errors"
	"fmt"
	"os"
	"path/filepath"
	"slices"
	"sync"

	"golang.org/x/sys/unix"

	"github.com/openshell/openshell/agent/internal/login"
	"github.com/openshell/openshell/internal/access"
	"github.com/openshell/openshell/internal/confine"
	"github.com/openshell/openshell/internal/project"
	agentv1 "github.com/openshell/openshell/proto/openshell/agent/v1"
)

// A runLogin is a coding agent's login file in one run.
//
// Its folder gets an overlay of its own, which only runs with that login mount. So the sandbox's other
// commands neither find the login, nor leave settings beside it. Where there can be no such overlay, the file is a share.
type runLogin struct {
	// path has no link before its last name, and onHost has none.
	path, onHost string
	keys         []string
	tokens       []*agentv1.LoginToken
	tokenURLs    []string
	// isCopied means that the folder has its own overlay.
	isCopied bool

	// isHeld means that the run counts among the holders. isEnded means that it never will again. sharedLogin.mu guards both.
	isHeld, isEnded bool
}

// A sharedLogin is a login file in an overlay, which runs at once share.
type sharedLogin struct {
	mu      sync.Mutex
	holders int
	pair    login.Pair
}

// findLogin makes the login's folder on the host if that is missing. It must come before any other look at that folder.
func (d *draft) findLogin(setup Setup) *runLogin {
	if setup.Login == "" {
		return nil
	}
	isSuspect := func(folder string) bool {
		tops := slices.Concat(setup.Project.GitDirs, setup.Writable, setup.Shared, []string{setup.Project.Root})
		return slices.ContainsFunc(tops, func(top string) bool { return project.Holds(top, folder) })
	}
	folder, folderErr := confine.RealPath(filepath.Dir(setup.Login), isSuspect)
	onHost, err := confine.RealPath(setup.Login, isSuspect)
	if folderErr != nil || err != nil {
		return nil
	}
	_ = confine.MakeFolders(folder) // without it there is no login to share
	return &runLogin{
		path: filepath.Join(folder, filepath.Base(setup.Login)), onHost: onHost, keys: setup.LoginKeys,
		tokens: setup.LoginTokens, tokenURLs: setup.TokenURLs,
	}
}

// addLoginPlace makes a place of the login's folder, unless every run has that as a place, or has the host's folder.
func (d *draft) addLoginPlace(l *runLogin, found project.Project) {
	if l == nil {
		return
	}
	folder := filepath.Dir(l.path)
	info, err := d.lstat(folder)
	outer := innermost(d.places, folder)
	if err != nil || !info.IsDir() || outer == nil || outer.path == folder || project.Holds(found.Root, folder) || d.isHidden(folder, "") {
		return
	}
	d.places = append(d.places, place{folder, info, restrictions(folder), outer.isTemporary, copied})
	slices.SortFunc(d.places, func(a, b place) int { return cmp.Compare(a.path, b.path) })
	d.addPlaceholder(folder)
	l.isCopied = true
}

// loginOverlay returns the login's folder in the staging, or "" if it has no overlay.
func (v *View) loginOverlay() string {
	if v.login == nil || !v.login.isCopied {
		return ""
	}
	folder := filepath.Dir(v.login.path)
	if a := v.layout.at(folder); a.path == folder && a.isOverlay() {
		return a.staged
	}
	return ""
}

// LoginGrants returns the grant that shares the login, if it has no overlay or one of the other grants covers that.
func (v *View) LoginGrants(others []access.File) []access.File {
	if v.login == nil {
		return nil
	}
	covers := func(grant access.File) bool {
		return v.Opens(grant) && project.Holds(grant.Path, filepath.Dir(v.login.path))
	}
	if v.loginOverlay() != "" && !slices.ContainsFunc(others, covers) {
		return nil
	}
	isFile := false
	_ = v.viewer.As(func() { // a missing path would be made as a folder
		info, err := os.Lstat(v.login.onHost)
		isFile = err == nil && info.Mode().IsRegular()
	})
	if !isFile {
		return nil
	}
	return []access.File{{Path: v.login.onHost, Use: access.Write}}
}

// lockLogin returns nil if the run has no login in an overlay.
func (v *View) lockLogin() *sharedLogin {
	overlay := v.loginOverlay()
	if overlay == "" {
		return nil
	}
	stored, _ := v.views.logins.LoadOrStore(filepath.Join(overlay, filepath.Base(v.login.path)), &sharedLogin{})
	shared := stored.(*sharedLogin)
	shared.mu.Lock()
	return shared
}

// resumeLogin counts a run that was taken over among the holders of its login.
func (v *View) resumeLogin() {
	if shared := v.lockLogin(); shared != nil {
		defer shared.mu.Unlock()
		v.login.isHeld = true
		shared.holders++
	}
}

// SyncLogin copies the login into the run or out to the host, whichever has changed. Its error is for the caller.
func (v *View) SyncLogin() error {
	shared := v.lockLogin()
	if shared == nil {
		return nil
	}
	defer shared.mu.Unlock()
	if v.login.isEnded {
		return nil
	}
	if !v.login.isHeld {
		v.login.isHeld = true
		shared.holders++
	}
	return v.syncLogin(shared)
}

func (v *View) syncLogin(shared *sharedLogin) error {
	shared.pair.Keys, shared.pair.Tokens = v.login.keys, v.login.tokenPaths()
	err := v.useLogin(func(inside login.File) error {
		return v.useHostLogin(func(host login.File) error { return shared.pair.Sync(host, inside) })
	})
	if err != nil {
		return fmt.Errorf("the login in %s is not the same in the sandbox and on the host: %w", v.login.path, err)
	}
	return nil
}

// useHostLogin calls use with the host's file, and with the rights of the run's user.
func (v *View) useHostLogin(use func(host login.File) error) (err error) {
	viewErr := v.viewer.As(func() {
		var folder *os.File
		if folder, err = openWithoutLinks(filepath.Dir(v.login.onHost), unix.O_PATH|unix.O_DIRECTORY); err != nil {
			return
		}
		defer folder.Close()
		err = use(login.File{Folder: folder, Name: filepath.Base(v.login.onHost)})
	})
	return errors.Join(viewErr, err)
}

// useLogin calls use with the file in the overlay.
func (v *View) useLogin(use func(inside login.File) error) error {
	var folder *os.File
	err := v.views.staging.Do(func() (err error) {
		folder, err = os.OpenFile(v.loginOverlay(), unix.O_PATH|unix.O_DIRECTORY, 0)
		return err
	})
	if err != nil {
		return err
	}
	defer folder.Close()
	return use(login.File{Folder: folder, Name: filepath.Base(v.login.path), StubTime: stubTime})
}

// RevokeLogin takes the login out of the private copy. A refresh from before that still reaches the host.
func (v *View) RevokeLogin() error {
	shared := v.lockLogin()
	if shared == nil {
		return nil
	}
	defer shared.mu.Unlock()
	if !v.login.isHeld {
		return nil
	}
	_ = v.syncLogin(shared) // a revoke goes ahead whatever fails
	return v.releaseLogin(shared)
}

// EndLogin is for a run with no processes. problem says why its last login has not reached the host.
// The file then stays in the overlay for the next run, since the host's may no longer be valid.
func (v *View) EndLogin() (problem, _ error) {
	shared := v.lockLogin()
	if shared == nil {
		return nil, nil
	}
	defer shared.mu.Unlock()
	wasEnded := v.login.isEnded
	v.login.isEnded = true
	if wasEnded || !v.login.isHeld {
		return nil, nil
	}
	problem = v.syncLogin(shared)
	if errors.Is(problem, login.ErrNotSaved) {
		v.login.isHeld = false
		shared.holders--
		return problem, nil
	}
	return problem, v.releaseLogin(shared)
}

// releaseLogin removes the file from the overlay once no run holds it. It does so as root, since a run can change the folder's mode.
func (v *View) releaseLogin(shared *sharedLogin) error {
	v.login.isHeld = false
	if shared.holders--; shared.holders > 0 {
		return nil
	}
	shared.pair.Forget()
	return v.useLogin(login.File.Remove)
}

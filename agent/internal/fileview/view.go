package fileview

import (
	"fmt"
	"io"
	"math"
	"slices"
	"strings"
	"time"

	"github.com/moby/sys/mountinfo"
	"golang.org/x/sys/unix"

	"github.com/openshell/openshell/agent/internal/identity"
	"github.com/openshell/openshell/agent/internal/privatecopy"
	"github.com/openshell/openshell/internal/confine"
	"github.com/openshell/openshell/internal/project"
	"github.com/openshell/openshell/internal/secretfiles"
	agentv1 "github.com/openshell/openshell/proto/openshell/agent/v1"
)

// Mode is how a run gets the host's files. Records hold these numbers.
type Mode int32

// The modes.
const (
	// Private is the default: the project, a private copy, and the rest read-only.
	Private Mode = 0
	// Listed is what a filesystem_policy lists.
	Listed Mode = 1
	// Host is the files as they are.
	Host Mode = 2
)

// Setup is what decides a run's view. Its paths are absolute.
type Setup struct {
	RunID string
	Owner privatecopy.Owner
	Mode  Mode
	// Viewer has the run's user. Surveyor is the same, unless only the caller can reach the working directory.
	Viewer, Surveyor identity.Viewer
	Caller           confine.View
	// Home and TempDir are the command's HOME and TMPDIR, or empty.
	Home, TempDir string
	Project       project.Project
	Secrets       []secretfiles.Secret
	// Covered are the folders of openshell's that the supervisor hides. Settings is one that it does not, or empty.
	Covered  []string
	Settings string
	// OwnFolders are made in the run's /run.
	OwnFolders []string
	// Writable is what a filesystem_policy lets the run write.
	Writable []string
	// Sockets are the host's that the caller lets through.
	Sockets []string
	// Login is a coding agent's login file, or empty. LoginKeys are its [login.Pair.Keys].
	Login     string
	LoginKeys []string
	// LoginTokens are in that file, and TokenURLs issue them.
	LoginTokens []*agentv1.LoginToken
	TokenURLs   []string
	// Shared are the paths that grants let the run write. No link in them is followed to the Login, and no file in them binds a secret.
	Shared []string
}

// View is one run's view of the files. It does not change, and is safe for concurrent use.
type View struct {
	Mode Mode
	// Home and Project have no links, and may be empty.
	Home, Project string
	// Warnings are for the caller.
	Warnings []string

	views  *Views
	owner  privatecopy.Owner
	viewer identity.Viewer
	// folder is the run's tmpfs in the staging.
	folder string
	layout layout
	// layers are those of the private copy that are on the disk.
	layers []privatecopy.Layer
	// inUseSince is when the earliest run began that had the private copy at this one's start.
	inUseSince time.Time
	// login is nil unless the run has a coding agent's.
	login  *runLogin
	masked []maskedFile
}

// A draft is a view whose file systems have not been made yet.
type draft struct {
	*survey
	places []place
	// ephemeral is what the run's /run and /dev/shm start with.
	ephemeral tree
}

// Open makes the file systems of a view. In the end call Release, and then Close.
func (vs *Views) Open(setup Setup) (*View, error) {
	v := &View{
		Mode: setup.Mode, Project: setup.Project.Root,
		views: vs, owner: setup.Owner, viewer: setup.Viewer, folder: runsFolder + "/" + setup.RunID,
	}
	mounts, err := mountinfo.GetMountsFromReader(io.NewSectionReader(setup.Caller.Table, 0, math.MaxInt64), nil)
	if err != nil {
		return nil, fmt.Errorf("read the caller's mounts: %w", err)
	}
	d := draft{survey: newSurvey(setup.Viewer.User.Uid, mounts)}
	err = setup.Surveyor.As(func() {
		if setup.Home != "" {
			v.Home = d.resolve(setup.Home)
		}
		v.login = d.findLogin(setup)
		d.plan(setup, v.Home, v.login)
	})
	if err != nil {
		return nil, err
	}
	v.masked = d.masked
	if v.Mode == Private {
		err = v.mountCopy(&d, setup)
	}
	if err == nil {
		err = vs.staging.Do(func() error { return v.stage(&d) })
	}
	if err != nil {
		v.Release()
		v.Close()
		return nil, err
	}
	return v, nil
}

// plan finds the areas, other than those of the private copy.
func (d *draft) plan(setup Setup, home string, login *runLogin) {
	for _, folder := range slices.Concat(setup.Covered, confine.NscdFolders) {
		d.hideInternal(folder, true)
	}
	if setup.Mode == Host {
		return
	}
	if setup.Settings != "" {
		d.hideInternal(setup.Settings, false)
	}
	for _, path := range slices.Concat(setup.Project.GitDirs, setup.Writable, setup.Shared, []string{setup.Project.Root}) {
		if path != "" {
			d.changeable = append(d.changeable, d.resolve(path))
		}
	}
	if login != nil {
		d.maxSearched = maxSettingsBytes
	}
	d.hideAll(setup.Secrets)
	real := slices.Concat(setup.Project.GitDirs, setup.Sockets)
	if setup.Project.Root != "" {
		real = append(real, setup.Project.Root)
	}
	for _, path := range real {
		if d.isHidden(path, "") {
			d.addPlaceholder(path)
		}
	}
	if setup.Mode == Private {
		d.places = d.findPlaces(home, setup.TempDir, setup.Project)
		d.addLoginPlace(login, setup.Project)
		folders, areas := d.ephemeralFolders(setup.Viewer.User, setup.OwnFolders)
		d.ephemeral, d.areas = folders, append(d.areas, areas...)
		d.addAreas(writable, "", real...)
	}
	for _, path := range setup.Writable {
		d.addAreas(listed, "", d.resolve(path))
	}
	guards := setup.Project.Guards()
	d.addAreas(pinned, "", guards.Pinned...)
	d.addAreas(guarded, "git on the host would run what is written there", guards.ReadOnly...)
	d.addAreas(guarded, "a Postgres server of the host is using that folder", setup.Project.LiveDatabases()...)
	d.tree.dropIdleWhiteouts(func(path string) bool {
		return slices.ContainsFunc(d.places, func(p place) bool { return p.path == path })
	})
}

func (d *draft) addAreas(k kind, reason string, paths ...string) {
	for _, path := range paths {
		d.areas = append(d.areas, area{path: path, kind: k, reason: reason})
	}
}

// mountCopy mounts the private copy, or shares its mounts, and adds an area for each place.
func (v *View) mountCopy(d *draft, setup Setup) error {
	c := v.views.copyOf(v.owner)
	defer c.mu.Unlock()
	v.inUseSince = c.hold()
	if v.views.isInMemory {
		v.warn("the private copy is in memory until this machine or container restarts, because the daemon's data folder is in an overlay")
	}
	for _, p := range d.places {
		a := area{path: p.path, kind: p.kind, attributes: p.attributes}
		if a.isOverlay() {
			request := overlayRequest{p, d.tree.maskOf(p, d.places), setup.Caller, setup.Viewer.User, d.masked}
			if err := v.mountPlace(d, c, request, &a); err != nil {
				return err
			}
		}
		if a.kind != system {
			d.areas = append(d.areas, a)
		}
	}
	return nil
}

// mountPlace completes the area of a place, and those of the secrets that its mask hides.
func (v *View) mountPlace(d *draft, c *mountedCopy, request overlayRequest, a *area) error {
	inside := map[string][]*area{}
	var paths []string
	for i, other := range d.areas {
		if (other.kind != hidden && other.kind != internal) || other.staged == "" {
			continue
		}
		if outer := innermost(d.places, other.path); outer != nil && outer.path == a.path {
			path := strings.TrimPrefix(other.path, a.path)
			inside[path], paths = append(inside[path], &d.areas[i]), append(paths, path)
		}
	}
	m, err := v.views.mountLayer(c, v.owner, request, paths)
	if m.overlay == nil {
		v.warn(fmt.Sprintf("%s is an empty folder in a run, and what is written there is not kept, because no overlay could be mounted: %v", a.path, err))
		a.kind = ephemeral
		d.ephemeral.addWithParents(a.path, entryLike(request.info))
		return nil
	} else if err != nil {
		return fmt.Errorf("hide the secrets in %s: %w", a.path, err)
	}
	a.kind, a.staged = copied, m.folder+mergedFolder
	for path, areas := range inside {
		for _, secret := range areas {
			secret.staged, secret.isMasked = m.folder+maskFolder+path, !slices.Contains(m.unmasked, path)
		}
	}
	if m.noLower != nil {
		a.kind = blank
	}
	if m.noLower != nil && request.kind != blank {
		v.warn(fmt.Sprintf("the host's files in %s are not in a run, because overlayfs cannot use that folder: %v; show some with --read PATH", a.path, m.noLower))
	}
	if m.noDisk != nil {
		v.warn(fmt.Sprintf("what a run writes in %s is not kept, because the daemon's data folder cannot hold a private copy: %v", a.path, m.noDisk))
	} else {
		v.layers = append(v.layers, m.layer)
	}
	return nil
}

func (v *View) warn(warning string) { v.Warnings = append(v.Warnings, warning) }

// stage makes the run's tmpfs with its covers and its ephemeral folders, and completes the layout.
func (v *View) stage(d *draft) error {
	if err := confine.MountTmpfs(v.folder); err != nil {
		return err
	}
	files := tree{linksFolder: {mode: unix.S_IFDIR | 0o700}}
	for i, a := range d.areas {
		switch {
		case a.kind == ephemeral:
			d.areas[i].staged = v.folder + ephemeralFolder + a.path
			files.addSubtree(ephemeralFolder, d.ephemeral, a.path)
		case a.staged == needsCover:
			d.areas[i].staged = v.folder + coversFolder + a.path
			files.addSubtree(coversFolder, d.tree, a.path)
		}
	}
	if err := files.write(v.folder); err != nil {
		return err
	}
	v.layout = sorted(d.areas)
	v.watchStubs(v.layout.inEffect().mounts())
	return nil
}

// watchStubs marks the stubs that some mounts show. It must run in the staging.
func (v *View) watchStubs(mounts []confine.Mount) {
	if v.views.opens == nil {
		return
	}
	for _, a := range v.layout {
		for _, stub := range a.stubs {
			var around confine.Mount
			for _, m := range mounts {
				if project.Holds(m.Path, stub) {
					around = m
				}
			}
			if around.Source == confine.FromStaging {
				v.views.opens.watch(around.From + strings.TrimPrefix(stub, around.Path))
			}
		}
	}
}

// Files returns the mounts that stay for the whole run.
func (v *View) Files() confine.Files {
	files := confine.Files{IsPrivate: v.Mode == Private, Mounts: v.layout.inEffect().mounts()}
	for _, a := range v.layout {
		if a.kind == hidden || a.kind == internal || a.kind == guarded {
			files.Hidden = append(files.Hidden, a.path)
		}
	}
	return files
}

// HasOwnRun reports whether /run is the run's own, and so has the Setup's OwnFolders.
func (v *View) HasOwnRun() bool {
	return slices.ContainsFunc(v.layout, func(a area) bool { return a.path == "/run" && a.kind == ephemeral })
}

// Changeable returns the folders in which the run can change what it sees, without a grant.
func (v *View) Changeable() (folders []string) {
	for _, a := range v.layout {
		if a.isOverlay() || a.kind == ephemeral || a.reachesHost() {
			folders = append(folders, a.path)
		}
	}
	return folders
}

// Release says that the run has no processes any more, so that its private copy may be changed.
func (v *View) Release() {
	if _, err := v.EndLogin(); err != nil {
		v.views.logger.Warn("a login stays in a private copy", "error", err)
	}
	if v.Mode == Private {
		v.views.release(v.owner)
	}
}

// Close unmounts what only this run has used.
func (v *View) Close() {
	if err := v.views.staging.Do(func() error { return confine.Unmount(v.folder) }); err != nil {
		v.views.logger.Warn("a run's files not unmounted", "error", err)
	}
}

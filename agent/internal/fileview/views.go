// Package fileview decides what each run sees of the host's files, and keeps the file systems that make up that view.
//
// With no filesystem_policy the project is the host's, the home folder and the temporary folders are overlays on a
// private copy, and all else is read-only. Secrets are hidden by a mask, which is a layer of those overlays, and
// elsewhere by covers, which are mounts. This package only plans the mounts of a run: its supervisor makes them.
package fileview

import (
	"errors"
	"log/slog"
	"os"
	"path/filepath"
	"sync"

	"golang.org/x/sys/unix"

	"github.com/openshell/openshell/agent/internal/privatecopy"
	"github.com/openshell/openshell/internal/confine"
)

// runsFolder holds a tmpfs for each run, in the staging. It has these folders.
const (
	runsFolder = "/runs"

	coversFolder    = "/covers"
	ephemeralFolder = "/ephemeral"
	linksFolder     = "/links"
)

// Views has what the views of all runs share. It is safe for concurrent use once Start has returned.
type Views struct {
	// NoOpens says why the opening of a hidden file goes unseen, and is nil if it does not.
	NoOpens error

	store privatecopy.Store
	// isInMemory means that the store is a tmpfs, because its own file system cannot hold upper folders.
	isInMemory bool
	logger     *slog.Logger
	staging    *confine.Staging
	opens      *openWatcher
	copies     sync.Map // a privatecopy.Owner to its *mountedCopy
	logins     sync.Map // the path of a login file in the staging to its *sharedLogin
	// resumed are the staging's folders that the views which were taken over use.
	resumed map[string]bool
}

// New returns views that are ready for Resume. opened is called while a process waits to open a stub.
func New(store privatecopy.Store, opened func(pid int, path string), logger *slog.Logger) *Views {
	vs := &Views{store: store, logger: logger, resumed: map[string]bool{}}
	vs.opens, vs.NoOpens = newOpenWatcher(opened)
	return vs
}

// Start makes the views ready for Open. It unmounts what an earlier agent has left that no resumed view uses.
func (vs *Views) Start() (err error) {
	vs.isInMemory = vs.useMemoryInAnOverlay()
	if vs.staging == nil {
		vs.staging, err = confine.NewStaging()
		return err
	}
	return vs.staging.Do(func() error {
		for _, parent := range []string{overlaysFolder, runsFolder} {
			entries, _ := os.ReadDir(parent)
			for _, found := range entries {
				if folder := parent + "/" + found.Name(); !vs.resumed[folder] {
					err = errors.Join(err, confine.Unmount(folder))
				}
			}
		}
		return err
	})
}

// useMemoryInAnOverlay mounts a tmpfs on the store if that is in an overlay, as in a container. The mount
// stays when the agent stops, so that the copies last as long as the container does.
func (vs *Views) useMemoryInAnOverlay() bool {
	var around, own unix.Statfs_t
	if unix.Statfs(filepath.Dir(string(vs.store)), &around) != nil || around.Type != unix.OVERLAYFS_SUPER_MAGIC {
		return false
	}
	if unix.Statfs(string(vs.store), &own) == nil && own.Type != unix.OVERLAYFS_SUPER_MAGIC {
		return own.Type == unix.TMPFS_MAGIC
	}
	return confine.MountTmpfs(string(vs.store)) == nil // else each run is told that nothing is kept
}

// Staging returns the namespace that a run's supervisor takes mounts from.
func (vs *Views) Staging() confine.View { return vs.staging.View() }

// Close lets go of everything. Running commands keep their views.
func (vs *Views) Close() {
	if vs.opens != nil {
		vs.opens.close()
	}
	for _, stored := range vs.copies.Range {
		c := stored.(*mountedCopy)
		c.mu.Lock()
		c.hold() // so that it is never unmounted
		c.mu.Unlock()
	}
	if vs.staging != nil {
		vs.staging.Close()
	}
}

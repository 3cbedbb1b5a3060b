// Package privatecopy keeps, on the disk, what runs have written to the home folder and the temporary folders.
//
// Each of those is an overlay, whose upper folder is here. A hostile command chose every name, link and
// special file in it.
package privatecopy

import (
	"crypto/sha256"
	"errors"
	"fmt"
	"io/fs"
	"os"
	"path/filepath"
	"time"
)

// Store is the folder that holds all private copies. Only root may enter it.
type Store string

// Owner is whose a private copy is.
type Owner struct {
	SandboxID string
	UID       uint32
}

// Layer is the part of a private copy that lies over one folder of the host.
type Layer struct {
	// Path is the host's folder, without links. It may be inside another layer's.
	Path string
	// IsTemporary means that its files age out.
	IsTemporary bool

	folder string
}

// Upper returns the overlay's upper folder.
func (l Layer) Upper() string { return filepath.Join(l.folder, "upper") }

// Work returns the folder that overlayfs needs for itself.
func (l Layer) Work() string { return filepath.Join(l.folder, "work") }

// Folder returns the folder that holds Upper and Work.
func (l Layer) Folder() string { return l.folder }

// ID tells the layer from the others of its copy.
func (l Layer) ID() string { return filepath.Base(l.folder) }

func layerID(path, variant string) string {
	digest := sha256.Sum256([]byte(path + "\x00" + variant))
	return fmt.Sprintf("%x", digest[:8])
}

// The files in a layer's folder that describe it.
const (
	pathFile      = "path"
	temporaryFile = "temporary"
)

func (s Store) sandboxFolder(id string) string {
	return filepath.Join(string(s), fmt.Sprintf("%x", id))
}

func (s Store) ownerFolder(owner Owner) string {
	return filepath.Join(s.sandboxFolder(owner.SandboxID), fmt.Sprint(owner.UID))
}

// Layer returns the layer over a folder, and makes it if it is new. Its upper folder is left to whoever mounts it.
// variant is empty, unless the caller has another folder at that path than the host has.
func (s Store) Layer(owner Owner, path, variant string, isTemporary bool) (Layer, error) {
	l := Layer{path, isTemporary, filepath.Join(s.ownerFolder(owner), layerID(path, variant))}
	if saved, err := os.ReadFile(filepath.Join(l.folder, pathFile)); err == nil && string(saved) == path {
		return l, nil
	}
	if err := os.MkdirAll(l.Work(), 0o700); err != nil {
		return l, err
	}
	if isTemporary {
		if err := os.WriteFile(filepath.Join(l.folder, temporaryFile), nil, 0o600); err != nil {
			return l, err
		}
	}
	return l, os.WriteFile(filepath.Join(l.folder, pathFile), []byte(path), 0o600)
}

// Layers returns the layers of a private copy. It has none before its first run.
func (s Store) Layers(owner Owner) (layers []Layer, _ error) {
	entries, err := os.ReadDir(s.ownerFolder(owner))
	if err != nil && !errors.Is(err, fs.ErrNotExist) {
		return nil, err
	}
	for _, entry := range entries {
		folder := filepath.Join(s.ownerFolder(owner), entry.Name())
		path, err := os.ReadFile(filepath.Join(folder, pathFile))
		if err != nil || len(path) == 0 { // it was never mounted
			continue
		}
		_, err = os.Stat(filepath.Join(folder, temporaryFile))
		layers = append(layers, Layer{string(path), err == nil, folder})
	}
	return layers, nil
}

// Mounts is what keeps private copies mounted for runs.
type Mounts interface {
	// WhileUnmounted calls change while no overlay has a layer of the owner, and no run can start with one.
	// If a command is running with the copy, it returns ErrInUse instead.
	WhileUnmounted(owner Owner, change func() error) error
	// InUseSince returns since when commands have been running with the copy, or zero if none is.
	InUseSince(owner Owner) time.Time
}

// ErrInUse means that a running command has the private copy.
var ErrInUse = errors.New("a running command uses the private copy")

package fileview

import (
	"crypto/sha256"
	"errors"
	"fmt"
	"io/fs"
	"maps"
	"os"
	"syscall"

	"golang.org/x/sys/unix"

	"github.com/openshell/openshell/agent/internal/privatecopy"
	"github.com/openshell/openshell/internal/confine"
)

// overlaysFolder holds a tmpfs for each overlay, in the staging. It has these folders.
const (
	overlaysFolder = "/overlays"

	maskFolder   = "/mask"
	newMask      = "/new"
	lowerFolder  = "/lower"
	diskFolder   = "/disk"
	memoryFolder = "/memory"
	mergedFolder = "/merged"
)

// An overlay is one layer of a private copy, mounted in the staging.
type overlay struct {
	folder string
	// lower is the identity of the host's folder, and mask what hides parts of it. Both are empty if an earlier agent mounted it.
	lower string
	mask  tree
	// noLower and noDisk say why it lacks the host's folder, and why it is in memory.
	noLower, noDisk error
}

func overlayFolder(layer privatecopy.Layer) string {
	digest := sha256.Sum256([]byte(layer.Folder()))
	return fmt.Sprintf("%s/%x", overlaysFolder, digest[:12])
}

var errHidden = errors.New("it is hidden")

// An overlayRequest is what a run needs of an overlay.
type overlayRequest struct {
	place
	mask   tree
	caller confine.View
	user   syscall.Credential
	// masked are the run's files with placeholders.
	masked []maskedFile
}

// mountOverlay falls back to an overlay without the host's folder, and to one in memory. Neither shows more than was asked for.
func mountOverlay(staging *confine.Staging, layer privatecopy.Layer, noDisk error, request overlayRequest) (*overlay, error) {
	o := &overlay{folder: overlayFolder(layer), lower: identityOf(request.info), mask: request.mask, noLower: errHidden, noDisk: noDisk}
	var lower, disk *os.File
	if request.kind != blank {
		lower, o.noLower = request.caller.CloneFolder(request.path, request.user)
	}
	if o.noDisk == nil {
		disk, o.noDisk = openDisk(layer, entryLike(request.info))
	}
	defer confine.CloseAll([]*os.File{lower, disk})
	err := staging.Do(func() error { return o.prepare(lower, disk, entryLike(request.info)) })
	if err == nil {
		err = o.mountBest(staging, request.user)
	}
	if err == nil && o.noLower != nil {
		err = staging.Do(o.removeWhiteouts)
	}
	if err != nil {
		return nil, errors.Join(err, o.unmount(staging))
	}
	return o, nil
}

// openDisk gives the upper folder the owner and permissions of the host's, since the overlay's root has them.
func openDisk(layer privatecopy.Layer, top entry) (*os.File, error) {
	if err := os.Mkdir(layer.Upper(), 0o700); err != nil && !errors.Is(err, fs.ErrExist) {
		return nil, err
	}
	if err := top.setAttributes(layer.Upper()); err != nil {
		return nil, err
	}
	return confine.CloneOwnFolder(layer.Folder())
}

func (o *overlay) prepare(lower, disk *os.File, top entry) error {
	if err := confine.MountTmpfs(o.folder); err != nil {
		return err
	}
	folder := entry{mode: unix.S_IFDIR | 0o700}
	folders := tree{maskFolder: top, memoryFolder: folder, memoryFolder + "/upper": top, memoryFolder + "/work": folder}
	if err := folders.write(o.folder); err != nil {
		return err
	}
	for name, mount := range map[string]*os.File{lowerFolder: lower, diskFolder: disk} {
		if mount == nil {
			continue
		}
		if err := confine.MountAt(mount, o.folder+name); err != nil {
			return err
		}
	}
	return o.mask.write(o.folder + maskFolder)
}

// mountBest finds out which part overlayfs refuses, by leaving each out in turn.
func (o *overlay) mountBest(staging *confine.Staging, user syscall.Credential) error {
	mount := func(withLower, onDisk bool) error {
		return staging.Do(func() error { return o.mount(withLower, onDisk, user) })
	}
	hasLower, hasDisk := o.noLower == nil, o.noDisk == nil
	cause := mount(hasLower, hasDisk)
	switch {
	case cause == nil:
	case hasLower && mount(false, hasDisk) == nil:
		o.noLower = cause
	case hasDisk && mount(hasLower, false) == nil:
		o.noDisk = cause
	case hasLower && hasDisk && mount(false, false) == nil:
		o.noLower, o.noDisk = cause, cause
	default:
		return cause
	}
	return nil
}

func (o *overlay) mount(withLower, onDisk bool, user syscall.Credential) error {
	layers, top := o.folder+maskFolder, o.folder+memoryFolder
	if withLower {
		layers += ":" + o.folder + lowerFolder
	}
	if onDisk {
		top = o.folder + diskFolder
	}
	merged := o.folder + mergedFolder
	if err := confine.MountOverlay(confine.Overlay{Lower: layers, Upper: top + "/upper", Work: top + "/work"}, merged, user); err != nil {
		return err
	}
	if restrictions(merged)&unix.MOUNT_ATTR_RDONLY != 0 { // it does that when it cannot make its work folder
		return errors.Join(errors.New("its disk is full or read-only"), confine.Unmount(merged))
	}
	return nil
}

// removeWhiteouts is for an overlay without the host's folder. It would list them, as they have nothing to hide.
func (o *overlay) removeWhiteouts() error {
	for path, e := range o.mask {
		if e != whiteout {
			continue
		}
		if err := os.Remove(o.folder + maskFolder + path); err != nil {
			return err
		}
	}
	return nil
}

// extendMask adds to the mask of an overlay that is in use. It returns those of some hidden paths that the mask
// did not hide before. They need covers, because a folder that a process has open keeps the layers that it had.
func (o *overlay) extendMask(mask tree, paths []string) (unmasked []string, _ error) {
	if o.noLower != nil {
		maps.DeleteFunc(mask, func(_ string, e entry) bool { return e == whiteout })
	}
	for _, path := range paths {
		if !maskHides(o.folder+maskFolder, path) {
			unmasked = append(unmasked, path)
		}
	}
	if err := os.MkdirAll(o.folder+newMask, 0o700); err != nil {
		return nil, err
	}
	defer os.RemoveAll(o.folder + newMask)
	if err := mask.write(o.folder + newMask); err != nil {
		return nil, err
	}
	o.mask = nil // it is now neither the old one nor the new
	return unmasked, mask.moveInto(o.folder+maskFolder, o.folder+newMask)
}

// unmount does not wait for the last step, in which the kernel writes out all that is pending on the upper folder's disk.
func (o *overlay) unmount(staging *confine.Staging) error {
	return staging.Do(func() error {
		merged, _ := os.OpenFile(o.folder+mergedFolder, unix.O_PATH, 0)
		defer func() { go merged.Close() }()
		return confine.Unmount(o.folder)
	})
}

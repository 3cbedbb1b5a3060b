package fileview

import (
	"crypto/sha256"
	"errors"
	"fmt"
	"io/fs"
	"os"
	"slices"

	"golang.org/x/sys/unix"

	"github.com/openshell/openshell/internal/access"
	"github.com/openshell/openshell/internal/confine"
	"github.com/openshell/openshell/internal/project"
)

// Opens reports whether a grant would give the run more than it has without any.
func (v *View) Opens(grant access.File) bool {
	return grant.Use == access.Reach || v.layout.inEffect().isOpenedBy(grant)
}

// IsWithheld reports whether a grant is for a secret, or for what the run must not change.
func (v *View) IsWithheld(grant access.File) bool {
	effective := v.layout.inEffect()
	k := effective.at(grant.Path).kind
	return (k == hidden || k == guarded || k == internal) && effective.isOpenedBy(grant)
}

// RealPath follows the links in a path that no run of the project can have made. shared are the other folders that its runs can write.
func (v *View) RealPath(path string, shared []string) (real string, err error) {
	for _, a := range v.layout {
		if a.reachesHost() {
			shared = append(shared, a.path)
		}
	}
	isSuspect := func(folder string) bool {
		return slices.ContainsFunc(shared, func(top string) bool { return project.Holds(top, folder) })
	}
	viewErr := v.viewer.As(func() { real, err = confine.RealPath(path, isSuspect) })
	return real, errors.Join(viewErr, err)
}

// MakeFolders makes those of the grants for writing that are missing on the host, as folders.
func (v *View) MakeFolders(grants []access.File) {
	_ = v.viewer.As(func() { // Shares says what is still missing
		for _, grant := range grants {
			if _, err := os.Lstat(grant.Path); grant.Use == access.Write && errors.Is(err, fs.ErrNotExist) && !v.layout.isInternal(grant.Path) {
				_ = confine.MakeFolders(grant.Path)
			}
		}
	})
}

// Shared is what some grants give a run now.
type Shared struct {
	Shares []confine.Share
	// Sockets are the paths of the sockets among them.
	Sockets []string
	// Problems say why the other grants give nothing.
	Problems []string
}

// Share returns the mounts for some grants, whose paths have no links. socketsFolder is the run's [confine.SocketsFolder].
// The result differs from the last one also when the host has replaced one of the files.
func (v *View) Share(grants []access.File, socketsFolder string) (shared Shared, _ error) {
	if len(grants) == 0 {
		return shared, nil
	}
	inodes := map[string]uint64{}
	var files []access.File
	err := v.viewer.As(func() {
		for _, grant := range grants {
			inode, err := v.inspect(grant)
			switch {
			case errors.Is(err, fs.ErrNotExist) && grant.Use != access.Write: // there is nothing to show yet
			case err != nil:
				shared.Problems = append(shared.Problems, fmt.Sprintf("%s is not shared: %v", grant.Path, err))
			case grant.Use == access.Reach:
				inodes[grant.Path], shared.Sockets = inode, append(shared.Sockets, grant.Path)
			default:
				inodes[grant.Path], files = inode, append(files, grant)
			}
		}
	})
	if err != nil {
		return shared, err
	}
	var effective layout
	shared.Shares, effective = v.layout.shares(files)
	for _, share := range shared.Shares {
		share[0].Inode = inodes[share[0].Path]
	}
	slices.Sort(shared.Sockets)
	shared.Sockets = slices.Compact(shared.Sockets)
	err = v.views.staging.Do(func() error {
		for _, share := range shared.Shares {
			v.watchStubs(share)
		}
		for _, path := range shared.Sockets {
			shares, err := v.shareSocket(path, inodes[path], socketsFolder, effective.canMake(path))
			if err != nil {
				return err
			}
			shared.Shares = append(shared.Shares, shares...)
		}
		return nil
	})
	return shared, err
}

// inspect returns the inode of a grant's file. Its errors name no path.
func (v *View) inspect(grant access.File) (uint64, error) {
	if why := v.layout.whyNotShared(grant.Path); why != "" {
		return 0, errors.New(why)
	}
	file, err := openWithoutLinks(grant.Path, unix.O_PATH)
	if errors.Is(err, unix.ELOOP) {
		return 0, errors.New("it has become a symbolic link, or is behind one")
	} else if err != nil {
		return 0, errors.Unwrap(err)
	}
	defer file.Close()
	var stat unix.Stat_t
	if err := unix.Fstat(int(file.Fd()), &stat); err != nil {
		return 0, err
	}
	switch isSocket := stat.Mode&unix.S_IFMT == unix.S_IFSOCK; {
	case grant.Use == access.Reach && !isSocket:
		return 0, errors.New("it is not a socket")
	case grant.Use != access.Reach && isSocket:
		return 0, errors.New("it is a socket; use --allow-socket")
	}
	return stat.Ino, nil
}

// shareSocket mounts a socket in the one folder where Landlock lets a run reach any, and a link to that over its own path.
func (v *View) shareSocket(path string, inode uint64, socketsFolder string, makesTarget bool) ([]confine.Share, error) {
	name := fmt.Sprintf("/%.12x", sha256.Sum256([]byte(path)))
	link := v.folder + linksFolder + name
	if err := os.Symlink(socketsFolder+name, link); err != nil && !errors.Is(err, fs.ErrExist) {
		return nil, err
	}
	return []confine.Share{
		{{Path: socketsFolder + name, Source: confine.FromCaller, From: path, MakesTarget: true, Inode: inode}},
		{{Path: path, Source: confine.FromStaging, From: link, MakesTarget: makesTarget, Inode: inode}},
	}, nil
}

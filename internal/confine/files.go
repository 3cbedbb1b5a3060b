package confine

import (
	"errors"
	"fmt"
	"io/fs"
	"os"
	"path/filepath"
	"slices"

	"golang.org/x/sys/unix"
)

// Files is what the agent mounts over the caller's view of the files. The zero value leaves that as it is.
type Files struct {
	// IsPrivate makes everything read-only that no mount makes writable.
	IsPrivate bool
	// Mounts stay for the whole run. Each comes after those that hold it.
	Mounts []Mount
	// Shares are those at the start.
	Shares []Share
	// Hidden are paths on which no later mount of the caller's may arrive.
	Hidden []string
}

// Source is the view that a mount is taken from.
type Source int

// The sources.
const (
	// FromHost is the caller's view, after the kernel's controls and the agent's folders have been taken out of it.
	FromHost Source = iota
	// FromStaging is the agent's [Staging].
	FromStaging
	// FromCaller is the caller's view as it is. It serves only for sockets, which mounts may cover in the host's.
	FromCaller
)

// Mount puts a file or folder at a path, with all that is mounted below it. No path in it may have a link.
type Mount struct {
	Path   string
	Source Source
	From   string
	// Attributes are MOUNT_ATTR flags to add.
	Attributes uint64
	// MakesTarget means that Path is not in a folder of the host's, so that it may be made if it is missing.
	MakesTarget bool
	// Inode tells a mount from that of a file which has replaced it.
	Inode uint64
}

// mountFiles moves this thread into a second namespace, with the Spec's mounts.
// The first stays as it is, because shares are taken from it later.
func (r *Mounts) mountFiles() error {
	files := r.spec.Files
	r.host = r.View
	r.reserved = append(r.reserved, files.Hidden...)
	if len(files.Mounts) == 0 {
		return nil
	}
	sources, err := r.cloneSources(files.Mounts)
	defer CloseAll(sources)
	if err != nil {
		return err
	}
	if r.View, err = r.unshareView(); err != nil {
		return err
	}
	if files.IsPrivate {
		if err := r.makeAllReadOnly(); err != nil {
			return err
		}
	}
	return r.attachAll(files.Mounts, sources)
}

// unshareView moves this thread into a copy of its view.
func (r *Mounts) unshareView() (copied View, err error) {
	if err := unix.Unshare(unix.CLONE_NEWNS); err != nil {
		return copied, fmt.Errorf("copy the run's mounts: %w", err)
	}
	if copied.Namespace, err = openOwn(r.agentProc, "ns/mnt"); err != nil {
		return copied, err
	}
	copied.Root, err = os.OpenFile("/", unix.O_PATH|unix.O_DIRECTORY, 0)
	return copied, err
}

// makeAllReadOnly spares the files of the run's own processes.
// It starts at the namespace's root, because that of a chroot need not be a mount.
// It also stops the automounter's mounts, which would arrive writable.
func (r *Mounts) makeAllReadOnly() error {
	if err := r.enterNamespace(); err != nil {
		return err
	}
	attributes := &unix.MountAttr{Attr_set: unix.MOUNT_ATTR_RDONLY, Propagation: unix.MS_PRIVATE}
	if err := unix.MountSetattr(unix.AT_FDCWD, "/", unix.AT_RECURSIVE, attributes); err != nil {
		return fmt.Errorf("make the host's files read-only: %w", err)
	}
	if err := r.enter(); err != nil {
		return err
	}
	return r.makeProcWritable()
}

// cloneSources returns a detached copy for each mount, or nil where the host's file is missing or out of the user's reach.
func (r *Mounts) cloneSources(mounts []Mount) ([]*os.File, error) {
	sources := make([]*os.File, len(mounts))
	for source, view := range map[Source]View{FromHost: r.host, FromStaging: r.staging, FromCaller: r.caller} {
		if !slices.ContainsFunc(mounts, func(m Mount) bool { return m.Source == source }) {
			continue
		}
		err := view.do(func() (err error) {
			if source != FromStaging {
				err = r.takeCallersRights()
			}
			for i := 0; i < len(mounts) && err == nil; i++ {
				if mounts[i].Source == source {
					sources[i], err = cloneSource(mounts[i])
				}
			}
			return err
		})
		if err != nil {
			return sources, err
		}
	}
	return sources, nil
}

// takeCallersRights has this thread open only what the run's user can, unless the caller can open anything.
func (r *Mounts) takeCallersRights() error {
	if r.spec.Inherited.EntersAnyFolder {
		return nil
	}
	return setFileUser(r.spec.User, false)
}

func cloneSource(m Mount) (*os.File, error) {
	if m.Source == FromStaging {
		source, err := cloneMount(unix.AT_FDCWD, m.From, unix.AT_SYMLINK_NOFOLLOW) // it may be a link
		if err != nil {
			return nil, err
		}
		return source, setAttributes(source, 0, unix.MountAttr{Attr_set: m.Attributes})
	}
	source, err := cloneTree(m.From)
	if errors.Is(err, fs.ErrNotExist) || errors.Is(err, unix.EACCES) {
		return nil, nil
	} else if err != nil {
		return nil, err
	}
	return source, setAttributes(source, unix.AT_RECURSIVE, unix.MountAttr{Attr_set: m.Attributes, Propagation: unix.MS_PRIVATE})
}

func (r *Mounts) attachAll(mounts []Mount, sources []*os.File) error {
	for i, m := range mounts {
		if sources[i] == nil {
			continue
		}
		if err := r.attachSource(m, sources[i]); err != nil {
			return err
		}
	}
	return nil
}

func (r *Mounts) attachSource(m Mount, source *os.File) error {
	err := attachWithoutLinks(source, m.Path)
	if !m.MakesTarget || err == nil {
		return ifPresent(err) // a cover has nothing to cover any more
	}
	var stat unix.Stat_t
	if errors.Is(err, fs.ErrNotExist) && unix.Fstat(int(source.Fd()), &stat) == nil {
		err = r.makeTarget(m.Path, stat.Mode&unix.S_IFMT == unix.S_IFDIR)
	}
	if err == nil {
		err = attachWithoutLinks(source, m.Path)
	}
	if errors.Is(err, unix.ELOOP) || errors.Is(err, unix.ENOTDIR) || errors.Is(err, unix.EINVAL) || errors.Is(err, unix.EISDIR) {
		return fmt.Errorf(`an earlier run has replaced %s, or a folder above it, in the private copy; see "openshell files list", and drop that`, m.Path)
	}
	return err
}

// makeTarget makes an empty file or folder of the user's, and those above it. It follows no link.
func (r *Mounts) makeTarget(path string, isFolder bool) error {
	parent, err := openWithoutLinks(filepath.Dir(path))
	if errors.Is(err, fs.ErrNotExist) {
		if err := r.makeTarget(filepath.Dir(path), true); err != nil {
			return err
		}
		parent, err = openWithoutLinks(filepath.Dir(path))
	}
	if err != nil {
		return err
	}
	defer parent.Close()
	folder, name := int(parent.Fd()), filepath.Base(path)
	if isFolder {
		err = unix.Mkdirat(folder, name, 0o755)
	} else {
		err = unix.Mknodat(folder, name, unix.S_IFREG|0o600, 0)
	}
	if errors.Is(err, unix.EEXIST) { // another run has just made it
		return nil
	} else if err != nil {
		return &fs.PathError{Op: "make", Path: path, Err: err}
	}
	return unix.Fchownat(folder, name, int(r.spec.User.Uid), int(r.spec.User.Gid), unix.AT_SYMLINK_NOFOLLOW)
}

// isSharedForWriting reports whether the innermost mount that holds a path lets writes reach the host.
func (r *Mounts) isSharedForWriting(path string) bool {
	var innermost *Mount
	for _, m := range slices.Concat(r.spec.Files.Mounts, r.sharedMounts()) {
		if isWithin(path, m.Path) && (innermost == nil || len(m.Path) >= len(innermost.Path)) {
			innermost = &m
		}
	}
	if innermost == nil {
		return !r.spec.Files.IsPrivate
	}
	return innermost.Source == FromHost && innermost.Attributes&unix.MOUNT_ATTR_RDONLY == 0
}

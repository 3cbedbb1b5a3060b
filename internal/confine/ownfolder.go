package confine

import (
	"io"
	"io/fs"
	"maps"
	"os"

	"golang.org/x/sys/unix"
)

// An ownFolder is the file system at a Spec's OwnFolder. It has the run's resolver files, and those of its trust store.
type ownFolder struct {
	mount *os.File
	// stores maps each of the system's bundles to the name of its copy with the authority.
	stores map[string]string
	// sources are the files of the view that went into it, by their paths.
	sources map[string]fs.FileInfo
}

// makeOwnFolder makes it from the files of this thread's view.
func (r *Mounts) makeOwnFolder() (err error) {
	const maxBytes = 64 << 10
	r.own = ownFolder{stores: map[string]string{}, sources: map[string]fs.FileInfo{}}
	files := resolverFiles(r.readAsUser("/etc/hosts", maxBytes), r.readAsUser("/etc/nsswitch.conf", maxBytes))
	trustFiles, trustFolders := r.trustStoreFiles()
	maps.Copy(files, trustFiles)
	r.own.mount, err = newFolder(files, append(trustFolders, SpareFolder, SocketsFolder)...)
	return err
}

// matchesView reports whether this thread's view has the very files that went into the folder.
func (o ownFolder) matchesView() bool {
	for path, source := range o.sources {
		if found, err := os.Stat(path); err != nil || !os.SameFile(found, source) {
			return false
		}
	}
	return true
}

// mountOwnFolder makes the folder anew if the plan has hidden or replaced a file that went into it.
func (r *Mounts) mountOwnFolder() error {
	if !r.own.matchesView() {
		r.own.mount.Close()
		if err := r.makeOwnFolder(); err != nil {
			return err
		}
	}
	if err := attach(r.own.mount, r.spec.OwnFolder, followLink); err != nil {
		return err
	}
	r.reserve(r.spec.OwnFolder)
	r.reserve(r.spec.TrustFolder)
	return r.mountSocketsFolder()
}

func (r *Mounts) mountSocketsFolder() error {
	folder, err := newMount("tmpfs", inert, "mode=755", "size=4k")
	if err != nil {
		return err
	}
	defer folder.Close()
	return attach(folder, r.spec.OwnFolder+"/"+SocketsFolder, coverLink)
}

// readAsUser returns the start of a regular file that the command's user may read, or else nothing. It notes the file as a source.
// In a chroot the caller may have put a link, a FIFO or a device there.
func (r *Mounts) readAsUser(path string, maxBytes int64) []byte {
	user := r.spec.User
	// These calls change only this thread, which ends once the mounts are made.
	defer unix.Setfsuid(0) //nolint:errcheck // root can always be itself
	defer unix.Setfsgid(0) //nolint:errcheck // likewise
	if unix.Setgroups(nil) != nil || unix.Setfsgid(int(user.Gid)) != nil || unix.Setfsuid(int(user.Uid)) != nil {
		return nil
	}
	file, err := os.OpenFile(path, os.O_RDONLY|unix.O_NONBLOCK|unix.O_NOCTTY, 0)
	if err != nil {
		return nil
	}
	defer file.Close()
	info, err := file.Stat()
	if err != nil || !info.Mode().IsRegular() {
		return nil
	}
	r.own.sources[path] = info
	const spareBytes = 2048 // for what the caller appends
	size := min(info.Size(), maxBytes)
	content := make([]byte, size, size+spareBytes)
	n, _ := io.ReadFull(file, content) // it may have shrunk
	return content[:n]
}

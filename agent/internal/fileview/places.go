package fileview

import (
	"cmp"
	"io/fs"
	"os"
	"path/filepath"
	"slices"
	"strconv"
	"strings"
	"syscall"

	"github.com/moby/sys/mountinfo"
	"golang.org/x/sys/unix"

	"github.com/openshell/openshell/internal/project"
)

// maxOverlays bounds the mounts below the home and the temporary folders that get a private copy. The others are read-only.
const maxOverlays = 16

// A place is the home folder, a temporary folder, or a mount below one of those. An overlay does not show the mounts below its folder.
type place struct {
	path string
	info fs.FileInfo
	// attributes are the restrictions of the caller's mount.
	attributes  uint64
	isTemporary bool
	// kind is copied, blank, readOnly, or system for a mount that the project brings along.
	kind kind
}

// findPlaces returns each place after those that hold it.
func (s *survey) findPlaces(home, tmpdir string, found project.Project) (places []place) {
	isInProject := func(path string) bool {
		return slices.ContainsFunc(append([]string{found.Root}, found.GitDirs...), func(root string) bool { return root != "" && project.Holds(root, path) })
	}
	add := func(path string) {
		isKnown := slices.ContainsFunc(places, func(p place) bool { return p.path == path })
		if info, err := s.lstat(path); err == nil && info.IsDir() && path != "/" && !isKernels(path) && !isKnown {
			places = append(places, place{path, info, restrictions(path), path != home, copied})
		}
	}
	for _, path := range []string{cmp.Or(home, "/"), "/tmp", "/var/tmp"} {
		add(s.resolve(path))
	}
	if tmpdir = s.resolve(cmp.Or(tmpdir, "/")); innermost(places, tmpdir) == nil && !isInProject(tmpdir) && tmpdir != "/run" && tmpdir != "/dev/shm" {
		add(tmpdir)
	}
	tops := slices.Clone(places)
	for _, m := range s.mounts {
		outer := innermost(tops, m.Mountpoint)
		if outer == nil || outer.path == m.Mountpoint || !isTopmost(m) || s.isHidden(m.Mountpoint, outer.path) {
			continue
		}
		p := place{path: m.Mountpoint, isTemporary: outer.isTemporary, kind: readOnly}
		switch {
		case isInProject(p.path):
			p.kind = system
		case len(places) < maxOverlays && isPlainFilesystem(m.FSType):
			if p.info, _ = s.lstat(p.path); p.info != nil && p.info.IsDir() {
				p.kind, p.attributes = copied, restrictions(p.path)
			}
		}
		places = append(places, p)
	}
	slices.SortFunc(places, func(a, b place) int { return cmp.Compare(a.path, b.path) })
	for i, p := range places {
		if p.kind == copied && s.isHidden(p.path, "") {
			places[i].kind = blank
		}
		s.addPlaceholder(p.path)
	}
	return places
}

// isHidden reports whether a secret that is below a folder holds a path.
func (s *survey) isHidden(path, below string) bool {
	return slices.ContainsFunc(s.areas, func(a area) bool { return len(a.path) > len(below) && project.Holds(a.path, path) })
}

func innermost(places []place, path string) (found *place) {
	for i, p := range places {
		if project.Holds(p.path, path) && (found == nil || len(p.path) > len(found.path)) {
			found = &places[i]
		}
	}
	return found
}

// isTopmost reports whether a mount is what the user finds at its path. It waits for no file system.
func isTopmost(m *mountinfo.Info) bool {
	var stat unix.Statx_t
	err := unix.Statx(unix.AT_FDCWD, m.Mountpoint, unix.AT_SYMLINK_NOFOLLOW|unix.AT_NO_AUTOMOUNT|unix.AT_STATX_DONT_SYNC, 0, &stat)
	return err == nil && int(stat.Mnt_id) == m.ID
}

// isPlainFilesystem names those that hold ordinary files, and whose server cannot keep a start waiting.
func isPlainFilesystem(name string) bool {
	return slices.Contains([]string{"ext2", "ext3", "ext4", "xfs", "btrfs", "zfs", "f2fs", "bcachefs", "tmpfs", "overlay"}, name)
}

// restrictions returns those of the mount that holds a path. An overlay would not keep them.
func restrictions(path string) (attributes uint64) {
	var stat unix.Statfs_t
	if unix.Statfs(path, &stat) != nil {
		return 0
	}
	if stat.Flags&unix.ST_RDONLY != 0 {
		attributes |= unix.MOUNT_ATTR_RDONLY
	}
	if stat.Flags&unix.ST_NOEXEC != 0 {
		attributes |= unix.MOUNT_ATTR_NOEXEC
	}
	return attributes
}

// maskOf returns the entries that are in a place and in none below it, by their paths inside it.
func (t tree) maskOf(p place, places []place) tree {
	mask := tree{}
	for path, e := range t {
		if outer := innermost(places, filepath.Dir(path)); outer != nil && outer.path == p.path {
			mask[strings.TrimPrefix(path, p.path)] = e
		}
	}
	return mask
}

// identityOf tells a folder from any other that has had its path.
func identityOf(info fs.FileInfo) string {
	stat := info.Sys().(*syscall.Stat_t)
	return strconv.FormatUint(stat.Dev, 10) + ":" + strconv.FormatUint(stat.Ino, 10)
}

// sharedInRun are the folders of the host's /run that programs need and that hold no secrets. UID stands for the user's.
var sharedInRun = []string{
	"/run/media", "/run/opengl-driver", "/run/opengl-driver-32", "/run/wrappers", "/run/udev/data", "/run/user/UID/fnm_multishells",
}

// ephemeralFolders returns what a run's /run and /dev/shm start with, and their areas.
func (s *survey) ephemeralFolders(user syscall.Credential, ownFolders []string) (folders tree, areas []area) {
	folders = tree{}
	if info, err := s.lstat("/dev/shm"); err == nil && info.IsDir() {
		folders["/dev/shm"] = entryLike(info)
		areas = append(areas, area{path: "/dev/shm", kind: ephemeral, attributes: restrictions("/dev/shm")})
	}
	if info, err := s.lstat("/run"); err != nil || !info.IsDir() {
		return folders, areas
	}
	areas = append(areas, area{path: "/run", kind: ephemeral, attributes: restrictions("/run") &^ unix.MOUNT_ATTR_RDONLY})
	entries, _ := os.ReadDir("/run")
	for _, found := range entries {
		if found.Type() != fs.ModeSymlink {
			continue
		}
		if target, err := os.Readlink("/run/" + found.Name()); err == nil { // such as NixOS's current-system
			folders["/run/"+found.Name()] = entry{mode: unix.S_IFLNK, content: target}
		}
	}
	for _, path := range append([]string{"/run", "/run/user"}, ownFolders...) {
		folders[path] = entry{mode: unix.S_IFDIR | 0o755}
	}
	uid := strconv.Itoa(int(user.Uid))
	folders["/run/lock"] = entry{mode: unix.S_IFDIR | unix.S_ISVTX | 0o777}
	folders["/run/user/"+uid] = entry{mode: unix.S_IFDIR | 0o700, uid: user.Uid, gid: user.Gid}
	for _, path := range sharedInRun {
		path = strings.Replace(path, "UID", uid, 1)
		if info, err := s.lstat(path); err == nil && info.IsDir() && s.resolve(path) == path {
			areas = append(areas, area{path: path, kind: readOnly})
		}
	}
	return folders, areas
}

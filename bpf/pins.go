package bpf

import (
	"crypto/sha256"
	"errors"
	"fmt"
	"io"
	"io/fs"
	"os"
	"path/filepath"
	"slices"
	"strings"

	"github.com/cilium/ebpf"
	"github.com/cilium/ebpf/btf"
	"golang.org/x/sys/unix"
)

// pinFolders are the folders in an instance's bpffs. Each build has its own, named after its programs.
// That holds its maps, the links on the runs' cgroup, and a folder of links for each top-level cgroup with attachments.
type pinFolders struct {
	own     string
	earlier []string
}

// HasPins reports whether hooks may be pinned at a path. None are after a reboot.
func HasPins(path string) bool {
	var stat unix.Statfs_t
	return unix.Statfs(path, &stat) == nil && stat.Type == unix.BPF_FS_MAGIC
}

func openPins(pins string) (pinFolders, error) {
	if err := os.MkdirAll(pins, 0o700); err != nil {
		return pinFolders{}, err
	}
	if !HasPins(pins) {
		if err := unix.Mount("bpf", pins, "bpf", unix.MS_NOSUID|unix.MS_NODEV|unix.MS_NOEXEC, "mode=700"); err != nil {
			return pinFolders{}, fmt.Errorf("mount a bpffs at %s: %w", pins, err)
		}
	}
	sum := sha256.Sum256(_HooksBytes)
	own := filepath.Join(pins, fmt.Sprintf("%x", sum[:8]))
	earlier := slices.DeleteFunc(foldersIn(pins), func(folder string) bool { return folder == own })
	return pinFolders{own, earlier}, os.MkdirAll(own, 0o700)
}

func (p pinFolders) all() []string { return append([]string{p.own}, p.earlier...) }

// isEmpty reports whether this build has no pins, not even any that takeMaps has taken.
func (p pinFolders) isEmpty() bool {
	entries, err := os.ReadDir(p.own)
	return err == nil && len(entries) == 0
}

func foldersIn(parent string) (folders []string) {
	entries, _ := os.ReadDir(parent)
	for _, entry := range entries {
		if entry.IsDir() {
			folders = append(folders, filepath.Join(parent, entry.Name()))
		}
	}
	return folders
}

func exists(path string) bool {
	_, err := os.Stat(path)
	return err == nil
}

// findEarlier returns the path at which an earlier build has a pin, or "".
func (p pinFolders) findEarlier(name string) string {
	for _, folder := range p.earlier {
		if path := filepath.Join(folder, name); exists(path) {
			return path
		}
	}
	return ""
}

// takeMaps adds a digest of its layout to each map's name, and takes the earlier builds' maps of those names.
// So a map is kept if it has not changed, and is never read with another layout.
func (p pinFolders) takeMaps(spec *ebpf.CollectionSpec) error {
	for name, m := range spec.Maps {
		if m.Pinning != ebpf.PinByName {
			continue
		}
		digest := sha256.New()
		fmt.Fprint(digest, m.Type, m.MaxEntries, m.Flags)
		describe(digest, m.Key)
		describe(digest, m.Value)
		if m.Type == ebpf.RingBuf { // its records have no type
			digest.Write([]byte(p.own))
		}
		m.Name = fmt.Sprintf("%s-%x", name, digest.Sum(nil)[:4])
		earlier, own := p.findEarlier(m.Name), filepath.Join(p.own, m.Name)
		if earlier == "" || exists(own) {
			continue
		}
		if err := os.Rename(earlier, own); err != nil {
			return err
		}
	}
	return p.emptyEarlier(hooksMapPermits, "grants") // its name before maps had digests
}

// describe writes the sizes, names and offsets in a type.
func describe(w io.Writer, t btf.Type) {
	if t == nil {
		return
	}
	size, _ := btf.Sizeof(t)
	fmt.Fprint(w, "(", size)
	switch t := btf.UnderlyingType(t).(type) {
	case *btf.Struct:
		for _, member := range t.Members {
			fmt.Fprint(w, member.Name, member.Offset)
			describe(w, member.Type)
		}
	case *btf.Array:
		describe(w, t.Type)
	}
	fmt.Fprint(w, ")")
}

// earlierMaps returns the pins of a map that takeMaps has left behind.
func (p pinFolders) earlierMaps(name string) (pins []string) {
	for _, folder := range p.earlier {
		entries, _ := os.ReadDir(folder)
		for _, entry := range entries {
			if plain, _, _ := strings.Cut(entry.Name(), "-"); plain == name {
				pins = append(pins, filepath.Join(folder, entry.Name()))
			}
		}
	}
	return pins
}

func (p pinFolders) wasLeft(name string) bool { return len(p.earlierMaps(name)) > 0 }

// emptyEarlier removes the entries of maps that are left behind, with keys of any size.
// Without its permit, a direct connection that this build cannot revoke carries nothing more.
func (p pinFolders) emptyEarlier(names ...string) error {
	for _, name := range names {
		for _, pin := range p.earlierMaps(name) {
			if err := emptyMap(pin); err != nil {
				return fmt.Errorf("empty %s: %w", pin, err)
			}
		}
	}
	return nil
}

func emptyMap(pin string) error {
	m, err := ebpf.LoadPinnedMap(pin, nil)
	if err != nil {
		return err
	}
	defer m.Close()
	for {
		key, err := m.NextKeyBytes(nil)
		if key == nil {
			return err
		}
		if err := m.Delete(key); err != nil {
			return err
		}
	}
}

// removeEarlier removes the pins, but not the folders, that earlier builds have in a folder of theirs.
func (p pinFolders) removeEarlier(folder string) error {
	for _, build := range p.earlier {
		entries, _ := os.ReadDir(filepath.Join(build, folder))
		for _, entry := range slices.DeleteFunc(entries, fs.DirEntry.IsDir) {
			if err := os.Remove(filepath.Join(build, folder, entry.Name())); err != nil {
				return err
			}
		}
		_ = os.Remove(filepath.Join(build, folder)) // these fail while a workload has links in them
		_ = os.Remove(build)
	}
	return nil
}

// UnpinFromRuns removes the links that were on the runs' cgroup, after something has removed that. The next one then gets its own.
func UnpinFromRuns(pins string) error {
	for _, build := range foldersIn(pins) {
		entries, _ := os.ReadDir(build)
		for _, entry := range entries {
			if !strings.HasPrefix(entry.Name(), "link_") {
				continue
			}
			if err := os.Remove(filepath.Join(build, entry.Name())); err != nil {
				return err
			}
		}
	}
	return nil
}

// Unpin removes the pins, and with them every hook that no process holds. This
// opens the cgroup, so end its processes first.
func Unpin(pins string) error {
	if HasPins(pins) {
		// A copy of the mount in another namespace would keep the pins.
		for _, folder := range foldersIn(pins) {
			if err := os.RemoveAll(folder); err != nil {
				return err
			}
		}
		if err := unix.Unmount(pins, unix.MNT_DETACH); err != nil {
			return fmt.Errorf("unmount %s: %w", pins, err)
		}
	}
	if err := os.Remove(pins); !errors.Is(err, fs.ErrNotExist) {
		return err
	}
	return nil
}

// Package cgroup makes and removes cgroups of the v2 hierarchy. It is not part
// of the module's Go API.
package cgroup

import (
	"errors"
	"fmt"
	"io/fs"
	"os"
	"path/filepath"
	"time"

	"github.com/prometheus/procfs"
	"golang.org/x/sys/unix"
)

// Group is the folder of a cgroup.
type Group string

// Root finds the cgroup2 mount, which hybrid hosts have below /sys/fs/cgroup.
func Root() (Group, error) {
	mounts, err := procfs.GetMounts()
	if err != nil {
		return "", err
	}
	for _, mount := range mounts {
		if _, readOnly := mount.Options["ro"]; mount.FSType == "cgroup2" && !readOnly {
			return Group(mount.MountPoint), nil
		}
	}
	return "", errors.New("no writable cgroup2 file system is mounted; try: mount -t cgroup2 none /sys/fs/cgroup")
}

// Child names a cgroup below g.
func (g Group) Child(name string) Group { return Group(filepath.Join(string(g), name)) }

// Create makes the cgroup and its parents, if they are missing.
func (g Group) Create() error { return os.MkdirAll(string(g), 0o755) }

// Open returns the descriptor that starts a process inside the cgroup.
func (g Group) Open() (*os.File, error) { return os.Open(string(g)) }

// ID returns the number by which the kernel knows the cgroup.
func (g Group) ID() (uint64, error) {
	var stat unix.Stat_t
	err := unix.Stat(string(g), &stat)
	return stat.Ino, err
}

// Children lists the names of the cgroups right below g.
func (g Group) Children() []string {
	entries, _ := os.ReadDir(string(g))
	var names []string
	for _, entry := range entries {
		if entry.IsDir() {
			names = append(names, entry.Name())
		}
	}
	return names
}

// CheckKill fails on a kernel where Destroy cannot work.
func (g Group) CheckKill() error {
	if _, err := os.Stat(string(g.Child("cgroup.kill"))); err != nil {
		return fmt.Errorf("this kernel cannot kill a cgroup: %w", err)
	}
	return nil
}

// Kill sends SIGKILL to every process in and below the cgroup, if that exists.
func (g Group) Kill() error {
	if err := os.WriteFile(filepath.Join(string(g), "cgroup.kill"), []byte("1"), 0); !errors.Is(err, fs.ErrNotExist) {
		return err
	}
	return nil
}

// Destroy kills every process in and below the cgroup, and removes it once they are gone.
func (g Group) Destroy() error {
	err := g.Kill()
	if err != nil {
		return err
	}
	deadline := time.Now().Add(10 * time.Second)
	for pause := 100 * time.Microsecond; ; pause = min(2*pause, 50*time.Millisecond) {
		if err = g.Remove(); !errors.Is(err, unix.EBUSY) || time.Now().After(deadline) {
			return err
		}
		_ = unix.Nanosleep(new(unix.NsecToTimespec(int64(pause))), nil) // time.Sleep takes at least a millisecond
	}
}

// Remove removes g and the cgroups below it, if they exist. It fails for one that has a process.
func (g Group) Remove() error {
	for _, name := range g.Children() {
		if err := g.Child(name).Remove(); err != nil {
			return err
		}
	}
	if err := unix.Rmdir(string(g)); err != nil && !errors.Is(err, unix.ENOENT) {
		return fmt.Errorf("remove cgroup %s: %w", g, err)
	}
	return nil
}

package cgroup

import (
	"encoding/binary"
	"fmt"
	"os"
	"path/filepath"
	"strconv"
	"strings"

	"golang.org/x/sys/unix"
)

// Named returns the cgroup below the root g that the text of a /proc/PID/cgroup names.
func (g Group) Named(cgroups []byte) Group {
	_, rest, _ := strings.Cut("\n"+string(cgroups), "\n0::")
	return g.Child(strings.TrimSuffix(rest, "\n"))
}

// Of returns the cgroup of a process, below the root g.
func (g Group) Of(pid int) (Group, error) {
	cgroups, err := os.ReadFile(fmt.Sprintf("/proc/%d/cgroup", pid))
	if err != nil {
		return "", fmt.Errorf("find the cgroup of process %d: %w", pid, err)
	}
	return g.Named(cgroups), nil
}

// Holds reports whether other is g, or below it.
func (g Group) Holds(other Group) bool { return strings.HasPrefix(string(other)+"/", string(g)+"/") }

// Tree returns g and the cgroups below it.
func (g Group) Tree() []Group {
	tree := []Group{g}
	for _, name := range g.Children() {
		tree = append(tree, g.Child(name).Tree()...)
	}
	return tree
}

// Processes returns those right in g.
func (g Group) Processes() []int { return g.listed("cgroup.procs") }

// Threads returns those right in g.
func (g Group) Threads() []int { return g.listed("cgroup.threads") }

func (g Group) listed(file string) (ids []int) {
	listed, _ := os.ReadFile(filepath.Join(string(g), file))
	for field := range strings.FieldsSeq(string(listed)) {
		if id, err := strconv.Atoi(field); err == nil && id > 0 {
			ids = append(ids, id)
		}
	}
	return ids
}

// OpenRoot opens the root folder of the first process in g, with O_PATH.
func (g Group) OpenRoot() (*os.File, error) {
	for _, pid := range g.Processes() {
		if root, err := os.OpenFile(fmt.Sprintf("/proc/%d/root", pid), unix.O_PATH|unix.O_DIRECTORY, 0); err == nil {
			return root, nil
		}
	}
	return nil, fmt.Errorf("no process is in %s", g)
}

// ByID returns the cgroup below the root g that has an id. It needs root.
func (g Group) ByID(id uint64) (Group, error) {
	const kernfsHandle = 0xfe // FILEID_KERNFS
	mount, err := g.Open()
	if err != nil {
		return "", err
	}
	defer mount.Close()
	handle := unix.NewFileHandle(kernfsHandle, binary.NativeEndian.AppendUint64(nil, id))
	found, err := unix.OpenByHandleAt(int(mount.Fd()), handle, unix.O_PATH|unix.O_CLOEXEC)
	if err != nil {
		return "", fmt.Errorf("find the cgroup %d: %w", id, err)
	}
	defer unix.Close(found)
	path, err := os.Readlink(fmt.Sprint("/proc/self/fd/", found))
	return Group(path), err
}

// NamesTo returns the names that lead from g to a cgroup that it holds.
func (g Group) NamesTo(below Group) []string {
	return strings.FieldsFunc(strings.TrimPrefix(string(below), string(g)), func(r rune) bool { return r == '/' })
}

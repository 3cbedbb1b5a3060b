package cgroup

import (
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

// Tree returns g and the cgroups below it, to a depth.
func (g Group) Tree(depth int) []Group {
	tree := []Group{g}
	for _, name := range g.Children() {
		if depth > 0 {
			tree = append(tree, g.Child(name).Tree(depth-1)...)
		}
	}
	return tree
}

// Processes returns those right in g.
func (g Group) Processes() (pids []int) {
	listed, _ := os.ReadFile(filepath.Join(string(g), "cgroup.procs"))
	for field := range strings.FieldsSeq(string(listed)) {
		if pid, err := strconv.Atoi(field); err == nil && pid > 0 {
			pids = append(pids, pid)
		}
	}
	return pids
}

const (
	// mark is the extended attribute that tells every instance that a cgroup is attached to a sandbox.
	// Anyone can read a "security." attribute, but to remove it takes CAP_SYS_ADMIN, even for the cgroup's owner.
	mark = "security.openshell.attached"
	// earlierMark is on the workloads that an earlier version attached, which outlive an upgrade.
	earlierMark = "user.openshell.attached"
)

// Mark records that the cgroup is attached. That lasts as long as the cgroup, or until Unmark.
func (g Group) Mark() error { return unix.Setxattr(string(g), mark, []byte("1"), 0) }

// Unmark removes the mark, if the cgroup still exists and has it.
func (g Group) Unmark() {
	_ = unix.Removexattr(string(g), mark)
	_ = unix.Removexattr(string(g), earlierMark)
}

// IsMarked reports whether g itself has the mark.
func (g Group) IsMarked() bool {
	_, err := unix.Getxattr(string(g), mark, nil)
	if err != nil {
		_, err = unix.Getxattr(string(g), earlierMark, nil)
	}
	return err == nil
}

// MarkedAbove returns g or a cgroup above it that is marked, or "".
func (g Group) MarkedAbove() Group {
	for ; len(g) > 1; g = Group(filepath.Dir(string(g))) {
		if g.IsMarked() {
			return g
		}
	}
	return ""
}

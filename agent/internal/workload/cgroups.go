package workload

import (
	"errors"
	"fmt"
	"os"
	"path/filepath"
	"strings"
	"unicode"
	"unicode/utf8"

	"golang.org/x/sys/unix"

	"github.com/openshell/openshell/agent/internal/dns"
	"github.com/openshell/openshell/internal/cgroup"
	"github.com/openshell/openshell/internal/instance"
)

// maxDepth leaves the hooks, which look 31 levels down, room for those above a cgroup namespace.
const maxDepth = 16

// whyNotAttachable looks at paths alone, which must hold no links.
func whyNotAttachable(root, target, ofAgent, ofCaller cgroup.Group) error {
	switch {
	case target == root:
		return errors.New("that is the root cgroup, which holds the whole machine")
	case !root.Holds(target):
		return fmt.Errorf("it is not below the cgroup2 mount, %s", root)
	case len(root.NamesTo(target)) > maxDepth:
		return fmt.Errorf("it is more than %d levels deep", maxDepth)
	case !utf8.ValidString(string(target)) || strings.ContainsFunc(string(target), unicode.IsControl):
		return errors.New("its path is not plain text")
	case target.Holds(ofAgent):
		return errors.New("it holds the agent itself")
	case target.Holds(ofCaller):
		return errors.New("it holds this command, and so probably your shell")
	case instance.OwnsCgroup(string(target)):
		return errors.New("it belongs to openshell's own runs")
	}
	return nil
}

// findWorkload returns the cgroup that a path names, which need not exist.
func findWorkload(root cgroup.Group, path string, callerPID int) (cgroup.Group, error) {
	target := cgroup.Group(filepath.Clean(path))
	if resolved, err := filepath.EvalSymlinks(path); err == nil {
		target = cgroup.Group(resolved)
	}
	if _, err := os.Stat(string(target)); err == nil && !target.IsCgroup() {
		return "", errors.New("it is not the folder of a cgroup, version 2")
	}
	ofAgent, err := root.Of(os.Getpid())
	if err != nil {
		return "", err
	}
	ofCaller, err := root.Of(callerPID)
	if err != nil {
		return "", err
	}
	return target, whyNotAttachable(root, target, ofAgent, ofCaller)
}

// overlapOf returns a cgroup at, above or below an attachment's that some instance has attached, or "".
func overlapOf(a *attachment) cgroup.Group {
	for _, other := range a.top.Marked() {
		if other.Holds(a.cgroup) || a.cgroup.Holds(other) {
			return other
		}
	}
	return ""
}

func processesOf(workload cgroup.Group) (pids []int) {
	for _, group := range workload.Tree() {
		pids = append(pids, group.Processes()...)
	}
	return pids
}

// networksOf returns a path to each network namespace that a workload has processes in, by its inode.
func networksOf(workload cgroup.Group) map[uint64]string {
	paths := map[uint64]string{}
	for _, pid := range processesOf(workload) {
		var stat unix.Stat_t
		if path := fmt.Sprintf("/proc/%d/ns/net", pid); unix.Stat(path, &stat) == nil {
			paths[stat.Ino] = path
		}
	}
	return paths
}

// searchOf returns how a process's resolver completes names.
func searchOf(pid int) dns.Search {
	return unlessSlow(func() dns.Search { return readSearch(pid) })
}

// readSearch reads a process's resolv.conf, which may be a link, a pipe or a device of its own making.
func readSearch(pid int) dns.Search {
	root, err := unix.Open(fmt.Sprintf("/proc/%d/root", pid), unix.O_PATH|unix.O_CLOEXEC, 0)
	if err != nil {
		return dns.Search{}
	}
	defer unix.Close(root)
	found, err := unix.Openat2(root, "etc/resolv.conf", &unix.OpenHow{Flags: unix.O_PATH | unix.O_CLOEXEC, Resolve: unix.RESOLVE_IN_ROOT})
	if err != nil {
		return dns.Search{}
	}
	defer unix.Close(found)
	var stat unix.Stat_t
	if unix.Fstat(found, &stat) != nil || stat.Mode&unix.S_IFMT != unix.S_IFREG || stat.Size == 0 {
		return dns.Search{}
	}
	file, err := os.Open(fmt.Sprint("/proc/self/fd/", found))
	if err != nil {
		return dns.Search{}
	}
	defer file.Close()
	return dns.ReadSearch(file)
}

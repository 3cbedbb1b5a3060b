package workload

import (
	"errors"
	"fmt"
	"io/fs"
	"os"
	"path/filepath"
	"slices"

	"golang.org/x/sys/unix"

	"github.com/openshell/openshell/agent/internal/dns"
	"github.com/openshell/openshell/bpf"
	"github.com/openshell/openshell/internal/cgroup"
	"github.com/openshell/openshell/internal/instance"
)

// whyNotAttachable looks at paths alone, which must hold no links.
func whyNotAttachable(root, target, ofAgent, ofCaller cgroup.Group) error {
	switch {
	case target == root:
		return errors.New("that is the root cgroup, which holds the whole machine")
	case !root.Holds(target):
		return fmt.Errorf("it is not below the cgroup2 mount, %s", root)
	case target.Holds(ofAgent):
		return errors.New("it holds the agent itself")
	case target.Holds(ofCaller):
		return errors.New("it holds this command, and so probably your shell")
	case instance.OwnsCgroup(string(target)):
		return errors.New("it belongs to openshell's own runs")
	}
	return nil
}

func findWorkload(path string, callerPID int) (cgroup.Group, error) {
	root, err := cgroup.Root()
	if err != nil {
		return "", err
	}
	resolved, err := filepath.EvalSymlinks(path)
	if err != nil {
		return "", err
	}
	ofAgent, err := root.Of(os.Getpid())
	if err != nil {
		return "", err
	}
	ofCaller, err := root.Of(callerPID)
	if err != nil {
		return "", err
	}
	target := cgroup.Group(resolved)
	if _, err := os.Stat(string(target.Child("cgroup.controllers"))); err != nil {
		return "", errors.New("it is not the folder of a cgroup, version 2")
	}
	return target, whyNotAttachable(root, target, ofAgent, ofCaller)
}

// findCgroup returns the cgroup that has an id, or "" if it is gone.
func findCgroup(root cgroup.Group, id uint64) (found cgroup.Group, err error) {
	err = filepath.WalkDir(string(root), func(path string, entry fs.DirEntry, err error) error {
		if errors.Is(err, fs.ErrNotExist) {
			return nil
		}
		if err != nil || !entry.IsDir() {
			return err
		}
		if own, _ := cgroup.Group(path).ID(); own == id {
			found = cgroup.Group(path)
			return fs.SkipAll
		}
		return nil
	})
	return found, err
}

// overlapOf returns a cgroup at, above or below a target that some instance has attached, or "".
func overlapOf(target cgroup.Group) cgroup.Group {
	tree := target.Tree(bpf.WorkloadDepth)
	if at := slices.IndexFunc(tree, cgroup.Group.IsMarked); at >= 0 {
		return tree[at]
	}
	return target.MarkedAbove()
}

func processesOf(workload cgroup.Group) (pids []int) {
	for _, group := range workload.Tree(bpf.WorkloadDepth) {
		pids = append(pids, group.Processes()...)
	}
	return pids
}

// searchOf reads a process's resolv.conf, which may be a link, a pipe or a device of its own making.
func searchOf(pid int) dns.Search {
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

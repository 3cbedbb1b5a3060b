package confine

import (
	"io/fs"
	"os"
	"path/filepath"
	"slices"
	"strconv"
	"strings"
	"syscall"

	"github.com/openshell/openshell/internal/osthread"
)

// This file finds the host's Unix sockets, for a kernel on which only a mount can keep a run from them.
// The kernel lists each under the name that its owner gave, which may be relative, or from another namespace.

// socketNames returns the paths in the text of a /proc/net/unix, each once. It leaves out abstract names.
func socketNames(table string) (names []string) {
	const fieldsBeforePath = 7
	for _, line := range strings.Split(table, "\n")[1:] {
		for range fieldsBeforePath {
			_, line, _ = strings.Cut(strings.TrimLeft(line, " "), " ")
		}
		if line != "" && line[0] != '@' {
			names = append(names, line)
		}
	}
	slices.Sort(names)
	return slices.Compact(names)
}

// socketsAt returns the sockets that have some names. Where a name is gone, or is not its socket's only
// one, it returns all sockets in that folder: servers bind a temporary name, and then link or rename it.
func socketsAt(names []string) (paths []string) {
	const maxEntries = 4096
	listed := map[string]bool{}
	for _, name := range names {
		info, err := os.Lstat(name)
		if err == nil && info.Mode().Type() == fs.ModeSocket && info.Sys().(*syscall.Stat_t).Nlink == 1 {
			paths = append(paths, name)
			continue
		}
		parent := filepath.Dir(name)
		if listed[parent] {
			continue
		}
		listed[parent] = true
		folder, err := os.OpenFile(parent, os.O_RDONLY|syscall.O_DIRECTORY, 0)
		if err != nil {
			continue
		}
		entries, _ := folder.ReadDir(maxEntries)
		folder.Close()
		for _, entry := range entries {
			if entry.Type() == fs.ModeSocket {
				paths = append(paths, filepath.Join(parent, entry.Name()))
			}
		}
	}
	return paths
}

func isSocket(path string) bool {
	info, err := os.Lstat(path)
	return err == nil && info.Mode().Type() == fs.ModeSocket
}

// A processGroup is the processes that share their network and mount namespaces, by their folders in /proc.
type processGroup struct {
	network, mounts string
	processes       []string
}

func groupProcesses() (groups []*processGroup, _ error) {
	entries, err := os.ReadDir("/proc")
	byNamespaces := map[string]*processGroup{}
	for _, entry := range entries {
		if _, err := strconv.Atoi(entry.Name()); err != nil {
			continue
		}
		process := "/proc/" + entry.Name()
		network, _ := os.Readlink(process + "/ns/net")
		mounts, err := os.Readlink(process + "/ns/mnt")
		if err != nil { // it has ended
			continue
		}
		group := byNamespaces[network+mounts]
		if group == nil {
			group = &processGroup{network: network, mounts: mounts}
			byNamespaces[network+mounts], groups = group, append(groups, group)
		}
		group.processes = append(group.processes, process)
	}
	return groups, err
}

// socketPaths returns those of some names that are sockets for a process of the group.
func (g *processGroup) socketPaths(names []string) (paths []string) {
	var folders []string
	if slices.ContainsFunc(names, func(name string) bool { return !filepath.IsAbs(name) }) {
		for _, process := range g.processes {
			if folder, err := os.Readlink(process + "/cwd"); err == nil && !slices.Contains(folders, folder) {
				folders = append(folders, folder)
			}
		}
	}
	for _, name := range names {
		if filepath.IsAbs(name) {
			paths = append(paths, name)
			continue
		}
		for _, folder := range folders {
			paths = append(paths, filepath.Join(folder, name))
		}
	}
	return slices.DeleteFunc(paths, func(path string) bool { return !isSocket(g.processes[0] + "/root" + path) })
}

// findHostSockets sets bound and sockets. It runs in the agent's view, whose mounts are given.
func (r *Mounts) findHostSockets(mounts mountTable) error {
	table, err := os.ReadFile("/proc/self/net/unix")
	if err != nil {
		return err
	}
	names := socketNames(string(table))
	r.bound = slices.DeleteFunc(slices.Clone(names), func(name string) bool { return !filepath.IsAbs(name) })
	r.sockets = locate(socketsAt(r.bound), mounts)
	ownNetwork, _ := os.Readlink("/proc/self/ns/net")
	namesIn := map[string][]string{ownNetwork: slices.DeleteFunc(names, func(name string) bool { return filepath.IsAbs(name) && isSocket(name) })}
	groups, err := groupProcesses()
	for _, group := range groups {
		if _, isRead := namesIn[group.network]; !isRead {
			table, _ := os.ReadFile(group.processes[0] + "/net/unix")
			namesIn[group.network] = socketNames(string(table))
		}
		if paths := group.socketPaths(namesIn[group.network]); len(paths) > 0 {
			r.sockets = append(r.sockets, r.locateFor(group.processes[0], paths)...)
		}
	}
	return err
}

// locateFor looks paths up in the mount namespace of a process. It finds none if that has ended.
func (r *Mounts) locateFor(process string, paths []string) (files []hiddenFile) {
	namespace, err := os.Open(process + "/ns/mnt")
	if err != nil {
		return nil
	}
	defer namespace.Close()
	_ = osthread.Run(func() error {
		if err := (View{Namespace: namespace}).enterNamespace(); err != nil {
			return err
		}
		mounts, err := readTable(r.agentProc)
		files = locate(paths, mounts)
		return err
	})
	return files
}

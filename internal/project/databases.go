package project

import (
	"os"
	"path/filepath"
	"slices"
	"strconv"
	"strings"
)

const (
	pidFile = "postmaster.pid"
	// The search near a project's root reads so many folders, and so many entries of each, and tries so many for a pid file.
	maxSearchedFolders = 8
	maxSearchedEntries = 96
	maxTriedFolders    = 128
)

// LiveDatabases returns the data folders of the Postgres servers that run on the host. A run sees
// none of the host's processes, so Postgres there would take such a server for dead, and recover its files.
//
// It finds each server that shares the caller's IPC namespace, and others near the project's root.
func (p Project) LiveDatabases() (folders []string) {
	for _, folder := range slices.Concat(sharedMemoryFolders(), p.nearRoot()) {
		if !slices.Contains(folders, folder) && isLiveDatabase(folder) {
			folders = append(folders, folder)
		}
	}
	return folders
}

// sharedMemoryFolders returns the working directories of the creators of System V shared memory.
// Each Postgres server makes such a segment, and works in its data folder.
func sharedMemoryFolders() (folders []string) {
	const creatorColumn = 4
	table, _ := os.ReadFile("/proc/sysvipc/shm") // a kernel may have none
	seen := map[string]bool{"cpid": true}
	for line := range strings.Lines(string(table)) {
		fields := strings.Fields(line)
		if len(fields) <= creatorColumn || seen[fields[creatorColumn]] {
			continue
		}
		seen[fields[creatorColumn]] = true
		if folder, err := os.Readlink("/proc/" + fields[creatorColumn] + "/cwd"); err == nil {
			folders = append(folders, folder)
		}
	}
	return folders
}

// nearRoot returns the project's first folders, breadth first. Those that are named like a database's are searched first.
func (p Project) nearRoot() []string {
	if p.Root == "" {
		return nil
	}
	found, queue := []string{p.Root}, []string{p.Root}
	for searched := 0; searched < maxSearchedFolders && len(queue) > 0 && len(found) < maxTriedFolders; searched++ {
		below := subfolders(queue[0], maxSearchedEntries)
		queue = queue[1:]
		for _, folder := range below {
			name := strings.ToLower(filepath.Base(folder))
			if name == ".git" || name == "node_modules" {
				continue
			}
			found = append(found, folder)
			if suggestsDatabase(name) {
				queue = slices.Insert(queue, 0, folder)
			} else {
				queue = append(queue, folder)
			}
		}
	}
	return found
}

func suggestsDatabase(name string) bool {
	words := []string{"pg", "postgres", "db", "data", "var", "tmp", "volume", "state", "devenv"}
	return slices.ContainsFunc(words, func(word string) bool { return strings.Contains(name, word) })
}

func isLiveDatabase(folder string) bool {
	first, _, _ := strings.Cut(string(readFile(filepath.Join(folder, pidFile), 32)), "\n")
	pid, err := strconv.Atoi(strings.TrimPrefix(first, "-")) // negative for a server in single-user mode
	if err != nil {
		return false
	}
	// A pid from another namespace, such as an earlier run's, often is that of init or of a kernel thread here.
	arguments, _ := os.ReadFile("/proc/" + strconv.Itoa(pid) + "/cmdline")
	return (pid > 1 && len(arguments) > 0) || hasServer(folder)
}

// hasServer reports whether a Postgres process of any namespace works in a folder.
func hasServer(folder string) bool {
	wanted, err := os.Stat(folder)
	if err != nil {
		return false
	}
	entries, _ := os.ReadDir("/proc")
	return slices.ContainsFunc(entries, func(entry os.DirEntry) bool {
		directory, err := os.Stat("/proc/" + entry.Name() + "/cwd")
		if err != nil || !os.SameFile(directory, wanted) {
			return false
		}
		name, _ := os.ReadFile("/proc/" + entry.Name() + "/comm")
		return strings.HasPrefix(string(name), "post") // postgres or postmaster
	})
}

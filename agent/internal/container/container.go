// Package container finds out what Docker or podman calls the container that a cgroup is.
// Its answers are evidence for a reviewer, and decide nothing.
package container

import (
	"encoding/json"
	"fmt"
	"os"
	"path/filepath"
	"regexp"
	"slices"
	"strings"
	"sync"

	"github.com/prometheus/procfs"

	"github.com/openshell/openshell/internal/cgroup"
	"github.com/openshell/openshell/internal/text"
)

// Both runtimes have the container's id in the name of its cgroup, with either cgroup driver.
var idInPath = sync.OnceValue(func() *regexp.Regexp { return regexp.MustCompile(`\b[0-9a-f]{64}\b`) })

// A container has a name and an image as far as its runtime's files tell.
type container struct{ id, name, image string }

// Describe returns printable text such as "db (image postgres:17)", or "" for a cgroup that is no container's.
func Describe(group cgroup.Group) string {
	id := idInPath().FindString(string(group))
	if id == "" {
		return ""
	}
	c := container{id: id}
	if monitor, ok := monitorOf(group); ok {
		arguments, _ := monitor.CmdLine()
		folder, _ := monitor.Cwd()
		c.readPodman(arguments)
		c.readDocker(folder)
	}
	return c.String()
}

func (c *container) String() string {
	const shortID = 12
	described := c.id[:shortID]
	if c.name != "" {
		described = fmt.Sprintf("%.100s", c.name)
	}
	if c.image != "" {
		described += fmt.Sprintf(" (image %.200s)", c.image)
	}
	return text.Printable(described)
}

// monitorOf returns the runtime's process that has started a container. It must be root's, with the
// host's files, or a workload could choose which files the agent reads.
func monitorOf(group cgroup.Group) (procfs.Proc, bool) {
	const maxTried = 16
	pids := group.Processes()
	for _, pid := range pids[:min(len(pids), maxTried)] {
		if parent, err := parentOf(pid); err == nil && isRootsOnHost(parent) {
			return parent, true
		}
	}
	return procfs.Proc{}, false
}

func parentOf(pid int) (procfs.Proc, error) {
	process, err := procfs.NewProc(pid)
	if err != nil {
		return process, err
	}
	stat, err := process.Stat()
	if err != nil {
		return process, err
	}
	return procfs.NewProc(stat.PPID)
}

func isRootsOnHost(process procfs.Proc) bool {
	status, err := process.NewStatus()
	if err != nil || status.UIDs != [4]uint64{} {
		return false
	}
	own, _ := os.Stat("/")
	its, err := os.Stat(fmt.Sprintf("/proc/%d/root", process.PID))
	return err == nil && os.SameFile(own, its)
}

// readPodman takes the arguments of conmon. Its bundle is STORE/ID/userdata, and the store has a list of its containers.
func (c *container) readPodman(arguments []string) {
	valueOf := func(flag string) string {
		if at := slices.Index(arguments, flag); at >= 0 && at+1 < len(arguments) {
			return arguments[at+1]
		}
		return ""
	}
	if valueOf("-c") != c.id {
		return
	}
	c.name = valueOf("-n")
	type listed struct{ ID, Metadata string }
	store, _, _ := strings.Cut(valueOf("-b"), c.id)
	for _, list := range []string{"containers.json", "volatile-containers.json"} {
		for _, stored := range readJSON[[]listed](filepath.Join(store, list)) {
			var metadata struct {
				Image string `json:"image-name"`
			}
			if stored.ID == c.id && json.Unmarshal([]byte(stored.Metadata), &metadata) == nil {
				c.image = metadata.Image
			}
		}
	}
}

// readDocker takes the working directory of containerd's shim, which is the container's bundle.
// The files that are mounted from the folder with the container's id lie beside Docker's record of it.
func (c *container) readDocker(bundle string) {
	type mount struct{ Source string }
	type record struct {
		Name   string
		Config struct{ Image string }
	}
	if filepath.Base(bundle) != c.id {
		return
	}
	for _, m := range readJSON[struct{ Mounts []mount }](filepath.Join(bundle, "config.json")).Mounts {
		if folder := filepath.Dir(m.Source); filepath.Base(folder) == c.id {
			stored := readJSON[record](filepath.Join(folder, "config.v2.json"))
			c.name, c.image = strings.TrimPrefix(stored.Name, "/"), stored.Config.Image
			return
		}
	}
}

// readJSON returns the zero value for a file that is missing, or has another form.
func readJSON[T any](path string) (value T) {
	if content, err := os.ReadFile(path); err == nil {
		_ = json.Unmarshal(content, &value)
	}
	return value
}

package agent

import (
	"fmt"
	"os"
	"regexp"
	"strconv"

	"github.com/prometheus/procfs"
	"golang.org/x/sys/unix"
)

// limitsOf returns a caller's resource limits, so that the command gets neither the agent's nor more than the caller has.
func limitsOf(pid int) map[int]unix.Rlimit {
	limits := readLimits(pid)
	// Go's runtime has raised the caller's soft limit on descriptors. Its parent has the one that the user set.
	process, _ := procfs.NewProc(pid)
	stat, _ := process.Stat()
	if parents, known := readLimits(stat.PPID)[unix.RLIMIT_NOFILE]; known && len(limits) > 0 {
		own := limits[unix.RLIMIT_NOFILE]
		limits[unix.RLIMIT_NOFILE] = unix.Rlimit{Cur: min(own.Cur, parents.Cur), Max: own.Max}
	}
	return limits
}

// The lines are in the order of the resources' numbers.
var limitLine = regexp.MustCompile(`(?m)^Max [a-z ]+? +(\d+|unlimited) +(\d+|unlimited)`)

// readLimits does not use prlimit, which needs a capability that containers often lack.
func readLimits(pid int) map[int]unix.Rlimit {
	value := func(text string) uint64 {
		if n, err := strconv.ParseUint(text, 10, 64); err == nil {
			return n
		}
		return unix.RLIM_INFINITY
	}
	table, _ := os.ReadFile(fmt.Sprintf("/proc/%d/limits", pid))
	limits := map[int]unix.Rlimit{}
	for resource, line := range limitLine.FindAllStringSubmatch(string(table), -1) {
		limits[resource] = unix.Rlimit{Cur: value(line[1]), Max: value(line[2])}
	}
	return limits
}

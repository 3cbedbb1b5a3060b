package caller

import (
	"fmt"
	"os"
	"regexp"
	"strconv"

	"golang.org/x/sys/unix"
)

func (c *Caller) readRlimits() error {
	// prlimit would need a capability that containers often lack.
	table, err := c.dir.ReadFile("limits")
	if err != nil {
		return err
	}
	limits := parseRlimits(table)
	// Go's runtime has raised the caller's soft limit on descriptors. Its parent has the one that the user set.
	parentsTable, _ := os.ReadFile(fmt.Sprintf("/proc/%d/limits", c.status.number("PPid", 10)))
	if parents, known := parseRlimits(string(parentsTable))[unix.RLIMIT_NOFILE]; known {
		own := limits[unix.RLIMIT_NOFILE]
		limits[unix.RLIMIT_NOFILE] = unix.Rlimit{Cur: min(own.Cur, parents.Cur), Max: own.Max}
	}
	c.Inherited.Rlimits = limits
	return nil
}

// The lines are in the order of the resources' numbers.
var rlimitLine = regexp.MustCompile(`(?m)^Max [a-z ]+? +(\d+|unlimited) +(\d+|unlimited)`)

func parseRlimits(table string) map[int]unix.Rlimit {
	value := func(text string) uint64 {
		if n, err := strconv.ParseUint(text, 10, 64); err == nil {
			return n
		}
		return unix.RLIM_INFINITY
	}
	limits := map[int]unix.Rlimit{}
	for resource, line := range rlimitLine.FindAllStringSubmatch(table, -1) {
		limits[resource] = unix.Rlimit{Cur: value(line[1]), Max: value(line[2])}
	}
	return limits
}

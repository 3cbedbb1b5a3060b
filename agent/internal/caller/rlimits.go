package caller

import (
	"fmt"
	"os"
	"strconv"
	"strings"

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

// parseRlimits reads the table in /proc/PID/limits. Its rows are in the order of the resources' numbers.
func parseRlimits(table string) map[int]unix.Rlimit {
	const nameColumns = 25
	value := func(text string) uint64 {
		if n, err := strconv.ParseUint(text, 10, 64); err == nil {
			return n
		}
		return unix.RLIM_INFINITY
	}
	limits := map[int]unix.Rlimit{}
	for resource, row := range strings.Split(strings.TrimSpace(table), "\n")[1:] {
		values := strings.Fields(row[nameColumns:])
		limits[resource] = unix.Rlimit{Cur: value(values[0]), Max: value(values[1])}
	}
	return limits
}

package cgroup

import (
	"fmt"
	"maps"
	"math"
	"os"
	"path/filepath"
	"slices"
	"strconv"
	"strings"
)

// Limits are the values of a cgroup's files that restrict its processes.
type Limits map[limitKey]string

// A limitKey names one value. In io.max, the line "8:0 rbps=1024" has the prefix "8:0 rbps=".
type limitKey struct{ file, prefix string }

// LimitsBelow returns the strictest of the limits of g and of its ancestors below root.
func (g Group) LimitsBelow(root Group) (Limits, error) {
	limits := Limits{}
	for level := g; level != root && root.Holds(level); level = level.parent() {
		entries, err := os.ReadDir(string(level))
		if err != nil {
			return nil, err
		}
		for _, entry := range entries {
			if entry.IsDir() || !isLimit(entry.Name()) {
				continue
			}
			if err := limits.read(level, entry.Name()); err != nil {
				return nil, err
			}
		}
	}
	return limits, nil
}

func (g Group) parent() Group { return Group(filepath.Dir(string(g))) }

func isLimit(file string) bool {
	return strings.HasSuffix(file, ".max") || strings.HasSuffix(file, ".high") || isCpuset(file) || file == "cpu.weight"
}

func isCpuset(file string) bool { return file == "cpuset.cpus" || file == "cpuset.mems" }

// read adds one file of a cgroup. Those of its descendants have been read before.
func (l Limits) read(g Group, file string) error {
	text, err := g.read(file)
	if err != nil || text == "" {
		return err
	}
	switch {
	case isCpuset(file):
		key := limitKey{file: file}
		if _, known := l[key]; !known {
			l[key], err = g.read(file + ".effective") // the kernel has narrowed it to what the ancestors have
		}
	case file == "cpu.max":
		l.lower(limitKey{file: file}, text)
	case file == "cpu.weight":
		const usual = 100
		if weight := amount(text); weight < usual {
			l.lower(limitKey{file: file}, fmt.Sprint(max(weight, 1))) // an idle cgroup shows 0, which cannot be set
		}
	default:
		for line := range strings.SplitSeq(text, "\n") {
			l.readLine(file, line)
		}
	}
	return err
}

// readLine takes "VALUE", "DEVICE VALUE" or "DEVICE NAME=VALUE...".
func (l Limits) readLine(file, line string) {
	device, values := "", strings.Fields(line)
	if len(values) > 1 {
		device, values = values[0]+" ", values[1:]
	}
	for _, value := range values {
		start := strings.Index(value, "=") + 1
		l.lower(limitKey{file, device + value[:start]}, value[start:])
	}
}

func (l Limits) lower(key limitKey, value string) {
	if amount(value) < amount(l[key]) {
		l[key] = value
	}
}

// amount orders values. It takes a number, or the "QUOTA PERIOD" of cpu.max. Anything else is no limit.
func amount(value string) float64 {
	const unlimited = 1 << 62 // hugetlb writes "max" as a number above this
	number, period, _ := strings.Cut(value, " ")
	n, err := strconv.ParseFloat(number, 64)
	if err != nil || n > unlimited {
		return math.Inf(1)
	}
	if divisor, err := strconv.ParseFloat(period, 64); err == nil {
		return n / divisor
	}
	return n
}

// SetLimits writes limits to g. It enables their controllers in each cgroup from root down.
func (g Group) SetLimits(root Group, limits Limits) error {
	controllers := map[string]bool{}
	for key := range limits {
		controller, _, _ := strings.Cut(key.file, ".")
		controllers[controller] = true
	}
	for _, controller := range slices.Sorted(maps.Keys(controllers)) {
		if err := g.enable(root, controller); err != nil {
			return err
		}
	}
	for key, value := range limits {
		if err := g.write(key.file, key.prefix+value); err != nil {
			return err
		}
	}
	return nil
}

// enable gives g the files of a controller that root already passes on.
func (g Group) enable(root Group, controller string) error {
	parent := g.parent()
	if parent == root {
		return nil
	}
	if err := parent.enable(root, controller); err != nil {
		return err
	}
	return parent.write("cgroup.subtree_control", "+"+controller)
}

func (g Group) read(file string) (string, error) {
	text, err := os.ReadFile(string(g.Child(file)))
	return strings.TrimSpace(string(text)), err
}

func (g Group) write(file, value string) error {
	if err := os.WriteFile(string(g.Child(file)), []byte(value), 0); err != nil {
		return fmt.Errorf("set %q: %w", value, err)
	}
	return nil
}

// Package systemd relates units to their cgroups, and keeps an attached unit from starting before its hooks.
// It is not part of the module's Go API.
package systemd

import (
	"context"
	"fmt"
	"os"
	"os/exec"
	"path"
	"slices"
	"strings"
)

// IsRunning reports whether systemd manages this machine.
func IsRunning() bool {
	_, err := os.Stat("/run/systemd/system")
	return err == nil
}

func systemctl(ctx context.Context, args ...string) (string, error) {
	var complaint strings.Builder
	cmd := exec.CommandContext(ctx, "systemctl", args...)
	cmd.Stderr = &complaint
	output, err := cmd.Output()
	if err != nil {
		return "", fmt.Errorf("systemctl %s: %w %s", args[0], err, strings.TrimSpace(complaint.String()))
	}
	return string(output), nil
}

// CgroupOf returns the path that a unit's cgroup has below the root, or will have when the unit starts.
func CgroupOf(ctx context.Context, unit string) (string, error) {
	shown, err := systemctl(ctx, "show", "--property=Id,LoadState,Slice,ControlGroup", "--", unit)
	if err != nil {
		return "", err
	}
	properties := map[string]string{}
	for line := range strings.Lines(shown) {
		name, value, _ := strings.Cut(strings.TrimSuffix(line, "\n"), "=")
		properties[name] = value
	}
	id := properties["Id"]
	switch {
	case properties["ControlGroup"] != "":
		return properties["ControlGroup"], nil
	case properties["LoadState"] != "loaded":
		return "", fmt.Errorf("systemd has no unit %s", unit)
	case !isSlice(id) && path.Ext(id) != ".service":
		return "", fmt.Errorf("%s has no cgroup; name a service or a slice", id)
	}
	return path.Join("/", pathOfSlice(properties["Slice"]), escape(id)), nil
}

func isSlice(name string) bool { return path.Ext(name) == ".slice" }

// pathOfSlice returns a.slice/a-b.slice for a-b.slice, and "" for the root.
func pathOfSlice(slice string) (whole string) {
	if slice == "-.slice" || slice == "" {
		return ""
	}
	parts := strings.Split(strings.TrimSuffix(slice, ".slice"), "-")
	for i := range parts {
		whole = path.Join(whole, escape(strings.Join(parts[:i+1], "-")+".slice"))
	}
	return whole
}

// escape returns the name of a unit's cgroup. systemd puts _ before one that could be taken for a file of the kernel's.
func escape(unit string) string {
	controllers := []string{"cpu", "cpuacct", "cpuset", "io", "blkio", "memory", "devices", "pids",
		"bpf-firewall", "bpf-devices", "bpf-foreign", "bpf-socket-bind", "bpf-restrict-network-interfaces"}
	isReserved := slices.ContainsFunc([]string{"_", ".", "cgroup."}, func(start string) bool { return strings.HasPrefix(unit, start) })
	if isReserved || slices.Contains(controllers, strings.TrimSuffix(unit, path.Ext(unit))) {
		return "_" + unit
	}
	return unit
}

// Unit is a unit of the system's manager. The zero value is none.
type Unit struct {
	Name string
	// Slice is the one that it is in, or empty at the top.
	Slice string
}

// UnitOf returns the unit whose start makes a cgroup, given the names that lead to that from the root.
func UnitOf(names []string) (unit Unit) {
	for _, name := range names {
		if unit.Name != "" && !isSlice(unit.Name) || !slices.Contains([]string{".slice", ".service", ".scope"}, path.Ext(name)) {
			break
		}
		unit = Unit{Name: strings.TrimPrefix(name, "_"), Slice: unit.Name}
	}
	return unit
}

// IsInNoSlice reports whether a service or scope has a top-level cgroup.
func (u Unit) IsInNoSlice() bool { return u.Name != "" && u.Slice == "" && !isSlice(u.Name) }

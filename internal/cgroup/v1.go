package cgroup

import (
	"fmt"
	"path/filepath"
	"slices"
	"strings"

	"github.com/moby/sys/mountinfo"
)

// V1Differences compares two texts of /proc/PID/cgroup. It returns the folders of the v1 cgroups
// that only the first has, in the hierarchies that have a controller.
func V1Differences(theirs, ours string) (folders []string, err error) {
	var mounts []*mountinfo.Info
	shared := strings.Split(ours, "\n")
	for line := range strings.SplitSeq(theirs, "\n") {
		fields := strings.SplitN(line, ":", 3)
		if len(fields) < 3 || fields[1] == "" || strings.HasPrefix(fields[1], "name=") || slices.Contains(shared, line) {
			continue
		}
		if mounts == nil {
			if mounts, err = mountinfo.GetMounts(mountinfo.FSTypeFilter("cgroup")); err != nil {
				return nil, err
			}
		}
		controller, _, _ := strings.Cut(fields[1], ",")
		folder, err := findV1(mounts, controller, fields[2])
		if err != nil {
			return nil, err
		}
		folders = append(folders, folder)
	}
	return folders, nil
}

func findV1(mounts []*mountinfo.Info, controller, path string) (string, error) {
	for _, mount := range mounts {
		if !slices.Contains(strings.Split(mount.VFSOptions, ","), controller) {
			continue
		}
		// A cgroup outside this process's cgroup namespace has a path that starts with "/..".
		below, err := filepath.Rel(mount.Root, path)
		if err == nil && filepath.IsLocal(below) && path == filepath.Clean(path) {
			return filepath.Join(mount.Mountpoint, below), nil
		}
	}
	return "", fmt.Errorf("%s:%s is not mounted", controller, path)
}

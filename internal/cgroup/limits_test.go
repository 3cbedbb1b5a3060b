package cgroup

import (
	"maps"
	"os"
	"path/filepath"
	"testing"

	"github.com/moby/sys/mountinfo"
)

func TestTheStrictestLimitOfEachKindCounts(t *testing.T) {
	root := Group(t.TempDir())
	for path, content := range map[string]string{
		"pids.max":                    "5", // the root's hold for runs anyway
		"slice/pids.max":              "100",
		"slice/unit/pids.max":         "4915",
		"slice/memory.max":            "max",
		"slice/unit/memory.max":       "1048576",
		"slice/unit/memory.high":      "max",
		"slice/unit/memory.swap.max":  "0",
		"slice/unit/memory.min":       "4096",
		"slice/cpu.max":               "30000 100000",
		"slice/unit/cpu.max":          "20000 50000",
		"slice/cpu.weight":            "100",
		"slice/unit/cpu.weight":       "20",
		"slice/unit/cpu.uclamp.max":   "max",
		"slice/cpuset.cpus":           "0-7",
		"slice/cpuset.cpus.effective": "0-3",
		"slice/unit/cpuset.cpus":      "",
		"slice/io.max":                "8:0 rbps=1000 wbps=max\n8:16 rbps=max wiops=7",
		"slice/unit/io.max":           "8:0 rbps=2000 wbps=500",
		"slice/misc.max":              "sev 3\nsev_es max",
		"slice/hugetlb.2MB.max":       "9223372036854771712",
		"slice/unit/a.max/pids.max":   "1",
	} {
		path = filepath.Join(string(root), path)
		if err := os.MkdirAll(filepath.Dir(path), 0o755); err != nil {
			t.Fatal(err)
		}
		if err := os.WriteFile(path, []byte(content+"\n"), 0o644); err != nil {
			t.Fatal(err)
		}
	}
	want := Limits{
		{"pids.max", ""}: "100", {"memory.max", ""}: "1048576", {"memory.swap.max", ""}: "0",
		{"cpu.max", ""}: "30000 100000", {"cpu.weight", ""}: "20", {"cpuset.cpus", ""}: "0-3",
		{"io.max", "8:0 rbps="}: "1000", {"io.max", "8:0 wbps="}: "500", {"io.max", "8:16 wiops="}: "7",
		{"misc.max", "sev "}: "3",
	}
	got, err := root.Child("slice/unit").LimitsBelow(root)
	if err != nil || !maps.Equal(got, want) {
		t.Errorf("got %v and %v, want %v", got, err, want)
	}
}

func TestAV1CgroupIsFoundOnlyBelowItsMount(t *testing.T) {
	mounts := []*mountinfo.Info{
		{Mountpoint: "/cg/cpuset", Root: "/", VFSOptions: "rw,cpuset"},
		{Mountpoint: "/cg/cpu", Root: "/docker/a", VFSOptions: "rw,cpu,cpuacct"},
	}
	for _, c := range []struct{ controller, path, want string }{
		{"cpuset", "/", "/cg/cpuset"},
		{"cpuset", "/../other", ""},
		{"cpu", "/docker/a/job", "/cg/cpu/job"},
		{"cpu", "/docker/b", ""},
		{"memory", "/job", ""},
	} {
		if got, err := findV1(mounts, c.controller, c.path); got != c.want || (err != nil) != (c.want == "") {
			t.Errorf("%s:%s gives %q and %v, want %q", c.controller, c.path, got, err, c.want)
		}
	}
}

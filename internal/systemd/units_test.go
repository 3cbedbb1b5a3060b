package systemd

import (
	"os"
	"path/filepath"
	"strings"
	"testing"
)

func TestWhichUnitMakesACgroup(t *testing.T) {
	for path, want := range map[string]Unit{
		"system.slice/shop.service":        {"shop.service", "system.slice"},
		"system.slice/shop.service/worker": {"shop.service", "system.slice"},
		"system.slice/_cpu.service":        {"cpu.service", "system.slice"},
		"a.slice/a-b.slice":                {"a-b.slice", "a.slice"},
		"machine.slice/docker/1234":        {Name: "machine.slice"},
		"user.slice/user-1000.slice/user@1000.service/app.slice/a.service": {"user@1000.service", "user-1000.slice"},
		"docker/shop.service": {},
	} {
		if got := UnitOf(strings.Split(path, "/")); got != want || got.IsInNoSlice() {
			t.Errorf("%s: got %+v, want %+v", path, got, want)
		}
	}
	if !UnitOf([]string{"shop.service"}).IsInNoSlice() {
		t.Error("a top-level service counts as being in a slice")
	}
}

// fakeSystemctl puts a shell script in its place.
func fakeSystemctl(t *testing.T, script string) {
	folder := t.TempDir()
	if err := os.WriteFile(filepath.Join(folder, "systemctl"), []byte("#!/bin/sh\n"+script), 0o755); err != nil {
		t.Fatal(err)
	}
	t.Setenv("PATH", folder)
}

func TestTheCgroupOfAUnit(t *testing.T) {
	for shown, want := range map[string]string{
		"Id=a.service ControlGroup=/somewhere/a.service":             "/somewhere/a.service",
		"Id=a.service LoadState=loaded Slice=system.slice":           "/system.slice/a.service",
		"Id=a@1.service LoadState=loaded Slice=system-a.slice":       "/system.slice/system-a.slice/a@1.service",
		"Id=memory.service LoadState=loaded Slice=system.slice":      "/system.slice/_memory.service",
		"Id=shop.slice LoadState=loaded Slice=-.slice ControlGroup=": "/shop.slice",
		"Id=a.timer LoadState=loaded":                                "a.timer has no cgroup; name a service or a slice",
		"Id=a.service LoadState=not-found":                           "systemd has no unit a",
	} {
		fakeSystemctl(t, "printf '%s\\n' "+shown)
		got, err := CgroupOf(t.Context(), "a")
		if err != nil {
			got = err.Error()
		}
		if got != want {
			t.Errorf("%s: got %s, want %s", shown, got, want)
		}
	}
}

func TestAUnitThatTheDaemonWaitsForCannotWaitForIt(t *testing.T) {
	fakeSystemctl(t, `for unit; do case $unit in
		basic.target) echo slices.target ;;
		slices.target) printf '%s\n' 'basic.target "a\\x2db.slice"' ;;
		'a\x2db.slice') echo first.service ;;
	esac; done`)
	for name, isFree := range map[string]bool{"shop.service": true, `a\x2db.slice`: false, "first.service": false} {
		if err := (Unit{Name: name}).CheckOrder(t.Context()); (err == nil) != isFree {
			t.Errorf("%s: got %v", name, err)
		}
	}
}

package identity

import (
	"os"
	"os/exec"
	"slices"
	"syscall"
	"testing"

	"github.com/openshell/openshell/internal/kerneltest"
)

var user = Viewer{User: syscall.Credential{Uid: 4201, Gid: 4201}}

// tree makes a folder in which only "own" belongs to the user, and "closed" is root's alone.
func tree(t *testing.T) string {
	t.Helper()
	if os.Geteuid() != 0 {
		kerneltest.Skip(t, "this test needs root; run: make test")
	}
	folder, err := os.MkdirTemp("/tmp", "identity")
	if err != nil {
		t.Fatal(err)
	}
	t.Cleanup(func() { os.RemoveAll(folder) })
	setUp := exec.Command("sh", "-ec", `umask 022; chmod 755 .; mkdir system own closed; touch system/tool own/tool
		ln -s tool system/link; ln -s ../own/tool system/detour; ln -s ../system/tool own/link; ln -s ../system/tool closed/link
		chown 4201 own; chmod 555 own; chmod 700 closed`)
	setUp.Dir = folder
	if output, err := setUp.CombinedOutput(); err != nil {
		t.Fatalf("%v: %s", err, output)
	}
	return folder + "/"
}

func TestWhatACommandCanReplace(t *testing.T) {
	root := tree(t)
	free, confined := &Links{Viewer: user}, &Links{Viewer: user}
	confined.Confined, confined.Writable = true, []string{root + "system"}
	for path, want := range map[string]bool{"system/tool": false, "system/link": false, "system/detour": true, "own/tool": true, "own/link": true} {
		if got := free.CanReplace(root + path); got != want || confined.CanReplace(root+path) {
			t.Errorf("%s: got %v, and %v when confined", path, got, confined.CanReplace(root+path))
		}
	}
}

func TestLinksAreFollowedWithTheUsersRightsAndOnce(t *testing.T) {
	root := tree(t)
	links, tool := &Links{Viewer: user}, []string{root + "system/tool"}
	paths := []string{root + "own/link", root + "closed/link", root + "system/detour", root + "missing"}
	links.Pin(paths)
	if got := links.Leading(paths, tool); !slices.Equal(got, paths[:1]) {
		t.Errorf("got %q", got)
	}
	if err := os.Rename(root+"system/link", root+"system/detour"); err != nil {
		t.Fatal(err)
	}
	next := &Links{Viewer: user}
	for path, target := range links.Pinned() {
		next.Restore(path, target)
	}
	next.Pin(paths)
	if got := next.Leading(paths, tool); !slices.Equal(got, paths[:1]) {
		t.Errorf("after a link was moved, got %q", got)
	}
}

func TestAScriptsLinkCountsOnlyIfTheCommandCouldNotMoveIt(t *testing.T) {
	root := tree(t)
	links := &Links{Viewer: user}
	for script, counts := range map[string]bool{"system/link": true, "own/link": false} {
		if got := links.WithTargets([]string{root + script}); slices.Contains(got, root+"system/tool") != counts {
			t.Errorf("%s: got %q", script, got)
		}
	}
}

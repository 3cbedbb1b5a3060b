package confine

import (
	"fmt"
	"os"
	"os/exec"
	"path/filepath"
	"slices"
	"strings"
	"testing"
)

func TestOnlyLinksThatNoRunCouldHaveMadeAreFollowed(t *testing.T) {
	root, _ := filepath.EvalSymlinks(t.TempDir())
	setUp := exec.Command("sh", "-ec", `mkdir -p system/real work/deep; touch system/file
		ln -s real system/link; ln -s "$PWD/work/planted" system/detour; ln -s loop system/loop; ln -s ../system work/planted`)
	setUp.Dir = root
	if output, err := setUp.CombinedOutput(); err != nil {
		t.Fatalf("%v: %s", err, output)
	}
	for path, want := range map[string]string{
		"system/link/new/deeper": "system/real/new/deeper", "work/deep/": "work/deep",
		"work/planted": "could have made", "work/planted/real": "could have made", "system/detour": "could have made",
		"system/loop": "too many levels", "system/file/x": "not a directory",
	} {
		got, err := RealPath(root+"/"+path, func(folder string) bool { return isWithin(folder, root+"/work") })
		if got != root+"/"+want && !strings.Contains(fmt.Sprint(err), want) {
			t.Errorf("%s: got %q, %v; want %s", path, got, err, want)
		}
	}
}

func TestTheMostSpecificEntryWins(t *testing.T) {
	files := &Filesystem{
		ReadOnly:  []string{"/none", "/none/work/.git/hooks", "/none/work/vendor", "/none/both", "/none/work-2"},
		ReadWrite: []string{"/none/work", "/none/work/vendor/cache", "/none/both"},
	}
	listed := files.resolve(uint32(os.Getuid()))
	var got []string
	for _, path := range listed.mountPoints() {
		got = append(got, fmt.Sprint(strings.TrimPrefix(path, "/none/"), " ", listed.isWritable(path)))
	}
	want := []string{"both false", "work/.git true", "work/.git/hooks false", "work/vendor false", "work/vendor/cache true"}
	if !slices.Equal(got, want) {
		t.Errorf("got %q, want %q", got, want)
	}
}

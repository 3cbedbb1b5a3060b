package confine

import (
	"testing"

	"github.com/moby/sys/mountinfo"
)

func TestAHiddenFolderIsFoundUnderEveryMountOfIt(t *testing.T) {
	data := hiddenFile{major: 8, minor: 1, inFilesystem: "/@/var/lib/openshell"}
	for root, want := range map[string]string{
		"/":                        "/mnt/@/var/lib/openshell",
		"/@/var":                   "/mnt/lib/openshell",
		"/@/var/lib/openshell":     "/mnt",
		"/@/var/lib/openshell/db":  "/mnt",
		"/@/var/lib/openshell-old": "",
		"/@/var/li":                "",
	} {
		if got := data.shownBy(&mountinfo.Info{Major: 8, Minor: 1, Root: root, Mountpoint: "/mnt"}); got != want {
			t.Errorf("a mount of %s shows it at %q, want %q", root, got, want)
		}
	}
	if got := data.shownBy(&mountinfo.Info{Major: 8, Minor: 2, Root: "/", Mountpoint: "/mnt"}); got != "" {
		t.Errorf("another file system shows it at %q", got)
	}
}

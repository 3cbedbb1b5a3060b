package identity

import (
	"errors"
	"os"
	"path/filepath"
	"slices"
	"syscall"
	"testing"
)

func TestPathsFromHomeAndProjectArePinnedForTheRun(t *testing.T) {
	root, err := filepath.EvalSymlinks(t.TempDir())
	tool := root + "/real/shop/tool"
	err = errors.Join(err, os.MkdirAll(root+"/real/shop", 0o755), os.WriteFile(tool, nil, 0o755),
		os.Symlink("real", root+"/home"), os.Symlink("shop/tool", root+"/real/link"))
	if err != nil {
		t.Fatal(err)
	}
	self := Viewer{User: syscall.Credential{Uid: uint32(os.Geteuid())}}
	links := &Links{Viewer: self, Home: root + "/home", Project: root + "/real/shop"}
	paths := []string{"~/link", "./tool", "tool", "./../link", "~/missing"}
	links.Pin(paths)
	if err := os.Remove(root + "/home"); err != nil {
		t.Fatal(err)
	}
	links.Pin(paths)
	if got := links.Leading(paths, []string{tool}); !slices.Equal(got, paths[:2]) {
		t.Errorf("these lead to the tool: %q", got)
	}
	if got := links.Aliases([]string{tool, "/usr/bin/sh"}); !slices.Equal(got, []string{"~/shop/tool", "./tool"}) {
		t.Errorf("its aliases are %q", got)
	}

	homeless := &Links{Viewer: self}
	homeless.Pin([]string{"~/" + tool, "./" + tool})
	if len(homeless.Pinned())+len(homeless.Aliases([]string{tool})) > 0 {
		t.Errorf("with no home or project, it has pinned %v", homeless.Pinned())
	}
}

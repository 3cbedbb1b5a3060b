package cgroup

import (
	"crypto/rand"
	"errors"
	"os"
	"testing"

	"golang.org/x/sys/unix"

	"github.com/openshell/openshell/internal/kerneltest"
	"github.com/openshell/openshell/internal/osthread"
)

func TestTheOwnerOfADelegatedCgroupCannotUnmarkIt(t *testing.T) {
	const owner = 54321
	root, err := Root()
	if err != nil || os.Geteuid() != 0 {
		kerneltest.Skip(t, "this test needs root and a writable cgroup2 mount")
	}
	g := root.Child("marktest-" + rand.Text())
	if err := g.Create(); err != nil {
		t.Fatal(err)
	}
	defer os.Remove(string(g))
	if err := errors.Join(os.Chown(string(g), owner, owner), g.Mark(g.Child("a/b"))); err != nil {
		t.Fatal(err)
	}
	err = osthread.Run(func() error {
		// The raw call changes only this thread, which loses its capabilities.
		if _, _, errno := unix.RawSyscall(unix.SYS_SETRESUID, owner, owner, owner); errno != 0 {
			return errno
		}
		g.Unmark(g.Child("a/b"))
		if !g.Child("a/b/c").IsAttached() {
			return errors.New("the owner removed the mark, or cannot see it")
		}
		return nil
	})
	if err != nil {
		t.Error(err)
	}
	if g.Child("a").IsAttached() || g.Child("a/bc").IsAttached() {
		t.Error("a cgroup beside the marked one counts as attached")
	}
	g.Unmark(g.Child("a/b"))
	if g.Child("a/b").IsAttached() {
		t.Error("root could not remove the mark")
	}
}

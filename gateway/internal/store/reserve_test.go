package store

import (
	"errors"
	"fmt"
	"os"
	"strings"
	"testing"

	"golang.org/x/sys/unix"

	"github.com/openshell/openshell/internal/kerneltest"
)

func TestEachPriorityGetsMoreOfAFullDisk(t *testing.T) {
	kerneltest.Require(t)
	folder := t.TempDir()
	if err := unix.Mount("disk", folder, "tmpfs", 0, "size=32m"); err != nil {
		t.Fatal(err)
	}
	defer unix.Unmount(folder, unix.MNT_DETACH) //nolint:errcheck // the namespace ends anyway
	s, err := Open(t.Context(), folder+"/gateway.db")
	if err != nil {
		t.Fatal(err)
	}
	defer s.Close()
	filler, err := os.Create(folder + "/filler")
	if err != nil {
		t.Fatal(err)
	}
	defer filler.Close()
	rows := 0
	write := func(priority Priority) error {
		rows++
		return s.Update(WithPriority(t.Context(), priority), func(tx Tx) error {
			return tx.InsertSandbox(Sandbox{ID: fmt.Sprint(rows), Name: fmt.Sprint(rows, strings.Repeat("x", 10_000))})
		})
	}
	for _, c := range []struct {
		priority Priority
		atLeast  int
	}{{Deferrable, 1}, {Ordinary, 50}, {Urgent, 50}} {
		before := rows
		for err = nil; err == nil; err = write(c.priority) {
			if _, err := filler.Write(make([]byte, 32<<20)); !errors.Is(err, unix.ENOSPC) {
				t.Fatalf("the disk is not full: %v", err)
			}
		}
		if !strings.HasPrefix(err.Error(), causeDiskFull) || rows-before <= c.atLeast {
			t.Errorf("priority %d failed at change %d: %v", c.priority, rows-before, err)
		}
	}
	if err := errors.Join(filler.Truncate(0), write(Deferrable)); err != nil {
		t.Errorf("with room again: %v", err)
	}
}

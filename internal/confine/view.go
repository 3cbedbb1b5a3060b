package confine

import (
	"fmt"
	"os"

	"golang.org/x/sys/unix"

	"github.com/openshell/openshell/internal/osthread"
)

// View is the files as some process sees them: a mount namespace, and a root in it.
//
// The supervisor and the exec stage are started in the agent's view, and only single threads enter
// another. A caller may own the folders of its view, so root starts no program there, and writes
// there only through the descriptors of file systems that it has just made.
type View struct {
	Namespace, Root *os.File
	// Table is the view's mountinfo. It is nil for a run's own view.
	Table *os.File
}

// Close closes the files that are set.
func (v View) Close() { CloseAll([]*os.File{v.Namespace, v.Root, v.Table}) }

// do calls work on a thread that is in the view.
func (v View) do(work func() error) error {
	return osthread.Run(func() error {
		if err := v.enter(); err != nil {
			return err
		}
		return work()
	})
}

// enter moves this thread, which must be locked, into the view.
func (v View) enter() error {
	if err := v.enterNamespace(); err != nil {
		return err
	}
	return osthread.Chroot(int(v.Root.Fd()))
}

// enterNamespace leaves this thread at the namespace's root, which may be above the view's.
func (v View) enterNamespace() error {
	if err := unix.Unshare(unix.CLONE_FS); err != nil {
		return err
	}
	if err := unix.Setns(int(v.Namespace.Fd()), unix.CLONE_NEWNS); err != nil {
		return fmt.Errorf("enter a mount namespace: %w", err)
	}
	return nil
}

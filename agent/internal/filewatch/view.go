package filewatch

import (
	"errors"
	"fmt"
	"syscall"

	"github.com/openshell/openshell/agent/internal/identity"
	"github.com/openshell/openshell/agent/internal/state"
	"github.com/openshell/openshell/internal/peer"
)

// ErrMoved means that a folder is no longer at its path.
var ErrMoved = errors.New("it has been moved or removed")

// Record returns the id in the form that is stored.
func (id ID) Record() *state.FileID {
	return &state.FileID{Inode: id.Inode, Born: id.Born, Device: id.Device}
}

// IDOf undoes [ID.Record].
func IDOf(record *state.FileID) ID {
	return ID{record.GetInode(), record.GetBorn(), record.GetDevice()}
}

// As calls look with a user's rights and root.
func As(view *state.View, look func()) error { return viewerOf(view).As(look) }

// At is like As, but only if a folder is still at its path. A run may outlive the caller whose root it had.
// The agent's root serves then, as it is the same folder.
func At(view *state.View, folder string, id ID, look func()) error {
	isThere := false
	lookIfThere := func() {
		stamp, err := Lstat(folder)
		isThere = err == nil && stamp.ID == id
		if isThere {
			look()
		}
	}
	viewer := viewerOf(view)
	err := viewer.As(lookIfThere)
	if !isThere && viewer.RootOf != nil {
		viewer.RootOf = nil
		err = viewer.As(lookIfThere)
	}
	if err == nil && !isThere {
		return fmt.Errorf("%s: %w", folder, ErrMoved)
	}
	return err
}

func viewerOf(view *state.View) identity.Viewer {
	viewer := identity.Viewer{User: syscall.Credential{Uid: view.GetUid(), Gid: view.GetGid(), Groups: view.GetGroups()}}
	if view.GetRootPid() != 0 {
		viewer.RootOf = &peer.Process{PID: int(view.GetRootPid()), StartTime: view.GetRootStartTime()}
	}
	return viewer
}
